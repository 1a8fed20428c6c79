"""What a gang's members are told, on the state machines."""

import random
from collections import Counter

import pytest

from raykorn.protocol import backend as b
from raykorn.protocol.messages import SHIM
from tests.actors.rig import Rig


def latest_starts(rig, job="job-1"):
    """By task's index."""
    starts = [s for s in rig.commands_of(b.Start) if s.env["RAYKORN_JOB_ID"] == job]
    return [s for _, s in sorted({int(s.env["RAYKORN_TASK_INDEX"]): s for s in starts}.items())]


@pytest.mark.parametrize("seed", range(20))
def test_a_torch_gang_is_numbered_as_torchrun_would(seed):
    chance = random.Random(seed)
    nodes = [(f"n{n}", chance.randint(1, 3)) for n in range(chance.randint(1, 4))]
    count = chance.randint(1, sum(min(cpus, 2) for _, cpus in nodes))
    rig = Rig(nodes=nodes)
    rig.submit(gpu=1, count=count, gang=True, torch=True)
    rig.wait(1)
    starts = latest_starts(rig)
    by_rank = sorted(starts, key=lambda start: int(start.env["RANK"]))
    assert [int(start.env["RANK"]) for start in by_rank] == list(range(count))
    assert by_rank[0] is starts[0]  # MASTER_ADDR is the first task's node
    order = list(dict.fromkeys(start.node for start in by_rank))
    assert [start.node for start in by_rank] == sorted((s.node for s in starts), key=order.index)
    for start in starts:
        local = [other for other in by_rank if other.node == start.node]
        numbers = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")
        expected = [local.index(start), len(local), order.index(start.node), len(order)]
        assert [int(start.env[name]) for name in numbers] == expected
        own = rig.task(1, int(start.env["RAYKORN_TASK_INDEX"])).devices
        assert (len(set(start.devices)), start.devices[local.index(start)]) == (len(local), own[0])
        assert "PET_NNODES" not in start.env


@pytest.mark.parametrize(
    ("cpus", "count", "spread"),
    [([8, 2], 4, [4]), ([3, 3, 3], 4, [2, 2]), ([5, 1, 3], 6, [3, 3]), ([3, 1], 4, [1, 3])],
)
def test_a_torch_gang_has_as_many_members_on_each_node_if_it_can(cpus, count, spread):
    rig = Rig(nodes=[(f"n{n}", amount) for n, amount in enumerate(cpus)])
    rig.submit(count=count, gang=True, torch=True)
    rig.wait(1)
    assert sorted(Counter(start.node for start in latest_starts(rig)).values()) == spread


def test_a_new_shim_starts_a_torch_member_with_the_same_ranks_and_devices():
    rig = Rig(nodes=[("n1", 2), ("n2", 2)])
    rig.submit(gpu=1, count=4, gang=True, torch=True)
    while not rig.commands_of(b.Start):
        rig.step(rig.ready_channels()[0])
    before, rig.commands = latest_starts(rig), []
    rig.restart(SHIM)
    rig.settle()
    assert latest_starts(rig) == before


def test_an_ordinary_gang_tells_torchrun_of_its_rendezvous_unless_the_job_does():
    rig = Rig(nodes=[("n1", 2), ("n2", 2)])
    rig.submit(cpu=1.5, gpu=2, count=2, gang=True, env={"PET_MASTER_ADDR": "mine"})
    rig.wait(1)
    for index, start in enumerate(latest_starts(rig)):
        assert {name: value for name, value in start.env.items() if name[:4] == "PET_"} == {
            "PET_NNODES": "2",
            "PET_NODE_RANK": str(index),
            "PET_NPROC_PER_NODE": "2",
            "PET_MASTER_ADDR": "mine",
            "PET_MASTER_PORT": start.env["MASTER_PORT"],
        }
        assert start.env["RAYKORN_CPUS"] == "1.5"


def test_a_standalone_torchrun_is_told_of_no_other_node():
    rig = Rig()
    rig.submit("torchrun --standalone train.py", count=2, gang=True)
    rig.wait(1)
    assert ["PET_NNODES" in start.env for start in latest_starts(rig)] == [False, False]
