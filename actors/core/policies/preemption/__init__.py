"""Preemption. `policy.py` has the theory of operation, and is the place to start reading."""
