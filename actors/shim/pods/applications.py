"""Pods' applications: their admission, their gangs and their end."""

from collections import Counter

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.pods.state import App, Member, State
from raykorn.protocol import messages as m
from raykorn.protocol.errors import BadInput
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract, task_groups
from raykorn.protocol.kubernetes.objects import Pod

COMPLETING_FOR = 30.0
GANG = "GangScheduling"


class Applications:
    def __init__(self, state: State) -> None:
        self._state = state
        self.timers: Timers[App] = Timers()
        self._unparked: list[str] = []
        self._parked: dict[str, set[str]] = {}  # uids that wait for an application to end

    # Pods come and go

    def admit(self, pod: Pod, adopts: bool) -> Member | None:
        """`adopts` is for recovery, when nobody has yet asked for the placeholders that exist."""
        state, uid = self._state, pod.metadata.uid
        id, is_placeholder = contract.app_id(pod, state.options), contract.is_placeholder(pod)
        app = state.apps.get(id)
        if is_placeholder and not (adopts or (app and pod.path in app.placeholders)):
            return None  # the placeholder manager removes it
        if app and not is_placeholder and _is_another_run(app, pod):
            app.ending, state.stale_apps[app] = True, None
        if app and app.ending:
            self._parked.setdefault(id, set()).add(uid)
            return None
        app = app or state.apps.setdefault(id, App(id))
        member = app.members[uid] = state.members[uid] = Member(pod, app, is_placeholder)
        app.real += not is_placeholder
        state.stale_apps[app] = None
        if is_placeholder:
            app.placeholders.setdefault(pod.path, b"")
        for what, named in (
            ("application ids", contract.app_ids(pod)),
            ("queues", contract.queues(pod)),
        ):
            if len(named) > 1 and not (adopts or is_placeholder):
                note = f"the pod names several {what}, and {named[0]} counts"
                state.commands.append(k.Announce(pod, "Informational", note, warns=True))
        return member

    def leave(self, member: Member) -> None:
        app = member.app
        del app.members[member.pod.metadata.uid]
        app.real -= not member.is_placeholder
        self._state.stale_apps[app] = None
        if member.is_placeholder and not (app.reserving and app.placeholders.get(member.pod.path)):
            self.remove_placeholder(app, member.pod.path)
        if app.reserving and app.originator and app.originator.metadata.uid not in app.members:
            self._hand_down(app)

    # From the core and the placeholder manager

    def accepted(self, app: App, queue: str) -> None:
        if not app.accepted:
            assert app.job
            assert app.request
            app.accepted, app.request.queue, app.request.placed = True, queue, True
            self._state.mirror.accept(
                app.job, queue, [one.task for one in app.members.values() if one.task]
            )
            self._state.touch(app)

    def fail(self, app: App, reason: str, message: str) -> None:
        app.failure, app.ending = (reason, message), True
        self.give_up_gang(app)
        for member in app.members.values():
            if not member.is_placeholder:
                self._state.commands.append(
                    k.Announce(member.pod, "ApplicationFailed", message, warns=True)
                )

    def changed(self, app: App, news: m.AppChanged) -> None:
        if not (app.accepted and app.request and app.request.task_groups and app.originator):
            return
        app.request.task_groups.deadline = news.deadline or app.request.task_groups.deadline
        if news.state in (m.AppState.FAILING, m.AppState.RESUMING) and not app.failure:
            self._announce(app, "PlaceholderTimeOut", "the gang timed out", warns=True)
            if news.state is m.AppState.FAILING:
                self.fail(
                    app, "ResourceReservationTimeout", "its gang did not get its room in time"
                )
            else:
                self.give_up_gang(app)

    def placeholder_failed(self, name: str, cause: str) -> None:
        for app in [app for app in self._state.apps.values() if name in app.placeholders]:
            self._announce(
                app, "PlaceholderCreateFailed", f"it runs with no gang: {cause}", warns=True
            )
            self.give_up_gang(app)

    def remove_placeholder(self, app: App, name: str) -> None:
        if app.placeholders.pop(name, None) is not None:
            self._state.manager.send(m.RemovePod(name))

    def give_up_gang(self, app: App) -> None:
        for name in list(app.placeholders):
            self.remove_placeholder(app, name)
        app.reserving, app.groups = False, []
        if app.request:
            app.request.task_groups = None
        self._state.touch(app)

    # Turns

    def update(self, app: App) -> None:
        if app.request is None and app.members:
            self._introduce(app)
        if not app.real and (app.placeholders or app.reserving):  # orphans
            app.ending |= app.reserving or not app.accepted
            self.give_up_gang(app)
        if app.reserving and app.accepted:
            self._reserve(app)
        if app.members:
            self.timers.cancel(app)
        elif app.request is None or app.failure or (app.ending and app.accepted):
            self.remove(app)
        elif app.accepted and app not in self.timers:
            self.timers.set(app, self._state.now + COMPLETING_FOR)

    def remove(self, app: App) -> None:
        state = self._state
        del state.apps[app.id]
        self.timers.cancel(app)
        state.stale_apps.pop(app, None)
        if app.job:
            state.mirror.finish(app.job, app.failure[1] if app.failure else "")
            state.core.send(m.RemoveApp(app.id, bool(app.failure)))
        self._unparked += self._parked.pop(app.id, ())

    def take_unparked(self) -> dict[str, None]:
        """The uids whose way is clear now."""
        uids, self._unparked = self._unparked, []
        return dict.fromkeys(uids)

    def _introduce(self, app: App) -> None:
        """Its oldest real pod fixes its queue, its user and its gang."""
        state, members = self._state, app.members.values()
        first = min(members, key=lambda member: (member.is_placeholder, member.pod.created)).pod
        if (namespace := state.namespaces.get(first.metadata.namespace)) is None:
            return  # its watch lags behind the pods'
        queue, bound = next(iter(contract.queues(first)), ""), [one for one in members if one.node]
        tags = contract.namespace_tags(namespace)
        request = m.AddApp(
            app.id, *contract.user_and_groups(first), queue, tags, force=bool(bound), keep=True
        )
        request.since = min(first.created, state.now)
        app.request, app.originator, app.job = request, first, state.mirror.job_for(request, first)
        if app.job.queue:
            request.queue, request.placed = app.job.queue, True
        self._read_gang(app, request, first, bound)
        state.core.send(request)
        state.stale |= dict.fromkeys(app.members)

    def _read_gang(self, app: App, request: m.AddApp, first: Pod, bound: list[Member]) -> None:
        try:
            if not contract.is_true(self._state.options.get("service.disableGangScheduling")):
                app.groups = task_groups.read_groups(first)
        except BadInput as error:
            self._announce(app, "TaskGroupsError", f"it runs with no gang: {error}", warns=True)
        if not app.groups:
            self.give_up_gang(app)
            return
        app.reserving = all(member.is_placeholder for member in bound)
        terms = request.task_groups = task_groups.terms(first, app.groups)
        terms.hard &= app.reserving
        scheduled = (member.pod.condition("PodScheduled").last_transition_time for member in bound)
        if since := min(filter(None, scheduled), default=None):
            terms.deadline = since.timestamp() + terms.timeout

    def _reserve(self, app: App) -> None:
        """Want the placeholders that are missing. Once all are bound, let the real pods go."""
        assert app.request
        assert app.originator
        state, first = self._state, app.originator
        ours = [member.pod for member in app.members.values() if member.is_placeholder]
        groups = {pod.path: pod.metadata.annotations.get(contract.TASK_GROUP) for pod in ours}
        if not app.planned:
            app.planned = True
            present = Counter(groups.values())
            for group in app.groups:
                names = (
                    task_groups.placeholder_name(app.id, first, group, n)
                    for n in range(group.minmember)
                )
                for name in names:
                    path = f"{first.metadata.namespace}/{name}"
                    if path in groups or present[group.name] < group.minmember:
                        present[group.name] += path not in groups
                        app.placeholders[path] = task_groups.placeholder(
                            name, app.id, app.request.queue, first, group, state.options
                        )
            self._tell_manager(app)
            self._announce(
                app, "CreatingPlaceholders", f"its gang needs {len(app.placeholders)} placeholders"
            )
        bound = {pod.path for pod in ours if pod.spec.node_name in state.nodes}
        if bound >= app.placeholders.keys():
            app.reserving, app.placeholders = False, dict.fromkeys(app.placeholders, b"")
            if app.request.task_groups:
                app.request.task_groups.hard = False  # for a core that never saw it whole
            self._tell_manager(app)
            self._announce(app, "GangReservationComplete", "every placeholder is bound")
            state.stale |= dict.fromkeys(app.members)

    def _hand_down(self, app: App) -> None:
        """Kubernetes would collect, again and again, a placeholder whose owner has gone."""
        if heir := next((one.pod for one in app.members.values() if not one.is_placeholder), None):
            app.originator = heir
            for name, manifest in app.placeholders.items():
                app.placeholders[name] = manifest and task_groups.owned_by(manifest, heir)
            self._tell_manager(app)

    def _tell_manager(self, app: App) -> None:
        self._state.manager.send(
            m.WantPods([m.PlaceholderPod(*pod) for pod in app.placeholders.items()])
        )

    def _announce(self, app: App, action: str, note: str, warns: bool = False) -> None:
        if app.originator:
            self._state.commands.append(k.Announce(app.originator, GANG, note, warns, action))


def _is_another_run(app: App, pod: Pod) -> bool:
    """A gang that is submitted again under its id gathers again."""
    if not (app.accepted and app.originator and contract.TASK_GROUPS in pod.metadata.annotations):
        return False
    owners = pod.metadata.owner_references
    real = (member.pod for member in app.members.values() if not member.is_placeholder)
    return not (owners and owners == app.originator.metadata.owner_references) and all(
        one.metadata.deletion_timestamp for one in real
    )
