"""Successors, as the shim sends them to nodes and takes them back.

`actors/core/scheduling/successors.py` says what a slot is, and when the core names successors.

A successor is `queued`: it is in the journal, and then with its node, which starts it as soon as
the slot is free. Only the node knows whether that has happened. So to close a slot, the shim sends
a `Recall`, and gives back to the core just those successors that the node says it has dropped. They
wait again as the same attempt, and nothing shows that they were ever queued.

A slot is also closed if nothing starts in it for a while, so that no task waits behind one that
has turned out long, and after a restart of the shim or the core.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m

SHORT = 0.5  # seconds: the longest run that is short, and the most work that a slot has queued
SAMPLE = 8  # a job's tasks are judged by the longest of each so many runs
MAX_SUCCESSORS = 16  # in one slot
STALLED_AFTER = 2.0  # also how often a `Recall` is repeated


class Naming(NamedTuple):
    """When the core named a successor, and what it had waited for until then."""

    at: float
    waited_for: str


@dataclass(eq=False)
class Slot:
    name: str  # the key of the attempt that was granted it
    members: dict[Task, Naming | None]  # those that have not ended, in order
    closed: bool = False  # it takes no more successors
    stop_reason: str = ""  # if set, a member that starts is stopped


@dataclass
class RunTimes:
    longest: float = 0.0  # among the runs of this sample
    runs: int = 0
    successors: int = 0  # how many the core was last told that a slot may have


@dataclass
class Slots:
    _state: State
    by_name: dict[str, Slot] = field(default_factory=dict)  # only those that have had successors
    timers: Timers[Slot] = field(default_factory=Timers)  # when each is recalled, or is again
    _run_times: dict[int, RunTimes] = field(default_factory=dict)  # by job number

    def of(self, task: Task) -> Slot | None:
        return self.by_name.get(task.slot or task.key) if self.by_name else None

    # Which jobs are short

    def note_run(self, job: Job, seconds: float) -> None:
        """An attempt has ended by itself after so long."""
        if job.spec.gang or job.spec.bundles or not self._state.core_knows(job):
            return
        times = self._run_times.setdefault(job.number, RunTimes())
        times.longest, times.runs = max(times.longest, seconds), times.runs + 1
        if times.runs == SAMPLE or seconds > SHORT:
            successors = int(SHORT / max(times.longest, SHORT / MAX_SUCCESSORS))
            if successors != times.successors:
                self._state.core.send(m.ShortTasks(job.id, successors))
            self._run_times[job.number] = RunTimes(successors=successors)

    def forget_job(self, job: Job) -> None:
        self._run_times.pop(job.number, None)

    # Members

    def add(self, message: m.Successors) -> list[Task]:
        """Returns the successors that are to be sent to the node. The rest go back to the core."""
        state = self._state
        named = filter(None, map(state.attempts.get, message.keys))
        if not (tasks := [task for task in named if task.stage is not Stage.HELD]):
            return []
        job = state.jobs[tasks[0].job]
        is_spent = state.budgets.forbids(job.queue, job.resources(tasks[0]))
        if is_spent or (slot := self._open_slot(message.slot)) is None:
            for task in reversed(tasks):  # each goes to the front
                state.core.send(m.GiveBack(task.key))
            return []
        first, naming = next(iter(slot.members)), Naming(state.now, message.waited_for)
        for task in tasks:
            task.node, task.generation, task.devices = first.node, first.generation, first.devices
            task.slot, slot.members[task] = slot.name, naming
            task.fence_after = first.fence_after
            self._move(task, Stage.QUEUED)
        if slot not in self.timers:
            self.timers.set(slot, state.now + STALLED_AFTER)
        return tasks

    def note_start(self, slot: Slot) -> None:
        if not slot.closed:
            self.timers.set(slot, self._state.now + STALLED_AFTER)

    def leave(self, task: Task) -> Task | None:
        """Take an attempt out of its slot, if it has one. Returns a member that is left."""
        if (slot := self.of(task)) is None:
            return None
        del slot.members[task]
        if not slot.members:
            del self.by_name[slot.name]
            self.timers.cancel(slot)
        return next(iter(slot.members), None)

    def dropped(self, event: b.Recalled) -> list[Task]:
        """The successors that will never start in the slot, last first. The answer may be stale."""
        tasks = filter(None, map(self._state.attempts.get, reversed(event.keys)))
        return [task for task in tasks if task.stage is Stage.QUEUED and task.slot == event.slot]

    def give_back(self, task: Task) -> None:
        task.node = task.generation = task.slot = ""
        task.devices, task.fence_after = (), 0.0
        self._move(task, Stage.WAITING)
        self._state.core.send(m.GiveBack(task.key))

    def adopt(self, task: Task) -> None:
        """A successor from the journal. The caller then closes its slot."""
        if (slot := self.by_name.get(task.slot)) is None:
            first = self._state.attempts.get(task.slot)
            slot = self.by_name[task.slot] = Slot(task.slot, {first: None} if first else {})
        slot.members[task] = None

    # Closing

    def close(self, slot: Slot) -> None:
        if not slot.closed:
            self._recall(slot)

    def close_all(self) -> None:
        """A new core does not know which jobs are short either, so it is told afresh."""
        self._run_times.clear()
        for slot in self.by_name.values():
            self.close(slot)

    def close_over_budget(self) -> None:
        state = self._state
        for slot in self.by_name.values():
            job = state.jobs[(first := next(iter(slot.members))).job]
            if state.budgets.forbids(job.queue, job.resources(first)):
                self.close(slot)

    def advance(self) -> None:
        for slot in self.timers.due(self._state.now):
            self._recall(slot)

    def _recall(self, slot: Slot) -> None:
        slot.closed = True
        if queued := [task for task in slot.members if task.stage is Stage.QUEUED]:
            keys = [task.key for task in queued]
            self._state.commands.append(b.Recall(slot.name, queued[0].node, keys))
            self.timers.set(slot, self._state.now + STALLED_AFTER)

    def _open_slot(self, name: str) -> Slot | None:
        state = self._state
        if slot := self.by_name.get(name):
            return None if slot.closed else slot
        first = state.attempts.get(name)
        if state.closing or not (first and first.stage in (Stage.STARTING, Stage.RUNNING)):
            return None
        # An older release gave each task a group of its own, which ends with it.
        if first.placement_group:
            return None
        slot = self.by_name[name] = Slot(name, {first: None})
        return slot

    def _move(self, task: Task, stage: Stage) -> None:
        """`since` stays the time at which it began to wait, in case it is given back."""
        task.move_to(stage, task.since)
        self._state.save(task)
