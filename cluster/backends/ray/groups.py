"""Creates, lists and removes our detached placement groups. All but the GPU probe block."""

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


class ListedGroup(NamedTuple):
    owner: str  # the actor that created it
    id: int  # our id, not Ray's
    node_id: str  # Ray's id of its first bundle's node; empty while that has none
    ready: bool  # Ray has reserved all its bundles


class PlacementGroups:
    """One actor's groups. Each is named CLUSTER-OWNER-ID, so that it is found after a restart."""

    def __init__(self, cluster: str, owner: str) -> None:
        self._prefix = f"{name_prefix(cluster)}{owner}-"
        self._handles: dict[int, PlacementGroup] = {}  # by our id

    def create(self, command: CreatePlacementGroup, node_ids: list[str]) -> PlacementGroup:
        if command.id not in self._handles:
            try:
                self._handles[command.id] = ray.util.placement_group(
                    [to_ray(command.resources)] * len(node_ids),
                    name=f"{self._prefix}{command.id}",
                    lifetime="detached",
                    bundle_label_selector=[{ID_LABEL: node_id} for node_id in node_ids],
                )
            except ray.exceptions.RaySystemError:  # it was created before our restart
                self._handles[command.id] = self.find(command.id)
        return self._handles[command.id]

    def find(self, id: int) -> PlacementGroup:
        """Raises ValueError if there is none."""
        return self._handles.get(id) or ray.util.get_placement_group(f"{self._prefix}{id}")

    def remove(self, id: int) -> None:
        with suppress(ValueError):
            ray.util.remove_placement_group(self.find(id))
        self._handles.pop(id, None)


def name_prefix(cluster: str) -> str:
    return f"raykorn-{cluster}-"


def list_groups(cluster: str) -> list[ListedGroup]:
    found = []
    for group in ray.util.placement_group_table().values():
        name = re.fullmatch(rf"{name_prefix(cluster)}(.+)-([0-9]+)", group["name"])
        if name and group["state"] != "REMOVED":
            node_id = group["bundles_to_node_id"].get(0, "")
            ready = group["state"] == "CREATED"
            found.append(ListedGroup(owner=name[1], id=int(name[2]), node_id=node_id, ready=ready))
    return found


# Without max_calls=0, Ray would end its worker after each task that uses a GPU.
_probe = ray.remote(num_cpus=0, max_calls=0, max_retries=3)(assigned_gpus)


async def probe_devices(
    group: PlacementGroup, bundle: int, command: CreatePlacementGroup
) -> Devices:
    """Ray picks a bundle's GPUs, and tells only a task that runs inside it."""
    inside = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
    probe = _probe.options(num_gpus=command.resources[GPU] / MILLI, scheduling_strategy=inside)
    devices: Devices = await probe.remote()
    return devices
