"""Preemption by priority within a queue, for a gang, of a gang, and after a minimum run time."""

import pytest

from raykorn.protocol import messages as m
from tests.actors.core.harness import Harness, amounts, queue


def guaranteed(cpus):
    return f"resources: {{guaranteed: {{vcore: {cpus}}}}}"


def cluster(*queues, nodes=2):
    core = Harness(f"[{', '.join(queues)}]")
    for number in range(nodes):
        core.node(f"n{number}", {"rack": f"r{number // 2}"}, cpu=2)
    core.app("a")
    core.app("b")
    core.app("z", "owner" if len(queues) > 1 else "q")
    return core


@pytest.mark.parametrize("more", ["", "resources: {max: {vcore: 2}}"])
@pytest.mark.parametrize("switch", ["enabled", "disabled"])
def test_a_higher_priority_evicts_a_lower_in_its_own_queue(switch, more):
    core = cluster(queue(more=more, preemption_priority=switch), nodes=2 if more else 1)
    core.ask("a-1", priority=5)
    core.ask("b-1", priority=4)
    core.ask("z-1", "z-2", priority=5)
    core.wait(60)
    assert core.evicted == (["b-1"] if switch == "enabled" else [])
    core.release("b-1")
    assert sorted(core.placed) == ["a-1", "z-1"]


def test_what_others_have_borrowed_goes_before_its_own_queues_work():
    core = cluster(queue(), queue("owner", guaranteed(4), preemption_priority="enabled"), nodes=1)
    core.app("y", "owner")
    core.ask("a-1", "y-1")
    core.ask("z-1", priority=1)
    core.wait(5)
    assert core.evicted == ["a-1"]


def test_a_victim_has_its_minimum_run_time():
    core = cluster(queue(preemption_minruntime="1m"), queue("owner", guaranteed(4)), nodes=1)
    core.ask("a-1", cpu=2)
    core.ask("z-1")
    core.wait(59)
    assert core.evicted == []
    core.wait(2)
    assert core.evicted == ["a-1"]


def test_a_gang_preempts_across_nodes_and_starts_only_whole():
    core = cluster(queue(), queue("owner", guaranteed(4), preemption_gangs="enabled"), nodes=3)
    core.ask("a-1", "a-2", "a-3", "a-4", "a-5")
    core.gang("z-1", "z-2", cpu=2)
    core.ask("b-1", "b-2", cpu=1.5)
    core.wait(5)
    *first, last = core.evicted
    assert len(first) == 2
    core.release(*first)
    assert not core.decided(m.GangGranted)
    core.release(last)
    assert sorted(key[0] for key in core.placed) == [*"aazz"]


def test_a_gang_that_cannot_be_placed_whole_evicts_nothing():
    core = cluster(queue(), queue("owner", guaranteed(4), preemption_gangs="enabled"))
    core.ask("a-1", cpu=2)
    core.ask("b-1", cpu=2, priority=9)
    core.gang("z-1", "z-2", cpu=2)
    core.wait(60)
    assert core.evicted == []


def test_a_gang_that_needs_one_rack_preempts_within_one():
    core = cluster(queue(), queue("owner", guaranteed(4), preemption_gangs="enabled"), nodes=4)
    for number in (0, 2, 3):
        core.ask(f"a-{number}", cpu=2, node=f"n{number}")
    core.gang("z-1", "z-2", cpu=2, same="rack", same_required=True)
    core.wait(5)
    assert core.evicted == ["a-0"]


def test_a_gang_is_evicted_whole_and_all_its_capacity_counts():
    core = cluster(queue(), queue("owner", guaranteed(4)))
    core.gang("a-1", "a-2", "a-3")
    core.ask("b-1", priority=9)
    core.ask("z-1")
    core.wait(5)
    assert sorted(core.evicted) == ["a-1", "a-2", "a-3"]
    core.ask("z-2", "z-3")
    core.wait(5)
    assert (len(core.evicted), len(core.decided(m.Nominated))) == (3, 3)


def test_a_gang_whose_loss_would_break_its_own_guarantee_stays():
    core = cluster(queue(more=guaranteed(3)), queue("owner", guaranteed(1)))
    core.ask("b-1")
    core.wait(1)
    core.gang("a-1", "a-2", "a-3")
    core.ask("z-1")
    core.wait(60)
    assert core.evicted == ["b-1"]


def test_a_gang_too_large_for_its_guarantee_is_evicted_and_does_not_preempt_in_turn():
    sides = (queue(name, guaranteed(2), preemption_gangs="enabled") for name in ("q", "owner"))
    core = cluster(*sides)
    core.gang(*(members := ["a-1", "a-2", "a-3", "a-4"]))
    core.ask("z-1")
    core.wait(5)
    assert sorted(core.evicted) == members
    core.release(*members)
    core.gang("a-5", "a-6", "a-7", "a-8")
    core.wait(60)
    assert (sorted(core.evicted), list(core.placed)) == (members, ["z-1"])


@pytest.mark.parametrize(("switch", "victims"), [("enabled", 4), ("disabled", 1)])
def test_task_groups_are_evicted_whole_only_on_request(switch, victims):
    core = cluster(queue(preemption_gangs=switch), queue("owner", guaranteed(4)))
    core.send(*(m.Ask(f"a-{n}", "a", amounts(1), task_group="t") for n in range(4)))
    core.ask("z-1")
    core.wait(5)
    assert len(core.evicted) == victims
