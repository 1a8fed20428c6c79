"""Jobs on the shim's state machine: submission, retries, dependencies, preemption, restarts."""

import pytest

from raykorn.actors.shim.jobs.configuration import ReloadRequest
from raykorn.actors.shim.jobs.controller import WAITING_WINDOW
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.errors import BadInput
from tests.actors.core.harness import partition_config
from tests.actors.rig import Rig

TEAMS = """[{name: hog}, {name: owner, properties: {preemption.delay: 1s},
            resources: {guaranteed: {vcore: 2}}}]"""


def commands(rig, kind):
    return [command for command in rig.commands if isinstance(command, kind)]


def test_a_repeated_submission_makes_one_job_whenever_it_comes():
    rig = Rig()
    for between in (
        lambda: None,
        rig.settle,
        lambda: rig.restart("shim"),
        lambda: rig.wait(5),
        rig.settle,
    ):
        rig.submit("sleep 1", request="same")
        between()
    assert [job.id for job in rig.journal.jobs(finished=True)] == [rig.replies["same"].id]


def test_a_refused_job_leaves_nothing():
    rig = Rig()
    rig.submit(queue="nowhere", count=3)
    rig.settle()
    assert isinstance(rig.replies["request-1"], BadInput)
    assert rig.journal.jobs(finished=True) == []
    rig.assert_nothing_is_left()


def test_a_large_count_is_expanded_as_it_goes():
    rig = Rig()
    rig.submit(count=5_000_000)
    rig.settle()
    assert len(rig.shim.state.attempts) == len(rig.core.requests) == WAITING_WINDOW + 2
    rig.cancel(1)
    rig.settle()
    assert rig.journal.job(1).results == {"cancelled": 5_000_000}


def test_the_device_that_the_backend_picked_is_the_one_used_and_charged():
    rig = Rig()
    rig.submit(gpu=1)
    rig.settle()
    assert rig.messages(m.Granted)[0].devices == (0,)
    assert commands(rig, b.Start)[0].devices == rig.core.requests["job-1.0.1"].devices == (1,)


def test_an_attempt_that_ends_within_the_turn_of_its_start_is_not_started():
    rig = Rig()
    rig.held = {("backend", "shim")}
    rig.submit()
    rig.settle()
    for event in (b.PlacementGroupReady(1), b.NodeUp("n1", "next generation", {"vcore": 2000})):
        rig.shim.on_event(event, rig.now)
    rig.turn("shim")
    assert (commands(rig, b.Start), rig.task(1).attempt) == ([], 2)


def test_retries_back_off_and_then_run_out():
    rig = Rig()
    rig.submit("false", retries=2)
    attempts = []
    for _ in range(5):
        rig.wait(0.9)
        attempts.append(len(commands(rig, b.Start)))
    assert attempts == [1, 2, 2, 3, 3]
    assert (rig.journal.job(1).state, rig.journal.job(1).reason) == ("failed", "exit status 1")


def test_a_time_limit_and_a_jobs_age_survive_restarts():
    rig = Rig(nodes=[("n1", 1)])
    rig.submit(time_limit=10)
    for _ in range(3):
        rig.submit("sleep 1")
    rig.wait(6)
    for actor in ("shim", "core"):
        rig.restart(actor)
    rig.wait(3.9)
    assert rig.running == ["job-1.0.1"]
    rig.wait(5)
    assert rig.journal.job(1).reason == "it reached its time limit of 10s"
    assert [start.key for start in commands(rig, b.Start)] == [f"job-{n}.0.1" for n in (1, 2, 3, 4)]


def test_a_dependency_holds_a_job_and_its_failure_cancels_the_chain():
    rig = Rig()
    for command, after in [
        ("sleep 1", []),
        ("false", ["job-1"]),
        ("true", ["job-2"]),
        ("true", ["job-3"]),
    ]:
        rig.submit(command, after=after)
        rig.settle()
    assert rig.running == ["job-1.0.1"]
    rig.wait(2)
    assert [(job.state, job.reason) for job in rig.journal.jobs(finished=True)[2:]] == [
        ("cancelled", "it was to run after job-2, which failed"),
        ("cancelled", "it was to run after job-3, which was cancelled"),
    ]


@pytest.mark.parametrize("restarted", [None, "shim", "core"])
def test_a_victim_gets_its_grace_keeps_its_retries_and_its_capacity_goes_to_the_preemptor(
    restarted,
):
    rig = Rig(TEAMS, nodes=[("n1", 2)])
    rig.submit("sleep 100 stubborn", queue="hog", count=2, grace=5)
    rig.settle()
    rig.submit("sleep 3", queue="owner")
    rig.wait(2)
    rig.submit(queue="hog", priority=9)
    rig.settle()
    if restarted:
        rig.restart(restarted)
    rig.wait(3)
    assert rig.running == ["job-1.0.1", "job-1.1.1"]
    rig.wait(2)
    assert rig.running == ["job-1.0.1", "job-2.0.1"]
    victim = rig.task(1, 1)
    assert (victim.failures, victim.reason) == (0, "attempt 1 ended: preempted by job-2.0")


def test_a_gang_is_retried_whole_when_one_member_is_preempted():
    rig = Rig(TEAMS, nodes=[("n1", 2)])
    rig.submit(queue="hog", count=2, gang=True)
    rig.settle()
    rig.submit("sleep 1", queue="owner")
    rig.wait(1.6)
    assert rig.running == ["job-2.0.1"]
    rig.wait(2)
    assert rig.running == ["job-1.0.2", "job-1.1.2"]


def test_a_gang_whose_victim_finishes_by_itself_is_not_left_cancelled():
    rig = Rig(TEAMS, nodes=[("n1", 2)])
    rig.submit(queue="hog", count=2, gang=True)
    rig.settle()
    rig.held = {("backend", "shim")}
    rig.backend.timers.set(rig.backend.nodes["n1"].processes["job-1.1.1"], rig.now)
    rig.submit("true", queue="owner")
    rig.wait(2)
    rig.held = set()
    rig.wait(2)
    assert rig.running == ["job-1.0.2", "job-1.1.2"]


def test_an_applied_config_a_drain_and_a_removed_queues_quota_survive_restarts():
    rig = Rig("[{name: q, resources: {max: {vcore: 1}}}]", nodes=[("n1", 2), ("n2", 2)])
    rig.submit("sleep 5", count=2)
    rig.settle()
    rig.shim.reload(ReloadRequest("apply", partition_config("[{name: new}]"), "text"))
    rig.drain("n2")
    rig.turn("shim")
    rig.settle()
    for actor in ("shim", "core"):
        rig.restart(actor)
    rig.submit(queue="q")
    rig.wait(1)
    assert "draining" in str(rig.replies["request-2"])
    assert (rig.running, rig.core.nodes.by_name["n2"].drained) == (["job-1.0.1"], True)
    rig.wait(10)
    assert [queue.path for queue in rig.journal.settings().config.queues] == ["root", "root.new"]
    rig.assert_nothing_is_left()
