"""Takes each attempt of a task from its ask to its release.

    delayed -> waiting -> reserving -> starting -> running -> stopping -> ended

The core's grant ends `waiting`. `reserving` ends when the attempt has a placement group: from the
pool or, for a gang, from the placeholder manager. The node's reports drive the rest. An attempt can
end from any stage, but once it may have a process it keeps its resources until the node reports the
exit or is lost.

Every attempt ends in `_end`, exactly once, and that is the only place that sends a release. Whether
another attempt follows is for `controller` to decide.
"""

from collections import Counter
from collections.abc import Callable
from signal import Signals

from msgspec.structs import replace

from raykorn.actors.runtime.placement_groups import describe_timeout, reserve_timeout
from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim import task_spans
from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.jobs.pool import PlacementGroupPool
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import ON_A_NODE, Bundle, Job, Outcome, Stage, Task
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.jobs import bundle_key
from raykorn.protocol.resources import MEMORY, show_amount
from raykorn.protocol.units import show_duration
from raykorn.tracing.spans import RESERVE, START, WAIT

RUNS_KEPT = 20  # how many attempts `Task.runs` lists
LEADER_FINISHED = "stopped, as its leader had finished"
_SIGNALS = {signal.value: signal.name for signal in Signals}


class Attempts:
    def __init__(self, state: State, on_ended: Callable[[list[Task]], None]) -> None:
        self._state = state
        self._on_ended = on_ended  # called when a lone task's attempt, or a whole gang's, has ended
        self._live_members: Counter[int] = Counter()  # by gang's job number: attempts not ended
        self._stopping_gangs: set[int] = set()  # job numbers; every member has been told to stop
        self.pool = PlacementGroupPool(state)
        self.timers: Timers[Task] = Timers()  # the end of a back-off, or a reserve timeout

    # Starting

    def open(self, tasks: list[Task]) -> None:
        """Track the attempts of a lone task or of a gang, whether new or from the journal."""
        state = self._state
        job = state.jobs[tasks[0].job]
        for task in tasks:
            state.tasks[task.job][task.index] = task
            if task.stage is not Stage.ENDED:
                state.attempts[task.key] = task
                if job.spec.gang:
                    self._live_members[job.number] += 1
        if tasks[0].stage is Stage.DELAYED:
            self.timers.set(tasks[0], tasks[0].since)
        elif tasks[0].stage is Stage.WAITING:
            self._ask(tasks)

    def granted(self, grants: list[m.Granted]) -> None:
        """There is one grant for each member of a gang, or for each bundle of a Ray program."""
        state = self._state
        # An attempt that has ended has sent its release, and that release ends this grant too.
        tasks = [state.attempts[grant.key] for grant in grants if grant.key in state.attempts]
        if not tasks or state.closing:
            return
        job = state.jobs[tasks[0].job]
        bundles = [Bundle(grant.node, grant.generation, grant.devices) for grant in grants]
        if lost := next((bundle for bundle in bundles if not self._node_is_up(bundle)), None):
            self.interrupt(tasks[0], Outcome.INTERRUPTED, f"node {lost.node} was lost")
            return
        for task, grant in zip(tasks, grants, strict=False):
            state.trace(task, WAIT, task.since, waited_for=grant.waited_for, after=task.reason)
            task.node, task.generation, task.devices = grant.node, grant.generation, grant.devices
            task.more_bundles = bundles[len(tasks) :]
            task.nominated_node = task.reason = ""
            state.move(task, Stage.RESERVING)
            may_reuse = not (job.spec.gang or job.spec.bundles)
            if may_reuse and (devices := self.pool.reuse(task, job.resources(task))) is not None:
                self._start(task, devices)
                return
            task.placement_group = self.pool.new_id()
            self.pool.count(task, job.resources(task))
        if job.spec.gang:
            keys = [task.key for task in tasks]
            state.placeholders.send(translate.placeholders(job, tasks), keys, "placeholder")
        else:
            self._reserve(tasks[0])

    def reserved(self, event: b.PlacementGroupReady) -> None:
        task = self.pool.holders.get(event.id)
        if task and task.stage is Stage.RESERVING and self.pool.groups.mark_ready(event.id):
            self._state.trace(task, RESERVE, task.since)
            for number, devices in enumerate(event.more_devices):
                task.more_bundles[number] = replace(task.more_bundles[number], devices=devices)
                self._state.core.send(m.MoveDevices(bundle_key(task.key, number + 1), devices))
            self._start(task, event.devices)

    def gang_placed(self, message: m.GangPlaced) -> None:
        """Every placeholder is ready. All the members move to `starting` in one commit."""
        state = self._state
        gang = [state.attempts[key] for key in message.devices if key in state.attempts]
        if not gang or gang[0].stage is not Stage.RESERVING:
            return
        job = state.jobs[gang[0].job]
        job.address = message.address
        state.save(job)
        members_on: Counter[str] = Counter()
        for task in gang:
            task.local_rank = members_on[task.node]
            members_on[task.node] += 1
            self._start(task, message.devices[task.key])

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
            if task.stage is Stage.STARTING:
                state.trace(task, START, task.since, at)
                state.move(task, Stage.RUNNING)

    def _ask(self, tasks: list[Task]) -> None:
        for message in translate.asks(self._state.jobs[tasks[0].job], tasks):
            self._state.core.send(message, [task.key for task in tasks], "ask")

    def _reserve(self, task: Task) -> None:
        deadline = task.since + reserve_timeout(len(task.more_bundles))
        self.timers.set(task, deadline)
        if self._state.now < deadline:  # it may have passed during a restart
            self.pool.create(task, self._state.jobs[task.job].resources(task))

    def _node_is_up(self, bundle: Bundle) -> bool:
        """Whether the node is up, and has not restarted since the grant."""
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
        self._send_start(task)

    def _send_start(self, task: Task) -> None:
        state = self._state
        state.commands.append(
            translate.start(state.jobs[task.job], task, state.traceparent(task.key))
        )

    # Ending

    def interrupt(self, task: Task, outcome: Outcome, reason: str) -> None:
        """End the attempt, or stop its process if it may have one. A second call does nothing."""
        if task.stage in (Stage.STARTING, Stage.RUNNING):
            task.outcome, task.reason = outcome, reason
            self._state.move(task, Stage.STOPPING)
            self._state.commands.append(b.Stop(task.key, task.node))
            self._stop_gang(task)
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
            reason = event.error or f"it was lost on node {task.node}"
            self.lose(task, reason, never_ran=event.started is None)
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
            self.pool.release(task, job.resources(task))
        task.placement_group = 0
        if stage is not Stage.DELAYED:  # a delayed attempt has no ask
            for key in job.keys(task):
                state.core.send(m.Release(key), [key], "release")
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

    def _stop_gang(self, cause: Task) -> None:
        """Stop every other member, since a gang runs whole or not at all."""
        state = self._state
        if state.jobs[cause.job].spec.gang and cause.job not in self._stopping_gangs:
            self._stopping_gangs.add(cause.job)
            for task in state.scheduling_unit(cause):
                self.interrupt(task, Outcome.CANCELLED, f"stopped with {cause.id}: {cause.reason}")

    def _stop_followers(self, leader: Task) -> None:
        """Once all the leaders have succeeded, the rest of the gang is stopped as a success."""
        job, gang = self._state.jobs[leader.job], self._state.scheduling_unit(leader)
        if leaders_succeeded(job, gang) and job.number not in self._stopping_gangs:
            self._stopping_gangs.add(job.number)
            for task in gang:
                self.interrupt(task, Outcome.SUCCEEDED, LEADER_FINISHED)

    def _trace_end(self, task: Task) -> None:
        """Close the span of the stage in which the attempt ended."""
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
        if task.delayed:  # a record from an older journal lacks this field
            state.spans.append(task_spans.back_off(state.jobs[task.job], task, state.now))

    # Time, nodes and recovery

    def advance(self) -> None:
        state = self._state
        for task in self.timers.due(state.now):
            if task.stage is Stage.DELAYED:
                tasks = state.scheduling_unit(task)
                for member in tasks:
                    self._trace_back_off(member)
                    state.move(member, Stage.WAITING)
                self._ask(tasks)
            else:
                reason = describe_timeout(
                    state.jobs[task.job].resources(task),
                    [bundle.node for bundle in task.bundles],
                    reserve_timeout(len(task.more_bundles)),
                )
                self._end(task, Outcome.INTERRUPTED, reason)
        self.pool.advance()

    def node_lost(self, name: str) -> None:
        self.pool.remove_idle_on(name)
        for task in list(self._state.attempts.values()):
            if task.node == name and task.stage not in (Stage.ENDED, Stage.DONE):
                self.lose(task, f"node {name} was lost")
            elif any(bundle.node == name for bundle in task.more_bundles):
                self.interrupt(task, Outcome.INTERRUPTED, f"node {name} was lost")

    def resume(self) -> None:
        """After a restart, resend each attempt's pending command. The backend ignores a repeat."""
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
                # A restarted node may have recorded how the attempt ended, so wait for its report.
                if not self._node_is_up(bundle):
                    what = "restarted" if bundle.node in state.nodes else "lost"
                    self.interrupt(task, Outcome.INTERRUPTED, f"node {bundle.node} was {what}")
        state.commands += [b.Stop(t.key, t.node) for t in stopping if t.stage is Stage.STOPPING]
        for task in placed:
            if task.stage is Stage.RESERVING and not state.jobs[task.job].spec.gang:
                self._reserve(task)
            elif task.stage is Stage.STARTING:
                self._send_start(task)


def leaders_succeeded(job: Job, gang: list[Task]) -> bool:
    """Whether the gang has leaders, and all of them have succeeded."""
    leaders = [task for task in gang if job.spec.group(task.index).leader]
    return {(task.stage, task.outcome) for task in leaders} == {(Stage.ENDED, Outcome.SUCCEEDED)}
