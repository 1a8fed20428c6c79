"""Finds what other Raykorn schedulers hold on this Ray cluster. Every call here blocks."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import cast

import ray

from raykorn.cluster.backends.ray.groups import list_all_groups

_ACTOR_NAME = re.compile(r"raykorn-([0-9a-f]{12})-(agent-)?")


@dataclass
class Holdings:
    """What exists under one cluster id."""

    groups: int = 0
    agents: int = 0
    is_up: bool = False  # one of its other actors exists, and those end with their supervisor


def holdings_by_cluster() -> dict[str, Holdings]:
    """This reads Ray's whole table of placement groups."""
    found: dict[str, Holdings] = defaultdict(Holdings)
    for group in list_all_groups():
        found[group.cluster].groups += 1
    for actor in cast(list[dict[str, str]], ray.util.list_named_actors(all_namespaces=True)):
        if name := _ACTOR_NAME.match(actor["name"]):
            if name[2]:
                found[name[1]].agents += 1
            else:
                found[name[1]].is_up = True
    return dict(found)
