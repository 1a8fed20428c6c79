"""The work for one event does not grow with the backlog. Work is counted in lines of Python."""

import asyncio
import sys
from contextlib import closing, contextmanager
from functools import cache, partial
from itertools import count

import pytest

from benchmarks.growth import HARDER, WORKLOADS, Cluster
from raykorn.actors.core import actor
from raykorn.actors.core.pending import sweep
from raykorn.actors.core.policies import packing
from raykorn.actors.core.queries import demand, views
from raykorn.actors.core.queries.why import Explainer
from raykorn.actors.core.scheduling import granting, reasons
from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, amounts, queue

FEW, MANY = 250, 2000


@contextmanager
def counting():
    """Yields a function that returns how many lines have been run."""
    events = count()

    def trace(*_):
        next(events)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lambda: next(events)
    finally:
        sys.settrace(before)


def lines(action):
    with counting() as so_far:
        action()
        return so_far()


def waiting(workload, jobs, wide=False):
    cluster = Cluster((WORKLOADS | HARDER)[workload], wide, meter=float)
    cluster.submit(jobs)
    return cluster


@cache
def lines_per_grant(workload, wide, jobs):
    cluster = waiting(workload, jobs, wide)
    with counting() as cluster.meter:
        return cluster.steady(seconds=40), cluster.burst()


def long(*workloads):
    return [pytest.param(workload, marks=pytest.mark.long) for workload in workloads]


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(
    "workload", ["all", *long("limit", "memory", "priority", "user", "queue", "quota")]
)
def test_a_grant_costs_little_more_for_many_unlike_jobs_than_for_a_few_like_ones(workload, wide):
    like, few, many = (
        lines_per_grant(*case)
        for case in (("like", wide, FEW), (workload, wide, FEW), (workload, wide, MANY))
    )
    for phase in range(2):
        assert many[phase] < 1.5 * few[phase]
        assert many[phase] < 3 * like[phase] or workload in HARDER


def test_backfilling_among_jobs_of_all_sizes_does_not_look_at_each():
    few, many = (lines_per_grant("size", True, jobs) for jobs in (FEW, MANY))
    assert max(many[phase] / few[phase] for phase in range(2)) < 2


def test_a_node_that_comes_or_goes_ranks_no_waiting_job_again():
    def come_and_go(cluster):
        cluster.send([m.SetNode("small", amounts(0.5), {})])
        cluster.send([m.RemoveNode("small")])

    few, many = (waiting("all", jobs) for jobs in (FEW, MANY))
    assert lines(lambda: come_and_go(many)) < 1.5 * lines(lambda: come_and_go(few))


def one_job(asks, running=0):
    """Nodes of 8 CPUs are full of tasks that end one after another, and so many asks wait."""
    core = Harness(f"[{queue(reservation='backfill', preemption_priority='enabled')}]")
    core.app("a")
    core.send(*(m.SetNode(f"n{n}", amounts(8), {}) for n in range(running // 8)))
    keys = range(running + asks)
    core.send(*(m.Ask(f"a-{n}", "a", amounts(1), max_runtime=1000 + min(n, running)) for n in keys))
    return core


@pytest.mark.parametrize(
    "action",
    [
        lambda core: views.queue_views(core.state),
        lambda core: demand.wanted(core.partition),
        lambda core: core.why("a"),
        lambda core: core.partition.handle(m.Reload(0, core.state.config), core.now),
    ],
    ids=["queues", "demand", "why", "reload"],
)
def test_a_query_or_a_reload_looks_at_no_single_ask(action):
    few, many = one_job(10), one_job(1000)
    action(few)  # this fills the caches of Python itself
    assert lines(lambda: action(many)) < 1.5 * lines(lambda: action(few))


def test_a_new_reservation_does_not_look_at_all_that_runs():
    def turn_over(core, numbers):
        for number in numbers:
            core.now += 1
            core.partition.handle(m.Release(f"a-{number}"), core.now)
            while core.partition.deadline() == core.now:
                core.partition.schedule(core.now)
            assert core.backfill_reservations.first.created_at == core.now

    few, many = one_job(20, running=400), one_job(20, running=3200)
    for core in (few, many):
        turn_over(core, range(2))
    assert lines(lambda: turn_over(many, range(2, 12))) < 1.5 * lines(
        lambda: turn_over(few, range(2, 12))
    )


def test_a_page_of_reasons_describes_only_so_many_nodes(monkeypatch):
    monkeypatch.setattr(reasons, "MAX_NODE_CHECKS", 8)
    cluster = waiting("memory", FEW)
    partition = cluster.core.partition
    explainer, apps = Explainer(partition), list(partition.state.apps.values())[-3:]
    assert [explainer.reason(app, with_place=False) for app in apps] == [
        *["4 nodes have less than 1 CPU free"] * 2,
        "no node that it may use has enough free",
    ]


def test_the_slices_of_a_long_listing_share_one_walk_of_the_backlog(monkeypatch):
    monkeypatch.setattr(actor, "LONG_QUERY", 0)
    monkeypatch.setattr(actor, "QUERY_REST", 1e6)
    cluster = waiting("all", MANY)
    core = object.__new__(actor.CoreActor)
    core._partition, core._order = lambda: cluster.core.partition, None
    first, second = ([id] for id in list(cluster.core.partition.state.apps)[-2:])
    with closing(asyncio.new_event_loop()) as loop:
        walking = lines(lambda: loop.run_until_complete(core.reasons(first, with_place=True)))
        cluster.steady(3)
        again = lines(lambda: loop.run_until_complete(core.reasons(second, with_place=True)))
        assert again < walking / 20


def test_a_review_in_slices_reaches_the_last_ask_and_then_rests(monkeypatch):
    monkeypatch.setattr(sweep, "WORK_PER_SHARE", 5 * sweep.WORK_PER_CLASS)
    core = Harness(f"[{queue(preemption_priority='enabled', reservation='backfill')}]")
    core.node("n1", cpu=1)
    for app in "abc":
        core.app(app)
    core.ask("a-1")
    core.send(*(m.Ask(f"b-{n}", "b", amounts(2 + n), priority=9) for n in range(40)))
    core.ask("c-1", priority=1)
    core.wait(1.5)
    assert core.evicted == []
    core.wait(60)
    assert core.evicted == ["a-1"]
    assert core.partition.deadline() is None


def test_constant_releases_do_not_starve_an_ask_behind_many_that_fail(monkeypatch):
    monkeypatch.setattr(granting, "STEPS_PER_PASS", 4)
    core = Harness()
    for rack in "xy":
        core.node(rack, {"rack": rack}, cpu=4, memory=100)
    for app in "abc":
        core.app(app)
    core.ask(*(f"c-{n}" for n in range(8)), cpu=0.01)
    for n in range(20):  # each would fit, if it could use both racks
        members = [m.Ask(f"a-{n}-{i}", "a", amounts(3, memory=1 + n)) for i in range(2)]
        core.send(m.AskGang(members, "rack", True))
    core.partition.handle(m.Ask("b-1", "b", amounts(1)), core.now)
    for n in range(8):
        core.partition.handle(m.Release(f"c-{n}"), core.now)
        core.partition.schedule(core.now)
    assert "b-1" in core.placed


def test_gpu_packing_does_not_score_every_node_for_each_new_size(monkeypatch):
    monkeypatch.setattr(packing, "MAX_RANKINGS", 4)

    def grant(core, numbers):
        for n in numbers:
            ask = m.Ask(f"a-{n}", "a", amounts(1, 0.5, memory=2**20 + n))
            core.partition.handle(ask, core.now)
            assert any(isinstance(one, m.Granted) for one in core.partition.schedule(core.now))

    costs = []
    for nodes in (20, 200):
        core = Harness(f"[{queue(packing='gpu')}]")
        core.send(*(m.SetNode(f"n{n}", amounts(8, 4, memory=2**30), {}) for n in range(nodes)))
        core.app("a")
        grant(core, range(17))
        costs.append(lines(partial(grant, core, range(17, 30))))
    assert costs[1] < 1.5 * costs[0]


def test_a_long_backlog_that_is_explained_in_parts_is_walked_once(monkeypatch):
    monkeypatch.setattr(demand, "LONG_WALK", 100)
    core = Harness("[{name: q, resources: {max: {vcore: 500}}}]")
    core.app("a")
    core.ask(*(f"a-{n}" for n in range(600)))
    core.wait(1)
    core.state.now = core.now
    explanations, answers = demand.Explanations(core.partition), []
    first = lines(lambda: answers.extend(explanations.of(["a-499"])))
    second = lines(lambda: answers.extend(explanations.of(["a-500"])))
    assert [answer.over_quota for answer in answers] == [False, True]
    assert second < first / 2
