"""One trace for each task. `spans` has the names and ids; `tracer` stores and exports spans."""
