"""What this process's job was granted."""

from __future__ import annotations

import json
import os
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

Amounts = dict[str, float]

ANY_BUNDLE = -1  # Ray's bundle index for "no preference"


class Grant(NamedTuple):
    group: PlacementGroup  # the job's real placement group
    bundle: Amounts  # the resources of each of its bundles, which are all alike
    nodes: list[str]  # each bundle's node id
    name: str  # the group's


class InGrant(PlacementGroupSchedulingStrategy):
    """Places a task or an actor in the grant, and marks it as needing no more routing.

    Routing, not Ray, keeps its children in the grant. So Ray's flag for capturing them is free to
    tell a worker that it has a lease to look up.
    """

    def __init__(self, index: int = ANY_BUNDLE, has_lease: bool = False) -> None:
        super().__init__(grant().group, index, placement_group_capture_child_tasks=not has_lease)


@cache
def settings() -> wire.RayGrantVariable:
    """What the runner has told this program."""
    variable: wire.RayGrantVariable = json.loads(os.environ["RAYKORN_RAY_GRANT"])
    return variable


@cache
def grant() -> Grant:
    if not ray.is_initialized():
        ray.init()
    group = PlacementGroup(ray.PlacementGroupID(bytes.fromhex(settings()["group"])))
    table = placement_group_table(group)
    nodes = [node for _, node in sorted(table["bundles_to_node_id"].items())]
    return Grant(group, table["bundles"][0], nodes, table["name"])


def is_counted(name: str) -> bool:
    """Whether a resource counts against the grant. Memory does only if the job asked for some."""
    return not name.startswith("node:") and (name != "memory" or settings()["counts_memory"])


def counted(resources: Amounts) -> Amounts:
    return {name: amount for name, amount in resources.items() if amount and is_counted(name)}
