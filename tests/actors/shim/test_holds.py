"""Hold, release, requeue and `max_running`, on the state machines."""

import pytest

from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.tracing.spans import span_of
from tests.actors.rig import Rig, every_order


@pytest.mark.parametrize("fields", [{}, {"gang": True, "count": 2}, {"bundles": 2}])
def test_a_held_job_starts_only_when_released_whatever_restarts(fields):
    rig = Rig()
    rig.submit("sleep 1", hold=True, **fields)
    for actor in ("core", "shim", "placeholder-manager"):
        rig.wait(30)
        rig.restart(actor)
    rig.wait(30)
    assert rig.commands_of(b.Start) == []
    assert rig.why(1) == "held by ines, until `raykorn release job-1`"
    assert rig.control("release", 1).changed
    rig.wait(5)
    assert (rig.job(1).state, rig.task(1).attempt) == ("succeeded", 1)
    assert not rig.control("release", 1).changed
    rig.assert_nothing_is_left()


def test_a_hold_lets_running_tasks_finish_and_gives_their_place_to_others():
    rig = Rig()
    rig.submit("sleep 10", count=4)
    rig.submit("sleep 10")
    rig.settle()
    assert rig.control("hold", 1).changed
    assert not rig.control("hold", 1).changed
    rig.wait(11)
    assert (rig.running, rig.job(1).results) == (["job-2.0.1"], {"succeeded": 2})
    rig.control("release", 1)
    rig.wait(30)
    assert [rig.task(1, index).attempt for index in range(4)] == [1] * 4
    assert rig.job(1).state == "succeeded"


@pytest.mark.parametrize("fields", [{}, {"gang": True, "count": 2}])
def test_a_hold_and_a_release_may_cross_the_grant_in_any_order(fields):
    def prepare():
        rig = Rig()
        rig.submit(cpu=2)
        rig.settle()
        rig.submit("sleep 1", **fields)
        rig.settle()
        rig.held |= {("backend", "placeholder-manager"), ("shim", "placeholder-manager")}
        rig.cancel(1)

        def hold_and_release():
            rig.control("hold", 2)
            rig.control("release", 2)

        return rig, [hold_and_release]

    for rig in every_order(prepare):
        rig.held.clear()
        rig.wait(20)
        assert rig.job(2).state == "succeeded"
        rig.assert_nothing_is_left()


def test_a_hold_takes_back_the_short_tasks_that_are_queued_on_a_node():
    rig = Rig()
    rig.submit("sleep 0.01", count=500)
    rig.wait(0.5)
    assert rig.messages(m.Successors)
    rig.control("hold", 1)
    rig.wait(0.02)
    started = len(rig.backend.starts)
    rig.wait(60)
    assert len(rig.backend.starts) == started < 500
    rig.control("release", 1)
    rig.wait(10)
    assert rig.job(1).results == {"succeeded": 500}
    assert {key.rpartition(".")[2] for key in rig.backend.starts} == {"1"}


def test_only_an_admin_releases_what_an_admin_has_held():
    rig = Rig()
    rig.submit(hold=True)
    rig.settle()
    assert rig.control("hold", 1, user="root", as_admin=True).changed
    assert not rig.control("hold", 1).changed
    assert "only an admin can release it" in rig.control("release", 1).error
    assert rig.control("release", 1, user="lead", as_admin=True).changed
    assert rig.admin_log() == [
        ("root", "hold", "job-1", "ines's job: held by root"),
        ("lead", "release", "job-1", "ines's job: released by lead"),
    ]


def most_at_once(rig, seconds):
    most = 0
    for _ in range(int(seconds * 4)):
        rig.wait(0.25)
        most = max(most, len(rig.running))
    return most


def test_no_more_than_max_running_run_through_failures_and_restarts():
    rig = Rig(nodes=[("n1", 16)])
    rig.submit("sleep 1 false", count=20, max_running=3, retries=1)
    rig.settle()
    assert rig.running == ["job-1.0.1", "job-1.1.1", "job-1.2.1"]
    assert rig.why(1) == "more tasks wait: at most 3 of its tasks may run at once"
    for actor in ("shim", "core", "shim"):
        assert most_at_once(rig, 3) == 3
        rig.restart(actor)
    assert most_at_once(rig, 30) == 3
    assert rig.job(1).results == {"failed": 20}
    assert len(rig.backend.starts) == 40
    rig.assert_nothing_is_left()


def test_max_running_can_be_set_raised_and_lifted_while_a_job_runs():
    rig = Rig(nodes=[("n1", 6)])
    rig.submit("sleep 2", count=60)
    rig.settle()
    assert rig.update(1, max_running=2) == ["max running none -> 2"]
    assert len(rig.running) == 6, "what runs already is left alone"
    rig.wait(2)
    assert most_at_once(rig, 5) == 2
    rig.update(1, max_running=4)
    assert most_at_once(rig, 5) == 4
    assert rig.update(1, max_running=0) == ["max running 4 -> none"]
    assert most_at_once(rig, 30) == 6
    assert len(rig.backend.starts) == 60
    starts = [command.key for command in rig.commands_of(b.Start)]
    assert starts == [f"job-1.{index}.1" for index in range(60)]


def test_a_requeue_gives_the_grace_and_uses_no_retry_and_a_repeat_does_nothing():
    rig = Rig()
    rig.submit("sleep 100 stubborn", count=2, grace=5)
    rig.wait(1)
    assert rig.control("requeue", 1, 1, request="once").changed
    rig.wait(4)
    assert rig.running == ["job-1.0.1", "job-1.1.1"]
    rig.wait(2)
    rig.restart("shim")
    rig.control("requeue", 1, 1, request="once")
    rig.wait(10)
    assert (rig.running, rig.task(1, 1).failures) == (["job-1.0.1", "job-1.1.2"], 0)
    assert rig.history(1, 1)[1:] == [
        ("started", "on node n1"),
        ("requeued", "job-1.1 requeued by ines"),
        ("interrupted", "requeued by ines"),
        ("started", "on node n1"),
    ]


def test_a_requeue_of_a_held_job_frees_its_nodes_and_a_gang_goes_whole():
    rig = Rig()
    rig.submit(gang=True, count=2)
    rig.settle()
    rig.control("hold", 1)
    rig.control("requeue", 1, 0)
    rig.wait(10)
    assert rig.running == []
    assert not rig.control("requeue", 1).changed
    rig.control("release", 1)
    rig.wait(1)
    assert rig.running == ["job-1.0.2", "job-1.1.2"]


def test_each_change_is_a_span_of_its_own_in_the_trace():
    rig = Rig()
    rig.submit(cpu=2)
    rig.submit()
    for action in ("hold", "release", "hold", "release"):
        rig.wait(1)
        rig.control(action, 2)
    rig.wait(1)
    rig.cancel(1)
    rig.wait(1)
    spans = [span_of("c", "shim", r, rig.now) for r in rig.spans if r.key == "job-2.0.1"]
    assert len({span.span_id for span in spans}) == len(spans)
    changes = [span.attributes["raykorn.change"] for span in spans if span.name == "change"]
    assert changes == ["held by ines", "released by ines"] * 2
    assert [span.end - span.start for span in spans if span.name == "held"] == [1, 1]
