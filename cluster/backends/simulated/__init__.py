"""A backend that runs nothing: for trying policies, for benchmarks and for the simulator."""
