"""Creates, lists and removes our detached placement groups. All but the GPU probe block.

Ray keeps removed groups in its table, and returns them all when it is listed. So an actor reads the
whole table once, for what its predecessors left. After that it finds the live groups in the nodes'
resources, where Ray adds `CPU_group_ID` and the like for each, and looks up only those that are new
to it or seem to be missing.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple, TypedDict, cast

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.backends.ray.labels import ID_LABEL
from raykorn.cluster.backends.ray.nodes import nodes_own_python, to_ray
from raykorn.cluster.node import private
from raykorn.protocol.backend import CreatePlacementGroup
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import GPU, MILLI

_NAME = re.compile(r"raykorn-([^-]+)-(.+)-([0-9]+)")
# What Ray adds to a node: a resource for the sum of a group's bundles there, and one for each.
_GROUP_RESOURCE = re.compile(r"(.+)_group_([0-9a-f]{36})")
_BUNDLE_RESOURCE = re.compile(r"bundle_group_[0-9]+_([0-9a-f]{36})")


class TableEntry(TypedDict):
    """The fields that we use of an entry of `placement_group_table`."""

    placement_group_id: str
    name: str
    state: str
    bundles_to_node_id: dict[int, str]


class ListedGroup(NamedTuple):
    """A group of any Raykorn cluster's that has not been removed."""

    cluster: str
    owner: str  # the actor that created it
    id: int  # our id, not Ray's
    handle: PlacementGroup
    node_ids: list[str]  # Ray's id of each bundle's node; empty while that has none
    ready: bool  # Ray has reserved all its bundles


class PlacementGroups:
    """One actor's groups. Each is named CLUSTER-OWNER-ID, so that it is found after a restart.

    Calls about different groups may overlap each other, and one `listing`.
    """

    def __init__(self, cluster: str, owner: str) -> None:
        self._cluster, self._owner = cluster, owner
        self._handles: dict[int, PlacementGroup] = {}  # by our id: those that `create` returned
        # Only `listing` uses these two.
        self._listed: dict[str, ListedGroup] | None = None  # ours in the last listing, by Ray's id
        self._not_ours: set[str] = set()  # Ray's ids of the other groups that were on a node then

    def create(self, command: CreatePlacementGroup, node_ids: list[str]) -> PlacementGroup:
        try:
            group: PlacementGroup = ray.util.placement_group(
                [to_ray(command.resources)] * len(node_ids),
                name=self._name(command.id),
                lifetime="detached",
                bundle_label_selector=[{ID_LABEL: node_id} for node_id in node_ids],
            )
        except ray.exceptions.RaySystemError:  # the name is taken, so the group exists already
            group = ray.util.get_placement_group(self._name(command.id))
        self._handles[command.id] = group
        return group

    def find(self, id: int) -> PlacementGroup:
        """Raises ValueError if there is none."""
        return self._handles.get(id) or ray.util.get_placement_group(self._name(id))

    def remove(self, id: int) -> None:
        with suppress(ValueError):
            ray.util.remove_placement_group(self.find(id))
        self._handles.pop(id, None)

    def listing(self) -> dict[int, bool]:
        """By our id: whether each holds its capacity. A group is left out only if Ray says so."""
        found = (
            list_groups(self._cluster) if self._listed is None else self._list_live(self._listed)
        )
        self._listed = {group.handle.id.hex(): group for group in found if self._is_ours(group)}
        return {group.id: group.ready for group in self._listed.values()}

    def _list_live(self, last: dict[str, ListedGroup]) -> Iterator[ListedGroup]:
        created = {handle.id.hex() for handle in self._handles.copy().values()}
        bundles = _bundles_on_nodes()
        self._not_ours &= bundles.keys()
        for id in (bundles.keys() | last.keys() | created) - self._not_ours:
            group = last.get(id)
            if not (group and group.ready and bundles[id] == len(group.node_ids)):
                entry = table_entry(id)
                group = _parse(entry) if entry else None
            if group and self._is_ours(group):
                yield group
            else:
                self._not_ours.add(id)

    def _is_ours(self, group: ListedGroup) -> bool:
        return (group.cluster, group.owner) == (self._cluster, self._owner)

    def _name(self, id: int) -> str:
        return f"{name_prefix(self._cluster)}{self._owner}-{id}"


def name_prefix(cluster: str) -> str:
    return f"raykorn-{cluster}-"


def list_groups(cluster: str) -> list[ListedGroup]:
    return [group for group in list_all_groups() if group.cluster == cluster]


def list_all_groups() -> list[ListedGroup]:
    """This reads Ray's whole table."""
    return list(filter(None, map(_parse, ray.util.placement_group_table().values())))


def table_entry(group_id: str) -> TableEntry | None:
    return cast(TableEntry, ray.util.placement_group_table(_handle(group_id))) or None


def held_on_node(resources: Mapping[str, float]) -> dict[str, private.Amounts]:
    """By Ray's id of each group that shows in a node's resources: its part of them."""
    held: dict[str, private.Amounts] = defaultdict(dict)
    for resource, amount in resources.items():
        if match := _GROUP_RESOURCE.fullmatch(resource):
            held[match[2]][match[1]] = amount
    return held


def _bundles_on_nodes() -> Counter[str]:
    """By Ray's id of each group: how many of its bundles the live nodes hold."""
    names = (name for resources in private.total_resources().values() for name in resources)
    return Counter(match[1] for name in names if (match := _BUNDLE_RESOURCE.fullmatch(name)))


def _parse(entry: TableEntry) -> ListedGroup | None:
    name = _NAME.fullmatch(entry["name"])
    if not name or entry["state"] == "REMOVED":
        return None
    return ListedGroup(
        cluster=name[1],
        owner=name[2],
        id=int(name[3]),
        handle=_handle(entry["placement_group_id"]),
        node_ids=[node_id for _, node_id in sorted(entry["bundles_to_node_id"].items())],
        ready=entry["state"] == "CREATED",
    )


def _handle(group_id: str) -> PlacementGroup:
    return PlacementGroup(ray.PlacementGroupID(bytes.fromhex(group_id)))


# Without max_calls=0, Ray would end its worker after each task that uses a GPU.
_probe = ray.remote(num_cpus=0, max_calls=0, max_retries=3)(private.assigned_gpus)


async def probe_devices(
    group: PlacementGroup, bundle: int, command: CreatePlacementGroup
) -> Devices:
    """Ray picks a bundle's GPUs, and tells only a task that runs inside it."""
    inside = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=bundle)
    probe = _probe.options(
        num_gpus=command.resources[GPU] / MILLI,
        scheduling_strategy=inside,
        runtime_env=nodes_own_python(),
    )
    # To submit it, Ray may first export the function, or fetch the group's bundles.
    devices: Devices = await (await in_thread(probe.remote))
    return devices
