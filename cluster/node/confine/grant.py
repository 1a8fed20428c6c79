"""What this process's job was granted."""

import json
import os
from functools import cache
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup, placement_group_table

VARIABLE = "RAYKORN_RAY_GRANT"

Amounts = dict[str, float]


class Grant(NamedTuple):
    group: PlacementGroup
    bundle: Amounts  # all are alike
    nodes: list[str]  # each bundle's node id


@cache
def terms() -> dict[str, Any]:
    return dict(json.loads(os.environ[VARIABLE]))


@cache
def grant() -> Grant:
    if not ray.is_initialized():
        ray.init()
    group = PlacementGroup(ray.PlacementGroupID(bytes.fromhex(terms()["group"])))
    table = placement_group_table(group)
    nodes = [node for _, node in sorted(table["bundles_to_node_id"].items())]
    return Grant(group, table["bundles"][0], nodes)


def counted(resources: Amounts) -> Amounts:
    """Without pins to a node, and without memory if the job asked for none."""
    return {
        name: amount
        for name, amount in resources.items()
        if amount
        and not name.startswith("node:")
        and (name != "memory" or terms()["counts_memory"])
    }
