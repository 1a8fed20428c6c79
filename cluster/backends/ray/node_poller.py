"""Reads the live nodes, with the foreign usage of each. Every call here blocks.

Foreign usage is a node's capacity, less what is free and what our placement groups hold. Ray gives
the free resources in one call and the groups' sizes in another, and takes a new group's capacity a
moment before it shows the group. So a node is measured only if both calls show the same groups on
it, and its usage is the lesser of two measurements.
"""

import time
from collections import Counter
from typing import NamedTuple

from raykorn.cluster.backends.ray import groups
from raykorn.cluster.backends.ray.nodes import from_ray, live_nodes, to_ray
from raykorn.cluster.node import private
from raykorn.protocol.backend import NodeUp
from raykorn.protocol.resources import Resources

POLL_INTERVAL = 1.0
# A poll decodes every node's resources, and holds the GIL as it does. So on a large cluster the
# polls are spaced out, to leave the actor the rest of its core.
CPU_SHARE = 0.1
MAX_KNOWN_JOBS = 10_000  # beyond this, all are forgotten, and the live ones are looked up again


class Usage(NamedTuple):
    """A node's last measurement."""

    free: private.Amounts  # as Ray gave it
    unaccounted: Counter[str]  # what was neither free nor ours
    foreign: Resources  # what was unaccounted the time before as well


class NodePoller:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._usage: dict[str, Usage] = {}  # by node id
        # By the id of each Ray job that has had a group: whether it is one of our supervisors.
        # Those create only our groups, so one lookup serves for all of a job's.
        self._is_our_job: dict[str, bool] = {}
        self.interval = POLL_INTERVAL  # how long to wait before the next poll

    def poll(self) -> dict[str, NodeUp]:
        began = time.thread_time()
        nodes, free = live_nodes(), private.free_resources()
        totals: dict[str, private.Amounts] = {}  # read only if a node has changed
        previous, self._usage = self._usage, {}
        for node in nodes.values():
            id = node.generation
            usage = previous.get(id)
            if usage and usage.free == free.get(id):
                usage = usage._replace(foreign=dict(usage.unaccounted))
            elif id in free:
                totals = totals or private.total_resources()
                usage = self._measure(node, totals.get(id, {}), free[id], usage) or usage
            if usage:
                self._usage[id], node.foreign = usage, usage.foreign
        if len(self._is_our_job) > MAX_KNOWN_JOBS:
            self._is_our_job.clear()
        self.interval = max(POLL_INTERVAL, (time.thread_time() - began) / CPU_SHARE)
        return nodes

    def _measure(
        self, node: NodeUp, totals: private.Amounts, free: private.Amounts, last: Usage | None
    ) -> Usage | None:
        """Returns None if a group came or went between the two calls."""
        held = groups.held_on_node(totals)
        if held.keys() != groups.held_on_node(free).keys():
            return None
        ours: Counter[str] = Counter()
        for id, amounts in held.items():
            if self._is_ours(id):
                ours.update(from_ray(amounts))
        unused = from_ray({name: free.get(name, 0) for name in to_ray(node.capacity)})
        unaccounted = Counter(node.capacity) - Counter(unused) - ours
        foreign = unaccounted & last.unaccounted if last else unaccounted
        return Usage(free, unaccounted, dict(foreign))

    def _is_ours(self, group_id: str) -> bool:
        job = private.job_of_group(group_id)
        if job not in self._is_our_job:
            if not (entry := groups.table_entry(group_id)):  # it is gone, and Ray has forgotten it
                return False
            self._is_our_job[job] = entry["name"].startswith(groups.name_prefix(self._cluster))
        return self._is_our_job[job]
