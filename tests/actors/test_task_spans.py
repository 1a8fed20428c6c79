"""The spans that the state machines add to a task's trace."""

from raykorn.tracing.spans import span_of, trace_id
from tests.actors.rig import Rig

CALLER = f"00-{'a' * 32}-{'b' * 16}-01"
QUEUES = "[{name: q}, {name: owner, resources: {guaranteed: {vcore: 2}}}]"


def spans(rig, name):
    return [span_of("c", "any", record, rig.now) for record in rig.spans if record.name == name]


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
    assert victim.links == [(preemptor.trace_id, preemptor.parent_id)]
    assert preemptor.attributes["raykorn.linked_traces"] == trace_id("c", "job-1.0")
    assert spans(rig, "run")[0].error == "preempted by job-2.0"
    assert [root.links for root in spans(rig, "submit")] == [[], [("a" * 32, "b" * 16)]]


def test_a_new_shim_sends_again_the_parents_that_may_have_died_with_the_old():
    rig = Rig()
    rig.submit("sleep 1")
    rig.wait(100)
    rig.submit("sleep 1")
    rig.wait(2)
    before = spans(rig, "submit")[1:] + spans(rig, "run")[1:]
    rig.spans.clear()
    rig.restart("shim")
    assert spans(rig, "submit") + spans(rig, "run") == before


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
