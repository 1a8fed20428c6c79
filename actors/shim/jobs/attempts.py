"""One attempt, from its ask to its release.

    delayed > waiting > reserving > starting > running > stopping > ended

Every attempt ends in `_end`, once, and that is the only place that sends a release.
"""

from collections import Counter
from collections.abc import Callable
from signal import Signals

from msgspec.structs import replace

from raykorn.actors.runtime.placement_groups import reserve_timeout
from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim import task_spans
from raykorn.actors.shim.jobs import orders
from raykorn.actors.shim.jobs.pool import Pool
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import ON_A_NODE, Bundle, Job, Outcome, Stage, Task
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.jobs import bundle_key
from raykorn.protocol.resources import MEMORY, show_amount
from raykorn.protocol.units import show_duration
from raykorn.tracing.spans import RESERVE, START, WAIT

RUNS_KEPT = 20
DISMISSED = "stopped, as its leader had finished"
_SIGNALS = {signal.value: signal.name for signal in Signals}


class Attempts:
    def __init__(self, state: State, on_unit_ended: Callable[[list[Task]], None]) -> None:
        self._state = state
        self._on_unit_ended = on_unit_ended
        self._live: Counter[int] = Counter()  # by job, for gangs
        self._doomed: set[int] = set()  # gangs whose members have all been told to stop
        self.pool = Pool(state)
        self.timers: Timers[Task] = Timers()

    # Toward a process

    def open(self, unit: list[Task]) -> None:
        """Take on new attempts, or those that the journal holds."""
        state = self._state
        job = state.jobs[unit[0].job]
        for task in unit:
            state.tasks[task.job][task.index] = task
            if task.stage is not Stage.ENDED:
                state.attempts[task.key] = task
                if job.spec.gang:
                    self._live[job.number] += 1
        if unit[0].stage is Stage.DELAYED:
            self.timers.set(unit[0], unit[0].since)
        elif unit[0].stage is Stage.WAITING:
            self._ask(unit)

    def granted(self, grants: list[m.Granted]) -> None:
        state = self._state
        # An attempt that has ended sent its release then, and that release ends this grant too.
        unit = [state.attempts[grant.key] for grant in grants if grant.key in state.attempts]
        if not unit or state.closing:
            return
        job = state.jobs[unit[0].job]
        bundles = [Bundle(grant.node, grant.generation, grant.devices) for grant in grants]
        if gone := next((bundle for bundle in bundles if not self._is_there(bundle)), None):
            self.interrupt(unit[0], Outcome.INTERRUPTED, f"node {gone.node} was lost")
            return
        for task, grant in zip(unit, grants, strict=False):
            state.trace(task, WAIT, task.since, waited_for=grant.waited_for, after=task.reason)
            task.node, task.generation, task.devices = grant.node, grant.generation, grant.devices
            task.more_bundles = bundles[len(unit) :]
            task.nominated_node = task.reason = ""
            state.move(task, Stage.RESERVING)
            ordinary = not (job.spec.gang or job.spec.bundles)
            if ordinary and (found := self.pool.reuse(task, job.resources(task))) is not None:
                self._start(task, found)
                return
            task.placement_group = self.pool.new_id()
            self.pool.count(task, job.resources(task))
        if job.spec.gang:
            keys = [task.key for task in unit]
            state.placeholders.send(orders.placeholders(job, unit), keys, "placeholder")
        else:
            self._reserve(unit[0])

    def reserved(self, event: b.PlacementGroupReady) -> None:
        task = self.pool.holders.get(event.id)
        if task and task.stage is Stage.RESERVING and self.pool.reservations.confirm(event.id):
            self._state.trace(task, RESERVE, task.since)
            for number, devices in enumerate(event.more_devices):
                task.more_bundles[number] = replace(task.more_bundles[number], devices=devices)
                self._state.core.send(m.MoveDevices(bundle_key(task.key, number + 1), devices))
            self._start(task, event.devices)

    def gang_placed(self, message: m.GangPlaced) -> None:
        """The hand-over: one commit takes every member from its placeholder to starting."""
        state = self._state
        gang = [state.attempts[key] for key in message.devices if key in state.attempts]
        if not gang or gang[0].stage is not Stage.RESERVING:
            return
        job = state.jobs[gang[0].job]
        job.address = message.address
        state.save(job)
        neighbours: Counter[str] = Counter()
        for task in gang:
            task.local_rank = neighbours[task.node]
            neighbours[task.node] += 1
            self._start(task, message.devices[task.key])

    def started(self, key: str, node: str, at: float) -> None:
        state = self._state
        if (task := state.attempts.get(key)) is None:
            state.commands.append(b.Stop(key, node))
        elif task.started is None and task.stage in ON_A_NODE:
            job = state.jobs[task.job]
            task.started, job.started = at, job.started or at
            job.running += 1
            state.save(job)
            state.save(task)
            if task.stage is Stage.STARTING:
                state.trace(task, START, task.since, at)
                state.move(task, Stage.RUNNING)

    def _ask(self, unit: list[Task]) -> None:
        for message in orders.asks(self._state.jobs[unit[0].job], unit):
            self._state.core.send(message, [task.key for task in unit], "ask")

    def _reserve(self, task: Task) -> None:
        self.timers.set(task, deadline := task.since + reserve_timeout(len(task.more_bundles)))
        if self._state.now < deadline:
            self.pool.order(task, self._state.jobs[task.job].resources(task))

    def _is_there(self, bundle: Bundle) -> bool:
        node = self._state.nodes.get(bundle.node)
        return node is not None and node.generation == bundle.generation

    def _start(self, task: Task, devices: m.Devices) -> None:
        state = self._state
        self.timers.cancel(task)
        if devices != task.devices:
            task.devices = devices
            state.core.send(m.MoveDevices(task.key, devices))
        task.runs = [*task.runs[1 - RUNS_KEPT :], (task.attempt, task.node)]
        state.move(task, Stage.STARTING)
        self._order_start(task)

    def _order_start(self, task: Task) -> None:
        state = self._state
        state.commands.append(orders.start(state.jobs[task.job], task, state.traceparent(task.key)))

    # Toward the end

    def interrupt(self, task: Task, outcome: Outcome, reason: str) -> None:
        """End the attempt as soon as its stage allows. The first reason stands."""
        if task.stage in (Stage.STARTING, Stage.RUNNING):
            task.outcome, task.reason = outcome, reason
            self._state.move(task, Stage.STOPPING)
            self._state.commands.append(b.Stop(task.key, task.node))
            self._doom_gang(task)
        elif task.stage in (Stage.DELAYED, Stage.WAITING, Stage.RESERVING):
            self._end(task, outcome, reason)

    def exited(self, event: b.Exited) -> None:
        state = self._state
        state.commands.append(b.Forget(event.key, event.node))
        if (task := state.attempts.get(event.key)) is None:
            return
        if event.started is not None:
            self.started(event.key, event.node, event.started)
        task.exit_code, task.signal, task.finished = event.code, event.signal, event.at
        if event.lost:
            self.lose(
                task, event.error or f"it was lost on node {task.node}", event.started is None
            )
        elif event.timed_out and not task.cancel:
            limit = show_duration(state.jobs[task.job].spec.time_limit or 0)
            self._end(task, Outcome.FAILED, f"it reached its time limit of {limit}")
        elif event.excess_memory and not task.cancel:
            asked = state.jobs[task.job].resources(task)[MEMORY]
            used, limit = (show_amount(MEMORY, n) for n in (event.excess_memory, asked))
            self._end(task, Outcome.FAILED, f"it used {used} of memory, and had asked for {limit}")
        elif event.stopped and task.outcome:
            self._end(task, task.outcome, task.reason)
        elif event.stopped:
            self._end(task, Outcome.INTERRUPTED, f"node {task.node} stopped it")
        elif event.code == 0:
            self._end(task, Outcome.SUCCEEDED, "")
        elif event.signal:
            name = _SIGNALS.get(event.signal, f"signal {event.signal}")
            self._end(task, Outcome.FAILED, f"killed by {name}")
        else:
            self._end(task, Outcome.FAILED, event.error or f"exit status {event.code}")

    def lose(self, task: Task, reason: str, never_ran: bool = False) -> None:
        """There is no process to stop any more."""
        # A member that was being stopped for its gang may be the very cause of their trouble.
        for_its_gang = task.outcome is Outcome.CANCELLED and not (task.cancel or never_ran)
        if task.outcome and not for_its_gang:
            self._end(task, task.outcome, task.reason)
        else:
            self._end(task, Outcome.INTERRUPTED, reason)

    def _end(self, task: Task, outcome: Outcome, reason: str) -> None:
        state, stage = self._state, task.stage
        job = state.jobs[task.job]
        task.outcome, task.reason, task.nominated_node = outcome, reason, ""
        task.finished = task.finished or state.now
        self._trace_end(task)
        state.move(task, Stage.ENDED)
        del state.attempts[task.key]
        self.timers.cancel(task)
        if task.started is not None:
            job.running -= 1
            state.uses.append(job.use(task, task.finished))
            state.save(job)
        if task.placement_group and job.spec.gang:
            self.pool.uncount(task.node, job.resources(task))
            state.placeholders.send(m.RemovePlaceholder(task.placement_group))
        elif task.placement_group:
            self.pool.give_back(task, job.resources(task))
        task.placement_group = 0
        for key in job.keys(task) if stage is not Stage.DELAYED else ():
            state.core.send(m.Release(key), [key], "release")
        if job.spec.gang:
            self._live[job.number] -= 1
            if self._live[job.number]:
                if outcome is not Outcome.SUCCEEDED:
                    self._doom_gang(task)
                elif job.spec.group(task.index).leader:
                    self._dismiss_followers(task)
                return
            del self._live[job.number]
            self._doomed.discard(job.number)
        self._on_unit_ended(state.unit(task))

    def _doom_gang(self, culprit: Task) -> None:
        """A gang runs whole or not at all."""
        state = self._state
        if state.jobs[culprit.job].spec.gang and culprit.job not in self._doomed:
            self._doomed.add(culprit.job)
            for task in state.unit(culprit):
                self.interrupt(
                    task, Outcome.CANCELLED, f"stopped with {culprit.id}: {culprit.reason}"
                )

    def _dismiss_followers(self, leader: Task) -> None:
        job, gang = self._state.jobs[leader.job], self._state.unit(leader)
        if leaders_succeeded(job, gang) and job.number not in self._doomed:
            self._doomed.add(job.number)
            for task in gang:
                self.interrupt(task, Outcome.SUCCEEDED, DISMISSED)

    def _trace_end(self, task: Task) -> None:
        state = self._state
        if task.started is not None:
            state.spans.append(task_spans.run(state.jobs[task.job], task, state.now))
        elif task.stage is Stage.DELAYED:
            self._trace_back_off(task)
        elif task.stage is Stage.WAITING:
            obstacle = state.obstacles.get(task.job, "")
            state.trace(task, WAIT, task.since, error=task.reason, waited_for=obstacle)
        else:
            name = RESERVE if task.stage is Stage.RESERVING else START
            state.trace(task, name, task.since, error=task.reason)

    def _trace_back_off(self, task: Task) -> None:
        state = self._state
        if task.delayed:  # an older journal's task has none
            state.spans.append(task_spans.back_off(state.jobs[task.job], task, state.now))

    # Time, nodes and recovery

    def advance(self) -> None:
        state = self._state
        for task in self.timers.due(state.now):
            if task.stage is Stage.DELAYED:
                for member in (unit := state.unit(task)):
                    self._trace_back_off(member)
                    state.move(member, Stage.WAITING)
                self._ask(unit)
            else:
                reason = f"node {task.node} did not give the room in time"
                self._end(task, Outcome.INTERRUPTED, reason)
        self.pool.advance()

    def node_lost(self, name: str) -> None:
        self.pool.discard_on(name)
        for task in list(self._state.attempts.values()):
            if task.node == name and task.stage not in (Stage.ENDED, Stage.DONE):
                self.lose(task, f"node {name} was lost")
            elif any(bundle.node == name for bundle in task.more_bundles):
                self.interrupt(task, Outcome.INTERRUPTED, f"node {name} was lost")

    def resume(self) -> None:
        """Pick up each journalled attempt where it was. Every order may be given twice."""
        state = self._state
        placed = [task for task in state.attempts.values() if task.node]
        for task in placed:
            job = state.jobs[task.job]
            self.pool.count(task, job.resources(task))
            if not job.spec.gang:
                self.pool.adopt(task, ready=task.stage is not Stage.RESERVING)
        stopping = [task for task in placed if task.stage is Stage.STOPPING]
        for task in placed:
            if task.stage in (Stage.ENDED, Stage.DONE):
                continue
            if task.node not in state.nodes:
                self.lose(task, f"node {task.node} was lost")
            for bundle in task.bundles:
                if not self._is_there(bundle):  # a restarted node's disk may say how it ended
                    fate = "restarted" if bundle.node in state.nodes else "lost"
                    self.interrupt(task, Outcome.INTERRUPTED, f"node {bundle.node} was {fate}")
        state.commands += [b.Stop(t.key, t.node) for t in stopping if t.stage is Stage.STOPPING]
        for task in placed:
            if task.stage is Stage.RESERVING and not state.jobs[task.job].spec.gang:
                self._reserve(task)
            elif task.stage is Stage.STARTING:
                self._order_start(task)


def leaders_succeeded(job: Job, gang: list[Task]) -> bool:
    leaders = [task for task in gang if job.spec.group(task.index).leader]
    return {(task.stage, task.outcome) for task in leaders} == {(Stage.ENDED, Outcome.SUCCEEDED)}
