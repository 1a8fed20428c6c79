"""Takes each attempt of a task from its ask to its release.

    delayed -> waiting -> reserving -> starting -> running -> stopping -> ended
       held <->        <-> queued --------------->

`asks.py` decides between `held` and `waiting`. The core's grant ends `waiting`, and `reserving.py`
ends the next stage. A successor is `queued` on its node instead, as `slots.py` explains. The node's
reports drive the rest. An attempt can end from any stage, but once it may have a process it keeps
its resources until the node reports the exit or is lost.

Every attempt ends in `_end`, exactly once. Whether another follows is for `controller` to decide.
"""

import re
from collections import Counter
from collections.abc import Callable

from raykorn.actors.runtime.timers import Timers, earliest
from raykorn.actors.shim import history, task_spans
from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.jobs.asks import Asks
from raykorn.actors.shim.jobs.fencing import Fencing
from raykorn.actors.shim.jobs.reserving import Reserving
from raykorn.actors.shim.jobs.slots import Slot, Slots
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import (
    NOT_ASKING,
    ON_A_NODE,
    Bundle,
    EventKind,
    Job,
    Outcome,
    Stage,
    Task,
)
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.tracing.spans import RESERVE, START

RUNS_KEPT = 20  # how many attempts `Task.runs` lists
WARNINGS_KEPT = 5  # for each job
LEADER_FINISHED = "stopped, as its leader had finished"
DRAIN_MARGIN = 2.0  # seconds in which a stop reaches a node that Ray is about to remove


class Attempts:
    def __init__(self, state: State, on_ended: Callable[[list[Task]], None]) -> None:
        self._state = state
        self._on_ended = on_ended  # called when a lone task's attempt, or a whole gang's, has ended
        self._live_members: Counter[int] = Counter()  # by gang's job number: attempts not ended
        self._stopping_gangs: set[int] = set()  # job numbers; every member has been told to stop
        self.asks = Asks(state)
        self.reserving = Reserving(state, self._start, self.requeue)
        self.slots = Slots(state)
        self.fencing = Fencing(state)
        self.timers: Timers[Task] = Timers()  # the end of a back-off, or a stop for Ray's drain

    # Starting

    def open(self, tasks: list[Task]) -> None:
        """Track the attempts of a lone task or of a gang, whether new or from the journal."""
        state = self._state
        job = state.jobs[tasks[0].job]
        for task in tasks:
            state.tasks[task.job][task.index] = task
            if task.stage is not Stage.ENDED:
                state.attempts[task.key] = task
                if task.node:
                    state.place(task)
                if job.spec.gang:
                    self._live_members[job.number] += 1
        if tasks[0].stage is Stage.DELAYED and tasks[0].unfenced:
            self.fencing.wait(tasks[0])
        elif tasks[0].stage is Stage.DELAYED:
            self.timers.set(tasks[0], tasks[0].since)
        self.asks.opened(job, tasks)

    def fenced(self, event: b.Fenced) -> None:
        for first in self.fencing.fenced(event):
            for task in self._state.scheduling_unit(first):
                task.unfenced = []
                self._state.save(task)
            self.timers.set(first, first.since)  # it may have a back-off left

    def granted(self, grants: list[m.Granted]) -> None:
        """There is one grant for each member of a gang, or for each bundle of a Ray program."""
        state = self._state
        # An attempt that has ended has sent its release, and that release ends this grant too.
        tasks = [state.attempts[grant.key] for grant in grants if grant.key in state.attempts]
        if not tasks or state.closing or tasks[0].stage is Stage.HELD:
            return
        bundles = [Bundle(grant.node, grant.generation, grant.devices) for grant in grants]
        if lost := next((bundle for bundle in bundles if not state.is_up(bundle)), None):
            self.requeue(tasks[0], f"node {lost.node} was lost")
            return
        if objection := self._objection(tasks, bundles):
            self.requeue(tasks[0], objection)
            return
        for task, grant in zip(tasks, grants, strict=False):
            state.trace_wait(task, waited_for=grant.waited_for, after=task.reason)
            task.node, task.generation, task.devices = grant.node, grant.generation, grant.devices
            task.more_bundles = bundles[len(tasks) :]
            task.nominated_node = task.reason = ""
            state.move(task, Stage.RESERVING)
            state.place(task)
        self.reserving.begin(tasks)

    def _objection(self, tasks: list[Task], bundles: list[Bundle]) -> str:
        """Against a grant that crossed the news of a drain or of a spent budget, or a nominee's."""
        state, job = self._state, self._state.jobs[tasks[0].job]
        if state.drain_times:
            ends_by = state.now + translate.max_runtime(job.spec) - translate.START_ALLOWANCE
            for node in (bundle.node for bundle in bundles):
                if (drain := state.settings.drains.get(node)) and drain.at < ends_by:
                    return f"it could have outlasted the drain of node {node}"
        if state.budgets.spent:
            return state.budgets.forbids(job.queue, {n for t in tasks for n in job.resources(t)})
        return ""

    def named_successors(self, message: m.Successors) -> None:
        for task in self.slots.add(message):
            self._state.place(task)
            self.send_start(task)

    def started(self, key: str, node: str, at: float) -> None:
        state = self._state
        if (task := state.attempts.get(key)) is None:
            state.commands.append(b.Stop(key, node))  # the attempt has ended, so it must not run
        elif task.started is None and task.stage in ON_A_NODE:
            job = state.jobs[task.job]
            task.started, job.started = at, job.started or at
            job.running += 1
            state.save(job)
            state.save(task)
            state.budgets.started(job.use(task, at))
            self.send_time_limit(job, task)  # an update may have overtaken its start
            if task.slot:
                self._successor_started(task, at)
            elif task.stage is Stage.STARTING:
                state.trace(task, START, task.since, at)
                state.move(task, Stage.RUNNING)

    def measured(self, event: b.Measured) -> Task | None:
        """Returns the attempt, if it still runs."""
        if task := self._state.attempts.get(event.key):
            task.used, task.used_at = event.used, event.at
            task.gpus_idle_since = event.gpus_idle_since
            self._state.save(task)
        return task

    def send_time_limit(self, job: Job, task: Task) -> None:
        if job.has_new_time_limit and job.spec.time_limit and task.started is not None:
            self._state.commands.append(b.SetTimeLimit(task.key, task.node, job.spec.time_limit))

    def note_warnings(self, key: str, warnings: list[str]) -> None:
        if warnings and (task := self._state.attempts.get(key)):
            job = self._state.jobs[task.job]
            job.warnings = [*dict.fromkeys(job.warnings + warnings)][:WARNINGS_KEPT]
            self._state.save(job)

    def send_start(self, task: Task) -> None:
        state = self._state
        state.commands.append(
            translate.start(state.jobs[task.job], task, state.traceparent(task.key))
        )

    def _start(self, task: Task) -> None:
        _note_run(task)
        if node := self._state.nodes.get(task.node):
            task.fence_after = node.fence_after
        self._state.move(task, Stage.STARTING)
        self.send_start(task)
        self.plan_for_drain(task)

    def _successor_started(self, task: Task, at: float) -> None:
        state, slot = self._state, self.slots.by_name[task.slot]
        _note_run(task)
        self.slots.note_start(slot)
        if task.stage is Stage.QUEUED:
            named_at, waited_for = slot.members[task] or (at, "")
            state.trace_wait(task, named_at, waited_for=waited_for, after=task.reason)
            state.trace(task, START, named_at, at)
            task.reason = ""
            state.move(task, Stage.RUNNING)
            self.plan_for_drain(task)
            if slot.stop_reason:
                self.requeue(task, slot.stop_reason)

    # Ending

    def interrupt(self, task: Task, outcome: Outcome, reason: str) -> None:
        """End the attempt, or stop its process if it may have one. A second call does nothing."""
        if task.stage in (Stage.QUEUED, Stage.STARTING, Stage.RUNNING):
            if slot := self.slots.of(task):
                self.slots.close(slot)
            if task.stage is Stage.QUEUED:
                self._state.trace_wait(task, error=reason)
            task.outcome, task.reason = outcome, reason
            self._state.move(task, Stage.STOPPING)
            self._state.commands.append(b.Stop(task.key, task.node))
            self._stop_gang(task)
        elif task.stage in (*NOT_ASKING, Stage.WAITING, Stage.RESERVING):
            self._end(task, outcome, reason)

    def requeue(self, task: Task, reason: str) -> None:
        """Free the attempt's resources, through no fault of its own, so that it waits again."""
        if slot := self.slots.of(task):
            self.empty_slot(slot, reason)
        else:
            self.interrupt(task, Outcome.INTERRUPTED, reason)

    def empty_slot(self, slot: Slot, reason: str) -> None:
        """Stop the member that runs. The queued ones are recalled, and so keep their attempts."""
        slot.stop_reason = slot.stop_reason or reason
        self.slots.close(slot)
        for task in [task for task in slot.members if task.stage is not Stage.QUEUED]:
            self.interrupt(task, Outcome.INTERRUPTED, reason)

    def recalled(self, event: b.Recalled) -> None:
        for task in self.slots.dropped(event):
            self._leave_node(task)
            self.slots.give_back(task)
            if self.asks.room(job := self._state.jobs[task.job]) < 0:
                self.asks.withdraw(job, [task])

    def hold_excess(self, job: Job) -> None:
        """Take back what has not been sent to start, as far as a hold or `max_running` demands."""
        units = list(self._state.scheduling_units(job))[::-1]
        for tasks in units:
            if tasks[0].stage is Stage.WAITING and self.asks.room(job) < 0:
                self.asks.withdraw(job, tasks)
        for first, *_ in units:
            if first.stage is Stage.QUEUED and self.asks.room(job) < 0:
                self.slots.close(self.slots.by_name[first.slot])
            elif first.stage is Stage.RESERVING and self.asks.room(job) < 0:
                self.requeue(first, "its job was held" if job.held_by else "too many would run")

    def exited(self, event: b.Exited) -> None:
        state = self._state
        state.commands.append(b.Forget(event.key, event.node))
        if (task := state.attempts.get(event.key)) is None:
            return
        if event.started is not None:
            self.started(event.key, event.node, event.started)
        self.note_warnings(event.key, event.warnings)
        task.exit_code, task.signal, task.finished = event.code, event.signal, event.at
        task.passed_limit = event.timed_out or bool(event.excess_memory)
        if event.used:
            task.used, task.used_at = event.used, event.at
        if event.lost:
            reason = event.error or f"it was lost on node {task.node}"
            self.lose(task, reason, never_ran=event.started is None)
            return
        job = state.jobs[task.job]
        if event.started is not None and not event.stopped:
            self.slots.note_run(job, event.at - event.started)
        outcome, reason = translate.ending(job, task, event)
        if outcome is Outcome.FAILED and task.node_may_be_at_fault and state.is_bad(task.node):
            outcome, reason = Outcome.INTERRUPTED, f"{reason}, on the bad node {task.node}"
        self._end(task, outcome, reason)

    def lose(self, task: Task, reason: str, never_ran: bool = False) -> None:
        """End an attempt whose process, if it had one, has gone with its node or its runner."""
        # If this member was being stopped because another failed, its loss may be what caused that
        # failure. It then counts as interrupted, so that the gang uses no retry.
        for_its_gang = task.outcome is Outcome.CANCELLED and not (task.cancel or never_ran)
        if task.outcome and not for_its_gang:
            self._end(task, task.outcome, task.reason)
        else:
            self._end(task, Outcome.INTERRUPTED, reason)

    def _end(self, task: Task, outcome: Outcome, reason: str) -> None:
        state, stage = self._state, task.stage
        job = state.jobs[task.job]
        task.outcome, task.reason, task.nominated_node = outcome, reason, ""
        task.gpus_idle_since = None
        task.finished = task.finished or state.now
        self._trace_end(task)
        state.move(task, Stage.ENDED)
        del state.attempts[task.key]
        self.timers.cancel(task)
        self.fencing.forget(task)
        if stage in ON_A_NODE:
            self.fencing.note_end(task)
        if task.started is not None:
            job.running -= 1
            state.uses.append(use := job.use(task, task.finished))
            state.budgets.ended(use)
            state.save(job)
        if task.node:
            self._leave_node(task)
            self._record_end(job, task)
        self.asks.ended(job, task, stage)
        if job.spec.gang:
            self._live_members[job.number] -= 1
            if self._live_members[job.number]:
                if outcome is not Outcome.SUCCEEDED:
                    self._stop_gang(task)
                elif job.spec.group(task.index).leader:
                    self._stop_followers(task)
                return
            del self._live_members[job.number]
            self._stopping_gangs.discard(job.number)
        self._on_ended(state.scheduling_unit(task))

    def _leave_node(self, task: Task) -> None:
        self._state.unplace(task)
        self.reserving.end(task, successor=self.slots.leave(task))

    def _stop_gang(self, cause: Task) -> None:
        """Stop every other member, since a gang runs whole or not at all."""
        state = self._state
        if state.jobs[cause.job].spec.gang and cause.job not in self._stopping_gangs:
            self._stopping_gangs.add(cause.job)
            for task in state.scheduling_unit(cause):
                self.interrupt(task, Outcome.CANCELLED, f"stopped with {cause.id}: {cause.reason}")

    def _stop_followers(self, leader: Task) -> None:
        """Once all the leaders have succeeded, the rest of the gang is stopped as a success."""
        if leader.job in self._stopping_gangs:
            return
        job, gang = self._state.jobs[leader.job], self._state.scheduling_unit(leader)
        if leaders_succeeded(job, gang):
            self._stopping_gangs.add(job.number)
            for task in gang:
                self.interrupt(task, Outcome.SUCCEEDED, LEADER_FINISHED)

    def _record_end(self, job: Job, task: Task) -> None:
        """The next attempt will replace this record, so what it says goes into the history."""
        is_final = task.cancel or (task.outcome is Outcome.SUCCEEDED and not job.spec.gang)
        is_eventful = task.started is not None or task.outcome is Outcome.FAILED
        if is_eventful and not is_final:
            for event in history.of_task(job, task):
                if event.kind == EventKind.PREEMPTED and (other := self._preemptor(task)):
                    event = event._replace(text=f"{event.text}, of {other.user} in {other.queue}")
                self._state.events.append(event)

    def _preemptor(self, victim: Task) -> Job | None:
        """None if a lowered maximum has evicted it, or the preemptor's job has ended since."""
        by = victim.reason.removeprefix(history.PREEMPTED_BY)
        found = re.match(r"job-([0-9]+)", by)
        return self._state.jobs.get(int(found[1])) if found else None

    def _trace_end(self, task: Task) -> None:
        """Close the attempt's span, and that of the stage in which it ended."""
        state = self._state
        state.spans.append(task_spans.attempt(state.jobs[task.job], task, state.now))
        if task.started is not None:
            state.spans.append(task_spans.run(state.jobs[task.job], task, state.now))
        elif task.stage is Stage.DELAYED:
            self._trace_back_off(task)
        elif task.stage is Stage.HELD:
            state.spans.append(task_spans.held(state.jobs[task.job], task, state.now, task.reason))
        elif task.stage in task_spans.WAITING_STAGES:
            state.trace_wait(task, error=task.reason, waited_for=state.obstacles.get(task.job, ""))
        else:
            name = RESERVE if task.stage is Stage.RESERVING else START
            state.trace(task, name, task.since, error=task.reason)

    def _trace_back_off(self, task: Task) -> None:
        state = self._state
        if task.delayed:  # a record from an older journal lacks this field
            state.spans.append(task_spans.back_off(state.jobs[task.job], task, state.now))

    # Time and nodes

    def advance(self) -> None:
        state = self._state
        for task in self.timers.due(state.now):
            if task.stage is Stage.DELAYED:
                tasks, job = state.scheduling_unit(task), state.jobs[task.job]
                stage = Stage.WAITING if self.asks.may_ask(job) else Stage.HELD
                for member in tasks:
                    self._trace_back_off(member)
                    state.move(member, stage)
                self.asks.opened(job, tasks)
            else:
                self.requeue(task, "Ray is about to remove its node")
        self.slots.advance()
        self.reserving.advance()

    def next_timer(self) -> float | None:
        timers = (self.timers, self.slots.timers)
        return earliest(*(one.deadline() for one in timers), self.reserving.capacity.next_timer())

    def plan_for_drain(self, task: Task) -> None:
        """If Ray has a deadline for removing one of its nodes, stop it in time for its grace."""
        state = self._state
        nodes = filter(None, map(state.nodes.get, task.nodes))
        deadline = earliest(*(node.drain_deadline for node in nodes))
        if deadline is None or task.stage is Stage.QUEUED:
            self.timers.cancel(task)
        else:
            self.timers.set(task, deadline - state.jobs[task.job].spec.grace - DRAIN_MARGIN)

    def node_lost(self, name: str) -> None:
        self.reserving.capacity.node_lost(name)
        for task in self._state.placed_on(name):
            if task.node != name:
                self.requeue(task, f"node {name} was lost")
            elif task.stage not in (Stage.ENDED, Stage.DONE):  # or it went with its gang
                self.lose(task, f"node {name} was lost")


def leaders_succeeded(job: Job, gang: list[Task]) -> bool:
    """Whether the gang has leaders, and all of them have succeeded."""
    leaders = [task for task in gang if job.spec.group(task.index).leader]
    return {(task.stage, task.outcome) for task in leaders} == {(Stage.ENDED, Outcome.SUCCEEDED)}


def _note_run(task: Task) -> None:
    task.runs = [*task.runs[1 - RUNS_KEPT :], (task.attempt, task.node)]
