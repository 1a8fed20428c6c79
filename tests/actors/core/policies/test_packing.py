"""GPU packing, and keeping a gang within one rack."""

from random import Random

import pytest

from raykorn.protocol.resources import GPU
from raykorn.protocol.views import NEVER
from tests.actors.core.harness import Harness, queue


def cluster(packing="gpu"):
    core = Harness(f"[{queue(packing=packing)}]")
    core.app("a")
    return core


def test_work_without_gpus_keeps_off_gpu_nodes_while_it_can():
    core = cluster()
    core.node("gpu", cpu=16, gpu=2)
    core.node("plain", cpu=2)
    core.ask("a-1", "a-2", "a-3")
    assert list(core.placed.values()) == ["plain", "plain", "gpu"]


def test_it_leaves_a_gpu_the_cpus_that_asks_have_needed():
    core = cluster()
    core.node("rich", cpu=8, gpu=1)
    core.node("poor", cpu=4, gpu=1)
    core.ask("a-0", cpu=4, gpu=1)
    core.release("a-0")
    core.ask("a-1", cpu=3)
    assert core.placed == {"a-1": "rich"}


def test_fractions_fill_a_device_before_they_open_another():
    core = cluster()
    for name in ("n1", "n2"):
        core.node(name, cpu=8, gpu=1)
    core.ask("a-1", "a-2", gpu=0.5)
    core.ask("a-3", gpu=1)
    assert core.placed == {"a-1": "n1", "a-2": "n1", "a-3": "n2"}


def test_on_a_mixed_stream_it_strands_less_than_spreading():
    def stranded(packing):
        core, random = cluster(packing), Random(1)
        for number in range(20):
            core.node(f"n{number}", cpu=random.choice([32, 64]), gpu=4)
        for number in range(170):
            cpu, gpu = random.choice(
                [(8, 0), (4, 0.3), (4, 0.45), (8, 0.8), (12, 1), (12, 1), (16, 2)]
            )
            core.ask(key := f"a-{number}", cpu=cpu, gpu=gpu)
            core.release(*{key} - core.placed.keys())
        return 80_000 - core.state.tree.root.used[GPU]

    assert stranded("gpu") < stranded("default") * 0.85


def racks(*sizes):
    core = cluster("default")
    for rack, nodes in enumerate(sizes):
        for number in range(nodes):
            core.node(f"r{rack}-{number}", {"rack": f"r{rack}"}, cpu=1)
    return core


@pytest.mark.parametrize("same_required", [True, False])
def test_a_gang_takes_the_smallest_rack_that_holds_it(same_required):
    core = racks(4, 1, 3)
    core.gang("a-1", "a-2", same="rack", same_required=same_required)
    assert {node[:2] for node in core.placed.values()} == {"r2"}


def test_with_no_such_rack_a_gang_waits_or_spans_the_fewest():
    core = racks(1, 2, 1, 2)
    core.gang("a-1", "a-2", "a-3", same="rack", same_required=True)
    assert core.reason("a").startswith(f"{NEVER}no single rack is large")
    core.gang("a-4", "a-5", "a-6", "a-7", same="rack")
    assert sorted(node[:2] for node in core.placed.values()) == ["r1", "r1", "r3", "r3"]
