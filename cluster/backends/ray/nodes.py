"""Reads Ray's nodes, and converts resources to and from Ray's names. Every call here blocks."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import TypedDict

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
# The resource that Ray adds to a node for the sum of a placement group's bundles there.
_GROUP_RESOURCE = re.compile(r"(.+)_group_([0-9a-f]{36})")


class RayNode(TypedDict):
    """The fields that we use of an entry of `ray.nodes()`."""

    NodeID: str
    NodeName: str
    NodeManagerAddress: str
    NodeManagerHostname: str
    Alive: bool
    Resources: dict[str, float]
    Labels: dict[str, str]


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
    """The nodes that can run tasks, by name. A node's generation is Ray's id for it."""
    alive: list[RayNode] = [node for node in ray.nodes() if node["Alive"]]
    nodes = {}
    # Ray takes seconds to notice a death, so a node and its replacement can both seem alive.
    # The one that was started last wins.
    for node in sorted(alive, key=lambda node: node["Labels"].get(BOOT_LABEL, "")):
        capacity, labels = from_ray(node["Resources"]), dict(sorted(node["Labels"].items()))
        if CPU in capacity or GPU in capacity or BOOT_LABEL in labels:
            name = labels[NAME_LABEL] if BOOT_LABEL in labels else _make_name(node)
            for hidden in (NAME_LABEL, BOOT_LABEL, ID_LABEL):
                labels.pop(hidden, None)
            nodes[name] = NodeUp(name, node["NodeID"], capacity, labels)
    return dict(sorted(nodes.items()))


def _make_name(node: RayNode) -> str:
    """Name a node that we did not start. Host names can repeat, so its id is included."""
    named = node["NodeName"] != node["NodeManagerAddress"]
    name = node["NodeName"] if named else node["NodeManagerHostname"].partition(".")[0]
    return f"{re.sub(r'[^A-Za-z0-9_.-]', '-', name)[:48]}-{node['NodeID'][:6]}"


class NodePoller:
    """Reads the live nodes, with the foreign usage of each and whether Ray is draining it.

    Foreign usage is a node's capacity, less what is free and what our placement groups hold.
    """

    def __init__(self, group_prefix: str) -> None:
        self._group_prefix = group_prefix  # the names of our placement groups begin with this
        self._is_ours: dict[str, bool] = {}  # by Ray's id, for the groups seen in the last poll
        self._unaccounted: dict[str, Resources] = {}  # by node id: what looked foreign in that poll

    def poll(self) -> dict[str, NodeUp]:
        nodes, draining = live_nodes(), private.draining_nodes()
        totals, free = private.node_resources()
        cached_is_ours, self._is_ours = self._is_ours, {}
        previous, self._unaccounted = self._unaccounted, {}
        for node in nodes.values():
            id = node.generation
            node.draining = id in draining
            if id not in totals or id not in free:
                continue
            accounted = Counter(from_ray(free[id]))
            accounted.update(self._held_by_our_groups(totals[id], cached_is_ours))
            unaccounted = self._unaccounted[id] = Counter(node.capacity) - accounted
            # A group of ours looks foreign for an instant as it comes or goes, so take the lesser
            # of two polls.
            node.foreign = dict(unaccounted & Counter(previous.get(id, unaccounted)))
        return nodes

    def _held_by_our_groups(self, totals: dict[str, float], cache: dict[str, bool]) -> Resources:
        held: dict[str, float] = {}
        for resource, amount in totals.items():
            if match := _GROUP_RESOURCE.fullmatch(resource):
                name, id = match.groups()
                if id not in cache:
                    cache[id] = _group_name(id).startswith(self._group_prefix)
                self._is_ours[id] = cache[id]
                if cache[id]:
                    held[name] = held.get(name, 0) + amount
        return from_ray(held)


def _group_name(id: str) -> str:
    group = PlacementGroup(ray.PlacementGroupID(bytes.fromhex(id)))
    return str(ray.util.placement_group_table(group).get("name", ""))


def pinned_to(node_id: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node_id, soft=False)
