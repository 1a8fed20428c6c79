"""The core decides who gets what, where. `partition` is the place to start reading."""
