"""The pod shim's state machine: routes each input, and sends a restarted actor its snapshot.

Theory of operation
-------------------
One input can concern every pod: the first listing, a namespace's new label, a restarted core. So
input is only queued as it arrives, and is handled in *rounds*. A round takes the input that has
gathered, reconciles what that made dirty, and sends the snapshots that are owed.

A round is a generator that yields after each small step, and a turn runs at most `STEPS_PER_TURN`
of them. Most rounds end in the turn in which they began. A long one goes on over many turns,
between which the actor commits, sends and answers its supervisor. What arrives meanwhile waits for
the next round, so nothing changes under a round's loops, and it acts as one long turn would.
"""

from collections import deque
from itertools import chain, islice

from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.timers import earliest
from raykorn.actors.shim import task_spans
from raykorn.actors.shim.pods import finished_pods
from raykorn.actors.shim.pods.applications import Applications
from raykorn.actors.shim.pods.cache import CacheUpdater
from raykorn.actors.shim.pods.channel import Channel
from raykorn.actors.shim.pods.configuration import Configuration
from raykorn.actors.shim.pods.reconciler import PodReconciler
from raykorn.actors.shim.pods.recorder import Recorder
from raykorn.actors.shim.pods.state import ManagedPod, State, Steps
from raykorn.actors.store.records import Changes
from raykorn.actors.store.usage import UsageReader
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.views import AuditSnapshot

STEPS_PER_TURN = 250  # the longest step reconciles one pod


class PodShim(StateMachine):
    commands: list[k.Command]

    def __init__(
        self,
        epoch: int,
        journalled: Changes,
        scheduler_name: str,
        now: float,
        recorded_use: UsageReader,
    ) -> None:
        super().__init__(m.SHIM, epoch, (m.CORE, m.PLACEHOLDERS))
        self.recorder = Recorder(journalled, self.spans, now, recorded_use)
        core, manager = Channel(self.links[m.CORE]), Channel(self.links[m.PLACEHOLDERS])
        self.state = State(scheduler_name, core, manager, self.commands, self.recorder)
        self.applications = Applications(self.state)
        self.reconciler = PodReconciler(self.state)
        self.leading = False  # it holds the Lease, and has recovered from its first listing
        self._cache = CacheUpdater(self.state, self.applications, self.reconciler)
        self.configuration = Configuration(self.state)
        # The first listing's pods, by uid, until all that are live have been matched to records.
        self._listed: dict[str, o.Pod] | None = None

        self._round: Steps | None = None  # the one that is under way
        # The input that waits for a round.
        self._channels = {m.CORE: core, m.PLACEHOLDERS: manager}
        self._events: deque[k.Event] = deque()
        self._cancels: deque[tuple[int, int | None, str]] = deque()  # a job, an index and a user

    # Input

    def on_event(self, event: k.Event, now: float) -> None:
        self._events.append(event)

    def on_session(self, peer: str, now: float) -> None:
        self._channels[peer].begin_session()

    def on_hops(self, batch: m.Batch, now: float) -> None:
        self.spans += task_spans.receipts(batch, now)

    def on_message(self, message: m.Message, now: float) -> None:
        sender = m.PLACEHOLDERS if isinstance(message, m.PlaceholderLost) else m.CORE
        self._channels[sender].received.append(message)

    def cancel(self, job: int, index: int | None, user: str) -> None:
        """Delete a job's real pods, or one of them."""
        self._cancels.append((job, index, user))

    def pause(self) -> int:
        """Bind nothing more. Returns how many binds are under way."""
        if not self.state.paused:
            self.state.paused = True
            self.state.core.send(m.Pause())
        return sum(
            bool(one.granted_node and not (one.pod.spec.node_name or one.unbound_claims))
            for one in self.state.managed.values()
        )

    # Turns and rounds

    def advance(self, now: float) -> None:
        self.recorder.now = now
        self._round = self._round or self._run_round()
        if len(list(islice(self._round, STEPS_PER_TURN))) < STEPS_PER_TURN:
            self._round = None

    def next_timer(self) -> float | None:
        has_mail = any(one.received or one.needs_snapshot for one in self._channels.values())
        if self._round or self._events or self._cancels or has_mail:
            return self.recorder.now
        timers = (self.reconciler.timers, self.reconciler.binder.timers, self.applications.timers)
        others = (self.recorder.budgets.next_timer(), self.configuration.retry_at)
        return earliest(*(one.deadline() for one in timers), *others)

    def take_changes(self) -> Changes:
        return self.recorder.take_changes()

    def _run_round(self) -> Steps:
        state = self.state

        # 1. Handle the input. Events go first, so that a grant is judged by the latest of them.
        for _ in range(len(self._events)):
            yield from self._handle_event(self._events.popleft())
        for channel in self._channels.values():
            for message in channel.take_received():
                yield from self._handle_message(message)
                yield

        # 2. Bring the core in line with the budgets and the cache.
        if spent := self.recorder.count_budgets():
            state.core.send(spent)
        yield from self.reconciler.fire_timers()
        yield from self.reconciler.binder.fire_timers()
        yield from self.reconciler.rules.forget_unused()
        yield from self.reconciler.limits.forget_unused()
        yield from self._reconcile_dirty()
        yield from self._end_unmatched_records()
        for app in self.applications.timers.due(state.now):
            self.applications.remove(app)
            yield
        self.configuration.retry_if_due()

        # 3. Cancel, now that every pod has its task.
        for _ in range(len(self._cancels)):
            yield from self.applications.cancel(*self._cancels.popleft())

        # 4. Tell a new incarnation of another actor all that it must know.
        if state.core.needs_snapshot:
            yield from self._send_core_snapshot()
        if state.placeholder_manager.needs_snapshot:
            yield from self._send_placeholder_snapshot()

    def _reconcile_dirty(self) -> Steps:
        """Reconciling a pod or an application can make others dirty, so repeat until none is."""
        state = self.state
        while state.dirty_pods or state.dirty_apps or state.storage.stale:
            yield from self.reconciler.limits.recount()
            for uid in list(state.dirty_pods):
                if pod := state.pods.get(uid):
                    yield from self.reconciler.rules.register(pod)
                    if pod.spec.volumes:
                        yield from self.reconciler.limits.register(pod)
                    if uid not in state.managed and state.is_ours(pod):
                        self.applications.add_pod(pod, recovering=not self.leading)
                    if managed := state.managed.get(uid):
                        self.applications.update_pod(managed)
                yield
            while state.dirty_apps:
                for app in list(state.dirty_apps):
                    del state.dirty_apps[app]
                    yield from self.applications.reconcile(app)
                    yield
            dirty, state.dirty_pods = state.dirty_pods, self.applications.take_unblocked()
            # Pods that have a node go first, so that the core counts them before it grants.
            unbound = []
            for uid in dirty:
                if (managed := state.managed.get(uid)) and not managed.node:
                    unbound.append(managed)
                elif managed:
                    self.reconciler.reconcile(managed)
                elif pod := state.pods.get(uid):
                    self.reconciler.count_as_foreign(pod)
                yield
            for managed in unbound:
                self.reconciler.reconcile(managed)
                yield

    # The API server

    def _handle_event(self, event: k.Event) -> Steps:
        match event:
            case k.Changed() | k.Deleted():
                yield from self._cache.apply(event.object, isinstance(event, k.Changed))
            case k.BindFailed():
                managed = self.state.managed.get(event.uid)
                if managed and not managed.pod.spec.node_name:
                    self.reconciler.binder.fail(managed, event.cause)
                yield
            case k.StorageWriteFailed():
                yield from self._cache.storage_write_failed(event)
            case k.Configured() | k.Misconfigured():
                yield from self.configuration.apply(event)
            case k.Listing():
                yield from self._recover(event)

    def _recover(self, listing: k.Listing) -> Steps:
        """Build the whole state from the first listing, which comes with the Lease."""
        self.state.placeholder_manager.needs_snapshot = True  # a standby's told it nothing
        yield from self.configuration.recover(listing.settings)
        pods, created = {}, {}
        for found in listing.objects:
            if isinstance(found, o.Pod):
                pods[found.metadata.uid], created[found.metadata.uid] = found, found.created
                yield
            else:
                yield from self._cache.apply(found, present=True)
        oldest_first = list(map(pods.__getitem__, sorted(created, key=created.__getitem__)))
        yield from finished_pods.recover(self.state, oldest_first)
        for pod in oldest_first:
            yield from self._cache.apply(pod, present=True)
        yield from self._reconcile_dirty()
        self._listed = pods
        yield from self._end_unmatched_records()
        self.leading = True

    def _end_unmatched_records(self) -> Steps:
        """With no queues in force, no pod has been matched to its record yet."""
        if self._listed is not None and self.state.is_configured:
            listed, self._listed = self._listed, None
            yield from self.recorder.end_unmatched(listed)

    # The other actors

    def _send_core_snapshot(self) -> Steps:
        state, send = self.state, self.state.core.send
        state.core.needs_snapshot = False
        send(m.SnapshotBegin(self.recorder.settings.config))
        for message in (*self.recorder.checkpoints.for_snapshot(), self.recorder.budgets.message()):
            send(message)
        if state.paused:
            send(m.Pause())
        limits, budgets = self.reconciler.limits.snapshot(), self._cache.budgets.snapshot()
        for message in chain(state.nodes.values(), limits, budgets, state.foreign.values()):
            send(message)
            yield
        for accepted in (True, False):
            for app in state.apps.values():
                if app.request and not app.failure and app.accepted == accepted:
                    yield from self.applications.gangs.count_placeholders(app)
                    send(app.request)
                yield
        # Allocations go first, so that a gang's placeholders arrive before its real pods' asks.
        hops = task_spans.SnapshotHops()
        for has_node in (True, False):
            for managed in state.by_key.values():
                assert managed.ask
                assert managed.task
                if bool(managed.node) == has_node:
                    send(managed.ask, hops.of([managed.task]))
                yield
        send(m.SnapshotEnd())
        for reload in self.configuration.unanswered():
            send(reload)

    def _send_placeholder_snapshot(self) -> Steps:
        """Each gang's placeholders go in a message of their own, and the snapshot ends the list."""
        manager = self.state.placeholder_manager
        manager.needs_snapshot = False
        for app in self.state.apps.values():
            yield from self.applications.gangs.send_placeholders(app)
            yield
        manager.send(m.PlaceholderPodSnapshot(self.leading))

    def _handle_message(self, message: m.Message) -> Steps:
        apps, applications = self.state.apps, self.applications
        match message:
            case m.Granted() | m.Evict() | m.Dropped() | m.Nominated() | m.Explained():
                # An unknown key has been released, and that release answers this message too.
                if managed := self.state.by_key.get(message.key):
                    self._on_message_about(managed, message)
            case m.Accepted() if app := apps.get(message.app):
                yield from applications.accepted(app, message.queue)
            case m.Rejected() if app := apps.get(message.app):
                yield from applications.fail(app, "ApplicationRejected", message.reason)
            case m.AppChanged() if app := apps.get(message.app):
                yield from applications.changed(app, message)
            case m.PlaceholderLost():
                yield from applications.gangs.placeholder_failed(message.key, message.reason)
            case m.Reloaded():
                yield from self.configuration.answered(message)
            case m.UsageCheckpoint() | m.RuntimeCheckpoint():
                self.recorder.checkpoints.add(message)
            case m.Synced():
                self.synced = True

    def _on_message_about(self, managed: ManagedPod, message: m.Message) -> None:
        match message:
            case m.Granted() if not self.state.paused:
                self.reconciler.granted(managed, message)
            case m.Nominated():
                self.reconciler.nominated(managed, message.node)
            case m.Explained():
                self.reconciler.explained(managed, message)
            case m.Dropped():
                self.reconciler.dropped(managed)
                if managed.is_placeholder and not message.ran:
                    self.applications.gangs.remove_placeholder(managed.app, managed.pod.path)
            case m.Evict():
                self._evict(managed, message)

    def _evict(self, managed: ManagedPod, eviction: m.Evict) -> None:
        pod, preemptor = managed.pod, self.state.by_key.get(eviction.by)
        who = f"pod {preemptor.pod.path}" if preemptor else eviction.by
        reason = who if eviction.cause is m.Cause.TIMEOUT else f"{eviction.cause} by {who}"
        if managed.unbound_claims:  # it has not started, so it only has to wait again
            self.reconciler.binder.fail(managed, reason)
            return
        if eviction.cause is m.Cause.REPLACED and managed.ask:
            replaced, group = managed.app.record.replaced, managed.ask.task_group
            replaced[group] = replaced.get(group, 0) + 1
        managed.eviction_reason = reason
        self.state.dirty_pods[pod.metadata.uid] = None
        # A placeholder that its gang still needs is only deleted, and so is created again.
        still_needed = managed.app.reserving and eviction.cause is m.Cause.PREEMPTED
        if managed.is_placeholder and not still_needed:
            self.applications.gangs.remove_placeholder(managed.app, pod.path)
        else:
            self.commands.append(k.Delete(pod.path, pod.metadata.uid))
            self.commands.append(k.RecordEvent(pod, "Preempted", reason, warns=True))

    # Queries

    def audit_snapshot(self) -> AuditSnapshot:
        state = self.state
        return AuditSnapshot(
            apps=[app.id for app in state.apps.values() if app.request and not app.failure],
            attempts={key: managed.node for key, managed in state.by_key.items()},
            processes={
                pod.path: pod.spec.node_name for pod in state.pods.values() if pod.spec.node_name
            },
            foreign={uid: one.node for uid, one in state.foreign.items()},
            placeholders={name: "" for app in state.apps.values() for name in app.placeholders},
            nodes=list(state.nodes),
        )
