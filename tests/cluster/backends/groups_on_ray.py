"""Runs inside a driver of a real cluster, for `test_groups.py`, under a cluster id of its own."""

from collections import Counter
from unittest.mock import patch

import ray

from raykorn.cluster.backends.ray.groups import PlacementGroups
from raykorn.cluster.backends.ray.nodes import live_nodes
from raykorn.cluster.node import private
from raykorn.protocol.backend import CreatePlacementGroup
from raykorn.protocol.resources import CPU
from tests.support import HANG_TIMEOUT, eventually


def listings():
    """What each listing found, and how it read Ray's table."""
    groups, predecessor = (PlacementGroups("other", "shim") for _ in range(2))
    node_ids, read_table = (
        [n.generation for n in live_nodes().values()],
        ray.util.placement_group_table,
    )

    def shows(group):
        return any(group.id.hex() in str(total) for total in private.total_resources().values())

    def create(creator, id, bundles=1):
        group = creator.create(CreatePlacementGroup(id, "", {CPU: 100}), node_ids[:bundles])
        assert group.wait(HANG_TIMEOUT)
        eventually(lambda: shows(group))
        return group

    def listing():
        with patch("ray.util.placement_group_table", side_effect=read_table) as table:
            found = groups.listing()
        reads = Counter("one" if call.args else "whole" for call in table.call_args_list)
        return sorted(id for id, ready in found.items() if ready), reads

    try:
        lost = create(predecessor, 1)
        create(groups, 2, bundles=2)
        create(groups, 2, bundles=2)
        found = {"first": listing()}
        found["unchanged"] = listing()
        with patch.object(private, "total_resources", dict):
            found["with a stale view"] = listing()
        create(predecessor, 3)
        ray.util.remove_placement_group(lost)
        eventually(lambda: not shows(lost))
        found["with an orphan and a loss"] = listing()
        return found
    finally:
        for id in (1, 2, 3):
            groups.remove(id)
