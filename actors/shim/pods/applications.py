"""Groups pods into applications, and gets each accepted by the core."""

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.pods.gangs import Gangs
from raykorn.actors.shim.pods.recorder import GANG_TIMED_OUT
from raykorn.actors.shim.pods.state import App, ManagedPod, State, Steps
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.app_record import AppRecord, merged, read_record, short_uid
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.queues.config import ROOT

COMPLETING_FOR = 30.0  # how long an application with no pods waits for another


class Applications:
    def __init__(self, state: State) -> None:
        self._state = state
        self.timers: Timers[App] = Timers()  # when to remove each that has no pods
        self._by_job: dict[int, App] = {}  # by their jobs' numbers
        self.gangs = Gangs(state)
        # By application id: the uids of pods that wait for an ending application to be removed.
        self._blocked: dict[str, set[str]] = {}
        self._unblocked: list[str] = []  # those whose application has since been removed

    # Pods come and go

    def add_pod(self, pod: Pod, recovering: bool) -> ManagedPod | None:
        """While `recovering`, placeholders are adopted although nothing has asked for them yet."""
        state, uid = self._state, pod.metadata.uid
        id, is_placeholder = contract.app_id(pod, state.options), contract.is_placeholder(pod)
        app = state.apps.get(id)
        if is_placeholder and not (recovering or (app and pod.path in app.placeholders)):
            return None  # it is an orphan, which the placeholder manager removes
        if app and not (app.ending or is_placeholder) and _is_another_run(app, pod):
            app.ending, state.dirty_apps[app] = True, None
        if app and app.ending:
            self._blocked.setdefault(id, set()).add(uid)
            return None
        app = app or state.apps.setdefault(id, App(id))
        managed = app.pods[uid] = state.managed[uid] = ManagedPod(pod, app, is_placeholder)
        state.dirty_apps[app] = None
        if is_placeholder:
            app.placeholders.setdefault(pod.path, b"")
        else:
            app.real_pods[uid] = managed
        for what, named in (
            ("application ids", contract.app_ids(pod)),
            ("queues", contract.queues(pod)),
        ):
            if len(named) > 1 and not (recovering or is_placeholder):
                note = f"the pod names several {what}, and {named[0]} is used"
                state.commands.append(k.RecordEvent(pod, "Informational", note, warns=True))
        return managed

    def update_pod(self, managed: ManagedPod) -> None:
        """The pod is dirty. Its application is too, if that may be waiting for the change."""
        app, pod = managed.app, managed.pod
        if managed.is_placeholder and pod.spec.node_name in self._state.nodes:
            app.bound_placeholders.add(pod.path)
        else:
            app.bound_placeholders.discard(pod.path)
        if managed.is_placeholder or app.request is None:
            self._state.dirty_apps[app] = None

    def remove_pod(self, managed: ManagedPod) -> None:
        app = managed.app
        del app.pods[managed.pod.metadata.uid]
        self._state.dirty_apps[app] = None
        app.bound_placeholders.discard(managed.pod.path)
        if not managed.is_placeholder:
            del app.real_pods[managed.pod.metadata.uid]
        elif not (app.reserving and app.placeholders.get(managed.pod.path)):
            # Only a gang that is still reserving has its placeholders created again.
            self.gangs.remove_placeholder(app, managed.pod.path)

    def cancel(self, job: int, index: int | None, user: str) -> Steps:
        """Delete a job's real pods, or one of them."""
        app = self._by_job.get(job)
        if app and app.job:
            self._state.recorder.record_cancel(app.job, index, user)
        for uid, managed in app.real_pods.items() if app else ():
            if managed.task and index in (None, managed.task.index):
                self._state.commands.append(k.Delete(managed.pod.path, uid))
            yield

    # From the core and the placeholder manager

    def accepted(self, app: App, queue: str) -> Steps:
        if not app.accepted:
            assert app.job
            assert app.request
            app.accepted, app.request.queue, app.request.placed = True, queue, True
            app.record.queue = queue
            tasks = (one.task for one in app.pods.values() if one.task)
            yield from self._state.recorder.accept(app.job, queue, tasks)
            finished, app.finished_pods = app.finished_pods, []
            yield from self._state.recorder.add_finished_tasks(app.job, finished)
            yield from self._state.mark_dirty(app)

    def fail(self, app: App, reason: str, message: str) -> Steps:
        app.failure, app.ending = (reason, message), True
        yield from self.gangs.abandon(app)
        for managed in app.real_pods.values():
            self._state.commands.append(
                k.RecordEvent(managed.pod, "ApplicationFailed", message, warns=True)
            )
            yield

    def changed(self, app: App, change: m.AppChanged) -> Steps:
        if not (app.accepted and app.request and app.request.task_groups and app.originator):
            return
        app.request.task_groups.deadline = change.deadline or app.request.task_groups.deadline
        if change.state in (m.AppState.FAILING, m.AppState.RESUMING) and not app.failure:
            self.gangs.record_event(app, "PlaceholderTimeOut", "the gang timed out", warns=True)
            if change.state is m.AppState.FAILING:
                message = "its gang's placeholders were not all bound before the timeout"
                yield from self.fail(app, GANG_TIMED_OUT, message)
            else:
                yield from self.gangs.give_up(app)

    # Rounds

    def reconcile(self, app: App) -> Steps:
        if app.request is None and app.pods:
            yield from self._send_to_core(app)
        yield from self.gangs.reconcile(app)
        if app.pods:
            self.timers.cancel(app)
        elif app.request is None or app.failure or (app.ending and app.accepted):
            self.remove(app)
        elif app.accepted and app not in self.timers:
            self.timers.set(app, self._state.now + COMPLETING_FOR)

    def remove(self, app: App) -> None:
        state = self._state
        del state.apps[app.id]
        self.timers.cancel(app)
        state.dirty_apps.pop(app, None)
        state.held_apps.pop(app, None)
        state.finished_pods.pop(app.id, None)
        if app.job:
            del self._by_job[app.job.number]
            state.recorder.finish(app.job, app.failure[1] if app.failure else "")
            state.core.send(m.RemoveApp(app.id, bool(app.failure)))
        self._unblocked += self._blocked.pop(app.id, ())

    def take_unblocked(self) -> dict[str, None]:
        """The uids of the pods that can be added, now that the old application has gone."""
        uids, self._unblocked = self._unblocked, []
        return dict.fromkeys(uids)

    def _send_to_core(self, app: App) -> Steps:
        """The oldest real pod decides the application's queue, user and gang."""
        state, bound, originator = self._state, [], None
        past, finished = state.finished_pods.get(app.id, (None, []))
        oldest = next(iter((app.real_pods or app.pods).values()))
        for managed in app.pods.values():
            if managed.node:
                bound.append(managed)
            is_older = managed.pod.created < oldest.pod.created
            if is_older and managed.is_placeholder == oldest.is_placeholder:
                oldest = managed
            if own := read_record(managed.pod):
                past, managed.used_placeholder = merged([past, own]), own.used_placeholder
                if own.originator == own.pod:
                    originator = managed
            yield
        first = (originator or oldest).pod  # creation times are only to the second
        if (namespace := state.namespaces.get(first.metadata.namespace)) is None:
            return  # the watch on namespaces is behind; its event will mark the app dirty
        user, groups = contract.user_and_groups(first)
        queue = next(iter(contract.queues(first)), "")
        record = past or AppRecord(
            min(first.created, state.now), short_uid(first), "", user, groups
        )
        if record.originator != short_uid(first):  # the pod that decided has gone
            user, groups, queue = record.user, record.groups, record.queue
        if reason := self._reason_to_hold(queue, has_bound_pods=bool(bound)):
            state.held_apps[app] = reason
            return
        state.held_apps.pop(app, None)
        state.finished_pods.pop(app.id, None)

        tags = contract.namespace_tags(namespace)
        request = m.AddApp(app.id, user, groups, queue, tags, force=bool(bound), keep=True)
        request.since, request.peak = min(record.submitted, state.now), record.peak
        app.request, app.originator, app.record, app.finished_pods = (
            request,
            first,
            record,
            finished,
        )
        app.job = state.recorder.job_for(request, first)
        self._by_job[app.job.number] = app
        if app.job.queue:
            request.queue, request.placed = app.job.queue, True
        has_run = bool(finished) or not all(managed.is_placeholder for managed in bound)
        yield from self.gangs.begin(app, bound, has_run)
        yield from self.gangs.count_placeholders(app)
        state.core.send(request)
        yield from state.mark_pods_dirty(app.pods)

    def _reason_to_hold(self, queue: str, has_bound_pods: bool) -> str:
        """Placing it under queues that are not the intended ones might evade a quota for good."""
        state, queue = self._state, queue.lower()
        if not state.is_configured:
            return state.config_error
        awaited = state.recorder.settings.awaited_queues
        if has_bound_pods or awaited.isdisjoint((queue, f"{ROOT}.{queue}")):
            return ""
        return f"its queue {queue} is in a configuration that is not in force yet"


def _is_another_run(app: App, pod: Pod) -> bool:
    """Whether the pod begins a new run of a gang under the same id, which must reserve anew."""
    if not (app.accepted and app.originator and contract.TASK_GROUPS in pod.metadata.annotations):
        return False
    owners = pod.metadata.owner_references
    real = (managed.pod for managed in reversed(app.real_pods.values()))
    same_owner = bool(owners) and owners == app.originator.metadata.owner_references
    return not same_owner and all(one.metadata.deletion_timestamp for one in real)
