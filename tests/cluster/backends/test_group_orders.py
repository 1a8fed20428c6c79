"""`GroupOrders`, against a Ray whose every call ends only when the test lets it."""

import asyncio
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import pytest

from raykorn.actors.runtime.lifecycle import Background
from raykorn.cluster.backends.ray import group_orders
from raykorn.cluster.backends.ray.group_orders import MAX_CALLS, GroupOrders
from raykorn.protocol import backend as b
from raykorn.protocol.resources import CPU, GPU

LIST, remove = b.ListPlacementGroups(), b.RemovePlacementGroup


def create(id, resource=CPU, node="a"):
    return b.CreatePlacementGroup(id, node, {resource: 1000})


class SlowRay:
    def __init__(self, loop):
        self.loop = loop
        self.calls = []  # all that were made, like "create 1"
        self.waiting = {}  # by call: the future of its result
        self.events, self.failures = [], []
        self.background = Background(self.failures.append)
        groups = SimpleNamespace(
            create=lambda command, _: self.call(f"create {command.id}"),
            remove=lambda id: self.call(f"remove {id}"),
            listing=lambda: self.call("list"),
        )
        self.orders = GroupOrders(groups, self.find, None, self.events.extend, self.background)

    async def find(self, names):
        return [b.NodeUp(name, name, {}) for name in names]

    def call(self, name):
        self.calls.append(name)
        self.waiting[name] = self.loop.create_future()
        return self.waiting[name]

    def perform(self, *commands):
        for command in commands:
            self.loop.call_soon(self.orders.perform, command)
        self.settle()

    def answer(self, name, result=None):
        verb, _, id = name.partition(" ")
        if isinstance(result, Exception):
            self.waiting.pop(name).set_exception(result)
        else:
            group = SimpleNamespace(ready=partial(self.call, f"ready {id}"))
            self.waiting.pop(name).set_result(group if verb == "create" else result)
        self.settle()

    def make_ready(self, id):
        self.answer(f"create {id}")
        self.answer(f"ready {id}")

    def settle(self):
        for _ in range(20):
            self.loop.run_until_complete(asyncio.sleep(0))


@pytest.fixture
def ray(monkeypatch):
    with closing(asyncio.new_event_loop()) as loop:
        ray = SlowRay(loop)
        monkeypatch.setattr(group_orders, "in_thread", lambda call: call())
        monkeypatch.setattr(
            group_orders, "probe_devices", lambda _, __, command: ray.call(f"probe {command.id}")
        )
        yield ray
        loop.run_until_complete(ray.background.cancel())
    assert ray.failures == []


def test_calls_overlap_within_a_bound_and_a_withdrawn_creation_is_never_sent(ray):
    ray.perform(*map(create, range(MAX_CALLS + 2)))
    assert ray.calls == [f"create {id}" for id in range(MAX_CALLS)]
    ray.perform(remove(MAX_CALLS))
    ray.answer("create 0")
    ray.answer("create 1")
    assert {f"create {MAX_CALLS + 1}", f"remove {MAX_CALLS}"} <= set(ray.calls)
    assert f"create {MAX_CALLS}" not in ray.calls


def test_a_removal_follows_its_own_creation_and_precedes_later_ones(ray):
    ray.perform(create(1))
    ray.perform(remove(1), remove(2), create(3))
    ray.answer("remove 2")
    assert list(ray.waiting) == ["create 1"]
    ray.answer("create 1")
    assert list(ray.waiting) == ["remove 1"]
    ray.answer("remove 1")
    assert (list(ray.waiting), ray.events) == (["create 3"], [])


def test_a_repeat_retries_what_failed_and_otherwise_only_reports_again(ray):
    ray.perform(create(1, GPU), create(1, GPU))
    ray.make_ready(1)
    ray.perform(create(1, GPU))
    assert ray.calls == ["create 1", "ready 1", "probe 1"]
    ray.answer("probe 1", OSError("the worker died"))
    ray.perform(create(1, GPU))
    ray.make_ready(1)
    ray.answer("probe 1", (3,))
    ray.perform(create(1, GPU))
    assert (len(ray.calls), ray.events) == (6, [b.PlacementGroupReady(1, (3,))] * 2)


def test_a_nodes_probes_take_turns_and_a_removed_group_gives_up_its_turn(ray):
    ray.perform(create(1, GPU), create(2, GPU), create(3, GPU, node="b"))
    for id in (1, 2, 3):
        ray.make_ready(id)
    assert list(ray.waiting) == ["probe 1", "probe 3"]
    ray.perform(remove(1))
    assert "probe 2" in ray.waiting


def test_a_listing_follows_earlier_orders_and_holds_up_no_later_one(ray):
    ray.perform(create(1), remove(2), LIST)
    ray.answer("create 1")
    assert "list" not in ray.calls
    ray.answer("remove 2")
    ray.perform(create(3))
    ray.answer("ready 1")
    ray.make_ready(3)
    ray.answer("list", {1: False, 9: True})
    assert ray.events[-1] == b.PlacementGroupsListed({1: True, 3: True, 9: True})


def test_a_lost_group_is_not_reported_ready_again(ray):
    ray.perform(create(1))
    ray.make_ready(1)
    ray.perform(LIST)
    ray.answer("list", {})
    ray.perform(create(1))
    assert (ray.events[1:], list(ray.waiting)) == ([b.PlacementGroupsListed({})], ["create 1"])
