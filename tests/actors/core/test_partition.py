"""What the conformance scenarios cannot say: GPUs, selectors, atomic gangs, reasons and cost."""

import pytest

from raykorn.actors.core.model.node_index import NodeIndex
from raykorn.actors.core.policies.node_reservations import HELD_FOR, RESERVATION_DELAY
from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, amounts


@pytest.fixture
def core():
    core = Harness()
    core.app("a")
    core.app("b")
    return core


def devices(core):
    return {grant.key: grant.devices for grant in core.decided(m.Granted)}


def test_whole_gpus_are_never_shared(core):
    core.node("n1", cpu=9, gpu=3)
    core.ask("a-1", gpu=2)
    core.ask("a-2", "a-3", gpu=1)
    assert devices(core) == {"a-1": (0, 1), "a-2": (2,)}


def test_fractions_share_a_device_but_never_add_up_across_two(core):
    core.node("n1", cpu=9, gpu=2)
    core.ask("a-1", "a-2", "a-3", gpu=0.6)
    core.ask("a-4", gpu=0.4)
    assert devices(core) == {"a-1": (0,), "a-2": (1,), "a-4": (0,)}


def test_the_backends_choice_of_device_corrects_the_core(core):
    core.node("n1", cpu=9, gpu=2)
    core.ask("a-1", gpu=1)
    core.send(m.MoveDevices("a-1", (1,)))
    core.ask("a-2", gpu=1)
    assert devices(core)["a-2"] == (0,)


def test_selectors_and_named_resources_choose_the_node(core):
    core.node("n1", cpu=9)
    core.node("n2", {"rack": "r2"}, cpu=1)
    core.node("n3", cpu=1, licence=1)
    core.ask("a-1", "a-2", selector={"rack": "r2"})
    core.send(m.Ask("a-3", "a", amounts(licence=1)), m.Ask("a-4", "a", amounts(licence=1)))
    assert core.placed == {"a-1": "n2", "a-3": "n3"}


def test_asks_of_one_application_go_by_priority_then_age_across_shapes(core):
    core.ask("a-old", cpu=2)
    core.ask("a-young", cpu=1)
    core.ask("a-younger", cpu=2)
    core.ask("a-urgent", cpu=1, priority=1)
    core.node("n1", cpu=9)
    assert list(devices(core)) == ["a-urgent", "a-old", "a-young", "a-younger"]


@pytest.mark.parametrize("order", ["fifo", "fair"])
def test_two_gangs_never_hold_half_each(order):
    core = Harness(f"[{{name: q, properties: {{application.sort.policy: {order}}}}}]")
    for app in "ab":
        core.app(app)
        core.gang(*(f"{app}-{n}" for n in range(3)))
    core.node("n1", cpu=2)
    core.wait(100_000)
    assert (core.placed, core.used()) == ({}, 0)
    core.node("n2", cpu=2)
    assert sorted(core.placed) == ["a-0", "a-1", "a-2"]
    core.release("a-0", "a-1")
    assert sorted(core.placed) == ["a-2", "b-0", "b-1", "b-2"]


def test_unlike_members_are_packed_where_spreading_would_leave_only_fragments():
    core = Harness()
    core.node("n1", cpu=4)
    core.node("n2", cpu=3)
    core.app("a")
    core.send(m.AskGang([m.Ask(f"k{n}", "a", amounts(c)) for n, c in enumerate([2, 2, 3])]))
    assert core.placed == {"k0": "n1", "k1": "n1", "k2": "n2"}


def test_a_gang_that_has_lost_a_member_is_not_granted(core):
    core.gang("a-0", "a-1")
    core.release("a-1")
    core.node("n1", cpu=2)
    assert core.placed == {}


def test_nothing_is_granted_before_the_snapshot_has_ended():
    core = Harness(synced=False)
    core.node("n1", cpu=1)
    core.app("a")
    core.ask("a-waiting")
    core.ask("a-running", node="n1")
    core.send(m.SnapshotEnd())
    assert list(core.placed) == ["a-running"]


def test_a_blocked_backlog_costs_nothing_until_its_obstacle_changes(core, monkeypatch):
    for n in range(300):
        core.node(f"n{n}", cpu=1)
    for app in range(300):
        core.send(
            m.AddApp(f"x{app}", "ines", queue="q"),
            *(m.Ask(f"x{app}-{n}", f"x{app}", amounts(1)) for n in range(5)),
        )
    core.wait(10)
    assert core.partition.deadline() == RESERVATION_DELAY + HELD_FOR

    checks, accepts = [], NodeIndex.accepts
    monkeypatch.setattr(NodeIndex, "accepts", lambda *a: checks.append(1) or accepts(*a))
    for n in range(20):
        core.release(next(iter(core.placed)))
        if n == 1:
            checks.clear()  # the first search may start afresh
    assert len(core.placed) == 300
    assert len(checks) < 18 * 10


@pytest.mark.parametrize(
    ("demand", "answer"),
    [
        (m.Demand(amounts(5), 1, {}), "a task needs 5 CPU, but the maximum of queue root.q is 4"),
        (
            m.Demand(amounts(2), 3, {}),
            "the gang of 3 needs 6 CPU, but the maximum of queue root.q is 4",
        ),
        (
            m.Demand(amounts(3), 1, {}),
            "no node has 3 CPU; the largest has 2 CPU, so the job will wait",
        ),
        (m.Demand(amounts(1), 4, {}), "can hold only 2 of the gang's 4 members"),
        (m.Demand(amounts(1), 1, {"rack": "r9"}), "there is no node with rack=r9"),
    ],
)
def test_a_job_that_cannot_start_is_told_so_with_the_numbers(demand, answer):
    core = Harness("[{name: q, resources: {max: {vcore: 4}}}]")
    core.node("n1", cpu=2)
    core.app("a", demands=[[demand]])
    decision = core.decisions[-1]
    assert answer in (decision.reason if "maximum" in answer else decision.warnings[0])


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("mll", "root.ml"),
        ("root.trianing", "root.ml2.training"),
        ("training", "root.ml2.training"),
        ("root.zzz", ""),
    ],
)
def test_a_jobs_mistyped_queue_is_refused_rather_than_made_the_default(asked, meant):
    core = Harness("[{name: ml}, {name: default}, {name: ml2, queues: [{name: training}]}]")
    core.app("a", asked, demands=[[m.Demand(amounts(1), 1, {})]])
    guess = meant and f"; did you mean {meant}?"
    assert core.decisions[-1].reason == (
        f"queue root.{asked.removeprefix('root.')} does not exist{guess}"
        " (you can submit to root.ml, root.default, root.ml2.training)"
    )


def test_a_job_with_no_queue_is_told_of_the_only_one_that_is_open():
    core = Harness("[{name: ml}]")
    core.app("a", "", demands=[[m.Demand(amounts(1), 1, {})]])
    assert "you can submit only to root.ml; name it as the queue" in core.decisions[-1].reason


def test_a_waiting_application_is_told_its_obstacle():
    core = Harness("[{name: q, resources: {max: {vcore: 1}}}, {name: open}]")
    core.node("n1", cpu=2)
    core.app("a")
    core.app("b", "open")
    core.ask("a-1", "a-2", "b-1", "b-2")
    reasons = [core.reason(app) for app in core.state.apps]
    assert reasons == [
        "queue root.q is at 1 of 1 CPU, and this needs 1",
        "1 node has less than 1 CPU free",
    ]
