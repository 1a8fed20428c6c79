"""The other lifecycle faults that YuniKorn has had. Each test names its ticket."""

from functools import partial
from itertools import permutations

import pytest

from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, amounts
from tests.actors.rig import Rig, every_order

BORROWER_AND_OWNER = """[{name: borrower}, {name: owner, properties: {preemption.delay: 1s},
                    resources: {guaranteed: {vcore: 2, nvidia.com/gpu: 1}}}]"""


def gang_of(core, placeholders, hard=True, timeout=10, queue="q"):
    core.app("g", queue, task_groups=m.TaskGroups(amounts(placeholders), hard, timeout))
    core.ask(*(f"g-ph{n}" for n in range(placeholders)), task_group="ring", placeholder=True)


def states(core, app="g"):
    return [message.state for message in core.decided(m.AppChanged) if message.app == app]


# Finishing and releasing


@pytest.mark.parametrize("at", [29.9, 30, 30.1])
def test_a_release_as_the_application_completes_is_counted_once(at):
    """YUNIKORN-1993"""
    core = Harness("[]", "placementrules: [{name: provided, create: true}],")
    core.node("n1", cpu=4)
    gang_of(core, 2, timeout=900, queue="made")
    core.ask("g-real", task_group="ring")
    core.release("g-ph0")
    core.release("g-real")
    core.now += at
    core.release("g-ph1", "g-ph1")
    core.wait(1)
    assert (core.used(), core.state.apps, list(core.state.tree.by_path)) == (0, {}, ["root"])
    assert states(core)[-2:] == ["Completing", "Completed"]


def test_failed_jobs_leave_no_records():
    """YUNIKORN-1706 and YUNIKORN-2465"""
    rig = Rig()
    for _ in range(30):
        rig.submit("false", count=3)
    rig.wait(1)
    assert {job.state for job in rig.journal.jobs(finished=True)} == {"failed"}
    rig.assert_nothing_is_left()


def test_failed_gangs_leave_no_records_in_the_core():
    """YUNIKORN-1706"""
    core = Harness()
    core.node("n1", cpu=1)
    gang_of(core, 2)
    core.wait(11)
    core.release(*core.evicted)
    assert states(core)[-2:] == ["Failing", "Failed"]
    assert not any([core.state.apps, core.state.requests, core.partition.applications.gangs])
    assert core.partition.deadline() is None


def test_a_node_where_ray_reserves_nothing_is_freed_and_the_task_waits_again():
    """YUNIKORN-2884"""
    rig = Rig(nodes=[("n1", 1)])
    rig.backend.nodes["n1"].free["vcore"] = 0  # taken by someone whom we cannot see
    rig.submit()
    rig.wait(1)
    rig.drain("n1")
    rig.wait(70)
    assert (rig.task(1).stage, rig.task(1).failures) == ("waiting", 0)
    assert (rig.core.nodes.by_name["n1"].free["vcore"], rig.backend.placement_groups) == (1000, {})
    rig.boot("n2", 1)
    rig.settle()
    assert rig.running == ["job-1.0.2"]


# Nodes


def test_a_node_that_leaves_and_returns_keeps_no_stale_allocation():
    """YUNIKORN-3374"""

    def prepare():
        rig = Rig(nodes=[("n1", 1)])
        rig.submit()

        def bounce():
            rig.backend.crash("n1", rig.now)
            rig.boot("n1", 1)

        return rig, [bounce]

    for rig in every_order(prepare):
        rig.wait(3)
        assert rig.running == [rig.task(1).key]
        assert rig.audit() == []


def test_the_shim_does_not_wait_for_the_core_to_answer_a_new_node():
    """YUNIKORN-2629"""
    rig = Rig(nodes=[("n1", 1)])
    rig.submit(count=2)
    rig.settle()
    rig.held = {("core", "shim")}
    rig.boot("n2", 1)
    rig.cancel(1, 0)
    rig.settle()
    assert rig.task(1, 0).outcome == "cancelled"
    rig.held = set()
    rig.settle()
    assert rig.running == ["job-1.1.1"]
    assert list(rig.core.nodes.by_name) == ["n1", "n2"]


# Gangs


def test_a_gang_cancelled_among_its_placeholders_ends():
    """YUNIKORN-1337"""

    def prepare():
        rig = Rig()
        rig.submit(count=2, gang=True)
        rig.step(("shim", "core"))
        rig.step(("core", "shim"))
        return rig, [partial(rig.cancel, 1)]

    for rig in every_order(prepare):
        assert rig.journal.job(1).state == "cancelled"
        rig.assert_nothing_is_left()


def test_an_application_whose_placeholders_are_all_deleted_ends():
    """YUNIKORN-1337"""
    core = Harness()
    core.node("n1", cpu=1)
    gang_of(core, 2)
    core.release("g-ph0", "g-ph1")
    core.wait(31)
    assert states(core)[-1] == "Completed"


def test_an_application_that_holds_placeholders_is_not_finished():
    """YUNIKORN-1205"""
    core = Harness()
    core.node("n1", cpu=2)
    gang_of(core, 3, timeout=900)
    core.release("g-ph2")
    core.wait(60)
    assert (core.state.apps["g"].state, len(core.placed)) == ("Accepted", 2)


@pytest.mark.parametrize("placeholders", [3, 4], ids=["complete", "incomplete"])
def test_a_swap_completes_although_the_timeout_fires(placeholders):
    """YUNIKORN-586"""
    core = Harness()
    core.node("n1", cpu=3)
    gang_of(core, placeholders)
    core.ask("g-real", task_group="ring")
    core.wait(11)
    assert [(e.key, e.cause) for e in core.decided(m.Evict)] == [
        ("g-ph0", "replaced"),
        ("g-ph1", "timeout"),
        ("g-ph2", "timeout"),
    ]
    core.release(*core.evicted)
    assert (core.placed, core.state.apps["g"].state) == ({"g-real": "n1"}, "Running")


def test_a_late_swap_finds_its_application_alive():
    """YUNIKORN-1900"""
    core = Harness()
    core.node("n1", cpu=2)
    gang_of(core, 2, timeout=900)
    core.ask("g-first", task_group="ring")
    core.release("g-ph0")
    core.release("g-first")
    assert core.state.apps["g"].state == "Completing"
    core.ask("g-second", task_group="ring")
    core.wait(60)
    core.release("g-ph1")
    assert (core.placed, core.state.apps["g"].state) == ({"g-second": "n1"}, "Running")


# Preemption and node reservations


@pytest.mark.parametrize("order", list(permutations(["swap", "preempt"])), ids=" then ".join)
def test_a_placeholder_is_swapped_or_preempted_but_not_both(order):
    """YUNIKORN-2141, YUNIKORN-2146 and YUNIKORN-3190"""
    core = Harness(BORROWER_AND_OWNER)
    core.node("n1", cpu=1)
    gang_of(core, 1, timeout=900, queue="borrower")
    core.app("w", "owner")
    for event in order:
        core.ask("g-real", task_group="ring") if event == "swap" else core.ask("w-1")
        core.wait(2)
    assert core.evicted == ["g-ph0"]
    core.release("g-ph0")
    assert list(core.placed) == ["g-real" if order[0] == "swap" else "w-1"]
    core.node("n2", cpu=1)
    assert sorted(core.placed) == ["g-real", "w-1"]


def test_a_slow_victim_is_not_chosen_twice_nor_its_capacity_promised_twice():
    """YUNIKORN-3003"""
    core = Harness(BORROWER_AND_OWNER)
    core.node("n1", cpu=3)
    core.app("h", "borrower")
    core.app("w", "owner")
    core.ask("h-1", "h-2", "h-3")
    for key in ("w-1", "w-2"):
        core.ask(key)
        core.wait(10)
    assert core.evicted == ["h-3", "h-2"]
    core.release("h-2")
    assert sorted(core.placed) == ["h-1", "h-3", "w-1"]
    core.release("h-3")
    assert sorted(core.placed) == ["h-1", "w-1", "w-2"]


def test_the_gpu_that_a_victim_frees_is_held_for_its_preemptor():
    """YUNIKORN-2270"""
    core = Harness(BORROWER_AND_OWNER)
    core.node("n1", cpu=8, gpu=2)
    core.app("h", "borrower")
    core.app("w", "owner")
    core.ask("h-1", "h-2", gpu=1)
    core.ask("w-1", gpu=1)
    core.wait(2)
    core.ask("h-urgent", gpu=1, priority=100)
    core.release(*core.evicted)
    assert sorted(core.placed) == ["h-1", "w-1"]


@pytest.mark.parametrize(
    ("own", "evictions"), [("resources: {guaranteed: {vcore: 1}}", 1), ("", 0)]
)
def test_siblings_under_a_short_parent_do_not_evict_each_other_in_turn(own, evictions):
    """YUNIKORN-2795"""
    core = Harness(f"""[{{name: p, resources: {{guaranteed: {{vcore: 8}}}},
        properties: {{preemption.delay: 1s}}, queues: [{{name: a}}, {{name: b, {own}}}]}}]""")
    core.node("n1", cpu=2)
    core.app("a", "root.p.a")
    core.app("b", "root.p.b")
    core.ask("a-1", "a-2")
    core.ask("b-1", "b-2")
    for _ in range(5):
        core.wait(5)
        for key in [key for key in core.evicted if key in core.placed]:
            core.release(key)
            core.ask(f"{key}-again")
    assert len(core.evicted) == evictions


def full_nodes(core, *names, queue="q"):
    core.app("s", queue)
    for name in names:
        core.node(name, cpu=2)
        core.ask(f"s-{name}-0", f"s-{name}-1", node=name)


@pytest.mark.parametrize(
    "order", list(permutations(["withdraw", "free a node"])), ids=" then ".join
)
def test_withdrawing_one_reserving_ask_leaves_the_others_served(order):
    """YUNIKORN-287"""
    core = Harness()
    full_nodes(core, "n1", "n2", "n3")
    core.app("b")
    core.ask("b-1", "b-2", "b-3", cpu=2)
    core.wait(3)
    assert len(core.node_reservations) == 3
    for event in order:
        core.release("b-1") if event == "withdraw" else core.release("s-n1-0", "s-n1-1")
    core.wait(1)
    assert len(core.node_reservations) == 1
    core.ask("s-small")
    core.release(*(f"s-{core.node_reservations['b-3'].name}-{n}" for n in (0, 1)))
    assert {"b-2", "b-3"} <= set(core.placed)


def test_an_ask_runs_on_whichever_node_frees_first_and_unreserves_its_own():
    """YUNIKORN-2978"""
    core = Harness()
    full_nodes(core, "n1", "n2")
    core.app("b")
    core.ask("b-1", cpu=2)
    core.wait(3)
    assert core.node_reservations["b-1"].name == "n1"
    core.release("s-n2-0", "s-n2-1")
    core.release("s-n1-0")
    core.ask("s-small")
    assert (core.placed["b-1"], core.placed["s-small"], core.node_reservations) == ("n2", "n1", {})


def test_node_reservations_give_way_to_an_ask_that_is_entitled_to_preempt():
    """YUNIKORN-3092"""
    core = Harness(BORROWER_AND_OWNER)
    full_nodes(core, "n1", "n2", queue="borrower")
    core.ask("s-big-1", "s-big-2", cpu=2)
    core.wait(3)
    assert len(core.node_reservations) == 2
    core.app("w", "owner")
    core.ask("w-1", priority=9)
    core.wait(2)
    core.release(*core.evicted)
    assert "w-1" in core.placed


# Restart


@pytest.mark.parametrize("actor", ["shim", "core", "placeholder-manager"])
def test_half_a_gangs_placeholders_are_adopted_and_no_member_starts_early(actor):
    """YUNIKORN-1197"""
    rig = Rig(nodes=[("n1", 1), ("n2", 1)])
    rig.backend.nodes["n2"].free["vcore"] = 0
    rig.submit(count=2, gang=True)
    rig.wait(1)
    placed = rig.backend.placement_groups[1]
    rig.restart(actor)
    rig.wait(2)
    assert rig.running == []
    rig.backend.nodes["n2"].free["vcore"] = 1000
    rig.backend.try_to_place(rig.backend.placement_groups[2])
    rig.settle()
    assert rig.running == ["job-1.0.1", "job-1.1.1"]
    assert list(rig.backend.placement_groups) == [1, 2]
    assert rig.backend.placement_groups[1] is placed


def test_work_that_ended_during_an_outage_is_not_brought_back():
    """YUNIKORN-1555"""
    rig = Rig()
    rig.submit("sleep 1")
    rig.submit("sleep 3")
    rig.wait(2)
    rig.kill("shim")
    rig.wait(5)
    rig.restart("shim")
    for late in (b.Started("job-1.0.1", "n1", 1000), b.Exited("job-1.0.1", "n1", 1001, 1000, 0)):
        rig.shim.on_event(late, rig.now)
    rig.wait(1)
    assert [job.state for job in rig.journal.jobs(finished=True)] == ["succeeded"] * 2
    rig.assert_nothing_is_left()


@pytest.mark.parametrize("outage", [4, 20], ids=["partway", "after it passed"])
def test_the_deadline_of_pending_placeholders_survives_a_restart(outage):
    """YUNIKORN-1155 and YUNIKORN-3332"""
    rig = Rig(nodes=[("n1", 1), ("n2", 1)])
    rig.backend.nodes["n2"].free["vcore"] = 0
    rig.submit(count=2, gang=True)
    rig.settle()
    rig.kill("placeholder-manager")
    rig.wait(outage)
    rig.commands.clear()
    rig.restart("placeholder-manager")
    rig.wait(max(9.5 - outage, 0))
    assert rig.task(1).attempt == (1 if outage < 10 else 2)
    rig.wait(1)
    assert rig.task(1).attempt == 2
    remade = [
        command.id
        for command in rig.commands
        if isinstance(command, b.CreatePlacementGroup) and command.id <= 2
    ]
    assert remade == ([1, 2] if outage < 10 else [])


@pytest.mark.parametrize("restart_at", [4, 20], ids=["partway", "after it passed"])
def test_the_timeout_of_a_task_group_survives_a_restart(restart_at):
    """YUNIKORN-1155 and YUNIKORN-3332"""
    before = Harness()
    before.node("n1", cpu=1)
    gang_of(before, 2)
    (deadline,) = {message.deadline for message in before.decided(m.AppChanged)} - {None}

    after = Harness(synced=False)
    after.now = restart_at
    after.node("n1", cpu=1 if restart_at < 10 else 2)
    after.app("g", task_groups=m.TaskGroups(amounts(2), True, 10, deadline))
    after.ask("g-ph0", task_group="ring", placeholder=True, node="n1")
    after.ask("g-ph1", task_group="ring", placeholder=True)
    after.send(m.SnapshotEnd())
    assert after.evicted == (["g-ph0"] if restart_at > 10 else [])
    after.wait(6)
    assert (after.evicted, after.decided(m.Granted)) == (["g-ph0"], [])


def test_a_recovered_placeholder_is_swapped_like_any_other():
    """YUNIKORN-2562"""
    core = Harness(synced=False)
    core.node("n1", cpu=2)
    core.app("g", task_groups=m.TaskGroups(amounts(2)))
    core.ask("g-driver-ph", task_group="driver", placeholder=True, node="n1")
    core.send(m.SnapshotEnd())
    core.ask("g-worker-ph", task_group="worker", placeholder=True)
    core.ask("g-driver", task_group="driver")
    core.release(*core.evicted)
    assert sorted(core.placed) == ["g-driver", "g-worker-ph"]


@pytest.mark.parametrize("in_snapshot", [False, True])
def test_foreign_work_that_starts_around_a_recovery_counts_once(in_snapshot):
    """YUNIKORN-741"""
    core = Harness(synced=False)
    core.node("n1", cpu=4)
    foreign = m.SetForeign("theirs", "n1", amounts(3))
    snapshot = [foreign] if in_snapshot else []
    core.send(*snapshot, m.SnapshotEnd(), foreign, foreign)
    assert core.state.nodes.by_name["n1"].free["vcore"] == 1000
