"""Runs tasks as processes on Ray nodes. Placement groups hold their capacity on Ray.

A command goes from `connection.py` to its node's `runner_link.py`, and through `agents.py` to the
agent and the runner in `cluster/node/`. Events come back the same way. Output is written in place
on a local cluster, and fetched by `log_writer.py` on a joined one. A command for a placement group
goes to `group_orders.py`, which calls Ray through `groups.py`.
"""
