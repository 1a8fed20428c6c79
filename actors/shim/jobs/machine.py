"""The shim's state machine: routes each input, and sends a restarted actor its snapshot.

`controller` handles jobs, `attempts` their tasks' attempts, `pool` their placement groups, and
`configuration` the queues and drains. They share `state`, and `translate` builds their messages.

The turn loop commits `take_changes()` before it carries out anything else of a turn. So an
acknowledgement, a start or a reply is never ahead of the journal.
"""

from collections.abc import Callable
from itertools import zip_longest

from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.timers import earliest
from raykorn.actors.shim import task_spans
from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.jobs.configuration import Configuration, ReloadRequest
from raykorn.actors.shim.jobs.controller import FinishedJobs, JobController
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import ON_A_NODE, Changes, Counters, Outcome, Stage, Task
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.errors import NotFound, RaykornError, quote
from raykorn.protocol.jobs import Spec, attempt_of
from raykorn.protocol.views import AuditSnapshot
from raykorn.tracing.spans import task_of


class Shim(StateMachine):
    commands: list[b.Command]

    def __init__(
        self,
        epoch: int,
        journalled: Changes,
        finished_jobs: FinishedJobs,
        nodes: list[b.NodeUp],
        traceparent: Callable[[str], str],
        now: float,
    ) -> None:
        super().__init__(m.SHIM, epoch, (m.CORE, m.PLACEHOLDERS))
        assert journalled.settings, "the launcher stores a configuration before the first start"
        self.state = state = State(
            journalled.settings,
            journalled.counters or Counters(),
            self.links[m.CORE],
            self.links[m.PLACEHOLDERS],
            self.commands,
            self.spans,
            traceparent,
        )
        state.now = now
        state.nodes = {node.name: node for node in nodes}
        self.jobs = JobController(state, finished_jobs)
        self.attempts = self.jobs.attempts
        self._configuration = Configuration(state)
        self._past_usage = journalled.past  # the core's last usage checkpoint
        self._unsaved_usage: list[m.PastUse] = []  # that checkpoint, until it is committed
        self._recover(journalled)
        # The previous shim may have died with spans in its buffer. Send the latest parent spans
        # again, so that their children are not left without them.
        for job, task in finished_jobs.last_touched():
            self.spans.append(task_spans.submission(job, task))
            if task.started is not None and task.finished is not None:
                self.spans.append(task_spans.run(job, task, now))

    def _recover(self, journalled: Changes) -> None:
        for job in journalled.jobs:
            self.jobs.add(job)
        for task in journalled.tasks:
            self.state.tasks[task.job][task.index] = task
        for job in journalled.jobs:
            for tasks in self.state.scheduling_units(job):
                self.attempts.open(tasks)
        self.attempts.resume()

    # Requests

    def submit(self, request: str, spec: Spec, user: str, groups: list[str], now: float) -> None:
        self.state.now = now
        self.jobs.submit(request, spec, user, groups)

    def withdraw(self, request: str, error: RaykornError, now: float) -> None:
        self.state.now = now
        self.jobs.withdraw(request, error)

    def cancel(
        self, job: int, index: int | None, reason: str, now: float, obstacle: str = ""
    ) -> None:
        """`obstacle` is what the job waited for. Its trace would otherwise get it from a grant."""
        self.state.now, self.state.obstacles = now, {job: obstacle}
        self.jobs.cancel(job, index, reason)
        self.state.obstacles = {}

    def reload(self, request: ReloadRequest) -> None:
        self._configuration.reload(request)

    def drain(self, ticket: str, node: str, drained: bool) -> None:
        state = self.state
        if node in state.nodes or node in state.settings.drained:
            self._configuration.set_drained(node, drained)
            state.replies.append((ticket, None))
        else:
            state.replies.append((ticket, NotFound(f"no node {quote(node)}")))

    def close(self, stop_tasks: bool, now: float) -> None:
        """Start nothing more. Tasks that are stopped run again after the next `up`."""
        state = self.state
        state.now = now
        if not state.closing:
            state.closing = True
            state.core.send(m.Pause())
        for task in list(state.attempts.values()):
            if task.stage is Stage.RESERVING or (stop_tasks and task.stage in ON_A_NODE):
                self.attempts.interrupt(task, Outcome.INTERRUPTED, "the scheduler was stopped")

    def tasks_on_nodes(self) -> list[Task]:
        """Those that may have a process."""
        return [task for task in self.state.attempts.values() if task.stage in ON_A_NODE]

    # The other actors

    def on_session(self, peer: str, now: float) -> None:
        self.state.now = now
        if peer == m.CORE:
            self._send_core_snapshot()
        else:
            self._send_placeholder_snapshot()

    def _send_core_snapshot(self) -> None:
        state, send = self.state, self.state.core.send
        send(m.SnapshotBegin(state.settings.config))
        send(m.UsageCheckpoint(self._past_usage))
        if state.closing:
            send(m.Pause())
        for name in state.nodes:
            self._configuration.send_node(name)
        # Jobs that have not been accepted come after the snapshot. The core then checks them
        # against the queues and the usage that it has recovered.
        for accepted in (True, False):
            for job in [job for job in state.jobs.values() if bool(job.queue) == accepted]:
                send(translate.application(job))
                for tasks in sorted(state.scheduling_units(job), key=lambda tasks: tasks[0].since):
                    for message in translate.asks(job, tasks):
                        send(message)
            if accepted:
                send(m.SnapshotEnd())
        self._configuration.resend_reloads()

    def _send_placeholder_snapshot(self) -> None:
        state = self.state
        gangs = [
            translate.placeholders(job, gang)
            for job in state.jobs.values()
            if job.spec.gang
            for gang in state.scheduling_units(job)
        ]
        snapshot = m.PlaceholderSnapshot(
            [gang for gang in gangs if gang.members], state.counters.placement_group
        )
        state.placeholders.send(snapshot)

    def on_message(self, message: m.Message, now: float) -> None:
        state = self.state
        state.now = now
        match message:
            case m.Granted():
                self.attempts.granted([message])
            case m.GangGranted():
                self.attempts.granted(message.members)
            case m.GangPlaced():
                self.attempts.gang_placed(message)
            case m.Accepted():
                self.jobs.accepted(message)
            case m.Rejected():
                self.jobs.rejected(message)
            case m.Evict():
                by = task_of(message.by) if message.by in state.attempts else message.by
                self._interrupt(message.key, f"preempted by {by}")
            case m.Dropped() | m.PlaceholderLost():
                self._interrupt(message.key, message.reason)
            case m.Nominated() if (task := state.attempts.get(message.key)) and not task.node:
                task.nominated_node = message.node
                state.save(task)
            case m.Reloaded():
                self._configuration.reloaded(message, self.jobs.jobs_per_queue)
            case m.UsageCheckpoint():
                self._past_usage = self._unsaved_usage = message.past
            case m.Synced():
                self.synced = True

    def _interrupt(self, key: str, reason: str) -> None:
        if task := self.state.attempts.get(attempt_of(key)):
            self.attempts.interrupt(task, Outcome.INTERRUPTED, reason)

    # The backend

    def on_event(self, event: b.Event, now: float) -> None:
        state = self.state
        state.now = now
        match event:
            case b.PlacementGroupReady():
                self.attempts.reserved(event)
            case b.Started():
                self.attempts.started(event.key, event.node, event.at)
                if (task := state.attempts.get(event.key)) and task.job in state.jobs:
                    self.jobs.needs_expansion[task.job] = state.jobs[task.job]
            case b.Exited():
                self.attempts.exited(event)
            case b.PlacementGroupsListed():
                for task in self.attempts.pool.reconcile(event):
                    self._interrupt(task.key, f"its placement group on node {task.node} was lost")
            case b.NodeUp():
                if (old := state.nodes.get(event.name)) and old.generation != event.generation:
                    self._remove_node(event.name)
                state.nodes[event.name] = event
                self._configuration.send_node(event.name)
            case b.NodeDown() if event.name in state.nodes:
                self._remove_node(event.name)

    def _remove_node(self, name: str) -> None:
        del self.state.nodes[name]
        self.state.core.send(m.RemoveNode(name))
        self.attempts.node_lost(name)

    # Turns

    def advance(self, now: float) -> None:
        self.state.now = now
        self.jobs.advance()
        # An attempt that has ended since the last turn must not start: its node may have restarted.
        live = self.state.attempts
        self.commands[:] = [c for c in self.commands if not isinstance(c, b.Start) or c.key in live]
        if self.jobs.queue_emptied:
            self.jobs.queue_emptied = False
            self._configuration.drop_drained_queues(self.jobs.jobs_per_queue)

    def next_timer(self) -> float | None:
        pool = self.attempts.pool
        expand_at = (
            self.state.now if self.jobs.needs_expansion and not self.state.core.congested else None
        )
        timers = (self.attempts.timers.deadline(), pool.timers.deadline())
        return earliest(expand_at, *timers, pool.groups.reconcile_at)

    def take_changes(self) -> Changes:
        changes = self.state.take_changes()
        changes.past, self._unsaved_usage = self._unsaved_usage, []
        return changes

    def take_replies(self) -> list[tuple[str, object]]:
        replies, self.state.replies = self.state.replies, []
        return replies

    def audit_snapshot(self) -> AuditSnapshot:
        state, pool = self.state, self.attempts.pool
        asked = {key: t for key, t in state.attempts.items() if t.stage is not Stage.DELAYED}
        return AuditSnapshot(
            apps=[job.id for job in state.jobs.values()],
            attempts={
                key: bundle.node if bundle else ""
                for task in asked.values()
                for key, bundle in zip_longest(state.jobs[task.job].keys(task), task.bundles)
            },
            processes={task.key: task.node for task in self.tasks_on_nodes()},
            placement_groups={id: held.node for id, held in (pool.holders | pool.idle).items()},
            placeholders={
                task.placement_group: task.node
                for task in asked.values()
                if task.placement_group and state.jobs[task.job].spec.gang
            },
            foreign={name: name for name, node in state.nodes.items() if node.foreign},
            nodes=list(state.nodes),
        )
