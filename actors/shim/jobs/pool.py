"""The placement groups of tasks that are not in a gang.

Ray is slow to create a placement group, so a finished task's is kept idle for a moment, and the
next task of the same size on that node reuses it. The core counts that capacity as free, but Ray
does not. So the pool also counts what our groups hold on each node, and removes idle ones whenever
a new group would not fit beside them.
"""

from collections import Counter, defaultdict
from typing import NamedTuple

from raykorn.actors.runtime.placement_groups import PlacementGroups
from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Task
from raykorn.protocol.backend import CreatePlacementGroup, NodeUp, PlacementGroupsListed
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import GPU, Resources

IDLE_FOR = 1.0  # seconds for which an unused placement group is kept


class IdleGroup(NamedTuple):
    node: str
    resources: Resources
    devices: Devices  # the GPUs that Ray gave it


class PlacementGroupPool:
    def __init__(self, state: State) -> None:
        self._state = state
        self.groups = PlacementGroups(state.commands, state.counters.placement_group)
        self.holders: dict[int, Task] = {}  # by group id: the task that uses it
        self.idle: dict[int, IdleGroup] = {}  # by group id
        self.timers: Timers[int] = Timers()  # when each idle group is removed
        self._idle_on: dict[str, dict[int, IdleGroup]] = defaultdict(dict)  # `idle`, by node
        # By node: what all our placement groups hold there, including idle ones and gangs'.
        self._reserved_on: dict[str, Counter[str]] = defaultdict(Counter)

    def new_id(self) -> int:
        self._state.counters.placement_group += 1
        self._state.counters_changed = True
        return self._state.counters.placement_group

    def reuse(self, task: Task, resources: Resources) -> Devices | None:
        """Give the task an idle group of its size on its node, if any. Returns the group's GPUs."""
        for id, idle in self._idle_on[task.node].items():
            if idle.resources == resources:
                self._take_idle(id)
                task.placement_group, self.holders[id] = id, task
                return idle.devices
        return None

    def count(self, task: Task, resources: Resources) -> None:
        """Count what a task's new group will hold, and remove idle groups that are in its way."""
        for bundle in task.bundles:
            self._count_on(bundle.node, resources)

    def _count_on(self, name: str, resources: Resources) -> None:
        reserved, idle = self._reserved_on[name], self._idle_on[name]
        reserved.update(resources)
        node = self._state.nodes.get(name)
        while node and idle and any(reserved[n] > _available(node, n) for n in resources):
            self._remove_idle(next(iter(idle)))
        # Fractions of GPUs may fit in total and yet not on any one device, so free them all.
        if GPU in resources:
            for id in [id for id in idle if GPU in idle[id].resources]:
                self._remove_idle(id)

    def uncount(self, node: str, resources: Resources) -> None:
        self._reserved_on[node].subtract(resources)
        if not any(self._reserved_on[node].values()):
            del self._reserved_on[node]
            self._idle_on.pop(node, None)

    def create(self, task: Task, resources: Resources) -> None:
        self.holders[task.placement_group] = task
        more = [bundle.node for bundle in task.more_bundles]
        self.groups.create(
            CreatePlacementGroup(task.placement_group, task.node, resources, more_nodes=more)
        )

    def adopt(self, task: Task, ready: bool) -> None:
        """Take over the group that the previous shim created for this task."""
        self.holders[task.placement_group] = task
        self.groups.adopt(task.placement_group, ready)

    def release(self, task: Task, resources: Resources) -> None:
        """The attempt has ended. Its group stays idle if it can be reused, or else is removed."""
        state, id = self._state, task.placement_group
        del self.holders[id]
        node = state.nodes.get(task.node)
        intact = self.groups.wanted[id] and node and node.generation == task.generation
        self.idle[id] = self._idle_on[task.node][id] = IdleGroup(task.node, resources, task.devices)
        for bundle in task.more_bundles:
            self.uncount(bundle.node, resources)
        # Removing a Ray program's placement group is what ends the last of its tasks and actors.
        if intact and not (state.closing or state.jobs[task.job].spec.bundles):
            self.timers.set(id, state.now + IDLE_FOR)
        else:
            self._remove_idle(id)

    def remove_idle_on(self, node: str) -> None:
        for id in list(self._idle_on.get(node, ())):
            self._remove_idle(id)

    def reconcile(self, listed: PlacementGroupsListed) -> list[Task]:
        """Compare with the backend's listing. Returns the tasks whose placement group is lost."""
        lost = self.groups.reconcile(listed)
        for id in lost:
            self.groups.adopt(id, ready=False)  # so that it is not reused, or reported again
            if id in self.idle:
                self._remove_idle(id)
        return [self.holders[id] for id in lost if id in self.holders]

    def advance(self) -> None:
        for id in self.timers.due(self._state.now):
            self._remove_idle(id)
        self.groups.advance(self._state.now)

    def _remove_idle(self, id: int) -> None:
        idle = self._take_idle(id)
        self.uncount(idle.node, idle.resources)
        self.groups.remove(id)

    def _take_idle(self, id: int) -> IdleGroup:
        idle = self.idle.pop(id)
        del self._idle_on[idle.node][id]
        self.timers.cancel(id)
        return idle


def _available(node: NodeUp, resource: str) -> int:
    """The node's capacity, less what foreign work holds."""
    return node.capacity.get(resource, 0) - node.foreign.get(resource, 0)
