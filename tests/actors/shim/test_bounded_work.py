"""No turn of the shim grows with all that it holds. These tests count work, and time nothing."""

import sys

from raykorn.actors.runtime import link
from raykorn.actors.shim.jobs import controller, recovery
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from tests.actors.rig import Rig


def lines_run_by(action):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    sys.settrace(count)
    try:
        action()
    finally:
        sys.settrace(None)
    return lines


def with_backlog(jobs, tasks, **keywords):
    rig = Rig(checked=False, **keywords)
    for _ in range(jobs):
        rig.submit(count=tasks)
    rig.settle()
    return rig


def test_recovery_yields_after_each_slice(monkeypatch):
    monkeypatch.setattr(recovery, "SLICE", 50)
    rig = with_backlog(jobs=3, tasks=400)
    rig.restart("shim")
    assert rig.recovery_slices >= 3 * 400 / 50
    rig.settle()
    assert rig.audit() == []


def test_a_snapshot_is_built_only_as_fast_as_the_core_takes_it_and_work_goes_on(monkeypatch):
    monkeypatch.setattr(link, "BATCH_SIZE", 10)
    rig = with_backlog(jobs=60, tasks=10)
    rig.held, rig.sent_messages = {("shim", "core")}, []
    rig.restart("core")
    rig.settle()
    assert 40 < len(rig.shim.state.unsent_jobs) < 60

    for job in (1, 59):  # one that has been sent, and one that has not
        rig.cancel(job)
    rig.cancel(60, 3)
    rig.submit("true", priority=1)
    rig.backend.crash("n1", rig.now)
    rig.boot("n1", 2)
    rig.settle()
    assert [rig.journal.job(job).state for job in (1, 59)] == ["cancelled"] * 2
    rig.held = set()
    rig.wait(5)
    assert (rig.journal.job(61).state, rig.audit()) == ("succeeded", [])
    assert rig.messages(m.Dropped) == []


def test_an_idle_nodes_loss_and_one_tasks_cancel_cost_the_same_whatever_waits():
    def cost(tasks):
        rig = with_backlog(jobs=1, tasks=tasks, nodes=[("n1", 2), ("idle", 0)])
        lose = lines_run_by(lambda: rig.shim.on_event(b.NodeDown("idle"), rig.now))
        return lose, lines_run_by(lambda: rig.shim.cancel(1, 5, "cancelled", rig.now))

    assert cost(10) == cost(1000)


def test_a_failure_reaches_its_dependents_over_several_turns_and_across_a_restart(monkeypatch):
    monkeypatch.setattr(controller, "JOBS_PER_TURN", 3)
    rig = Rig()
    rig.submit()
    rig.settle()
    for _ in range(10):
        rig.submit(after=["job-1"])
    rig.settle()
    rig.shim.cancel(1, None, "cancelled", rig.now)
    rig.shim.on_event(b.Exited("job-1.0.1", "n1", rig.now, rig.now, stopped=True), rig.now)
    rig.journal.commit(rig.epochs["shim"], rig.shim.turn(rig.now).changes)
    assert len(rig.journal.jobs(finished=False)) == 7
    rig.restart("shim")
    reasons = {job.reason for job in rig.journal.jobs(finished=True)[1:]}
    assert reasons == {"it was to run after job-1, which was cancelled"}
