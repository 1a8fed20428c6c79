"""Runs the production state machines of all four actors under seeded faults, on a virtual clock.

`python -m raykorn.cluster.simulator --help` is the way in, and `run` is the place to start reading.
"""
