"""Where a nested group's bundles go, and how work shares them. No Ray runs here."""

import pytest

from raykorn.cluster.node.confine.bundles import Bundle, assign_bundles
from raykorn.cluster.node.confine.group_state import GroupSpec, GroupState, Request


@pytest.mark.parametrize(
    ("strategy", "cpus", "expected"),
    [
        ("PACK", [2, 2], [1, 2]),
        ("PACK", [1, 1, 1, 1, 2], [1, 1, 2, 2, 0]),
        ("SPREAD", [1, 1, 1], [0, 1, 0]),
        ("STRICT_PACK", [2, 2, 2], None),
        ("STRICT_SPREAD", [1, 1, 1], None),
        ("PACK", [3], None),
    ],
)
def test_a_group_follows_its_strategy_over_the_grants_bundles(strategy, cpus, expected):
    needs = [{"CPU": amount} for amount in cpus]
    assert assign_bundles(needs, strategy, [{"CPU": 2}] * 3, ["a", "b", "b"]) == expected


def test_fractions_share_one_device_and_never_span_two():
    bundle = Bundle({"GPU": 2})
    bundle.set_devices({"GPU": ["x", "y"]})
    taken = [bundle.take({"GPU": share}) for share in (0.3, 0.3, 0.6, 0.6)]
    assert taken == [{"GPU": ["x"]}, {"GPU": ["x"]}, {"GPU": ["y"]}, None]
    bundle.give_back({"GPU": 0.6}, {"GPU": ["y"]})
    assert bundle.take({"GPU": 1}) == {"GPU": ["y"]}


def test_work_for_any_bundle_avoids_the_node_that_actors_fill_and_takes_turns():
    spec = GroupSpec("id", "", "PACK", [{"CPU": 1}] * 2, [{"CPU": 1}] * 2)
    group = GroupState(spec)
    group.state, group.nodes = "CREATED", ["a", "b"]
    kinds = (True, False, False, False)
    leases = [group.new_lease(Request(spec, -1, {"CPU": 1}, is_actor, False)) for is_actor in kinds]
    for lease in leases:
        group.enqueue(lease)

    def granted():
        return [lease.devices is not None for lease in leases]

    assert [lease.bundle for lease in leases] == [0, 1, 1, 1]
    assert granted() == [True, True, False, False]
    group.set_blocked(leases[1], True)
    group.set_blocked(leases[1], False)
    group.end_lease(leases[2])
    assert granted() == [True, True, True, False]
    group.end_lease(leases[1])
    assert granted() == [True] * 4
