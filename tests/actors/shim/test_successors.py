"""Short tasks are sent to their node ahead of time, and order, quotas and traces still hold."""

from collections import Counter
from random import Random

import pytest

from raykorn.actors.shim.jobs.configuration import ReloadRequest
from raykorn.actors.shim.jobs.slots import SAMPLE, STALLED_AFTER
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from tests.actors.core.harness import partition_config, queue
from tests.actors.rig import Rig

TASKS = 60
TO_THE_SHIM = {("backend", "shim"), ("core", "shim")}
TEAMS = """[{name: q}, {name: owner, properties: {preemption.delay: 1s},
            resources: {guaranteed: {vcore: 2}}}]"""


def with_successors(*arguments, **keywords):
    """A rig in which job-1's tasks of 0.1 s have proved short, and are halfway through a run."""
    rig = Rig(*arguments, **keywords)
    rig.submit("sleep 0.1", count=TASKS)
    while not queued(rig):
        rig.wait(0.1001)
        assert rig.shim.state.jobs, "it never got successors"
    rig.wait(0.05)
    return rig


def queued(rig):
    return [task for task in rig.journal.live_tasks() if task.stage == "queued"]


def starts(rig, job=1):
    return sum(key.startswith(f"job-{job}.") for key in rig.backend.starts)


def assert_each_ran_once(rig):
    rig.wait(10)
    tasks = rig.journal.tasks(1, range(TASKS))
    assert [(t.outcome, t.attempt, len(t.runs)) for t in tasks] == [("succeeded", 1, 1)] * TASKS


def test_a_slot_stays_busy_with_no_word_from_the_scheduler_and_keeps_to_its_quota():
    rig = with_successors("[{name: q, resources: {max: {vcore: 1}}}]")
    rig.backend.maxima["root.q"] = {"vcore": 1000}
    before, waiting = starts(rig), len(queued(rig))
    rig.held = TO_THE_SHIM
    rig.wait(1)
    assert starts(rig) == before + waiting > before + 1
    rig.held = set()
    assert_each_ran_once(rig)
    rig.assert_nothing_is_left()


def test_tasks_start_in_the_order_of_their_indexes_even_across_a_recall():
    rig = with_successors(nodes=[("n1", 1)])
    rig.shim.reload(ReloadRequest("apply", partition_config("[{name: q}]"), ""))
    rig.turn("shim")
    assert_each_ran_once(rig)
    times = [task.started for task in rig.journal.tasks(1, range(TASKS))]
    assert (times, len(rig.messages(m.GiveBack)) > 1) == (sorted(times), True)


@pytest.mark.parametrize(
    ("command", "fields"),
    [("sleep 0.6", {}), ("true", {"gang": True, "count": 2}), ("true", {"bundles": 1})],
    ids=["long", "gang", "Ray program"],
)
def test_other_tasks_get_no_successors(command, fields):
    rig = Rig()
    rig.submit(command, **{"count": 3 * SAMPLE} | fields)
    rig.wait(20)
    assert (rig.journal.job(1).state, rig.messages(m.Successors)) == ("succeeded", [])


@pytest.mark.parametrize(
    ("queues", "rival"),
    [
        ("[{name: q}]", {"priority": 1}),
        ("[{name: q}, {name: other}]", {"queue": "other"}),
        ("[{name: q, properties: {application.sort.policy: fair}}]", {}),
        (f"[{queue(reservation='backfill', order='smallest-first')}]", {"cpu": 2, "time_limit": 5}),
    ],
    ids=["priority", "queue", "fair", "backfill"],
)
def test_whatever_policy_prefers_waits_only_for_the_tasks_that_run(queues, rival):
    rig = with_successors(queues)
    rig.submit("sleep 1", **rival)
    rig.settle()
    before = starts(rig)
    while not starts(rig, job=2):
        rig.wait(0.01)
    assert starts(rig) - before <= 1, "more than the other slot's next task went first"
    assert_each_ran_once(rig)


def test_a_later_job_of_a_fifo_queue_takes_nothing_back():
    rig = with_successors()
    rig.submit("true")
    rig.wait(1)
    assert (rig.commands_of(b.Recall), starts(rig, job=2)) == ([], 0)


def test_a_node_reservation_is_not_starved_by_successors():
    rig = with_successors(nodes=[("n1", 1)], checked=False)
    rig.boot("n2", 2)
    rig.submit("sleep 0.13", count=200)
    rig.wait(1.05)
    rig.submit("true", cpu=2, priority=1)
    rig.wait(3)
    assert rig.journal.job(3).state == "succeeded"


def test_after_a_drain_nothing_more_starts_there():
    rig = with_successors()
    rig.drain("n1")
    rig.turn("shim")
    rig.settle()
    before = starts(rig)
    rig.wait(5)
    assert (starts(rig), queued(rig)) == (before, [])
    rig.boot("n2", 2)
    assert_each_ran_once(rig)


def test_a_cancel_starts_none_of_those_that_were_queued():
    rig = with_successors()
    before = starts(rig)
    rig.cancel(1)
    rig.assert_nothing_is_left()
    assert (starts(rig), rig.journal.job(1).state) == (before, "cancelled")


def test_a_queued_task_can_be_cancelled_alone():
    rig = with_successors()
    task = queued(rig)[1]
    rig.cancel(1, task.index)
    rig.assert_nothing_is_left()
    assert rig.journal.job(1).results == {"cancelled": 1, "succeeded": TASKS - 1}
    assert task.key not in rig.backend.starts


def test_successors_do_not_wait_behind_a_task_that_turns_out_long():
    rig = with_successors()
    long = rig.running[0]
    rig.backend.timers.set(rig.backend.nodes["n1"].processes[long], rig.now + 999)
    rig.wait(STALLED_AFTER + TASKS * 0.1)
    assert list(rig.shim.state.attempts) == [long]


def test_an_eviction_stops_the_successor_that_has_started_meanwhile():
    rig = with_successors(TEAMS, nodes=[("n1", 1)])
    rig.held = {("backend", "shim")}
    rig.shim.attempts.slots.close = lambda slot: None  # as if its recall were still on the way
    rig.submit("true", queue="owner")
    rig.wait(0.1)
    (successor,) = rig.running
    rig.backend.timers.set(rig.backend.nodes["n1"].processes[successor], rig.now + 999)
    del rig.shim.attempts.slots.close
    rig.wait(1.5)
    (eviction,) = rig.messages(m.Evict)
    assert eviction.key != successor
    rig.held = set()
    rig.wait(10)
    assert [job.state for job in rig.journal.jobs(finished=True)] == ["succeeded"] * 2
    assert Counter(task.attempt for task in rig.journal.tasks(1, range(TASKS))) == {
        1: TASKS - 1,
        2: 1,
    }


@pytest.mark.parametrize("outage", [0, 0.25, 5])
@pytest.mark.parametrize("actor", ["shim", "core"])
def test_a_restart_neither_repeats_nor_loses_a_successor(actor, outage):
    rig = with_successors("[{name: q, resources: {max: {vcore: 2}}}]", [("n1", 4)])
    rig.backend.maxima["root.q"] = {"vcore": 2000}
    rig.kill(actor)
    rig.wait(outage)
    rig.restart(actor)
    named = len(rig.messages(m.Successors))
    assert_each_ran_once(rig)
    assert len(rig.messages(m.Successors)) > named, "it never got successors again"
    rig.assert_nothing_is_left()


def test_a_lower_priority_gets_no_cpu_while_many_short_tasks_are_still_queued_on_nodes():
    cpus, count, random = 16, 1200, Random(1)
    rig = Rig(nodes=[("n1", 8), ("n2", 8)], checked=False)
    spawn = rig.backend.spawn

    def spawn_for_a_random_time(node, start, now):
        spawn(node, start, now)
        if start.key.startswith("job-1."):
            rig.backend.timers.set(node.processes[start.key], now + random.uniform(0.01, 0.05))

    rig.backend.spawn = spawn_for_a_random_time
    rig.submit(count=count, priority=10)
    rig.submit(count=cpus)
    rig.held = {*TO_THE_SHIM, ("shim", "core")}  # so that each hop takes 4 ms
    while not any(grant.key.startswith("job-2.") for grant in rig.messages(m.Granted)):
        rig.wait(0.004)
        for channel, length in [(one, len(rig.channels[one])) for one in sorted(rig.held)]:
            for _ in range(length):
                rig.step(channel)
    assert sum(bool(start.slot) for start in rig.commands_of(b.Start)) > count / 2
    ended = sum(rig.shim.state.jobs[1].results.values())
    assert count - ended <= 2 * cpus


def test_a_successors_trace_has_each_span_once_and_in_order():
    rig = with_successors()
    assert_each_ran_once(rig)
    successors = [start.key for start in rig.commands_of(b.Start) if start.slot]
    assert len(successors) > TASKS / 2
    for key in successors:
        spans = {span.name: span for span in rig.spans if span.key == key}
        names = sorted(span.name for span in rig.spans if span.key == key)
        hops = ["dispatch ask", "dispatch release"]
        assert names == ["allocate", "attempt", *hops, "release", "run", "start", "submit", "wait"]
        assert spans["allocate"].attributes["successor"]
        assert spans["allocate"].start <= spans["wait"].end == spans["start"].start
        assert spans["start"].end == spans["run"].start <= spans["release"].start
