"""The shim holds each node's capacity in a few blocks, which follow demand up and down."""

from random import Random

import pytest

from raykorn.actors.runtime.placement_groups import MAX_IN_FLIGHT
from raykorn.actors.shim.jobs import capacity, controller
from raykorn.actors.shim.views import own_obstacle
from raykorn.actors.store.records import Changes, Counters, Job, Stage, Task
from raykorn.cluster.backends.simulated.costs import LIKE_RAY, Costs
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.jobs import Spec
from tests.actors.rig import INES, Rig


def nodes(count, cpus):
    return [(f"n{number + 1}", cpus) for number in range(count)]


def free_cpus(rig, node="n1"):
    """As Ray would offer them to a task of its own."""
    return rig.backend.nodes[node].free["vcore"] / 1000


def fewest_cpus_held_for(rig, seconds, capacity):
    """Looks after every command, so that even a moment's gap is seen."""
    perform, held = rig.backend.perform, []

    def perform_and_look(*arguments):
        perform(*arguments)
        held.append(capacity - free_cpus(rig))

    rig.backend.perform = perform_and_look
    rig.wait(seconds)
    return min(held)


# Growing


def test_groups_grow_with_nodes_and_not_with_tasks_of_many_sizes():
    rig, random = Rig(nodes=nodes(2, 16), costs=LIKE_RAY, checked=False), Random(0)
    for size in range(1, 31):
        rig.submit(f"sleep {random.uniform(0.6, 1.5)}", cpu=size / 10, count=20)
    rig.wait(60)
    assert {job.state for job in rig.journal.jobs(finished=True)} == {"succeeded"}
    assert rig.backend.groups_created <= 24
    rig.assert_nothing_is_left()


def test_a_cluster_fills_although_ray_makes_only_a_few_groups_a_second():
    rig = Rig(nodes=nodes(400, 5), costs=Costs(create=1 / 20), checked=False)
    for _ in range(2):
        rig.submit("sleep 999", count=1000)
    rig.settle()
    assert len(rig.commands_of(b.CreatePlacementGroup)) == MAX_IN_FLIGHT
    rig.wait(30)
    assert len(rig.running) == 2000
    assert {key.rpartition(".")[2] for key in rig.running} == {"1"}, "an order missed its deadline"
    assert rig.backend.groups_created < 600


def test_blocks_are_kept_for_one_large_job_that_is_slow_to_reach_them(monkeypatch):
    monkeypatch.setattr(controller, "WAITING_WINDOW", 100)
    monkeypatch.setattr(capacity, "USUAL_GROUPS", 100)
    rig = Rig(nodes=nodes(100, 8), costs=Costs(create=1 / 8), checked=False)
    rig.submit("sleep 999", count=800)
    rig.wait(14)
    assert (len(rig.running), rig.backend.groups_created) == (800, 100)


def test_an_order_that_is_withdrawn_before_its_turn_is_never_sent():
    rig = Rig(nodes=nodes(100, 1), costs=LIKE_RAY, checked=False)
    rig.submit(count=100, gang=True)
    rig.settle()
    rig.cancel(1)
    rig.assert_nothing_is_left()
    created, removed = map(rig.commands_of, (b.CreatePlacementGroup, b.RemovePlacementGroup))
    assert len(created) == len(removed) == MAX_IN_FLIGHT


@pytest.mark.parametrize(("gpu", "other", "blocks"), [(1, 2, [1000] * 2), (0.5, 0.5, [500] * 4)])
def test_a_gpu_is_probed_once_however_many_tasks_use_it(gpu, other, blocks):
    rig = Rig(nodes=[("n1", 8)], costs=LIKE_RAY)
    rig.submit("sleep 0.6", gpu=gpu, count=12)
    rig.submit("sleep 0.6", gpu=other, count=4)
    rig.wait(12)
    assert {job.state for job in rig.journal.jobs(finished=True)} == {"succeeded"}
    sizes = [order.resources for order in rig.commands_of(b.CreatePlacementGroup)]
    assert [size["nvidia.com/gpu"] for size in sizes if "nvidia.com/gpu" in size] == blocks


def test_a_ray_program_gets_the_share_of_a_gpu_that_tasks_leave():
    rig = Rig(nodes=[("n1", 8)], costs=LIKE_RAY)
    rig.submit(gpu=0.5, count=3)
    rig.submit("sleep 5", gpu=0.5)
    rig.submit(gpu=0.5, bundles=1)
    rig.wait(15)
    assert (len(rig.running), "job-3.0.1" in rig.running) == (4, True)


def test_a_share_of_a_gpu_is_kept_while_its_task_waits_for_a_cpu():
    rig = Rig(nodes=[("n1", 4)], costs=LIKE_RAY, checked=False)
    rig.submit(gpu=1, bundles=1)
    rig.wait(15)
    rig.backend.nodes["n1"].free["vcore"] = 0  # foreign work that no poll has shown yet
    before = rig.backend.groups_created
    rig.submit(gpu=0.5)
    rig.wait(9)
    assert rig.backend.groups_created - before <= 3


def test_memory_that_was_kept_for_a_backlog_goes_back_when_that_is_cancelled():
    rig, gib = Rig(nodes=[], checked=False), 2**30
    rig.backend.boot("n1", {"vcore": 2000, "memory": 64 * gib}, {})
    for seconds, memory, count in (("1", 30 * gib, 2), ("9999", gib, 3)):
        spec = Spec(["sleep", seconds], {"vcore": 1000, "memory": memory}, queue="q", count=count)
        rig.shim.submit(seconds, spec, INES, rig.now)
        rig.turn("shim")
        rig.settle()
    rig.wait(30)
    assert rig.backend.nodes["n1"].free["memory"] < 10 * gib
    rig.cancel(2, 2)
    rig.wait(10)
    assert rig.backend.nodes["n1"].free["memory"] == 62 * gib


def test_a_task_shares_a_gpu_of_which_foreign_work_has_a_part():
    rig = Rig()
    rig.backend.nodes["n1"].gpus[:] = [1000, 500]
    rig.backend.set_foreign_work("n1", {"nvidia.com/gpu": 500})
    rig.settle()
    rig.submit(gpu=1)
    rig.submit(gpu=0.5)
    rig.wait(1)
    assert [start.devices for start in rig.commands_of(b.Start)] == [(0,), (1,)]


def test_an_idle_part_of_a_gpu_does_not_keep_a_task_from_the_whole():
    rig = Rig()
    rig.submit("sleep 1", gpu=0.5, bundles=1)
    rig.submit("sleep 2", gpu=0.5)
    rig.wait(1.5)
    rig.submit(gpu=2)
    rig.wait(5)
    assert {"nvidia.com/gpu": 500} in [c.resources for c in rig.commands_of(b.CreatePlacementGroup)]
    assert rig.running == ["job-3.0.1"]


def test_an_order_ahead_of_demand_gives_way_to_foreign_work_that_was_not_seen_yet():
    rig = Rig(
        "[{name: q, resources: {max: {vcore: 1}}}]", nodes(1, 16) + nodes(500, 0)[1:], LIKE_RAY
    )
    rig.backend.advance(rig.now)
    rig.backend.set_foreign_work("n1", {"vcore": 15000})
    rig.submit(count=5000)
    rig.wait(1.5)
    assert rig.commands_of(b.CreatePlacementGroup)[0].resources["vcore"] > 1000
    assert rig.running == ["job-1.0.1"]


# Deadlines


@pytest.mark.parametrize("fields", [{}, {"bundles": 1}, {"count": 1, "gang": True}])
def test_a_slow_probe_costs_no_attempt_and_no_second_group_and_the_task_says_why_it_waits(fields):
    rig = Rig(costs=Costs(probe=25))
    rig.submit(gpu=1, **fields)
    rig.wait(11)
    assert own_obstacle(rig.journal.job(1), rig.task(1)).text == (
        "starting on node n1: Ray did not reserve 1 CPU, 1 GPU on node n1 within 10s;"
        " trying again (2nd time)"
    )
    rig.wait(15)
    assert (rig.running, rig.task(1).reason) == (["job-1.0.1"], "")
    assert rig.commands_of(b.RemovePlacementGroup) == []


def test_a_task_that_waits_for_ray_preempts_only_once():
    teams = """[{name: hog}, {name: owner, properties: {preemption.delay: 1s},
                resources: {guaranteed: {vcore: 2}}}]"""
    rig = Rig(teams, costs=Costs(probe=60))
    rig.submit("sleep 999", queue="hog", count=2)
    rig.wait(1)
    rig.submit(queue="owner", gpu=1)
    rig.wait(65)
    assert ("job-2.0.1" in rig.running, len(rig.messages(m.Evict))) == (True, 1)


@pytest.mark.parametrize(
    ("fields", "waits", "reason"),
    [
        ({}, 70, "Ray did not reserve 1 CPU on node n1 within 40s"),
        ({"bundles": 2}, 71, "Ray did not reserve 2 bundles of 1 CPU on node n1 within 40s"),
        (
            {"count": 2, "gang": True},
            10,
            "job-1.0: Ray did not reserve 2 CPU on node n1 within 10s",
        ),
    ],
)
def test_a_grant_that_ray_never_honours_is_given_back(fields, waits, reason):
    rig = Rig()
    rig.backend.nodes["n1"].free["vcore"] = 0  # taken by work that the shim cannot see
    rig.submit(**fields)
    rig.wait(waits - 2)
    rig.drain("n1")
    assert rig.task(1).stage == "reserving"
    rig.wait(3)
    task = rig.task(1)
    assert (task.stage, task.failures, task.reason) == ("waiting", 0, f"attempt 1 ended: {reason}")
    assert rig.backend.placement_groups == {}


def test_a_gangs_next_attempt_has_a_longer_deadline():
    rig = Rig(costs=Costs(create=12))
    rig.submit(count=2, gang=True)
    rig.wait(70)
    assert rig.running in (["job-1.0.2", "job-1.1.2"], ["job-1.0.3", "job-1.1.3"])


# Shrinking


@pytest.mark.parametrize("staying", [0, 0.5, 1, 5, 11, 15])
def test_idle_cpus_go_back_to_ray_and_what_runs_stays_held_throughout(staying):
    rig = Rig(nodes=[("n1", 16)])
    rig.submit("sleep 1", count=16)
    rig.wait(2)
    assert free_cpus(rig) == 0
    if staying:
        rig.submit(cpu=staying)
    assert fewest_cpus_held_for(rig, 10, capacity=16) >= staying
    assert 16 - staying - 1 < free_cpus(rig) <= 16 - staying
    assert rig.audit() == []


@pytest.mark.parametrize("staying", [1, 15])
def test_on_a_large_cluster_a_nodes_one_block_is_replaced_by_a_smaller(staying):
    rig = Rig(nodes=nodes(1, 16) + nodes(500, 0)[1:], checked=False)
    rig.submit("sleep 1", cpu=16)
    rig.wait(2)
    rig.submit(cpu=staying)
    rig.wait(10)
    assert (free_cpus(rig), rig.running, rig.audit()) == (16 - staying, ["job-2.0.1"], [])


def test_an_idle_gpu_goes_back_while_its_neighbour_is_used():
    rig = Rig()
    rig.submit(gpu=1)
    rig.submit("sleep 1", gpu=1)
    rig.wait(10)
    assert sorted(rig.backend.nodes["n1"].gpus) == [0, 1000]


@pytest.mark.parametrize("fields", [{"count": 2, "gang": True}, {"bundles": 2}])
def test_idle_blocks_make_way_at_once_for_a_gang_or_a_ray_program(fields):
    rig = Rig(nodes=[("n1", 4)])
    rig.submit("sleep 1", cpu=3, gpu=2)
    rig.submit(cpu=1)
    rig.submit(cpu=1.5, gpu=1, **fields)
    rig.wait(1.1)
    assert "job-3.0.1" in rig.running
    assert (free_cpus(rig), rig.audit()) == (0, [])


def test_a_member_that_ends_early_leaves_its_part_of_the_placeholder_to_others():
    rig = Rig()
    rig.submit(count=2, gang=True)
    rig.submit()
    rig.wait(1)
    rig.backend.timers.set(rig.backend.nodes["n1"].processes["job-1.1.1"], rig.now)
    rig.wait(1)
    assert (rig.running, rig.backend.groups_created) == (["job-1.0.1", "job-2.0.1"], 1)


def test_a_drain_gives_idle_blocks_back_at_once():
    rig = Rig()
    rig.submit("true", cpu=2)
    rig.wait(0.1)
    assert free_cpus(rig) == 0
    rig.drain("n1")
    rig.turn("shim")
    assert free_cpus(rig) == 2


def test_tasks_get_their_grace_before_the_deadline_of_rays_drain():
    rig = Rig(nodes=nodes(1, 1))
    rig.submit("sleep 999 stubborn", grace=30)
    rig.wait(1)
    rig.boot("n2", 1)
    rig.backend.drain("n1", deadline=rig.now + 120)
    rig.wait(80)
    assert rig.task(1).stage == "running"
    rig.wait(39)
    task = rig.task(1)
    assert (rig.running, task.node, task.failures) == (["job-1.0.2"], "n2", 0)


# Faults


@pytest.mark.parametrize("actor", ["shim", "placeholder-manager"])
def test_blocks_survive_a_restart_with_their_devices(actor):
    rig = Rig(nodes=[("n1", 4)])
    rig.submit("sleep 2", gpu=1, count=2)
    rig.submit("sleep 2", count=2, gang=True)
    rig.wait(1)
    created = rig.backend.groups_created
    rig.restart(actor)
    rig.submit("sleep 1", cpu=4, gpu=2)
    rig.wait(1.5)
    assert (rig.running, rig.backend.groups_created) == (["job-3.0.1"], created)
    rig.assert_nothing_is_left()


@pytest.mark.parametrize(("resource", "attempt"), [("vcore", 1), ("nvidia.com/gpu", 2)])
def test_a_lost_block_is_ordered_again_and_only_a_lost_gpu_stops_its_task(resource, attempt):
    rig = Rig()
    rig.submit(gpu=1)
    rig.wait(1)
    groups = rig.backend.placement_groups
    (id,) = (id for id, group in groups.items() if resource in group.request.resources)
    rig.backend.removed_externally.add(id)
    rig.backend.remove_group(id)
    rig.wait(40)
    assert (rig.running, free_cpus(rig), rig.audit()) == ([f"job-1.0.{attempt}"], 1, [])


@pytest.mark.parametrize(("gang", "owner"), [(False, m.SHIM), (True, m.PLACEHOLDERS)])
def test_a_task_of_an_older_release_keeps_its_own_group_until_it_ends(gang, owner):
    rig, size = Rig(), {"vcore": 1000, "nvidia.com/gpu": 1000}
    rig.kill("shim")
    job = Job(1, "r", Spec(["sleep", "50"], size, gang=gang), "ines", [], rig.now, "root.q")
    job.expanded = 1
    task = Task(1, 0, 1, Stage.STARTING, rig.now, node="n1", generation="1", devices=(1,))
    task.placement_group = 7
    rig.journal.commit(rig.epochs["shim"], Changes([job], [task], counters=Counters(1, 7)))
    rig.backend.perform((owner, rig.epochs[owner]), b.CreatePlacementGroup(7, "n1", size), rig.now)
    rig.restart("shim")
    rig.submit(gpu=1, count=2)
    rig.wait(40)
    assert (rig.running, rig.audit()) == (["job-1.0.1", "job-2.0.1"], [])
    rig.wait(11)
    assert (rig.running, 7 in rig.backend.placement_groups) == (["job-2.0.1", "job-2.1.1"], False)
