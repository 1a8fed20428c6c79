"""Runs the production state machines of all four actors under seeded faults, on a virtual clock.

Run it with `python -m raykorn.cluster.simulator`. Start reading at `run`, and then `invariants`.
"""
