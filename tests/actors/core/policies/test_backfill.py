"""Backfill, smallest-first, and the estimates that rest on time limits."""

from heapq import heappop, heappush
from math import inf
from random import Random

import pytest

from raykorn.actors.core.policies.backfill.reservation import BackfillReservation
from raykorn.actors.core.queries import estimates
from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, amounts, queue, seed_batches


def backfilling(cpu=4, more="", **properties):
    core = Harness(f"[{queue(more=more, **{'reservation': 'backfill'} | properties)}]")
    core.node("n1", cpu=cpu)
    for app in "abcde":
        core.app(app)
    return core


def delays(seed):
    """How late each holder started, against the first time that it was promised."""
    random = Random(seed)
    capped = "resources: {max: {vcore: 6}}, maxapplications: 4"
    properties = {"reservation": "backfill", "packing": random.choice(["gpu", "default"])}
    core = Harness(f"[{queue('p', capped, **properties)}, {queue('q', **properties)}, {{name: r}}]")
    for name in "123":
        core.node(
            name,
            {"rack": random.choice("xy")},
            cpu=random.choice([3, 4]),
            gpu=random.choice([0, 2]),
        )
    events, runs, promised, late = [], {}, {}, []
    for job in range(40):
        heappush(events, (random.randrange(200), f"j{job}"))
    while events:
        when, name = heappop(events)
        core.wait(when - core.now)
        if name in runs:
            app = core.state.requests[name].app
            core.send(m.Release(name) if len(app.requests) > 1 else m.RemoveApp(app.id))
        else:
            size = amounts(random.choice([0.5, 1, 1, 2, 3]), random.choice([0, 0, 0, 0.5, 1]))
            max_runtime, members = random.randint(5, 60), random.choice([1, 1, 1, 2, 3])
            asks = [
                m.Ask(f"{name}.{n}", name, size, max_runtime=max_runtime) for n in range(members)
            ]
            runs |= {
                ask.key: random.choice([max_runtime, random.randint(1, max_runtime)])
                for ask in asks
            }
            # Node reservations are another policy's promise, and only single asks make them.
            core.app(name, random.choice("pq" if members == 1 else "pqr"))
            core.send(
                m.AskGang(asks, random.choice(["", "rack"]), True) if members > 1 else asks[0]
            )
        core.wait(0.5)
        for decision in core.decisions:
            for grant in decision.members if isinstance(decision, m.GangGranted) else [decision]:
                if isinstance(grant, m.Granted):
                    since = core.state.requests[grant.key].since
                    heappush(events, (max(since + runs[grant.key], core.now), grant.key))
                    late += [since - promised[grant.key]] if grant.key in promised else []
        core.decisions.clear()
        if reservation := core.backfill_reservations.planned:
            promised.setdefault(reservation.holder.key, reservation.plan.start)
        core.now = when if not events else min(core.now, events[0][0])
    assert len(late) == len(promised)
    return late


@pytest.mark.parametrize("seeds", seed_batches(200, 25))
def test_with_honest_time_limits_backfill_never_delays_the_holder(seeds):
    found = {seed: delays(seed) for seed in seeds}
    assert {seed: max(late) for seed, late in found.items() if max(late, default=0) > 0} == {}
    assert sum(map(len, found.values())) > 200


@pytest.mark.parametrize(("guard", "lax"), [("allows_on", True), ("forbids", False)])
def test_that_property_fails_without_each_guard(monkeypatch, guard, lax):
    monkeypatch.setattr(BackfillReservation, guard, lambda *_: lax)
    assert any(late > 0 for seed in range(200) for late in delays(seed))


def test_only_what_ends_in_time_or_fits_beside_it_passes():
    core = backfilling(cpu=8)
    core.ask("a-1", cpu=4, max_runtime=100)
    core.ask("b-1", cpu=7, max_runtime=50)
    core.ask("c-1", cpu=2, max_runtime=101)
    core.ask("d-1", cpu=2, max_runtime=100)
    core.ask("e-1", "e-2")
    assert list(core.placed) == ["a-1", "d-1", "e-1"]
    assert core.estimate("b") == estimates.Estimate(100, booked=True)
    assert [core.estimate(app).start for app in "ce"] == [150, 150]
    reason = core.reason("e")
    assert reason.startswith("capacity for 7 CPU is reserved for b, and this has no time limit")


def test_under_strict_nothing_passes_but_a_higher_priority():
    core = backfilling(reservation="strict")
    core.ask("a-1", cpu=2, max_runtime=100)
    core.ask("b-1", cpu=4)
    core.ask("c-1", max_runtime=1)
    core.ask("d-1", priority=1)
    assert list(core.placed) == ["a-1", "d-1"]


def test_three_holders_do_not_wait_for_each_other_in_a_circle():
    """`b` is older than `c`, which is older than `d`, which outranks only `b`."""
    fenced = "{raykorn.reservation: backfill, priority.policy: fence}"
    core = Harness(f"[{{name: p, properties: {fenced}}}, {{name: q, properties: {fenced}}}]")
    core.node("n1", cpu=4, gpu=1, memory=8)
    for app, leaf in zip("abcd", "ppqp", strict=True):
        core.app(app, leaf)
    core.ask("a-1", cpu=4)
    for ask in (
        m.Ask("b-1", "b", amounts(4)),
        m.Ask("c-1", "c", amounts(4, gpu=1)),
        m.Ask("d-1", "d", amounts(4, memory=1), priority=1),
    ):
        core.send(ask)
        core.wait(1)
    assert len(list(core.backfill_reservations)) == 3
    started = []
    for _ in range(3):
        core.release(*core.placed)
        core.wait(1)
        started += core.placed
    assert sorted(started) == ["b-1", "c-1", "d-1"]
    assert started.index("d-1") < started.index("b-1")


def stuck(seed):
    """What still waits when nothing runs, of jobs with no time limit that could all fit.

    Few shapes put several holders in one class, and users' limits cut across the queues'.
    """
    random = Random(seed)

    def properties():
        reservation = random.choice(["backfill", "strict"])
        order = random.choice(
            ["", "raykorn.order: smallest-first,", "application.sort.policy: fair,"]
        )
        fence = random.choice(["", "priority.policy: fence,"])
        return f"properties: {{{order} {fence} raykorn.reservation: {reservation}}}"

    x = f"{{name: x, {properties()}, maxapplications: 2}}"
    y = f"{{name: y, {properties()}, resources: {{max: {{vcore: 4}}}}}}"
    parent = f"{{name: p, resources: {{max: {{vcore: 6}}}}, queues: [{x}, {y}]}}"
    z = f"{{name: z, {properties()}, resources: {{max: {{vcore: {random.choice([4, 8])}}}}}}}"
    limits = random.choice(["[]", "[{limit: all, users: ['*'], maxresources: {vcore: 5}}]"])
    core = Harness(f"[{parent}, {z}], limits: {limits}")
    for name in "12":
        core.node(name, cpu=4, gpu=2, memory=8)
    sizes = [
        amounts(random.randint(2, 4), random.randint(0, 1), memory=random.randint(0, 1))
        for _ in range(random.choice([2, 14]))
    ]
    top_priority = random.choice([0, 2])
    for job in range(100):
        if job < 14:
            leaf = random.choice(["root.p.x", "root.p.y", "root.z"])
            core.app(f"j{job}", leaf, user=random.choice(["ines", "omar"]))
            size, priority = random.choice(sizes), random.randint(0, top_priority)
            for task in range(random.randint(1, 3)):
                core.send(m.Ask(f"j{job}.{task}", f"j{job}", size, priority=priority))
        elif not core.placed:
            break
        core.wait(1)
        if core.placed and (job >= 14 or random.random() < 0.5):
            request = core.state.requests[random.choice(list(core.placed))]
            is_last = len(request.app.requests) == 1
            core.send(m.RemoveApp(request.app.id) if is_last else m.Release(request.key))
    return list(core.state.requests)


@pytest.mark.parametrize("seeds", seed_batches(300, 50))
def test_reservations_never_keep_an_idle_cluster_idle(seeds):
    assert [seed for seed in seeds if stuck(seed)] == []


def test_a_job_that_could_never_fit_holds_nothing():
    core = backfilling()
    core.ask("a-1", cpu=5)
    core.ask("b-1", "b-2", "b-3", "b-4")
    assert len(core.placed) == 4
    assert core.estimate("a").note == "the present nodes could never hold it"


@pytest.mark.parametrize("reservation", ["node", "backfill"])
@pytest.mark.parametrize("obstacle", ["nodes", "quota"])
def test_without_time_limits_a_stream_of_small_tasks_starves_a_gang_only_with_node_reservations(
    reservation, obstacle
):
    capped = {"cpu": 16, "more": "resources: {max: {vcore: 4}}"} if obstacle == "quota" else {}
    core = backfilling(reservation=reservation, **capped)
    core.ask(*(f"b-{n}" for n in range(4)))
    core.gang("a-1", "a-2", "a-3", "a-4")
    for n in range(4, 30):
        core.ask(f"b-{n}")
        core.wait(1)
        core.release(f"b-{n - 4}")
    assert ("a-1" in core.placed) == (reservation == "backfill")


def stream(core, app, seconds, **fields):
    """Two CPUs' worth of tasks, each of which runs for 20 s, with more always waiting."""
    for step in range(seconds // 10):
        core.ask(f"{app}-{step}", **fields)
        core.wait(10)
        running = [r for r in core.state.apps[app].requests.values() if r.granted]
        core.release(*(r.key for r in running if r.since <= core.now - 20), *core.evicted)


def test_a_job_that_waits_for_a_gpu_does_not_cost_a_gang_its_protection():
    core = backfilling(cpu=2)
    core.node("gpu", gpu=1)
    core.ask("c-1", "c-2", cpu=0, gpu=1)
    core.ask("b-first")
    core.gang("a-1", "a-2")
    stream(core, "b", 100)
    assert "a-1" in core.placed


def test_what_backfills_does_not_keep_a_holder_from_preempting():
    core = backfilling(preemption_priority="enabled", preemption_minruntime="60s")
    core.ask("c-1", cpu=2, max_runtime=86400)
    core.ask("a-1", cpu=4, priority=5)
    core.wait(1)
    assert core.estimate("a").start == pytest.approx(60, abs=1)
    stream(core, "b", 80, max_runtime=25)
    assert ("a-1" in core.placed, core.evicted) == (True, ["c-1"])


def test_behind_a_task_with_no_limit_one_passes_that_is_no_longer_than_the_wait_so_far():
    core = backfilling()
    core.ask("c-1")
    core.ask("a-1", cpu=4)
    core.ask("b-1", max_runtime=40)
    core.ask("d-1")
    core.wait(39)
    assert "a waits for tasks with no time limit, of c" in core.reason("d")
    assert list(core.placed) == ["c-1"]
    core.wait(2)
    assert list(core.placed) == ["c-1", "b-1"]


def test_a_task_that_never_ends_does_not_pin_a_reservation_to_its_node():
    core = backfilling(cpu=2)
    core.node("n2", cpu=2)
    core.ask("b-1", "b-2", node="n2")
    core.wait(1)
    core.ask("c-1", cpu=2, node="n1")
    core.ask("a-1", cpu=2)
    core.wait(1)
    assert [node.name for node in core.backfill_reservations.first.plan.members_on] == ["n1"]
    for n in range(3, 30):
        core.ask(f"b-{n}")
        core.wait(10)
        core.release(f"b-{n - 2}")
    assert core.placed["a-1"] == "n2"


def test_the_smallest_goes_first_until_another_has_waited_too_long():
    core = backfilling(cpu=1, order="smallest-first", order_age="100s")
    for app, max_runtime in zip("abcd", (10, inf, 30, 20), strict=True):
        core.ask(f"{app}-1", max_runtime=max_runtime)
    core.release("a-1")
    assert list(core.placed) == ["d-1"]
    core.wait(100)
    core.ask("e-1", max_runtime=1)
    core.release("d-1")
    assert list(core.placed) == ["b-1"]


def test_a_dry_run_changes_nothing():
    core = backfilling()
    core.ask("a-1", cpu=4, max_runtime=30)
    core.ask("b-1", cpu=4, max_runtime=20)
    arrivals = [m.AddApp("z", "omar", queue="q"), m.Ask("z-1", "z", amounts(1))]
    assert core.estimate("z", arrivals).start == 50
    assert estimates.admission(core.partition, arrivals[0]) == m.Accepted("z", "root.q")
    assert ("z" in core.state.apps, list(core.placed)) == (False, ["a-1"])


def test_an_allocation_that_has_ended_frees_nothing_more_after_its_job_has_moved():
    capped = queue(reservation="backfill", more="resources: {max: {vcore: 4}}")
    core = Harness(f"[{capped}, {queue('r')}]")
    core.node("n1", cpu=16)
    for app in "abcd":
        core.app(app, keep=True)
    core.ask("a-1", max_runtime=10)
    core.ask("b-1", cpu=2, max_runtime=100)
    core.ask("c-1", cpu=4)
    core.wait(1)
    core.send(m.Release("a-1"), m.CheckUpdate(m.AddApp("a", "ines", queue="r"), 0))
    assert core.state.apps["a"].queue.path == "root.r"
    core.wait(1)
    core.ask("d-1")
    assert list(core.placed) == ["b-1"]
