"""Ways to check the scheduler: the simulator, chaos, what-if, replay and audit."""
