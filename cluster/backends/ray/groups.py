"""Reservations as detached placement groups. Every call here blocks."""

import re
from contextlib import suppress
from typing import NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raykorn.cluster.backends.ray.labels import ID_LABEL
from raykorn.cluster.backends.ray.nodes import to_ray
from raykorn.cluster.node.private import assigned_gpus
from raykorn.protocol.backend import CreatePlacementGroup
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import GPU, MILLI


class Found(NamedTuple):
    owner: str
    id: int
    node_id: str
    ready: bool


class Groups:
    """A group's name carries the cluster and its owner, so a successor finds it again."""

    def __init__(self, cluster: str, owner: str) -> None:
        self._prefix = f"{prefix(cluster)}{owner}-"
        self._known: dict[int, PlacementGroup] = {}

    def create(self, order: CreatePlacementGroup, node_ids: list[str]) -> PlacementGroup:
        if order.id not in self._known:
            try:
                self._known[order.id] = ray.util.placement_group(
                    [to_ray(order.resources)] * len(node_ids),
                    name=f"{self._prefix}{order.id}",
                    lifetime="detached",
                    bundle_label_selector=[{ID_LABEL: node_id} for node_id in node_ids],
                )
            except ray.exceptions.RaySystemError:  # our predecessor made it
                self._known[order.id] = self.find(order.id)
        return self._known[order.id]

    def find(self, id: int) -> PlacementGroup:
        """Raises ValueError if there is none."""
        return self._known.get(id) or ray.util.get_placement_group(f"{self._prefix}{id}")

    def remove(self, id: int) -> None:
        with suppress(ValueError):
            ray.util.remove_placement_group(self.find(id))
        self._known.pop(id, None)


def prefix(cluster: str) -> str:
    return f"raykorn-{cluster}-"


def existing(cluster: str) -> list[Found]:
    found = []
    for group in ray.util.placement_group_table().values():
        name = re.fullmatch(rf"{prefix(cluster)}(.+)-([0-9]+)", group["name"])
        if name and group["state"] != "REMOVED":
            node_id = group["bundles_to_node_id"].get(0, "")
            found.append(Found(name[1], int(name[2]), node_id, group["state"] == "CREATED"))
    return found


_probe = ray.remote(num_cpus=0, max_calls=0, max_retries=3)(assigned_gpus)


async def devices_of(group: PlacementGroup, bundle: int, order: CreatePlacementGroup) -> Devices:
    """Ray picks a bundle's GPUs, and tells only a task that runs inside it."""
    inside = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
    probe = _probe.options(num_gpus=order.resources[GPU] / MILLI, scheduling_strategy=inside)
    devices: Devices = await probe.remote()
    return devices
