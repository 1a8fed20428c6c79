"""The spans that the state machines add to a task's trace."""

import pytest
from msgspec.structs import replace

from raykorn.actors.shim import job_spans, restart_spans, task_spans
from raykorn.actors.store.records import Changes
from raykorn.protocol import backend as b
from raykorn.protocol.actor_calls import Restart
from raykorn.protocol.controls import Control, Target
from raykorn.tracing.spans import SUBMIT, depth_first, orphans, span_id, span_of, trace_id
from raykorn.tracing.store import SpanStore
from tests.actors.rig import Rig

CALLER = f"00-{'a' * 32}-{'b' * 16}-01"
QUEUES = "[{name: q}, {name: owner, resources: {guaranteed: {vcore: 2}}}]"


def spans(rig, name):
    return [span_of("c", "any", record, rig.now) for record in rig.spans if record.name == name]


def trace(rig, subject):
    found = (
        span_of("c", actor, record, rig.now)
        for actor, records in rig.spans_by_actor.items()
        for record in records
    )
    return [span for span in found if span.trace_id == trace_id("c", subject)]


def paths(rig, subject):
    """The names from the root down to each span that has no child."""
    found, above, spans = [], [], trace(rig, subject)
    assert orphans(spans) == []
    assert len({span.span_id for span in spans}) == len(spans)
    for depth, span in depth_first(spans):
        above[depth:] = [span.name]
        if all(other.parent_id != span.span_id for other in spans):
            found.append(" > ".join(above))
    return sorted(found)


ASKED = "submit > attempt > wait > dispatch ask"
GRANTED = f"{ASKED} > allocate > dispatch allocation > receive allocation"
PLACED = "submit > attempt > dispatch placeholder"
HANDED_OVER = f"{PLACED} > placeholder > dispatch hand-over > receive hand-over"
STARTED = "submit > attempt > start"
RELEASED = "submit > attempt > run > dispatch release > release"


def test_each_hop_of_a_gang_is_under_the_span_that_caused_it():
    rig = Rig()
    rig.submit("sleep 1", count=2, gang=True)
    rig.wait(2)
    assert paths(rig, "job-1.1") == sorted([GRANTED, HANDED_OVER, STARTED, RELEASED])
    by_id = {span.span_id: span for span in trace(rig, "job-1.1")}
    calls = {(by_id[one.parent_id].service, one.service) for one in by_id.values() if one.parent_id}
    others = [f"raykorn-{name}" for name in ("shim", "core", "placeholder-manager")]
    assert {call for call in calls if call[0] != call[1]} == {
        *((other, "raykorn-dispatcher") for other in others),
        *(("raykorn-dispatcher", other) for other in others),
    }


def test_each_attempt_has_one_span_that_covers_its_phases():
    rig = Rig()
    rig.submit("false", retries=1)
    rig.wait(5)
    whole = trace(rig, "job-1.0")
    first, second = attempts = spans(rig, "attempt")
    assert (first.end, first.error) == (second.start, "exit status 1")
    for number, attempt in enumerate(attempts, 1):
        phases = [span for span in whole if span.parent_id == attempt.span_id]
        assert {"wait", "start", "run"} <= {phase.name for phase in phases}
        assert {span.attributes["raykorn.attempt"] for span in (attempt, *phases)} == {number}
        assert all(attempt.start <= phase.start <= phase.end <= attempt.end for phase in phases)


@pytest.mark.parametrize("actor", ["core", "shim"])
def test_a_grant_after_a_restart_is_under_the_ask_that_the_snapshot_brought(actor):
    rig = Rig()
    rig.submit("sleep 5", cpu=2)
    rig.submit("sleep 1", cpu=2)
    rig.wait(1)
    rig.restart(actor)
    rig.wait(10)
    assert paths(rig, "job-2.0") == sorted([ASKED, GRANTED, STARTED, RELEASED])


def test_beyond_a_snapshots_bound_a_grant_is_under_its_attempt(monkeypatch):
    monkeypatch.setattr(task_spans, "MAX_SNAPSHOT_HOPS", 2)
    rig = Rig()
    rig.submit("sleep 5", cpu=2, count=3)
    rig.wait(1)
    rig.restart("core")
    rig.wait(20)
    assert GRANTED in paths(rig, "job-1.1")
    assert GRANTED.replace(ASKED, "submit > attempt") in paths(rig, "job-1.2")


def test_a_new_placeholder_manager_continues_a_gangs_trace():
    rig = Rig()
    rig.held.add(("backend", "placeholder-manager"))
    rig.submit("sleep 1", count=2, gang=True)
    rig.settle()
    rig.restart("placeholder-manager")
    rig.held.clear()
    rig.wait(10)
    assert paths(rig, "job-1.0") == sorted([GRANTED, PLACED, HANDED_OVER, STARTED, RELEASED])


def test_each_wait_of_a_job_that_was_held_has_its_own_ask():
    rig = Rig()
    rig.submit("sleep 5", cpu=2)
    rig.submit("sleep 1", cpu=2)
    for action in ("hold", "release"):
        rig.wait(1)
        rig.control(action, 2)
    rig.wait(10)
    others = ["submit > change", "submit > change", "submit > attempt > held"]
    assert paths(rig, "job-2.0") == sorted([ASKED, GRANTED, STARTED, RELEASED, *others])


def test_a_ray_programs_bundles_are_granted_under_its_one_ask():
    rig = Rig()
    rig.submit("sleep 1", bundles=2)
    rig.wait(5)
    others = [f"{ASKED} > allocate", "submit > attempt > reserve"]
    assert paths(rig, "job-1.0") == sorted([GRANTED, STARTED, RELEASED, *others])


def test_a_job_that_is_refused_has_a_root_that_says_why():
    rig = Rig()
    rig.submit(queue="missing")
    rig.settle()
    root, *_ = (span for _, span in depth_first(trace(rig, "job-1.0")))
    assert (root.name, "missing" in root.error) == ("submit", True)
    assert ASKED in paths(rig, "job-1.0")


def test_a_jobs_trace_links_to_its_first_tasks_and_to_later_ones_that_fail(monkeypatch):
    monkeypatch.setattr(job_spans, "MAX_TASKS", 2)
    rig = Rig(nodes=[("n1", 4)])
    rig.submit("sleep 5", count=4)
    rig.wait(1)
    (root,) = trace(rig, "job-1")
    roots = [span.span_id for span in spans(rig, "submit")]
    assert root.links == [(trace_id("c", f"job-1.{n}"), id) for n, id in enumerate(roots)]
    assert {span.attributes["raykorn.job_trace"] for span in spans(rig, "submit")} == {
        root.trace_id
    }
    rig.shim.on_event(b.Exited("job-1.3.1", "n1", rig.now, code=7), rig.now)
    rig.wait(10)
    assert paths(rig, "job-1") == ["submit job > job", *["submit job > task"] * 3]
    linked = {span.attributes["raykorn.task"]: span.links for span in spans(rig, "task")}
    assert linked == {f"job-1.{n}": [root.links[n]] for n in (0, 1, 3)}
    assert [span.error for span in spans(rig, "job")] == ["job-1.3: exit status 7"]


def test_a_restart_is_in_the_traces_of_what_lived_through_it_and_no_others():
    rig = Rig(nodes=[("n1", 3)])
    for command in ("sleep 1", "sleep 3", "sleep 100"):  # before it, during it, and after it
        rig.submit(command)
    rig.submit(cpu=3)
    rig.settle()
    rig.submit(after=["job-3"])
    rig.wait(2)
    restart = Restart("core", 1, rig.now, "its process died", 3, rig.now + 2)
    rig.wait(3)
    rig.submit()
    rig.settle()
    rig.record("shim", restart_spans.spans_of(rig.journal, restart))
    shown = spans(rig, "restart core")
    subjects = [one.attributes.get("raykorn.task", one.attributes["raykorn.job"]) for one in shown]
    assert sorted(subjects) == [f"job-{n}{task}" for n in (2, 3, 4, 5) for task in ("", ".0")]
    stop, start = (
        (trace_id("c", f"core/{what}"), span_id("c", f"core/{what}.1", SUBMIT))
        for what in ("1/stop", "3/start")
    )
    assert {(*one.links, one.end - one.start) for one in shown} == {(stop, start, 2)}
    assert "submit > attempt > restart core" in paths(rig, "job-2.0")
    assert paths(rig, "job-5.0") == ["submit > restart core"]


def test_a_hold_and_a_limit_on_running_tasks_each_have_a_span_with_their_own_reason():
    rig = Rig()
    rig.submit("sleep 3", count=2, hold=True, max_running=1)
    rig.wait(2)
    rig.control("release", 1)
    rig.wait(10)
    held = [span for span in trace(rig, "job-1.1") if span.name == "held"]
    assert [(span.end - span.start, span.attributes["raykorn.waited_for"]) for span in held] == [
        (2, "its job was held"),
        (3, "at most 1 of its job's tasks may run at once"),
    ]


@pytest.mark.parametrize("restarts", [False, True])
def test_an_eviction_is_under_the_hop_that_told_this_core_of_its_victim(restarts):
    rig = Rig(QUEUES)
    rig.submit(cpu=2)
    rig.wait(1)
    if restarts:
        rig.restart("core")
    rig.submit(queue="owner")
    rig.wait(35)
    rig.cancel(1)
    rig.settle()
    hop = "submit > attempt > dispatch ask" if restarts else ASKED
    assert f"{hop} > preempted" in paths(rig, "job-1.0")


def test_a_submission_that_died_with_the_shim_gets_the_parents_of_its_ask(tmp_path, monkeypatch):
    rig = Rig()
    for queue in ("q", "missing"):
        rig.submit(queue=queue)
        rig.settle()
    rig.held.add(("core", "shim"))
    rig.submit()
    rig.wait(1)
    restart = Restart("shim", 1, rig.now - 2, "its supervisor died", 2)  # the time is too early
    assert orphans(trace(rig, "job-3.0"))
    for actor, records in rig.spans_by_actor.items():
        store = SpanStore(tmp_path, "c", actor)
        store.write_records([replace(one, end=one.end or one.start) for one in records])
        store.close()
    monkeypatch.setattr(rig.journal, "cluster", lambda: "c")
    mended = list(restart_spans.of_unanswered(rig.journal, tmp_path, restart))
    assert {record.key for record in mended} == {"job-3.0.1"}
    rig.record("shim", mended)
    assert paths(rig, "job-3.0") == [f"{ASKED} > allocate > dispatch allocation"]


def test_an_attempt_whose_commit_fails_leaves_no_span_without_a_parent():
    rig = Rig()
    rig.submit()
    rig.wait(1)
    rig.shim.attempts.lose(rig.shim.state.attempts["job-1.0.1"], "it was lost")
    rig.shim.control(Control("request", "hold", "ines", [Target(1, None)]), rig.now)
    effects = rig.shim.turn(rig.now)
    assert [(span.key, span.name) for span in effects.late_spans] == [("job-1.0.2", "wait")]
    rig.record("shim", effects.spans)  # and then the commit fails
    assert orphans(trace(rig, "job-1.0")) == []


def test_a_job_of_an_earlier_release_gets_the_root_that_it_lacks():
    rig = Rig()
    rig.submit("sleep 5")
    rig.wait(1)
    job = rig.job(1)
    job.has_trace = False
    rig.journal.commit(rig.epochs["shim"], Changes([job]))
    rig.spans_by_actor.clear()
    rig.restart("shim")
    rig.wait(10)
    assert paths(rig, "job-1") == ["submit job > job", "submit job > task"]


def test_a_victim_and_its_preemptor_name_and_link_each_other():
    rig = Rig(QUEUES)
    rig.submit(cpu=2)
    rig.wait(1)
    rig.submit(queue="owner", caller=CALLER)
    rig.wait(35)
    (victim,), (preemptor,) = spans(rig, "preempted"), spans(rig, "preempt")
    assert (victim.attributes["raykorn.by"], preemptor.attributes["raykorn.victims"]) == (
        "job-2.0",
        "job-1.0",
    )
    assert victim.links == [(preemptor.trace_id, spans(rig, "submit")[1].span_id)]
    assert preemptor.attributes["raykorn.linked_traces"] == trace_id("c", "job-1.0")
    assert spans(rig, "run")[0].error == "preempted by job-2.0"
    assert [root.links for root in spans(rig, "submit")] == [[], [("a" * 32, "b" * 16)]]


def test_a_new_shim_sends_again_the_parents_that_may_have_been_lost_with_a_machine():
    rig = Rig()
    rig.submit("sleep 1")
    rig.wait(100)
    rig.submit("sleep 1")
    rig.wait(2)
    parents = ("submit job", "submit", "attempt", "run")
    before = [span for name in parents for span in spans(rig, name)[1:]]
    rig.spans.clear()
    rig.restart("shim")
    assert rig.spans == []
    rig.restart("shim", spans_were_lost=True)
    assert [span for name in parents for span in spans(rig, name)] == before


def test_a_dependency_is_a_span_whether_it_is_met_or_not():
    rig = Rig()
    for command, after in (("sleep 5", []), ("sleep 9", ["job-1"]), ("true", ["job-2"])):
        rig.submit(command, after=after)
        rig.settle()
    rig.wait(6)
    rig.cancel(2)
    rig.wait(1)
    met, unmet = spans(rig, "dependency")
    assert (round(met.end - met.start), met.error) == (5, "")
    assert met.attributes["raykorn.waited_for"] == "job-1 had to succeed first"
    assert unmet.error == "it was to run after job-2, which was cancelled"
    assert unmet.parent_id == spans(rig, "submit")[-1].span_id


def test_a_back_off_fills_the_gap_between_attempts_across_a_restart():
    rig = Rig()
    rig.submit("false", retries=2)
    rig.wait(0.5)
    rig.restart("shim")
    rig.wait(1)
    rig.cancel(1)
    whole, cut_short = spans(rig, "back-off")
    assert (whole.start, whole.end) == (spans(rig, "run")[0].end, spans(rig, "wait")[1].start)
    assert whole.attributes["raykorn.waited_for"] == "attempt 1 ended: exit status 1"
    assert (cut_short.end, cut_short.error) == (rig.now, "cancelled")
