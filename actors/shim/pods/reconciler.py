"""Takes one pod from its ask to its release.

    held -> asked for -> waiting for its volumes -> being bound -> bound

`reconcile` compares what the core should hold for a pod with what it does hold. It is the only
place that sends an ask. The other methods note what has happened, and mark the pod dirty if it must
be reconciled again.
"""

import math

from msgspec.structs import replace

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim import task_spans
from raykorn.actors.shim.pods import asks
from raykorn.actors.shim.pods.binder import Binder
from raykorn.actors.shim.pods.inter_pod import InterPodRules
from raykorn.actors.shim.pods.state import ManagedPod, State, Steps
from raykorn.actors.shim.pods.storage import constraints
from raykorn.actors.shim.pods.storage.limits import VolumeLimits
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.protocol import messages as m
from raykorn.protocol.errors import first_few
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import Pod

EXPLAIN_AFTER, EXPLAIN_EVERY = 1.0, 10.0  # when the core is asked why a pod still waits
EXPLAINED_AT_ONCE = 1000  # pods in one request; a long backlog is asked about at this many a second
UNSCHEDULABLE, SKIPPED = "Unschedulable", "SchedulingSkipped"  # autoscalers act on the first


class PodReconciler:
    def __init__(self, state: State) -> None:
        self._state = state
        self.rules = InterPodRules(state)
        self.limits = VolumeLimits(state)
        self.binder = Binder(state)
        # For a pod with an ask, when to explain its wait. For one without, when its back-off ends.
        self.timers: Timers[ManagedPod] = Timers()

    def reconcile(self, managed: ManagedPod) -> None:
        state, app = self._state, managed.app
        if app.job is None:  # the core has not been told of the application yet
            self.count_as_foreign(managed.pod)
            if not managed.node and (reason := state.held_apps.get(app)):
                self._set_unscheduled(managed, SKIPPED, reason)
            return
        if managed.task is None:
            self._attach_task(managed, app.job)
        if managed.unbound_claims:
            self.binder.advance(managed)
        hold = "" if managed.node else self._reason_to_hold(managed)
        if hold or app.failure or (managed.node and managed.node not in state.nodes):
            self.count_as_foreign(managed.pod)  # if it is bound, it uses its node all the same
            self._release(managed)
        else:
            pool = self.limits.pool_name(managed.pod)
            self._ask(managed, asks.for_pod(state, self.rules, managed, pool))
            self.uncount_foreign(managed.pod.metadata.uid)
        app.note_holding(managed)
        self._record_stage(managed, hold)

    def remove(self, managed: ManagedPod, last_seen: Pod) -> None:
        self.binder.forget(managed)
        if managed.task:
            self._state.recorder.end(*_records(managed), last_seen)
        task = None if managed.is_placeholder else managed.task
        self._release(managed, task.succeeded_after if task else None)
        managed.app.note_holding(managed)

    def count_as_foreign(self, pod: Pod) -> None:
        """Tell the core what a bound pod takes from its node, without charging any queue."""
        state, uid = self._state, pod.metadata.uid
        if pod.spec.node_name in state.nodes:
            message = asks.for_foreign(state, self.rules, pod)
            if state.foreign.get(uid) != message:
                state.foreign[uid] = message
                state.core.send(message)
        else:
            self.uncount_foreign(uid)

    def uncount_foreign(self, uid: str) -> None:
        if self._state.foreign.pop(uid, None):
            self._state.core.send(m.RemoveForeign(uid))

    # From the core and the backend

    def granted(self, managed: ManagedPod, grant: m.Granted) -> None:
        state, ask, node = self._state, managed.ask, self._state.nodes.get(grant.node)
        assert ask
        ask.node, ask.devices = grant.node, grant.devices
        ask.nominated_node, ask.asked_at, ask.since = "", ask.since, state.now
        ask.used_placeholder = managed.used_placeholder = isinstance(grant, m.Replacement)
        self.timers.cancel(managed)
        uid = managed.pod.metadata.uid
        # The pod, the node or its volumes may have changed since the core decided. Then ask again.
        if (
            uid in state.dirty_pods
            or node is None
            or node.generation != grant.generation
            or not asks.tolerates(managed.pod, node)
            or not self.binder.start(managed, grant.node)
        ):
            state.dirty_pods[uid] = None
            self._release(managed)
            return
        state.recorder.update(
            *_records(managed), Stage.STARTING, grant.node, waited_for=grant.waited_for
        )

    def dropped(self, managed: ManagedPod) -> None:
        """The core has ended the ask by itself, so it needs no release."""
        assert managed.ask
        del self._state.by_key[managed.ask.key]
        managed.ask = None
        self._state.dirty_pods[managed.pod.metadata.uid] = None
        self._state.recorder.next_attempt(*_records(managed))

    def nominated(self, managed: ManagedPod, node: str) -> None:
        assert managed.ask
        managed.ask.nominated_node = node
        self._state.recorder.nominate(*_records(managed), node)

    def explained(self, managed: ManagedPod, answer: m.Explained) -> None:
        if not managed.node:
            reason = SKIPPED if answer.over_quota else UNSCHEDULABLE
            self._set_unscheduled(managed, reason, answer.reason)

    def fire_timers(self) -> Steps:
        state, waiting = self._state, []
        interval = max(EXPLAIN_EVERY, len(self.timers) / EXPLAINED_AT_ONCE)
        for managed in self.timers.due(state.now):
            if managed.ask:
                waiting.append(managed.ask.key)
                # Whole seconds, so that many pods share one request.
                self.timers.set(managed, math.ceil(state.now + interval))
            else:
                state.dirty_pods[managed.pod.metadata.uid] = None
            if len(waiting) == EXPLAINED_AT_ONCE:
                state.core.send(m.Explain(waiting))
                waiting = []
            yield
        if waiting:
            state.core.send(m.Explain(waiting))

    # The parts of `reconcile`

    def _attach_task(self, managed: ManagedPod, job: Job) -> None:
        state = self._state
        task = managed.task = state.recorder.task_for(job, managed.pod)
        if task.stage is Stage.STARTING and not managed.node and task.node in state.nodes:
            # The previous shim's bind may still succeed, so no other node can be chosen.
            managed.app.record.queue = job.queue
            self.binder.start(managed, task.node)
        elif not (managed.node or managed.is_placeholder):
            self._warn_of_a_shared_id(managed)

    def _warn_of_a_shared_id(self, managed: ManagedPod) -> None:
        """As in YuniKorn, an id is cluster-wide, so a pod may join another team's application."""
        pod, first = managed.pod, managed.app.originator
        if first and first.metadata.namespace != pod.metadata.namespace:
            note = (
                f"application {managed.app.id} was begun by pod {first.path}, so this pod runs in"
                " that pod's queue and as its user, and its own namespace's quota does not apply"
            )
            self._state.commands.append(k.RecordEvent(pod, "SharedApplicationId", note, warns=True))

    def _reason_to_hold(self, managed: ManagedPod) -> str:
        """Why the core must not be asked for this unbound pod yet, or else an empty string.

        A reason that the pod's owner should know of is also written to the pod's status.
        """
        state, app, pod = self._state, managed.app, managed.pod
        if app.failure:
            reason, message = app.failure
            state.commands.append(
                k.SetUnscheduled(pod, reason, message, True, managed.record_annotations())
            )
            return message
        if not app.accepted:
            return "its application is being placed in a queue"
        if managed.is_placeholder and pod.path not in app.placeholders:
            return "it is no longer needed"
        if managed.back_off_until > state.now:
            message = f"its last bind failed: {managed.bind_failure}"
            self._set_unscheduled(managed, SKIPPED, message, with_event=False)
        elif message := _unmet_claim(state, pod):
            self._set_unscheduled(managed, SKIPPED, message)
        elif app.reserving and not managed.is_placeholder:
            message = "it waits for its gang's placeholders"
            self._set_unscheduled(managed, SKIPPED, message, with_event=False)
        return message

    def _ask(self, managed: ManagedPod, wanted: m.Ask) -> None:
        """Make the core hold `wanted`. Tags are updated in place; other changes need a new ask."""
        state, old = self._state, managed.ask
        if old and wanted.node and (old.node, old.resources) == (wanted.node, wanted.resources):
            if (old.tags, old.volumes) != (wanted.tags, wanted.volumes):
                state.core.send(m.SetTags(old.key, wanted.tags, wanted.volumes))
            old.tags, old.volumes, old.stopping = wanted.tags, wanted.volumes, wanted.stopping
            return
        if old and _asks_for_the_same(old, wanted):
            return
        job, task = _records(managed)
        if old:
            state.recorder.next_attempt(job, task)
        elif not wanted.node:
            wanted.nominated_node = task.nominated_node
        wanted.key = task.key
        asks.describe(wanted, managed, state.now)
        managed.ask, state.by_key[task.key] = wanted, managed
        if not wanted.node:  # first, since its wait is the parent of its ask
            state.recorder.update(job, task, Stage.WAITING)
        state.core.send(wanted, [task_spans.ask_hop(task)])
        if old:  # after the new ask, so that a bound pod's resources are never free in between
            del state.by_key[old.key]
            state.core.send(m.Release(old.key), [task_spans.release_hop(old.key)])
        if wanted.node:
            self.timers.cancel(managed)
        else:
            self.timers.set(managed, math.ceil(state.now + EXPLAIN_AFTER))

    def _release(self, managed: ManagedPod, succeeded_after: float | None = None) -> None:
        state = self._state
        self.timers.cancel(managed)
        if ask := managed.ask:
            managed.ask = None
            del state.by_key[ask.key]
            state.core.send(m.Release(ask.key, succeeded_after), [task_spans.release_hop(ask.key)])
            if managed.pod.metadata.uid in state.managed:  # it still exists, so it will ask again
                state.recorder.next_attempt(*_records(managed))

    def _record_stage(self, managed: ManagedPod, hold: str) -> None:
        state, pod = self._state, managed.pod
        if managed.back_off_until > state.now and not managed.node:
            self.timers.set(managed, managed.back_off_until)
        if managed.eviction_reason:
            stage, reason = Stage.STOPPING, managed.eviction_reason
        elif pod.spec.node_name:
            stage, reason = Stage.STOPPING if pod.metadata.deletion_timestamp else Stage.RUNNING, ""
        elif managed.granted_node:
            claims = first_few(managed.unbound_claims)
            stage, reason = Stage.STARTING, claims and f"it waits for the volumes of {claims}"
        else:
            stage, reason = Stage.DELAYED if hold else Stage.WAITING, hold
        bound_at = None if managed.granted_node else pod.bound_at
        state.recorder.update(*_records(managed), stage, managed.node, reason, bound_at=bound_at)

    def _set_unscheduled(
        self, managed: ManagedPod, reason: str, message: str, with_event: bool = True
    ) -> None:
        """Put the reason in the pod's PodScheduled condition, unless it is there already."""
        pod, shown = managed.pod, managed.pod.condition("PodScheduled")
        if (shown.reason, shown.message) != (reason, message):
            # Without the record, a successor would make a gang that has given up gather again.
            record = managed.record_annotations() if managed.app.record.gave_up_gang else {}
            self._state.commands.append(k.SetUnscheduled(pod, reason, message, False, record))
            if with_event and (shown.reason != reason or reason == SKIPPED):
                self._state.commands.append(
                    k.RecordEvent(pod, "FailedScheduling", message, warns=True)
                )


def _unmet_claim(state: State, pod: Pod) -> str:
    if pod.spec.resource_claims:
        return "it has resource claims, which Raykorn does not allocate"
    return constraints.reason_to_hold(state, pod)


def _asks_for_the_same(old: m.Ask, new: m.Ask) -> bool:
    unimportant = ("key", "nominated_node", "since", "allocation_tags", "originator")
    return replace(new, **{name: getattr(old, name) for name in unimportant}) == old


def _records(managed: ManagedPod) -> tuple[Job, Task]:
    assert managed.app.job
    assert managed.task
    return managed.app.job, managed.task
