"""Groups pods into applications, gets each accepted by the core, and runs its gang.

An application with task groups is first *reserving*: the placeholder manager creates a placeholder
pod for each member, and the real pods are held. Once every placeholder is bound, the real pods are
asked for, and the core swaps each for a placeholder.
"""

from collections import Counter

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.pods.state import App, ManagedPod, State, Steps
from raykorn.protocol import messages as m
from raykorn.protocol.errors import BadInput
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract, task_groups
from raykorn.protocol.kubernetes.objects import Pod

COMPLETING_FOR = 30.0  # how long an application with no pods waits for another
GANG = "GangScheduling"  # the reason of the Events about a gang


class Applications:
    def __init__(self, state: State) -> None:
        self._state = state
        self.timers: Timers[App] = Timers()  # when to remove each that has no pods
        self._by_job: dict[int, App] = {}  # by their jobs' numbers
        self._by_placeholder: dict[str, App] = {}  # by the placeholders that they have requested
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
            self.remove_placeholder(app, managed.pod.path)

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
            tasks = (one.task for one in app.pods.values() if one.task)
            yield from self._state.recorder.accept(app.job, queue, tasks)
            yield from self._state.mark_dirty(app)

    def fail(self, app: App, reason: str, message: str) -> Steps:
        app.failure, app.ending = (reason, message), True
        yield from self.abandon_gang(app)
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
            self._record_event(app, "PlaceholderTimeOut", "the gang timed out", warns=True)
            if change.state is m.AppState.FAILING:
                message = "its gang's placeholders were not all bound before the timeout"
                yield from self.fail(app, "ResourceReservationTimeout", message)
            else:
                yield from self.abandon_gang(app)

    def placeholder_failed(self, name: str, cause: str) -> Steps:
        if app := self._by_placeholder.get(name):
            note = f"it runs without gang scheduling: {cause}"
            self._record_event(app, "PlaceholderCreateFailed", note, warns=True)
            yield from self.abandon_gang(app)

    def remove_placeholder(self, app: App, name: str) -> None:
        if app.placeholders.pop(name, None) is not None:
            self._by_placeholder.pop(name, None)
            self._state.placeholder_manager.send(m.RemovePod(name))

    def abandon_gang(self, app: App) -> Steps:
        """Remove its placeholders, and schedule its pods one by one."""
        for name in list(app.placeholders):
            self.remove_placeholder(app, name)
            yield
        app.reserving, app.groups = False, []
        if app.request:
            app.request.task_groups = None
        yield from self._state.mark_dirty(app)

    # Rounds

    def reconcile(self, app: App) -> Steps:
        if app.request is None and app.pods:
            yield from self._send_to_core(app)
        if not app.real_pods and (app.placeholders or app.reserving):  # only placeholders are left
            app.ending |= app.reserving or not app.accepted
            yield from self.abandon_gang(app)
        if app.reserving and app.originator and app.originator.metadata.uid not in app.pods:
            yield from self._replace_originator(app)
        if app.reserving and app.accepted:
            yield from self._reserve(app)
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
        state, bound = self._state, []
        oldest = next(iter((app.real_pods or app.pods).values()))
        for managed in app.pods.values():
            if managed.node:
                bound.append(managed)
            is_older = managed.pod.created < oldest.pod.created
            if is_older and managed.is_placeholder == oldest.is_placeholder:
                oldest = managed
            yield
        first = oldest.pod
        if (namespace := state.namespaces.get(first.metadata.namespace)) is None:
            return  # the watch on namespaces is behind; its event will mark the app dirty
        queue = next(iter(contract.queues(first)), "")
        tags = contract.namespace_tags(namespace)
        request = m.AddApp(
            app.id, *contract.user_and_groups(first), queue, tags, force=bool(bound), keep=True
        )
        request.since = min(first.created, state.now)
        app.request, app.originator = request, first
        app.job = state.recorder.job_for(request, first)
        self._by_job[app.job.number] = app
        if app.job.queue:
            request.queue, request.placed = app.job.queue, True
        yield from self._read_gang(app, request, first, bound)
        state.core.send(request)
        yield from state.mark_pods_dirty(app.pods)

    def _read_gang(self, app: App, request: m.AddApp, first: Pod, bound: list[ManagedPod]) -> Steps:
        try:
            if not contract.is_true(self._state.options.get("service.disableGangScheduling")):
                app.groups = task_groups.read_groups(first)
        except BadInput as error:
            self._record_event(
                app, "TaskGroupsError", f"it runs without gang scheduling: {error}", warns=True
            )
        if not app.groups:
            yield from self.abandon_gang(app)
            return
        # After a restart, a real pod that is bound shows that the gang was complete.
        app.reserving = all(managed.is_placeholder for managed in bound)
        terms = request.task_groups = task_groups.for_core(first, app.groups)
        terms.hard &= app.reserving
        # The timeout runs from the first bind, even if that was before a restart.
        scheduled = (
            managed.pod.condition("PodScheduled").last_transition_time for managed in bound
        )
        if since := min(filter(None, scheduled), default=None):
            terms.deadline = since.timestamp() + terms.timeout

    def _reserve(self, app: App) -> Steps:
        """Request the missing placeholders. Once all are bound, stop holding the real pods."""
        assert app.request
        state = self._state
        if not app.placeholders_requested:
            yield from self._request_placeholders(app)
        if app.placeholders.keys() <= app.bound_placeholders:  # this compares their sizes first
            app.reserving, app.placeholders = False, dict.fromkeys(app.placeholders, b"")
            if app.request.task_groups:  # a restarted core must not fail it at the timeout
                app.request.task_groups.hard = False
            yield from self.send_placeholders(app)
            self._record_event(app, "GangReservationComplete", "every placeholder is bound")
            yield from state.mark_pods_dirty(app.pods)

    def _request_placeholders(self, app: App) -> Steps:
        """Those that exist count toward their group's `minMember`, whatever their names."""
        assert app.request
        assert app.originator
        first, app.placeholders_requested = app.originator, True
        existing = (managed.pod for managed in app.pods.values() if managed.is_placeholder)
        group_of = {pod.path: pod.metadata.annotations.get(contract.TASK_GROUP) for pod in existing}
        counts = Counter(group_of.values())
        for group in app.groups:
            for index in range(group.minmember):
                name = task_groups.placeholder_name(app.id, first, group, index)
                path = f"{first.metadata.namespace}/{name}"
                if path not in group_of:
                    if counts[group.name] >= group.minmember:
                        continue
                    counts[group.name] += 1
                app.placeholders[path] = task_groups.placeholder(
                    name, app.id, app.request.queue, first, group, self._state.options
                )
                self._by_placeholder[path] = app
                yield
        yield from self.send_placeholders(app)
        note = f"its gang needs {len(app.placeholders)} placeholders"
        self._record_event(app, "CreatingPlaceholders", note)

    def _replace_originator(self, app: App) -> Steps:
        """Give the placeholders a new owner, or Kubernetes would garbage-collect each new one."""
        # The newest, so that deleting the pods in order does not repeat this for each of them.
        app.originator = successor = next(reversed(app.real_pods.values())).pod
        for name, manifest in app.placeholders.items():
            if manifest:
                app.placeholders[name] = task_groups.owned_by(manifest, successor)
            yield
        yield from self.send_placeholders(app)

    def send_placeholders(self, app: App) -> Steps:
        pods = []
        for name, manifest in app.placeholders.items():
            pods.append(m.PlaceholderPod(name, manifest))
            yield
        if pods:
            self._state.placeholder_manager.send(m.WantPods(pods))

    def _record_event(self, app: App, action: str, note: str, warns: bool = False) -> None:
        if app.originator:
            self._state.commands.append(k.RecordEvent(app.originator, GANG, note, warns, action))


def _is_another_run(app: App, pod: Pod) -> bool:
    """Whether the pod begins a new run of a gang under the same id, which must reserve anew."""
    if not (app.accepted and app.originator and contract.TASK_GROUPS in pod.metadata.annotations):
        return False
    owners = pod.metadata.owner_references
    real = (managed.pod for managed in reversed(app.real_pods.values()))
    same_owner = bool(owners) and owners == app.originator.metadata.owner_references
    return not same_owner and all(one.metadata.deletion_timestamp for one in real)
