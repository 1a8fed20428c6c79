"""Ordinary tasks' reservations. They are slow to make, so a finished task's is kept a while."""

from collections import Counter, defaultdict
from typing import NamedTuple

from raykorn.actors.runtime.placement_groups import PlacementGroups
from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Task
from raykorn.protocol.backend import CreatePlacementGroup, NodeUp, PlacementGroupsListed
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import GPU, Resources

IDLE_FOR = 1.0


class Idle(NamedTuple):
    node: str
    resources: Resources
    devices: Devices


class Pool:
    def __init__(self, state: State) -> None:
        self._state = state
        self.reservations = PlacementGroups(state.commands, state.counters.placement_group)
        self.holders: dict[int, Task] = {}
        self.idle: dict[int, Idle] = {}
        self.timers: Timers[int] = Timers()
        self._idle_on: dict[str, dict[int, Idle]] = defaultdict(dict)
        self._reserved_on: dict[str, Counter[str]] = defaultdict(Counter)  # gangs' and idle too

    def new_id(self) -> int:
        self._state.counters.placement_group += 1
        self._state.counters_changed = True
        return self._state.counters.placement_group

    def reuse(self, task: Task, resources: Resources) -> Devices | None:
        """Give the task an idle reservation of its shape, if there is one. Returns its GPUs."""
        for id, idle in self._idle_on[task.node].items():
            if idle.resources == resources:
                self._wake(id)
                task.placement_group, self.holders[id] = id, task
                return idle.devices
        return None

    def count(self, task: Task, resources: Resources) -> None:
        """Note the room that a task's reservation takes, and clear idle ones out of its way."""
        for bundle in task.bundles:
            self._count_on(bundle.node, resources)

    def _count_on(self, name: str, resources: Resources) -> None:
        reserved, idle = self._reserved_on[name], self._idle_on[name]
        reserved.update(resources)
        node = self._state.nodes.get(name)
        while node and idle and any(reserved[n] > _room(node, n) for n in resources):
            self.discard(next(iter(idle)))
        if GPU in resources:  # shares of devices do not add up, so leave Ray a free choice
            for id in [id for id in idle if GPU in idle[id].resources]:
                self.discard(id)

    def uncount(self, node: str, resources: Resources) -> None:
        self._reserved_on[node].subtract(resources)
        if not any(self._reserved_on[node].values()):
            del self._reserved_on[node]
            self._idle_on.pop(node, None)

    def order(self, task: Task, resources: Resources) -> None:
        self.holders[task.placement_group] = task
        more = [bundle.node for bundle in task.more_bundles]
        self.reservations.make(
            CreatePlacementGroup(task.placement_group, task.node, resources, more_nodes=more)
        )

    def adopt(self, task: Task, ready: bool) -> None:
        self.holders[task.placement_group] = task
        self.reservations.adopt(task.placement_group, ready)

    def give_back(self, task: Task, resources: Resources) -> None:
        state, id = self._state, task.placement_group
        del self.holders[id]
        node = state.nodes.get(task.node)
        sound = self.reservations.wanted[id] and node and node.generation == task.generation
        self.idle[id] = self._idle_on[task.node][id] = Idle(task.node, resources, task.devices)
        for bundle in task.more_bundles:
            self.uncount(bundle.node, resources)
        # Removing a Ray program's reservation is what ends the last of its tasks and actors.
        if sound and not (state.closing or state.jobs[task.job].spec.bundles):
            self.timers.set(id, state.now + IDLE_FOR)
        else:
            self.discard(id)

    def discard(self, id: int) -> None:
        idle = self._wake(id)
        self.uncount(idle.node, idle.resources)
        self.reservations.remove(id)

    def discard_on(self, node: str) -> None:
        for id in list(self._idle_on.get(node, ())):
            self.discard(id)

    def reconcile(self, listed: PlacementGroupsListed) -> list[Task]:
        """Returns the tasks whose reservation is gone."""
        lost = self.reservations.reconcile(listed)
        for id in lost:
            self.reservations.adopt(id, ready=False)
            if id in self.idle:
                self.discard(id)
        return [self.holders[id] for id in lost if id in self.holders]

    def advance(self) -> None:
        for id in self.timers.due(self._state.now):
            self.discard(id)
        self.reservations.advance(self._state.now)

    def _wake(self, id: int) -> Idle:
        idle = self.idle.pop(id)
        del self._idle_on[idle.node][id]
        self.timers.cancel(id)
        return idle


def _room(node: NodeUp, resource: str) -> int:
    return node.capacity.get(resource, 0) - node.foreign.get(resource, 0)
