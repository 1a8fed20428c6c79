"""Chooses where a nested group's bundles go, and counts the use of each. It does no I/O."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from .grant import Amounts
from .private import Devices

EPSILON = 1e-6  # for rounding errors in fractional resources


def fits(needs: Amounts, free: Amounts) -> bool:
    return all(amount <= free.get(name, 0) + EPSILON for name, amount in needs.items())


def add(total: Amounts, amounts: Amounts, sign: int = 1) -> None:
    for name, amount in amounts.items():
        total[name] = total.get(name, 0) + sign * amount


def assign_bundles(
    needs: list[Amounts], strategy: str, free: list[Amounts], nodes: Sequence[str]
) -> list[int] | None:
    """For each of a group's bundles, one of the grant's. None if the group does not fit.

    `free` and `nodes` have the free resources and the node of each of the grant's bundles.
    """
    if "PACK" in strategy:
        for node in dict.fromkeys(nodes):
            if assignment := assign_to_nodes(needs, [node] * len(needs), free, nodes):
                return assignment
    return None if strategy == "STRICT_PACK" else _first_fit(needs, strategy, free, nodes, None)


def assign_to_nodes(
    needs: list[Amounts], wanted: list[str], free: list[Amounts], nodes: Sequence[str]
) -> list[int] | None:
    """The same, when each bundle's node has been chosen."""
    return _first_fit(needs, "PACK", free, nodes, wanted)


def _first_fit(
    needs: list[Amounts],
    strategy: str,
    free: list[Amounts],
    nodes: Sequence[str],
    wanted: list[str] | None,
) -> list[int] | None:
    left = [dict(bundle) for bundle in free]
    assignment: dict[int, int] = {}
    sizes = [(bundle.get("GPU", 0), bundle.get("CPU", 0)) for bundle in needs]
    for bundle in sorted(range(len(needs)), key=sizes.__getitem__, reverse=True):
        candidates = [
            index
            for index, node in enumerate(nodes)
            if (not wanted or node == wanted[bundle]) and fits(needs[bundle], left[index])
        ]
        if "SPREAD" in strategy:
            used_nodes = {nodes[index] for index in assignment.values()}
            on_new_nodes = [index for index in candidates if nodes[index] not in used_nodes]
            if on_new_nodes or strategy == "STRICT_SPREAD":
                candidates = on_new_nodes
        if not candidates:
            return None
        assignment[bundle] = candidates[0]
        add(left[candidates[0]], needs[bundle], -1)
    return [index for _, index in sorted(assignment.items())]


class Bundle:
    """One bundle of a nested group."""

    def __init__(self, size: Amounts) -> None:
        self.size = size
        self.free = dict(size)  # it can be negative, after a blocked task takes its CPUs back
        self._shares: dict[str, dict[Any, float]] = {}  # by resource: what is free of each device
        # What its work needs, running or not; and of that, what its actors need.
        self.demand: Amounts = defaultdict(float)
        self.actor_demand: Amounts = defaultdict(float)

    def set_devices(self, devices: Devices) -> None:
        self._shares = {
            name: dict.fromkeys(ids, min(self.size[name], 1)) for name, ids in devices.items()
        }

    def take(self, needs: Amounts) -> Devices | None:
        """Returns the devices that it has taken, or None if the request must wait."""
        if not fits(needs, self.free):
            return None
        devices: Devices = {}
        for name in needs.keys() & self._shares.keys():
            shares, share, count = self._shares[name], min(needs[name], 1), max(int(needs[name]), 1)
            # The fullest device comes first, so that whole ones stay free.
            usable = [id for id, free in shares.items() if share <= free + EPSILON]
            usable.sort(key=shares.__getitem__)
            if len(usable) < count:
                return None
            devices[name] = usable[:count]
        self._change_free(needs, devices, -1)
        return devices

    def give_back(self, needs: Amounts, devices: Devices) -> None:
        self._change_free(needs, devices, +1)

    def load_with(self, needs: Amounts) -> tuple[bool, float]:
        """Whether its actors leave no room for the request, and how full it would then be."""
        beside_actors = dict(self.size)
        add(beside_actors, self.actor_demand, -1)
        fullness = ((self.demand[name] + needs[name]) / self.size[name] for name in needs)
        return not fits(needs, beside_actors), max(fullness, default=0)

    def _change_free(self, needs: Amounts, devices: Devices, sign: int) -> None:
        add(self.free, needs, sign)
        for name, ids in devices.items():
            for id in ids:
                self._shares[name][id] += sign * min(needs[name], 1)
