"""A new policy needs its class, its line in the table and its property, and nothing else.

`Blackout` is the example that docs/contributing.md walks through.
"""

import pytest

from raykorn.actors.core.pending.obstacles.builder import obstacle
from raykorn.actors.core.policies.interface import Policy
from raykorn.actors.core.policies.table import POLICIES
from raykorn.actors.core.queries.demand import wanted
from raykorn.cluster.tools.whatif.run import Simulation
from raykorn.cluster.tools.whatif.workload import Job, Task, Workload
from raykorn.protocol import messages as m
from raykorn.protocol.queues import properties
from raykorn.protocol.queues.properties import PROPERTIES, Property, QueueProperties
from raykorn.protocol.units import parse_duration, show_duration
from raykorn.protocol.views import Estimate
from tests.actors.core import random_events
from tests.actors.core.harness import Harness, amounts, partition_config, queue

HOUR, DAY = 3600, 86400


class Blackout(Policy):
    """`raykorn.blackout: 2h`: the queue starts nothing in the first two hours of each UTC day."""

    def blocks(self, ask_class):
        leaf = ask_class.leaf
        if self.state.now % DAY >= leaf.properties.blackout:
            return None
        length = show_duration(leaf.properties.blackout)
        return obstacle("blackout", f"{leaf.title} starts nothing in the first {length} of a day")

    def next_wake(self):
        """When a blackout next begins or ends, in a queue where something waits."""
        now = self.state.now
        midnight = now - now % DAY
        lengths = {leaf.properties.blackout for leaf in self.backlog.waiting_leaves()} - {0}
        ends = (midnight + length for length in lengths)
        return min((end if end > now else midnight + DAY for end in ends), default=None)


class MaxRunning(Policy):
    """`raykorn.maxrunning: 2`: each job of the queue runs at most two tasks at once."""

    def class_key(self, app):
        return app if app.queue.properties.max_running else None

    def blocks(self, ask_class):
        app, most = ask_class.first().app, ask_class.leaf.properties.max_running
        if most and sum(request.node is not None for request in app.requests.values()) >= most:
            return obstacle("max-running", f"{app.id} already runs {most} tasks")
        return None


class WithNewProperties(QueueProperties, frozen=True):
    blackout: float = 0.0
    max_running: int = 0


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    """The edits that a real policy makes to properties.py, table.py and the simulator's list."""
    monkeypatch.setattr(properties, "QueueProperties", WithNewProperties)
    monkeypatch.setitem(PROPERTIES, "raykorn.blackout", Property("blackout", parse_duration))
    monkeypatch.setitem(PROPERTIES, "raykorn.maxrunning", Property("max_running", int))
    monkeypatch.setitem(random_events.RAYKORN_PROPERTIES, "raykorn.blackout", ["20s"])
    monkeypatch.setitem(random_events.RAYKORN_PROPERTIES, "raykorn.maxrunning", ["2"])
    POLICIES.extend([Blackout, MaxRunning])
    yield
    del POLICIES[-2:]


def with_blackout(more="", **others):
    """Job a is in a queue with a blackout of two hours, and job b in one with none."""
    core = Harness(f"[{queue(more=more, blackout='2h', **others)}, {queue('open')}]")
    core.node("n1", cpu=2)
    core.app("a", keep=True)
    core.app("b", "open", keep=True)
    return core


def test_a_blocked_ask_starts_when_the_policy_wakes_and_says_what_it_waited_for():
    core = with_blackout()
    core.ask("a-1", "b-1")
    core.wait(2 * HOUR - 1)
    assert (list(core.placed), core.partition.deadline()) == (["b-1"], 2 * HOUR)
    core.wait(1)
    grant = core.decided(m.Granted)[-1]
    assert grant.key == "a-1"
    assert grant.waited_for == "queue root.q starts nothing in the first 2h of a day"
    assert core.partition.deadline() is None


def test_why_and_the_estimate_know_of_the_policy():
    core = with_blackout()
    core.ask("a-1")
    assert core.why("a")[0].kind == "blackout"
    assert core.reason("a") == "queue root.q starts nothing in the first 2h of a day"
    assert core.estimate("a").start == 2 * HOUR


def test_an_estimate_ends_though_the_policy_wakes_for_ever():
    core = with_blackout()
    core.ask("b-1", cpu=2)
    core.ask("a-1")
    assert core.estimate("a") == Estimate(None, "it waits for tasks that have no time limit")


def test_a_simulation_waits_out_a_blackout_and_ends_though_the_policy_wakes_for_ever():
    late = 100 * DAY  # a long quiet time is no reason to give up on a job that is still to come
    jobs = [
        Job("too large", 0, "u", [Task(amounts(4), 5)], queue="root.q"),
        Job("fits", late, "u", [Task(amounts(1), 5)], queue="root.q"),
    ]
    workload = Workload([m.SetNode("n1", amounts(2), {})], jobs)
    result = Simulation(workload, partition_config(f"[{queue(blackout='2h')}]")).run(print)
    assert [outcome.starts for outcome in result.finished] == [{0: late + 2 * HOUR}]
    assert [cause.partition(" (")[0] for cause in result.skipped.elements()] == ["no way to start"]


@pytest.mark.parametrize("reservation", ["node", "backfill"])
def test_a_blocked_ask_reserves_nothing_and_is_not_shown_to_the_autoscaler(reservation):
    def waits_for_it():
        reserved = core.node_reservations or core.backfill_reservations
        return [bool(reserved), bool(wanted(core.partition))]

    core = with_blackout(reservation=reservation)
    core.ask("b-1", max_runtime=2 * DAY)
    core.ask("a-1", cpu=2)
    core.wait(HOUR)
    assert waits_for_it() == [False, False]
    core.wait(HOUR + 1)
    assert waits_for_it() == [True, True]
    core.ask("b-2", max_runtime=2 * DAY)
    assert list(core.placed) == ["b-1"]
    core.wait(DAY - 2 * HOUR)
    assert (waits_for_it(), list(core.placed)) == ([False, False], ["b-1", "b-2"])


def test_a_blocked_ask_evicts_nothing():
    core = with_blackout("resources: {guaranteed: {vcore: 2}}")
    core.ask("b-1", cpu=2)
    core.ask("a-1")
    core.wait(HOUR)
    assert core.evicted == []
    core.wait(HOUR + 1)
    assert core.evicted == ["b-1"]


def test_a_reload_lifts_the_block():
    core = with_blackout()
    core.ask("a-1")
    core.send(m.Reload(0, partition_config(f"[{queue()}, {queue('open')}]")))
    assert (list(core.placed), core.partition.deadline()) == (["a-1"], None)


def test_a_policy_can_block_one_job_of_a_queue_until_a_release():
    core = Harness(f"[{queue(maxrunning=2)}]")
    core.node("n1", cpu=9)
    core.app("a")
    core.app("b")
    core.ask("a-1", "a-2", "a-3", "a-4", "b-1")
    assert (list(core.placed), core.reason("a")) == (
        ["a-1", "a-2", "b-1"],
        "a already runs 2 tasks",
    )
    core.release("a-1")
    assert list(core.placed) == ["a-2", "a-3", "b-1"]


def test_invariants_and_progress_hold_beside_all_the_other_policies():
    for seed in range(10):
        print("seed", seed)
        driver = random_events.Driver(seed, with_policies=True)
        for _ in range(150):
            driver.event()
