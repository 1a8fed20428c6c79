"""Ray's nodes and resources in our terms, and back. Every call here blocks."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykorn.cluster.backends.ray.labels import BOOT_LABEL, ID_LABEL, NAME_LABEL
from raykorn.cluster.node import private
from raykorn.protocol.backend import NodeUp
from raykorn.protocol.resources import CPU, GPU, Resources, from_units, in_units, nonzero

_RAY_NAMES = {CPU: "CPU", GPU: "GPU"}
_OUR_NAMES = {theirs: ours for ours, theirs in _RAY_NAMES.items()}
_NOT_FOR_TASKS = ("node:", "object_store_memory", "accelerator_type:")
_IN_A_GROUP = re.compile(r"(.+)_group_([0-9a-f]{36})")  # all that a group has on a node


def to_ray(resources: Resources) -> dict[str, float]:
    return {_RAY_NAMES.get(name, name): amount for name, amount in in_units(resources).items()}


def from_ray(resources: Mapping[str, float]) -> Resources:
    amounts = {
        _OUR_NAMES.get(name, name): amount
        for name, amount in resources.items()
        if not name.startswith(_NOT_FOR_TASKS)
    }
    cpu_first = sorted(amounts.items(), key=lambda item: (item[0] != CPU, item[0]))
    return nonzero(from_units(dict(cpu_first)))


def live_nodes() -> dict[str, NodeUp]:
    """Those that can run something. A node's generation is Ray's id for it."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    nodes = {}
    # Ray takes seconds to notice a death, so a node and its successor can both seem alive.
    for node in sorted(alive, key=lambda node: node["Labels"].get(BOOT_LABEL, "")):
        capacity, labels = from_ray(node["Resources"]), dict(sorted(node["Labels"].items()))
        if CPU in capacity or GPU in capacity or BOOT_LABEL in labels:
            name = labels[NAME_LABEL] if BOOT_LABEL in labels else _name_of(node)
            for hidden in (NAME_LABEL, BOOT_LABEL, ID_LABEL):
                labels.pop(hidden, None)
            nodes[name] = NodeUp(name, node["NodeID"], capacity, labels)
    return dict(sorted(nodes.items()))


def _name_of(node: dict[str, Any]) -> str:
    """For a node that we did not start. Names and addresses repeat, so its id is part of it."""
    named = node["NodeName"] != node["NodeManagerAddress"]
    name = node["NodeName"] if named else node["NodeManagerHostname"].partition(".")[0]
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '-', name)[:48]}-{node['NodeID'][:6]}"


class Census:
    """The live nodes, with what others hold there and whether Ray is draining them."""

    def __init__(self, group_prefix: str) -> None:
        self._group_prefix = group_prefix
        self._is_ours: dict[str, bool] = {}  # by group id
        self._unexplained: dict[str, Resources] = {}  # at the last look, by node id

    def take(self) -> dict[str, NodeUp]:
        nodes, draining = live_nodes(), private.draining_nodes()
        totals, free = private.node_resources()
        known, self._is_ours = self._is_ours, {}
        before, self._unexplained = self._unexplained, {}
        for node in nodes.values():
            id = node.generation
            node.draining = id in draining
            if id not in totals or id not in free:
                continue
            explained = Counter(from_ray(free[id]))
            explained.update(self._ours(totals[id], known))
            now = self._unexplained[id] = +(Counter(node.capacity) - explained)
            # A group of ours looks foreign for an instant as it comes or goes, so look twice.
            node.foreign = dict(Counter(now) & Counter(before.get(id, now)))
        return nodes

    def _ours(self, totals: dict[str, float], known: dict[str, bool]) -> Resources:
        held: dict[str, float] = {}
        for resource, amount in totals.items():
            if match := _IN_A_GROUP.fullmatch(resource):
                name, id = match.groups()
                if id not in known:
                    table = ray.util.placement_group_table(group_with_id(id))
                    known[id] = table.get("name", "").startswith(self._group_prefix)
                self._is_ours[id] = known[id]
                held[name] = held.get(name, 0) + amount * known[id]
        return from_ray(held)


def group_with_id(id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(id)))


def pinned_to(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)
