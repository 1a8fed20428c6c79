"""Gangs of unlike groups, and Ray programs' bundles, on the shim's state machine."""

import pytest

from raykorn.actors.store.records import Stage
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.jobs import Group
from tests.actors.rig import Rig

TWO_NODES = [("n1", 2), ("n2", 2)]


def groups(driver, worker, leader=True):
    return {
        "groups": [
            Group(driver.split(), {"vcore": 500}, "driver", leader=leader),
            Group(worker.split(), {"vcore": 1500}, "worker", 2, {"ROLE": "w"}),
        ],
        "count": 3,
        "gang": True,
    }


def starts(rig):
    return [command for command in rig.commands if isinstance(command, b.Start)]


def test_each_group_runs_its_own_command_and_members_on_one_node_share_a_placeholder():
    rig = Rig(nodes=TWO_NODES)
    rig.submit(**groups("sleep 5", "sleep 9"))
    rig.wait(1)
    seen = [
        (s.command[1], s.env["RANK"], s.env["RAYKORN_GROUP"], s.env["RAYKORN_GROUP_INDEX"])
        for s in starts(rig)
    ]
    assert seen == [("5", "0", "driver", "0"), ("9", "1", "worker", "0"), ("9", "2", "worker", "1")]
    sizes = [held.request.resources["vcore"] for held in rig.backend.placement_groups.values()]
    assert (sizes, rig.audit()) == ([2000, 1500], [])


@pytest.mark.parametrize(
    ("driver", "worker", "leader", "state", "seconds"),
    [
        ("sleep 5", "sleep 99", True, "succeeded", 5),
        ("sleep 5", "sleep 99", False, "succeeded", 99),
        ("sleep 5 false", "sleep 99", True, "failed", 5),
        ("sleep 99", "sleep 5 false", True, "failed", 5),
        ("sleep 5", "sleep 5 false", True, "succeeded", 5),
    ],
)
def test_a_leaders_success_is_the_jobs(driver, worker, leader, state, seconds):
    rig = Rig(nodes=TWO_NODES)
    rig.submit(**groups(driver, worker, leader))
    rig.wait(100)
    job = rig.journal.job(1)
    assert (job.state, round(job.finished - job.started)) == (state, seconds)
    rig.assert_nothing_is_left()


def test_a_gang_of_groups_is_refused_by_its_total():
    rig = Rig("[{name: q, resources: {max: {vcore: 3}}}]", TWO_NODES)
    rig.submit(**groups("true", "true"))
    rig.settle()
    assert "the gang of 3 needs 3.5 CPU" in str(rig.replies["request-1"])


@pytest.mark.parametrize("killed", m.ACTORS[:2])
def test_a_ray_program_is_one_process_in_one_placement_group_across_nodes(killed):
    rig = Rig(nodes=TWO_NODES)
    rig.submit(cpu=1, gpu=1, bundles=4)
    rig.wait(1)
    rig.restart(killed)
    rig.wait(1)
    (held,), (start,) = rig.backend.placement_groups.values(), starts(rig)
    assert sorted(node.up.name for node in held.nodes) == ["n1", "n1", "n2", "n2"]
    assert start.confine_to == held.request.id
    in_core = sorted((r.node.name, r.devices) for r in rig.core.requests.values())
    assert in_core == sorted((node.up.name, devices) for node, devices in held.held)
    assert rig.audit() == []


def test_a_ray_programs_placement_group_goes_with_it_and_is_never_reused():
    rig = Rig()
    rig.submit("sleep 0.1", cpu=2, bundles=1, count=2)
    rig.wait(0.3)
    assert len({start.confine_to for start in starts(rig)}) == 2
    assert rig.backend.placement_groups == {}


def test_a_ray_program_that_loses_any_bundle_keeps_its_capacity_until_its_driver_has_stopped():
    rig = Rig(nodes=TWO_NODES)
    rig.submit("sleep 100 stubborn", cpu=2, bundles=2, grace=5)
    rig.wait(1)
    rig.backend.crash(rig.task(1).more_bundles[0].node, rig.now)
    rig.wait(1)
    assert (rig.task(1).stage, len(rig.backend.placement_groups)) == (Stage.STOPPING, 1)
    rig.wait(5)
    assert (rig.task(1).attempt, rig.task(1).failures, rig.backend.placement_groups) == (2, 0, {})


def test_foreign_work_is_waited_for_without_a_placement_group():
    rig = Rig()
    rig.backend.set_foreign_work("n1", {"vcore": 1500})
    rig.settle()
    rig.submit()
    rig.restart(m.CORE)
    rig.wait(60)
    assert (rig.task(1).attempt, rig.backend.placement_groups) == (1, {})
    rig.backend.set_foreign_work("n1", {})
    rig.wait(1)
    assert rig.running == ["job-1.0.1"]
