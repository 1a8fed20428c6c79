"""What this process's job was granted."""

from __future__ import annotations

import json
import os
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

Amounts = dict[str, float]


class Grant(NamedTuple):
    group: PlacementGroup  # the job's real placement group
    bundle: Amounts  # the resources of each of its bundles, which are all alike
    nodes: list[str]  # each bundle's node id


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
    return Grant(group, table["bundles"][0], nodes)


def is_counted(name: str) -> bool:
    """Whether a resource counts against the grant. Memory does only if the job asked for some."""
    return not name.startswith("node:") and (name != "memory" or settings()["counts_memory"])


def counted(resources: Amounts) -> Amounts:
    return {name: amount for name, amount in resources.items() if amount and is_counted(name)}
