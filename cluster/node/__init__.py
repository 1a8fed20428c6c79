"""What runs on each node: the agent, the runner, and the confinement of Ray programs."""
