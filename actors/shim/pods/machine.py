"""The pod shim's state machine: routes each event, and tells a new peer all that it must know."""

from typing import Any

from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.timers import earliest
from raykorn.actors.shim.pods import asks, volumes
from raykorn.actors.shim.pods.applications import Applications
from raykorn.actors.shim.pods.members import Members
from raykorn.actors.shim.pods.mirror import Mirror
from raykorn.actors.shim.pods.state import Member, State
from raykorn.actors.store.records import Changes
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.queues.changes import with_draining
from raykorn.protocol.views import AuditSnapshot


class PodShim(StateMachine):
    def __init__(self, epoch: int, journalled: Changes, scheduler_name: str, now: float) -> None:
        super().__init__(m.SHIM, epoch, (m.CORE, m.PLACEHOLDERS))
        self.mirror = Mirror(journalled, self.spans, now)
        self.state = State(
            self.links[m.CORE], self.links[m.PLACEHOLDERS], self.commands, self.mirror
        )
        self.applications = Applications(self.state)
        self.members = Members(self.state)
        self.leading = False  # it has had its listing
        self._scheduler_name = scheduler_name
        self._gated: set[str] = set()
        self._offers: dict[int, k.Configured] = {}
        self._paused = False

    # Requests

    def cancel(self, job: int, index: int | None) -> None:
        for member in self.state.members.values():
            task, pod = member.task, member.pod
            if (
                task
                and task.job == job
                and index in (None, task.index)
                and not member.is_placeholder
            ):
                self.commands.append(k.Delete(pod.path, pod.metadata.uid))

    def pause(self) -> int:
        """Bind nothing more. Returns how many binds are under way."""
        if not self._paused:
            self._paused = True
            self.state.core.send(m.Pause())
        return sum(
            bool(one.binding and not one.pod.spec.node_name) for one in self.state.members.values()
        )

    # The API server

    def on_event(self, event: k.Event, now: float) -> None:
        self.mirror.now = now
        match event:
            case k.Changed(o.Pod() as pod) if not pod.is_over:
                self._pod_changed(pod)
            case k.Changed(o.Pod() as pod) | k.Deleted(o.Pod() as pod):
                self._pod_gone(pod)
            case k.Changed() | k.Deleted():
                self._other_changed(event.object, isinstance(event, k.Changed))
            case k.BindFailed() if (
                member := self.state.members.get(event.uid)
            ) and not member.pod.spec.node_name:
                self.members.bind_failed(member, event.cause)
            case k.Configured():
                self._configure(event)
            case k.Listing():
                self._recover(event)

    def _recover(self, listing: k.Listing) -> None:
        if listing.settings:
            self._apply(listing.settings)
            self._configure(listing.settings)
        pods = {one.metadata.uid: one for one in listing.objects if isinstance(one, o.Pod)}
        for other in listing.objects:
            if not isinstance(other, o.Pod):
                self._other_changed(other, present=True)
        for pod in sorted(pods.values(), key=lambda pod: pod.created):
            if not pod.is_over:
                self._pod_changed(pod)
        self._settle()
        self.leading = True
        self.mirror.close_unclaimed(pods)
        self._tell_placeholder_manager_everything()

    def _pod_changed(self, pod: o.Pod) -> None:
        state, uid = self.state, pod.metadata.uid
        if pod.spec.scheduling_gates and self._is_ours(pod) and uid not in self._gated:
            self._gated.add(uid)
            self.commands.append(k.Announce(pod, "Scheduling", "it waits for its scheduling gates"))
        if pod.spec.node_name or (self._is_ours(pod) and not pod.spec.scheduling_gates):
            self._gated.discard(uid)
            state.pods[uid], state.stale[uid] = pod, None
            if member := state.members.get(uid):
                member.pod = pod
                if member.is_placeholder:
                    state.stale_apps[member.app] = None

    def _pod_gone(self, pod: o.Pod) -> None:
        state, uid = self.state, pod.metadata.uid
        self._gated.discard(uid)
        if state.pods.pop(uid, None):
            self.members.neighbours.register(uid, None)
            self.members.uncount(uid)
            if member := state.members.pop(uid, None):
                self.members.remove(member, pod)
                self.applications.leave(member)

    def _other_changed(self, changed: o.Object, present: bool) -> None:
        state, about = self.state, changed.metadata
        if isinstance(changed, o.Node):
            self._node_changed(changed, present)
            return
        tables: dict[type, dict[str, Any]] = {
            o.Namespace: state.namespaces,
            o.PriorityClass: state.classes,
            o.VolumeClaim: state.claims,
            o.Volume: state.volumes,
        }
        table, name = tables[type(changed)], f"{about.namespace}/{about.name}".removeprefix("/")
        table[name] = changed
        if not present:
            del table[name]
        if isinstance(changed, o.Namespace):
            affected = (u for u, pod in state.pods.items() if pod.metadata.namespace == name)
            state.stale_apps |= {app: None for app in state.apps.values() if app.request is None}
        elif isinstance(changed, o.PriorityClass):
            affected = (u for u, pod in state.pods.items() if pod.spec.priority_class_name == name)
        else:
            affected = (u for u, pod in state.pods.items() if any(volumes.claim_names(pod)))
        state.stale |= dict.fromkeys(affected)

    def _node_changed(self, node: o.Node, present: bool) -> None:
        state, name = self.state, node.metadata.name
        old, new = state.nodes.get(name), asks.for_node(node) if present else None
        if new == old:
            return
        if new:
            state.nodes[name] = new
        else:
            del state.nodes[name]
        state.core.send(new or m.RemoveNode(name))
        if not (old and new):
            there = [u for u, pod in state.pods.items() if pod.spec.node_name == name]
            state.stale |= dict.fromkeys(there)
            state.stale_apps |= {state.members[u].app: None for u in there if u in state.members}
            for uid in there:
                state.foreign.pop(uid, None)  # the core forgets a node's foreign work with it

    def _configure(self, settings: k.Configured) -> None:
        self.state.options = settings.options
        self._offers[ticket := max(self._offers, default=0) + 1] = settings
        self.state.core.send(m.Reload(ticket, settings.config))

    def _apply(self, settings: k.Configured) -> None:
        in_use = (app.job.queue for app in self.state.apps.values() if app.job and app.job.queue)
        stored = self.mirror.settings
        stored.config = with_draining(settings.config, stored.config, in_use)
        stored.text = settings.text
        self.mirror.settings_changed = True

    def _is_ours(self, pod: o.Pod) -> bool:
        return pod.spec.scheduler_name == self._scheduler_name

    # Peers

    def on_session(self, peer: str, now: float) -> None:
        self.mirror.now = now
        if peer == m.CORE:
            self._tell_core_everything()
        else:
            self._tell_placeholder_manager_everything()

    def _tell_core_everything(self) -> None:
        state, send = self.state, self.state.core.send
        send(m.SnapshotBegin(self.mirror.settings.config))
        send(m.UsageCheckpoint(self.mirror.past))
        apps = [app for app in state.apps.values() if app.request and not app.failure]
        for message in [
            *[m.Pause()] * self._paused,
            *state.nodes.values(),
            *state.foreign.values(),
        ]:
            send(message)
        for app in sorted(apps, key=lambda app: not app.accepted):
            assert app.request
            send(app.request)
        # Allocations first, so that a gang's placeholders are there before their successors.
        for member in sorted(state.by_key.values(), key=lambda member: not member.node):
            assert member.ask
            send(member.ask)
        send(m.SnapshotEnd())
        for ticket, settings in self._offers.items():
            send(m.Reload(ticket, settings.config))

    def _tell_placeholder_manager_everything(self) -> None:
        wanted = (pod for app in self.state.apps.values() for pod in app.placeholders.items())
        self.state.manager.send(
            m.PlaceholderPodSnapshot([m.PlaceholderPod(*pod) for pod in wanted], self.leading)
        )

    def on_message(self, message: m.Message, now: float) -> None:
        self.mirror.now = now
        apps, applications = self.state.apps, self.applications
        match message:
            case m.Granted() | m.Evict() | m.Dropped() | m.Nominated() | m.Explained():
                # For a key that is gone, its release is the answer.
                if member := self.state.by_key.get(message.key):
                    self._about(member, message)
            case m.Accepted() if app := apps.get(message.app):
                applications.accepted(app, message.queue)
            case m.Rejected() if app := apps.get(message.app):
                applications.fail(app, "ApplicationRejected", message.reason)
            case m.AppChanged() if app := apps.get(message.app):
                applications.changed(app, message)
            case m.PlaceholderLost():
                applications.placeholder_failed(message.key, message.reason)
            case m.Reloaded():
                settings = self._offers.pop(message.ticket)
                if not message.error:
                    self._apply(settings)
                elif settings.source:
                    self.commands.append(
                        k.Announce(settings.source, "InvalidConfig", message.error, warns=True)
                    )
            case m.UsageCheckpoint():
                self.mirror.remember(message.past)
            case m.Synced():
                self.synced = True

    def _about(self, member: Member, message: m.Message) -> None:
        pod = member.pod
        match message:
            case m.Granted() if not self._paused:
                self.members.granted(member, message)
            case m.Nominated():
                self.members.claimed(member, message.node)
            case m.Explained():
                self.members.explained(member, message)
            case m.Dropped():
                self.members.dropped(member)
                if member.is_placeholder and not message.ran:
                    self.applications.remove_placeholder(member.app, pod.path)
            case m.Evict():
                preempted = message.cause is m.Cause.PREEMPTED
                asker = self.state.by_key.get(message.by)
                who = f"pod {asker.pod.path}" if asker else message.by
                member.evicted_by = (
                    who if message.cause is m.Cause.TIMEOUT else f"{message.cause} by {who}"
                )
                self.state.stale[pod.metadata.uid] = None
                if member.is_placeholder and not (member.app.reserving and preempted):
                    self.applications.remove_placeholder(member.app, pod.path)
                else:  # a placeholder that its gang still needs is made again
                    self.commands.append(k.Delete(pod.path, pod.metadata.uid))
                    self.commands.append(
                        k.Announce(pod, "Preempted", member.evicted_by, warns=True)
                    )

    # Turns

    def advance(self, now: float) -> None:
        self.mirror.now = now
        self.members.fire_timers()
        self._settle()
        for app in self.applications.timers.due(now):
            self.applications.remove(app)

    def _settle(self) -> None:
        state = self.state
        while state.stale or state.stale_apps:
            for uid in list(state.stale):
                if pod := state.pods.get(uid):
                    self.members.neighbours.register(uid, pod)
                    if uid not in state.members and self._is_ours(pod):
                        self.applications.admit(pod, adopts=not self.leading)
            while state.stale_apps:
                del state.stale_apps[app := next(iter(state.stale_apps))]
                self.applications.update(app)
            pods = [state.pods[uid] for uid in state.stale if uid in state.pods]
            state.stale = self.applications.take_unparked()
            # What holds room goes first, so that no ask is judged without it.
            for pod in sorted(pods, key=lambda pod: not self._holds_room(pod)):
                if member := state.members.get(pod.metadata.uid):
                    self.members.sync(member)
                else:
                    self.members.count_as_foreign(pod)

    def _holds_room(self, pod: o.Pod) -> bool:
        member = self.state.members.get(pod.metadata.uid)
        return bool(member.node if member else pod.spec.node_name)

    def next_timer(self) -> float | None:
        stale = self.mirror.now if self.state.stale or self.state.stale_apps else None
        return earliest(stale, self.members.timers.deadline(), self.applications.timers.deadline())

    def take_changes(self) -> Changes:
        return self.mirror.take_changes()

    def audit_snapshot(self) -> AuditSnapshot:
        state = self.state
        return AuditSnapshot(
            apps=[app.id for app in state.apps.values() if app.request and not app.failure],
            attempts={key: member.node for key, member in state.by_key.items()},
            processes={
                pod.path: pod.spec.node_name for pod in state.pods.values() if pod.spec.node_name
            },
            foreign={uid: one.node for uid, one in state.foreign.items()},
            placeholders={name: "" for app in state.apps.values() for name in app.placeholders},
            nodes=list(state.nodes),
        )
