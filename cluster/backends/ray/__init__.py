"""Runs tasks as processes on Ray nodes. A placement group holds the capacity of each on Ray.

A command goes from `connection.py` to its node's `runner_link.py`, and through `agents.py` to the
agent and the runner in `cluster/node/`. Events and output come back the same way.
"""
