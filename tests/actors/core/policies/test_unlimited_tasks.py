"""A task that never ends holds no capacity for ever, and tasks that do end starve no large job."""

from itertools import count
from math import inf
from random import Random

import pytest

from raykorn.actors.core.policies import unlimited
from raykorn.actors.core.policies.backfill.reservation import BackfillReservation
from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, amounts, partition_config, queue, seed_batches

HOUR, DAY = 3600, 86400
POLICIES = {
    "limit": {"reservation": "backfill"},
    "learned": {"reservation": "backfill", "runtime": "learned"},
    "node": {"reservation": "node"},
}
LONGEST_WAIT = 8  # times the longest run of a small job
CAPPED = "resources: {max: {vcore: 4}}"


def cluster(policy, nodes=(4,), more="", beside=""):
    core = Harness(f"[{queue(more=more, **POLICIES[policy])}, {beside}]")
    for number, cpu in enumerate(nodes):
        core.node(f"n{number}", cpu=cpu)
    for app in "swxy":  # the service, the wide job, and two others
        core.app(app, user=app, keep=True)
    return core


@pytest.mark.parametrize(
    ("policy", "obstacle", "held_for"),
    [
        ("limit", "nodes", 60),
        ("limit", "quota", 60),
        ("learned", "nodes", 60),
        ("learned", "quota", 60),
        ("node", "nodes", HOUR + 2),
    ],
)
def test_capacity_is_held_once_for_a_job_that_needs_a_service_to_end(policy, obstacle, held_for):
    core = cluster(policy, (16,), CAPPED) if obstacle == "quota" else cluster(policy)
    core.ask("s-1")
    core.ask("w-1", cpu=4)
    core.wait(5)
    core.ask("x-1")
    core.wait(held_for - 6)
    assert list(core.placed) == ["s-1"]
    core.wait(2)
    assert list(core.placed) == ["s-1", "x-1"]

    core.ask("y-1", cpu=4)  # nor does another wide job hold it again
    for n in range(2, 10):
        core.release(f"x-{n - 1}")
        core.wait(3**n)
        core.ask(f"x-{n}")
        assert f"x-{n}" in core.placed
    core.release("s-1", "x-9")
    assert list(core.placed) == ["w-1"]


@pytest.mark.parametrize("policy", ["limit", "learned"])
def test_why_names_the_service(policy):
    core = cluster(policy)
    core.ask("s-1")
    core.ask("w-1", cpu=4)
    core.wait(1)
    assert "no-booking" not in [one.kind for one in core.why("w")]
    core.wait(60)
    (obstacle,) = [one for one in core.why("w") if one.kind == "no-booking"]
    assert [holder.job for holder in obstacle.holders] == ["s"]
    assert obstacle.text.startswith("no capacity is reserved for it")


@pytest.mark.parametrize("policy", ["limit", "learned"])
def test_a_quota_is_not_held_for_a_job_whose_nodes_have_another_queues_service(policy):
    core = cluster(policy, more=CAPPED, beside="{name: other}")
    core.app("o", "other")
    core.ask("o-1")
    core.ask("s-1", max_runtime=1000)
    core.ask("w-1", cpu=4)
    core.wait(1)
    core.ask("x-1")
    assert "x-1" not in core.placed
    core.wait(60)
    assert "x-1" in core.placed


def test_a_strict_queue_keeps_its_order_but_holds_nothing_against_other_queues():
    core = Harness(f"[{queue(reservation='strict')}, {queue('r', reservation='backfill')}]")
    core.node("n1", cpu=4)
    for app, leaf in zip("swxyz", "qqqrr", strict=True):
        core.app(app, leaf)
    core.ask("s-1")
    core.ask("w-1", cpu=4)
    core.ask("x-1", "y-1")
    assert list(core.placed) == ["s-1"]
    core.wait(61)
    assert list(core.placed) == ["s-1", "y-1"]
    assert "w is ahead of it, and queue root.q keeps a strict order" in core.reason("x")

    core.ask("z-1", cpu=3)  # it still gets a reservation of its own
    core.ask("y-2")
    core.release("y-1")
    assert list(core.placed) == ["s-1", "z-1"]


def test_where_long_tasks_have_lately_succeeded_one_is_counted_on_for_twice_as_long():
    def passes_after(core):
        began = core.now
        core.ask("s-1")
        core.ask("w-1", cpu=4)
        core.ask("x-1")
        while "x-1" not in core.placed:
            core.wait(core.partition.deadline() - core.now)
        core.release("s-1", "w-1", "x-1")
        return core.now - began

    core = cluster("limit")
    core.ask("y-1")
    core.send(m.Release("y-1", DAY))
    assert passes_after(core) == 2 * DAY
    core.wait(2 * unlimited.REMEMBERED_FOR)
    assert passes_after(core) == 60


def submit_wide_job(core, policy, nodes):
    """A gang where there are nodes for one, except under `node`, which reserves none for gangs."""
    if policy == "node" or nodes == 1:
        core.ask("w-1", cpu=4)
    else:
        core.gang("w-1", "w-2", cpu=4)


def wait_under_a_stream(policy, seed):
    """How long a wide job waits, as a multiple of the longest run of the small jobs around it.

    A small job's user is new, or has only ever run jobs that took seconds. So every prediction is
    missing or far too short. One node may have a service, and so never be of use.
    """
    random, serial = Random(seed), count()
    longest = random.choice([300, 5 * HOUR])
    has_service = random.random() < 0.5
    nodes = random.choice([1, 2, 3])
    core = cluster(policy, (4,) * (nodes + has_service))
    if has_service:
        core.ask("s-1", node="n0")
    limit = {"max_runtime": random.choice([inf, 12 * longest])}
    ends, step = {}, longest / 10
    wide_at = random.randrange(20) * step
    while core.now < wide_at + 40 * longest:
        while len(core.partition.backlog.classes()) < 2 and len(core.state.requests) < 30:
            id = f"j{next(serial)}"
            if random.random() < 0.7:
                core.app("past", user=id)
                core.send(m.Ask("past", "past", amounts(1), **limit), m.Release("past", 1))
                core.send(m.RemoveApp("past"))
            core.send(m.AddApp(id, id, queue="q"), m.Ask(id, id, amounts(1), **limit))
        if core.now >= wide_at and "w-1" not in core.state.requests:
            submit_wide_job(core, policy, nodes)
        if seed % 2 and random.random() < 0.05:
            core.send(m.Reload(0, core.state.config))
        core.wait(step)
        if "w-1" in core.placed:
            break
        for id in sorted(core.placed.keys() - ends.keys() - {"s-1"}):
            ends[id] = core.state.requests[id].since + random.uniform(0.3, 0.9) * longest
        core.send(*(m.RemoveApp(id) for id in sorted(ends) if ends[id] <= core.now))
    on_the_wrong_node = HOUR if policy == "node" and has_service else 0
    return (core.now - wide_at - on_the_wrong_node) / longest


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("seeds", seed_batches(60, 10))
def test_a_wide_job_starts_under_an_endless_stream_of_small_ones(policy, seeds):
    waits = {seed: wait_under_a_stream(policy, seed) for seed in seeds}
    assert {seed: wait for seed, wait in waits.items() if wait > LONGEST_WAIT} == {}


def test_wrong_predictions_starve_it_if_each_job_that_passes_makes_time_for_the_next(monkeypatch):
    rely_on = BackfillReservation._rely_on

    def lax(self, needed):
        rely_on(self, needed)
        self._predictions_pass_until = self.plan.start

    monkeypatch.setattr(BackfillReservation, "_rely_on", lax)
    assert any(wait_under_a_stream("learned", seed) > LONGEST_WAIT for seed in range(10))


def test_a_node_reservation_still_ends_after_a_reload_has_turned_backfill_on():
    core = cluster("node")
    core.ask("s-1")
    core.ask("w-1", cpu=4)
    core.wait(5)
    core.send(m.Reload(0, partition_config(f"[{queue(reservation='backfill')}]")))
    core.ask("x-1")
    core.wait(HOUR)
    assert "x-1" in core.placed


@pytest.mark.parametrize("policy", POLICIES)
def test_services_on_every_node_are_not_walked_for_each_different_job(policy):
    def work_of_a_review(nodes):
        core = cluster(policy, (4,) * nodes)
        core.send(*(m.Ask(f"s-{n}", "s", amounts(1), node=f"n{n}") for n in range(nodes)))
        core.wait(2 * HOUR)
        core.send(*(m.Ask(f"w-{n}", "w", amounts(3.5 + n / 1000), since=0) for n in range(400)))
        core.wait(60)
        before = core.state.work
        core.ask("x-1")
        core.wait(60)
        return core.state.work - before

    assert work_of_a_review(200) < 1.5 * work_of_a_review(2)
