"""The shim's state machine: it routes each input to the part that handles it.

    controller, dependencies   jobs, from their submission to their end
    controls, updates          what users do to them meanwhile
    attempts, asks, slots      their tasks' attempts
    fencing                    those that must wait until a lost node has stopped
    reserving, capacity        what Ray holds for those
    configuration              the queues
    drains, bad_nodes          the nodes that take no work

They share `state`, and `translate` builds messages.

The turn loop commits `take_changes()` before it carries out anything else of a turn. So an
acknowledgement, a start or a reply is never ahead of the journal.
"""

from collections.abc import Callable, Iterator
from itertools import zip_longest

from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.timers import earliest
from raykorn.actors.shim import task_spans
from raykorn.actors.shim.checkpoints import Checkpoints
from raykorn.actors.shim.history import PREEMPTED_BY
from raykorn.actors.shim.jobs.configuration import Configuration, ReloadRequest
from raykorn.actors.shim.jobs.controller import JobController
from raykorn.actors.shim.jobs.controls import Controls
from raykorn.actors.shim.jobs.journal_reader import JournalReader
from raykorn.actors.shim.jobs.recovery import Recovery
from raykorn.actors.shim.jobs.snapshots import Snapshots
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.shim.jobs.updates import Updates
from raykorn.actors.store.records import NOT_ASKING, ON_A_NODE, Changes, Counters, Stage, Task
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.controls import Control, ControlResult, DrainRequest, Update
from raykorn.protocol.errors import RaykornError
from raykorn.protocol.jobs import Requester, Spec, attempt_of
from raykorn.protocol.views import AuditSnapshot
from raykorn.tracing.spans import SpanRecord, task_of


class Shim(StateMachine):
    commands: list[b.Command]

    def __init__(
        self,
        epoch: int,
        journal: JournalReader,
        nodes: list[b.NodeUp],
        traceparent: Callable[[str], str],
        now: float,
        drains_bad_nodes: bool = True,
    ) -> None:
        """It takes no input until `recover` has run to its end."""
        super().__init__(m.SHIM, epoch, (m.CORE, m.PLACEHOLDERS))
        journalled = journal.load(with_jobs=False, with_tasks=False)
        assert journalled.settings, "the launcher stores a configuration before the first start"
        self.state = state = State(
            journalled.settings,
            journalled.counters or Counters(),
            journal,
            self.links[m.CORE],
            self.links[m.PLACEHOLDERS],
            self.commands,
            self.spans,
            traceparent,
        )
        state.now = now
        state.nodes = {node.name: node for node in nodes}
        state.budgets.configure(state.settings.config)
        self.jobs = JobController(state, journal, drains_bad_nodes)
        self.attempts = self.jobs.attempts
        self._reserving = self.attempts.reserving
        self._configuration = Configuration(state)
        self._controls = Controls(state, self.jobs)
        self.updates = Updates(state, self.jobs)
        self._snapshots = Snapshots(state, self.jobs, self._configuration, self.updates)
        self._recovery = Recovery(state, self.jobs, journal)
        self._checkpoints = Checkpoints(journalled)

    def recover(self, spans_were_lost: bool = False) -> Iterator[None]:
        """Read the journal's jobs, tasks and blocks. It yields after each slice of that work."""
        return self._recovery.slices(spans_were_lost)

    # Requests

    def submit(
        self, request: str, spec: Spec, owner: Requester, now: float, by: Requester | None = None
    ) -> None:
        self.state.now = now
        self.jobs.submit(request, spec, owner, by or owner)

    def withdraw(self, request: str, error: RaykornError, now: float) -> None:
        self.state.now = now
        self.jobs.withdraw(request, error)

    def control(self, control: Control, now: float) -> list[ControlResult]:
        self.state.now = now
        return self._controls.apply(control)

    def update(self, ticket: str, update: Update, now: float) -> None:
        self.state.now = now
        self.updates.request(ticket, update)

    def cancel(self, job: int, index: int | None, reason: str, now: float) -> None:
        """For a cause that is no user's command."""
        self.state.now = now
        self.jobs.cancel(job, index, reason)

    def delete_submission(self, job: int) -> None:
        self.jobs.delete_submission(job)

    def reload(self, request: ReloadRequest) -> None:
        self._configuration.reload(request)

    def drain(self, ticket: str, request: DrainRequest, now: float) -> None:
        self.state.now = now
        self.state.replies.append((ticket, self.jobs.drains.request(request)))
        if not request.drained:
            self.jobs.bad_nodes.forget_node(request.node)

    def close(self, stop_tasks: bool, now: float) -> None:
        """Start nothing more. Tasks that are stopped run again after the next `up`."""
        state = self.state
        state.now = now
        if not state.closing:
            state.closing = True
            state.core.send(m.Pause())
            self.attempts.slots.close_all()
        for task in list(state.placed):
            if task.stage is Stage.RESERVING or (stop_tasks and task.stage in ON_A_NODE):
                self.attempts.requeue(task, "the scheduler was stopped")

    def tasks_on_nodes(self) -> list[Task]:
        """Those that may have a process."""
        return [task for task in self.state.placed if task.stage in ON_A_NODE]

    # The other actors

    def on_session(self, peer: str, now: float) -> None:
        self.state.now = now
        if peer == m.CORE:
            self._snapshots.begin_for_core(self._checkpoints.for_snapshot())
        else:
            self._snapshots.send_to_placeholder_manager()

    def on_hops(self, batch: m.Batch, now: float) -> None:
        self.spans += task_spans.receipts(batch, now)

    def on_message(self, message: m.Message, now: float) -> None:
        state = self.state
        state.now = now
        match message:
            case m.Granted():
                self._count_budgets()
                self.attempts.granted([message])
            case m.GangGranted():
                self._count_budgets()
                self.attempts.granted(message.members)
            case m.Successors():
                self.attempts.named_successors(message)
            case m.CloseSlot() if slot := self.attempts.slots.by_name.get(message.slot):
                if message.evicted_by:
                    self.attempts.empty_slot(slot, self._preempted_by(message.evicted_by))
                else:
                    self.attempts.slots.close(slot)
            case m.GangPlaced():
                self._reserving.gang_placed(message)
            case m.Accepted():
                self.jobs.accepted(message)
            case m.Rejected():
                self.jobs.rejected(message)
            case m.Evict():
                self._requeue(message.key, self._preempted_by(message.by))
            case m.Dropped() | m.PlaceholderLost():
                self._requeue(message.key, message.reason)
            case m.BlockLost():
                self._reserving.group_lost(message.placement_group)
            case m.Nominated() if (task := self._asking(message.key)) and not task.node:
                task.nominated_node = message.node
                state.save(task)
            case m.Withdrawn():
                self.jobs.look_again(self.attempts.asks.withdrawn(message.key))
            case m.UpdateChecked():
                self.updates.checked(message)
            case m.Reloaded():
                self._configuration.reloaded(message, self.jobs.jobs_per_queue)
                self._count_budgets()  # before the grants that follow from the new queues
            case m.UsageCheckpoint() | m.RuntimeCheckpoint():
                self._checkpoints.add(message)
            case m.Synced():
                self.synced = True

    def _requeue(self, key: str, reason: str) -> None:
        if task := self._asking(attempt_of(key)):
            self.attempts.requeue(task, reason)

    def _asking(self, key: str) -> Task | None:
        """The attempt, unless the core's message is about an ask that has been taken back."""
        task = self.state.attempts.get(key)
        return task if task and task.stage is not Stage.HELD else None

    def _preempted_by(self, by: str) -> str:
        return PREEMPTED_BY + (task_of(by) if by in self.state.attempts else by)

    # The backend

    def on_event(self, event: b.Event, now: float) -> None:
        state = self.state
        state.now = now
        match event:
            case b.PlacementGroupReady():
                self._reserving.group_ready(event)
            case b.Started():
                self.attempts.started(event.key, event.node, event.at)
                self.attempts.note_warnings(event.key, event.warnings)
                if task := state.attempts.get(event.key):
                    self.jobs.look_again(task.job)
            case b.Measured() if task := self.attempts.measured(event):
                self.jobs.bad_nodes.still_runs(task)
            case b.Exited():
                self.jobs.exited(event)
            case b.Recalled():
                self.attempts.recalled(event)
            case b.PlacementGroupsListed():
                for id in self._reserving.capacity.groups.reconcile(event):
                    self._reserving.group_lost(id)
            case b.Fenced():
                self.attempts.fenced(event)
            case b.NodeUp():
                self._set_node(event)
            case b.NodeDown() if event.name in state.nodes:
                self._remove_node(event.name)

    def _set_node(self, node: b.NodeUp) -> None:
        state, old = self.state, self.state.nodes.get(node.name)
        if old and old.generation != node.generation:
            self._remove_node(node.name)
        state.nodes[node.name] = node
        self.jobs.drains.send_node(node.name)
        self._reserving.capacity.node_changed(node)
        if old and old.drain_deadline != node.drain_deadline:
            for task in state.placed_on(node.name):
                self.attempts.plan_for_drain(task)

    def _remove_node(self, name: str) -> None:
        del self.state.nodes[name]
        self.state.core.send(m.RemoveNode(name))
        self.attempts.node_lost(name)
        self.jobs.bad_nodes.forget_node(name)

    # Turns

    def advance(self, now: float) -> None:
        self.state.now = now
        self._count_budgets()
        self._snapshots.go_on()
        self.jobs.advance()
        # An attempt that has ended since the last turn must not start: its node may have restarted.
        live = self.state.attempts
        self.commands[:] = [c for c in self.commands if not isinstance(c, b.Start) or c.key in live]
        if self.jobs.queue_emptied:
            self.jobs.queue_emptied = False
            self._configuration.drop_drained_queues(self.jobs.jobs_per_queue)

    def _count_budgets(self) -> None:
        if self.state.count_budgets():
            self.attempts.slots.close_over_budget()

    def next_timer(self) -> float | None:
        if self._snapshots.can_go_on:
            return self.state.now
        return earliest(self.jobs.next_timer(), self.state.budgets.next_timer())

    def take_changes(self) -> Changes:
        changes = self.state.take_changes()
        self._checkpoints.move_unsaved_to(changes)
        return changes

    def take_late_spans(self) -> list[SpanRecord]:
        spans, self.state.late_spans = self.state.late_spans, []
        return spans

    def take_replies(self) -> list[tuple[str, object]]:
        replies, self.state.replies = self.state.replies, []
        return replies

    def audit_snapshot(self) -> AuditSnapshot:
        state, capacity = self.state, self._reserving.capacity
        attempts = {
            key: bundle.node if bundle else ""
            for task in state.attempts.values()
            if task.stage not in NOT_ASKING
            for key, bundle in zip_longest(state.jobs[task.job].keys(task), task.bundles)
        }
        for slot in self.attempts.slots.by_name.values():  # only the first holds the allocation
            attempts |= dict.fromkeys([task.key for task in slot.members][1:], "")
        placeholders = {task.placeholder: task.node for task in state.placed if task.placeholder}
        placeholders |= self._snapshots.handed_over()
        groups = capacity.group_nodes() | {i: t.node for i, t in self._reserving.owners.items()}
        return AuditSnapshot(
            apps=[job.id for job in state.jobs.values()],
            attempts=attempts,
            processes={t.key: t.node for t in self.tasks_on_nodes() if t.stage is not Stage.QUEUED},
            placement_groups={id: node for id, node in groups.items() if id not in placeholders},
            placeholders=placeholders,
            foreign={name: name for name, node in state.nodes.items() if node.foreign},
            nodes=list(state.nodes),
        )
