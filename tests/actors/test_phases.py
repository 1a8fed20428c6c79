"""What the state machines give to traces."""

from raykorn.tracing.spans import span_of, trace_id
from tests.actors.rig import Rig

CALLER = f"00-{'a' * 32}-{'b' * 16}-01"
QUEUES = "[{name: q}, {name: owner, resources: {guaranteed: {vcore: 2}}}]"


def spans(rig, name):
    return [span_of("c", "any", phase, rig.now) for phase in rig.phases if phase.name == name]


def test_a_victim_and_its_asker_name_and_link_each_other():
    rig = Rig(QUEUES)
    rig.submit(cpu=2)
    rig.wait(1)
    rig.submit(queue="owner", caller=CALLER)
    rig.wait(35)
    (victim,), (asker,) = spans(rig, "preempted"), spans(rig, "preempt")
    assert (victim.attributes["raykorn.by"], asker.attributes["raykorn.victims"]) == (
        "job-2.0",
        "job-1.0",
    )
    assert victim.links == [(asker.trace_id, asker.parent_id)]
    assert asker.attributes["raykorn.linked_traces"] == trace_id("c", "job-1.0")
    assert spans(rig, "run")[0].error == "preempted by job-2.0"
    assert [root.links for root in spans(rig, "submit")] == [[], [("a" * 32, "b" * 16)]]


def test_a_new_shim_sends_again_the_parents_that_may_have_died_with_the_old():
    rig = Rig()
    rig.submit("sleep 1")
    rig.wait(100)
    rig.submit("sleep 1")
    rig.wait(2)
    before = spans(rig, "submit")[1:] + spans(rig, "run")[1:]
    rig.phases.clear()
    rig.restart("shim")
    assert spans(rig, "submit") + spans(rig, "run") == before
