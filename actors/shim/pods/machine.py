"""The pod shim's state machine: routes each input, and sends a restarted actor its snapshot."""

from typing import Any

from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.timers import earliest
from raykorn.actors.shim.pods import asks, volumes
from raykorn.actors.shim.pods.applications import Applications
from raykorn.actors.shim.pods.reconciler import PodReconciler
from raykorn.actors.shim.pods.recorder import Recorder
from raykorn.actors.shim.pods.state import ManagedPod, State
from raykorn.actors.store.records import Changes
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.queues.changes import with_draining
from raykorn.protocol.views import AuditSnapshot


class PodShim(StateMachine):
    commands: list[k.Command]

    def __init__(self, epoch: int, journalled: Changes, scheduler_name: str, now: float) -> None:
        super().__init__(m.SHIM, epoch, (m.CORE, m.PLACEHOLDERS))
        self.recorder = Recorder(journalled, self.spans, now)
        self.state = State(
            self.links[m.CORE], self.links[m.PLACEHOLDERS], self.commands, self.recorder
        )
        self.applications = Applications(self.state)
        self.reconciler = PodReconciler(self.state)
        self.leading = False  # it holds the Lease, and has recovered from its first listing
        self._scheduler_name = scheduler_name  # the `schedulerName` of our pods
        self._gated: set[str] = set()  # uids of our pods whose scheduling gates have been reported
        self._pending_reloads: dict[int, k.Configured] = {}  # by ticket, until the core answers
        self._paused = False  # the scheduler is stopping, so nothing more is bound

    # Requests

    def cancel(self, job: int, index: int | None) -> None:
        """Delete a job's real pods, or one of them."""
        for managed in self.state.managed.values():
            task, pod = managed.task, managed.pod
            if (
                task
                and task.job == job
                and index in (None, task.index)
                and not managed.is_placeholder
            ):
                self.commands.append(k.Delete(pod.path, pod.metadata.uid))

    def pause(self) -> int:
        """Bind nothing more. Returns how many binds are under way."""
        if not self._paused:
            self._paused = True
            self.state.core.send(m.Pause())
        return sum(
            bool(one.granted_node and not one.pod.spec.node_name)
            for one in self.state.managed.values()
        )

    # The API server

    def on_event(self, event: k.Event, now: float) -> None:
        self.recorder.now = now
        match event:
            case k.Changed(o.Pod() as pod) if not pod.is_terminated:
                self._pod_changed(pod)
            case k.Changed(o.Pod() as pod) | k.Deleted(o.Pod() as pod):
                self._pod_removed(pod)
            case k.Changed() | k.Deleted():
                self._other_changed(event.object, isinstance(event, k.Changed))
            case k.BindFailed():
                managed = self.state.managed.get(event.uid)
                if managed and not managed.pod.spec.node_name:
                    self.reconciler.bind_failed(managed, event.cause)
            case k.Configured():
                self._configure(event)
            case k.Listing():
                self._recover(event)

    def _recover(self, listing: k.Listing) -> None:
        """Build the whole state from the first listing, which comes with the Lease."""
        if listing.settings:
            self._store_settings(listing.settings)
            self._configure(listing.settings)
        pods = {one.metadata.uid: one for one in listing.objects if isinstance(one, o.Pod)}
        for other in listing.objects:
            if not isinstance(other, o.Pod):
                self._other_changed(other, present=True)
        for pod in sorted(pods.values(), key=lambda pod: pod.created):
            if not pod.is_terminated:
                self._pod_changed(pod)
        self._reconcile_dirty()
        self.leading = True
        self.recorder.end_unmatched(pods)
        self._send_placeholder_snapshot()

    def _pod_changed(self, pod: o.Pod) -> None:
        state, uid = self.state, pod.metadata.uid
        if pod.spec.scheduling_gates and self._is_ours(pod) and uid not in self._gated:
            self._gated.add(uid)
            self.commands.append(
                k.RecordEvent(pod, "Scheduling", "it waits for its scheduling gates")
            )
        if pod.spec.node_name or (self._is_ours(pod) and not pod.spec.scheduling_gates):
            self._gated.discard(uid)
            state.pods[uid], state.dirty_pods[uid] = pod, None
            if managed := state.managed.get(uid):
                managed.pod = pod
                if managed.is_placeholder:
                    state.dirty_apps[managed.app] = None

    def _pod_removed(self, pod: o.Pod) -> None:
        state, uid = self.state, pod.metadata.uid
        self._gated.discard(uid)
        if state.pods.pop(uid, None):
            self.reconciler.rules.register(uid, None)
            self.reconciler.uncount_foreign(uid)
            if managed := state.managed.pop(uid, None):
                self.reconciler.remove(managed, pod)
                self.applications.remove_pod(managed)

    def _other_changed(self, changed: o.Object, present: bool) -> None:
        state, about = self.state, changed.metadata
        if isinstance(changed, o.Node):
            self._node_changed(changed, present)
            return
        tables: dict[type, dict[str, Any]] = {
            o.Namespace: state.namespaces,
            o.PriorityClass: state.priority_classes,
            o.VolumeClaim: state.claims,
            o.Volume: state.volumes,
        }
        table, name = tables[type(changed)], f"{about.namespace}/{about.name}".removeprefix("/")
        if present:
            table[name] = changed
        else:
            table.pop(name, None)
        if isinstance(changed, o.Namespace):
            affected = (pod for pod in state.pods.values() if pod.metadata.namespace == name)
            state.dirty_apps |= {app: None for app in state.apps.values() if app.request is None}
        elif isinstance(changed, o.PriorityClass):
            affected = (pod for pod in state.pods.values() if pod.spec.priority_class_name == name)
        else:
            affected = (pod for pod in state.pods.values() if any(volumes.claim_names(pod)))
        state.dirty_pods |= {pod.metadata.uid: None for pod in affected}

    def _node_changed(self, node: o.Node, present: bool) -> None:
        state, name = self.state, node.metadata.name
        old = state.nodes.get(name)
        new = asks.for_node(node) if present else None
        if new == old:
            return
        if new:
            state.nodes[name] = new
        else:
            del state.nodes[name]
        state.core.send(new or m.RemoveNode(name))
        if not (old and new):  # the node has come or gone
            on_node = [uid for uid, pod in state.pods.items() if pod.spec.node_name == name]
            state.dirty_pods |= dict.fromkeys(on_node)
            for uid in on_node:
                if managed := state.managed.get(uid):
                    state.dirty_apps[managed.app] = None
                state.foreign.pop(uid, None)  # the core forgets a node's foreign work with it

    def _configure(self, settings: k.Configured) -> None:
        """The queues are stored only once the core has accepted them."""
        self.state.options = settings.options
        ticket = max(self._pending_reloads, default=0) + 1
        self._pending_reloads[ticket] = settings
        self.state.core.send(m.Reload(ticket, settings.config))

    def _store_settings(self, settings: k.Configured) -> None:
        in_use = (app.job.queue for app in self.state.apps.values() if app.job and app.job.queue)
        stored = self.recorder.settings
        stored.config = with_draining(settings.config, stored.config, in_use)
        stored.text = settings.text
        self.recorder.settings_changed = True

    def _is_ours(self, pod: o.Pod) -> bool:
        return pod.spec.scheduler_name == self._scheduler_name

    # The other actors

    def on_session(self, peer: str, now: float) -> None:
        self.recorder.now = now
        if peer == m.CORE:
            self._send_core_snapshot()
        else:
            self._send_placeholder_snapshot()

    def _send_core_snapshot(self) -> None:
        state, send = self.state, self.state.core.send
        send(m.SnapshotBegin(self.recorder.settings.config))
        send(m.UsageCheckpoint(self.recorder.past_usage))
        apps = [app for app in state.apps.values() if app.request and not app.failure]
        if self._paused:
            send(m.Pause())
        for message in [*state.nodes.values(), *state.foreign.values()]:
            send(message)
        for app in sorted(apps, key=lambda app: not app.accepted):
            assert app.request
            send(app.request)
        # Allocations go first, so that a gang's placeholders arrive before its real pods' asks.
        for managed in sorted(state.by_key.values(), key=lambda managed: not managed.node):
            assert managed.ask
            send(managed.ask)
        send(m.SnapshotEnd())
        for ticket, settings in self._pending_reloads.items():
            send(m.Reload(ticket, settings.config))

    def _send_placeholder_snapshot(self) -> None:
        wanted = (pod for app in self.state.apps.values() for pod in app.placeholders.items())
        self.state.placeholder_manager.send(
            m.PlaceholderPodSnapshot([m.PlaceholderPod(*pod) for pod in wanted], self.leading)
        )

    def on_message(self, message: m.Message, now: float) -> None:
        self.recorder.now = now
        apps, applications = self.state.apps, self.applications
        match message:
            case m.Granted() | m.Evict() | m.Dropped() | m.Nominated() | m.Explained():
                # An unknown key has been released, and that release answers this message too.
                if managed := self.state.by_key.get(message.key):
                    self._on_message_about(managed, message)
            case m.Accepted() if app := apps.get(message.app):
                applications.accepted(app, message.queue)
            case m.Rejected() if app := apps.get(message.app):
                applications.fail(app, "ApplicationRejected", message.reason)
            case m.AppChanged() if app := apps.get(message.app):
                applications.changed(app, message)
            case m.PlaceholderLost():
                applications.placeholder_failed(message.key, message.reason)
            case m.Reloaded():
                settings = self._pending_reloads.pop(message.ticket)
                if not message.error:
                    self._store_settings(settings)
                elif settings.source:
                    self.commands.append(
                        k.RecordEvent(settings.source, "InvalidConfig", message.error, warns=True)
                    )
            case m.UsageCheckpoint():
                self.recorder.checkpoint_usage(message.past)
            case m.Synced():
                self.synced = True

    def _on_message_about(self, managed: ManagedPod, message: m.Message) -> None:
        match message:
            case m.Granted() if not self._paused:
                self.reconciler.granted(managed, message)
            case m.Nominated():
                self.reconciler.nominated(managed, message.node)
            case m.Explained():
                self.reconciler.explained(managed, message)
            case m.Dropped():
                self.reconciler.dropped(managed)
                if managed.is_placeholder and not message.ran:
                    self.applications.remove_placeholder(managed.app, managed.pod.path)
            case m.Evict():
                self._evict(managed, message)

    def _evict(self, managed: ManagedPod, eviction: m.Evict) -> None:
        pod, preemptor = managed.pod, self.state.by_key.get(eviction.by)
        who = f"pod {preemptor.pod.path}" if preemptor else eviction.by
        reason = who if eviction.cause is m.Cause.TIMEOUT else f"{eviction.cause} by {who}"
        managed.eviction_reason = reason
        self.state.dirty_pods[pod.metadata.uid] = None
        # A placeholder that its gang still needs is only deleted, and so is created again.
        still_needed = managed.app.reserving and eviction.cause is m.Cause.PREEMPTED
        if managed.is_placeholder and not still_needed:
            self.applications.remove_placeholder(managed.app, pod.path)
        else:
            self.commands.append(k.Delete(pod.path, pod.metadata.uid))
            self.commands.append(k.RecordEvent(pod, "Preempted", reason, warns=True))

    # Turns

    def advance(self, now: float) -> None:
        self.recorder.now = now
        self.reconciler.fire_timers()
        self._reconcile_dirty()
        for app in self.applications.timers.due(now):
            self.applications.remove(app)

    def _reconcile_dirty(self) -> None:
        """Reconciling a pod or an application can make others dirty, so repeat until none is."""
        state = self.state
        while state.dirty_pods or state.dirty_apps:
            for uid in list(state.dirty_pods):
                if pod := state.pods.get(uid):
                    self.reconciler.rules.register(uid, pod)
                    if uid not in state.managed and self._is_ours(pod):
                        self.applications.add_pod(pod, recovering=not self.leading)
            while state.dirty_apps:
                app = next(iter(state.dirty_apps))
                del state.dirty_apps[app]
                self.applications.reconcile(app)
            pods = [state.pods[uid] for uid in state.dirty_pods if uid in state.pods]
            state.dirty_pods = self.applications.take_unblocked()
            # Pods that have a node go first, so that the core counts them before it grants.
            for pod in sorted(pods, key=lambda pod: not self._has_node(pod)):
                if managed := state.managed.get(pod.metadata.uid):
                    self.reconciler.reconcile(managed)
                else:
                    self.reconciler.count_as_foreign(pod)

    def _has_node(self, pod: o.Pod) -> bool:
        managed = self.state.managed.get(pod.metadata.uid)
        return bool(managed.node if managed else pod.spec.node_name)

    def next_timer(self) -> float | None:
        dirty = self.recorder.now if self.state.dirty_pods or self.state.dirty_apps else None
        return earliest(
            dirty, self.reconciler.timers.deadline(), self.applications.timers.deadline()
        )

    def take_changes(self) -> Changes:
        return self.recorder.take_changes()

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
