"""A task whose node was lost starts again only once that node must have stopped it."""

import pytest

from raykorn.protocol import backend as b
from tests.actors.rig import Rig

FENCE_AFTER = 60


@pytest.fixture
def rig():
    rig = Rig(nodes=())
    rig.backend.fence_after = FENCE_AFTER
    rig.boot("n1", 2)
    rig.settle()
    return rig


def lose_n1(rig):
    """It is only cut off, and another node can take its tasks."""
    rig.boot("n2", 4)
    rig.backend.cut("n1", rig.now)
    rig.wait(10)
    rig.backend.declare_dead("n1")
    rig.settle()


def running_on(rig, node):
    return sorted(rig.backend.nodes[node].processes)


@pytest.mark.parametrize("gang", [False, True])
def test_the_next_attempt_waits_says_why_and_uses_no_retry(rig, gang):
    rig.submit("sleep 1000", count=2, gang=gang)
    rig.settle()
    lose_n1(rig)
    assert "may still run on node n1" in rig.why(1)
    assert len(rig.commands_of(b.Fence)) == 1
    rig.submit("sleep 1")
    rig.wait(FENCE_AFTER - 1)
    assert (running_on(rig, "n2"), rig.job(2).state) == ([], "succeeded")
    rig.wait(2)
    assert (running_on(rig, "n2"), rig.task(1).failures) == (["job-1.0.2", "job-1.1.2"], 0)


@pytest.mark.parametrize("down_during_the_loss", [False, True])
def test_a_new_shim_waits_the_attempts_own_time_in_full(rig, down_during_the_loss):
    rig.submit("sleep 1000")
    rig.settle()
    rig.backend.fence_after = 1
    if down_during_the_loss:
        rig.kill("shim")
    lose_n1(rig)
    rig.wait(30)
    rig.restart("shim")
    rig.wait(FENCE_AFTER - 1)
    assert running_on(rig, "n2") == []
    rig.wait(2)
    assert running_on(rig, "n2") == ["job-1.0.2"]


def test_no_change_to_the_job_cuts_the_wait_short_and_a_cancel_leaves_nothing(rig):
    rig.submit("sleep 1000", count=2)
    rig.settle()
    lose_n1(rig)
    for action in ("requeue", "hold", "release"):
        rig.control(action, 1)
    rig.cancel(1, 1)
    rig.wait(FENCE_AFTER - 1)
    assert running_on(rig, "n2") == []
    rig.wait(2)
    assert running_on(rig, "n2") == ["job-1.0.2"]
    rig.cancel(1)
    rig.backend.heal("n1", rig.now)
    rig.boot("n1", 2)
    rig.assert_nothing_is_left()


def test_a_ray_program_waits_for_the_node_of_any_bundle(rig):
    rig.boot("n0", 2)
    rig.submit("sleep 1000", cpu=2, bundles=2)
    rig.settle()
    lost = rig.task(1).more_bundles[0].node
    rig.boot("n2", 2)
    rig.backend.crash(lost, rig.now)
    rig.wait(FENCE_AFTER - 1)
    assert rig.running == []
    rig.wait(2)
    assert rig.running == ["job-1.0.2"]


def test_a_node_that_reports_a_task_lost_is_not_waited_for(rig):
    rig.submit("sleep 1000")
    rig.settle()
    rig.backend.cut("n1", rig.now)
    rig.wait(FENCE_AFTER + 1)
    rig.backend.heal("n1", rig.now)
    rig.settle()
    assert (rig.running, rig.commands_of(b.Fence)) == (["job-1.0.2"], [])


@pytest.mark.parametrize("heals", [True, False])
def test_a_ray_program_that_ends_during_a_cut_waits_to_hear_from_its_other_nodes(rig, heals):
    rig.boot("n0", 2)
    rig.submit("sleep 1000", cpu=2, bundles=2)
    rig.settle()
    silent = rig.task(1).more_bundles[0].node
    rig.boot("n2", 2)
    rig.drain(silent)
    rig.backend.cut(silent, rig.now)
    rig.control("requeue", 1)
    rig.wait(30)
    assert rig.running == []
    if heals:
        rig.backend.heal(silent, rig.now)
    else:
        rig.backend.declare_dead(silent)
        rig.wait(FENCE_AFTER)
        assert rig.running == []
    rig.wait(2)
    assert rig.running == ["job-1.0.2"]


def test_a_gang_journals_its_lost_nodes_once(rig):
    for name in ("n2", "n3"):
        rig.boot(name, 2)
    rig.submit("sleep 1000", cpu=2, count=3, gang=True)
    rig.settle()
    for name in ("n1", "n2", "n3"):
        rig.backend.crash(name, rig.now)
    rig.settle()
    assert [len(rig.task(1, index).unfenced) for index in range(3)] == [3, 1, 1]
