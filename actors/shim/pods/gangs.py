"""Runs an application's gang.

An application with task groups is first *reserving*: the placeholder manager creates a placeholder
pod for each member, and the real pods are held. Once every placeholder is bound, the real pods are
asked for, and the core swaps each for a placeholder.
"""

from collections import Counter

from raykorn.actors.shim.pods.state import App, ManagedPod, State, Steps
from raykorn.protocol import messages as m
from raykorn.protocol.errors import BadInput
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract, task_groups

GANG = "GangScheduling"  # the reason of the Events about a gang


class Gangs:
    def __init__(self, state: State) -> None:
        self._state = state
        self._by_placeholder: dict[str, App] = {}  # by the placeholders that they have requested

    def begin(self, app: App, bound: list[ManagedPod], has_run: bool) -> Steps:
        """Read the originator's task groups. `has_run` says that a real pod was once bound."""
        assert app.request
        assert app.originator
        first = app.originator
        try:
            if not contract.is_true(self._state.options.get("service.disableGangScheduling")):
                app.groups = app.declared_groups = task_groups.read_groups(first)
        except BadInput as error:
            note = f"it runs without gang scheduling: {error}"
            self.record_event(app, "TaskGroupsError", note, warns=True)
        if not app.groups or app.record.gave_up_gang:
            yield from self.abandon(app)
            return
        app.reserving = not has_run
        terms = app.request.task_groups = task_groups.for_core(first, app.groups)
        terms.hard &= app.reserving
        # The timeout runs from the first bind, even if that was before a restart.
        if since := min(filter(None, (managed.pod.bound_at for managed in bound)), default=None):
            terms.deadline = since + terms.timeout

    def reconcile(self, app: App) -> Steps:
        if not app.real_pods and (app.placeholders or app.reserving):  # only placeholders are left
            app.ending |= app.reserving or not app.accepted
            yield from self.abandon(app)
        if app.reserving and app.originator and app.originator.metadata.uid not in app.pods:
            yield from self._replace_originator(app)
        if app.reserving and app.accepted:
            yield from self._reserve(app)

    def placeholder_failed(self, name: str, cause: str) -> Steps:
        if app := self._by_placeholder.get(name):
            note = f"it runs without gang scheduling: {cause}"
            self.record_event(app, "PlaceholderCreateFailed", note, warns=True)
            yield from self.give_up(app)

    def remove_placeholder(self, app: App, name: str) -> None:
        if app.placeholders.pop(name, None) is not None:
            self._by_placeholder.pop(name, None)
            self._state.placeholder_manager.send(m.RemovePod(name))

    def give_up(self, app: App) -> Steps:
        """Abandon the gang in a way that no later shim undoes."""
        app.record.gave_up_gang = True
        yield from self.abandon(app)

    def abandon(self, app: App) -> Steps:
        """Remove its placeholders, and schedule its pods one by one."""
        for name in list(app.placeholders):
            self.remove_placeholder(app, name)
            yield
        app.reserving, app.groups = False, []
        if app.request:
            app.request.task_groups = None
        yield from self._state.mark_dirty(app)

    def count_placeholders(self, app: App) -> Steps:
        """Put in its request what has become of them, for a core that has not seen it."""
        assert app.request
        live: Counter[str | None] = Counter()
        for managed in app.pods.values() if app.declared_groups else ():
            if managed.is_placeholder and managed.pod.path in app.placeholders:
                live[managed.pod.metadata.annotations.get(contract.TASK_GROUP)] += 1
            yield
        app.request.placeholders = []
        for group in app.declared_groups:
            replaced = min(app.record.replaced.get(group.name, 0), group.minmember)
            gone = 0 if app.reserving else max(group.minmember - replaced - live[group.name], 0)
            counts = m.PlaceholderCounts(group.name, group.size, group.minmember, replaced, gone)
            app.request.placeholders.append(counts)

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
            self.record_event(app, "GangReservationComplete", "every placeholder is bound")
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
        self.record_event(app, "CreatingPlaceholders", note)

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

    def record_event(self, app: App, action: str, note: str, warns: bool = False) -> None:
        if app.originator:
            self._state.commands.append(k.RecordEvent(app.originator, GANG, note, warns, action))
