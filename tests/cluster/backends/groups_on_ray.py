"""Runs inside a driver of a real cluster, for `test_groups.py`, under a cluster id of its own."""

from collections import Counter
from unittest.mock import patch

import ray

from raykorn.cluster.backends.ray.groups import PlacementGroups, held_on_node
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
    live = Counter()  # by Ray's id of each group: how many nodes it is on

    def on_nodes():
        totals = private.total_resources().values()
        return Counter(id for resources in totals for id in held_on_node(resources))

    def create(creator, id, bundles=1):
        group = creator.create(CreatePlacementGroup(id, "", {CPU: 100}), node_ids[:bundles])
        assert group.wait(HANG_TIMEOUT)
        live[group.id.hex()] = bundles
        return group

    def listing(view=private.total_resources):
        # Each node reports in its own time, after the table has changed. A group that it has yet
        # to add or drop would cost one more read.
        eventually(lambda: on_nodes() == live)
        with (
            patch.object(private, "total_resources", view),
            patch("ray.util.placement_group_table", side_effect=read_table) as table,
        ):
            found = groups.listing()
        reads = Counter("one" if call.args else "whole" for call in table.call_args_list)
        return sorted(id for id, ready in found.items() if ready), reads

    try:
        lost = create(predecessor, 1)
        create(groups, 2, bundles=2)
        create(groups, 2, bundles=2)
        found = {"first": listing()}
        found["unchanged"] = listing()
        found["with a stale view"] = listing(view=dict)
        create(predecessor, 3)
        ray.util.remove_placement_group(lost)
        del live[lost.id.hex()]
        found["with an orphan and a loss"] = listing()
        return found
    finally:
        for id in (1, 2, 3):
            groups.remove(id)
