"""The shim owns jobs and tasks. `machine` is the place to start reading."""
