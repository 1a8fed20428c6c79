"""Changes to an application that the core has already: its queue, and the terms of its asks."""

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import App, PendingGang, Request
from raykorn.actors.core.policies.interface import Policies
from raykorn.actors.core.policies.placement.chain import Refusal
from raykorn.actors.core.scheduling import admission
from raykorn.actors.core.scheduling.applications import Applications
from raykorn.protocol import messages as m


class Updates:
    def __init__(self, policies: Policies, applications: Applications) -> None:
        self._state = policies.state
        self._backlog = policies.backlog
        self._policies = policies
        self._applications = applications

    def check(self, wanted: m.AddApp, priority: int) -> m.UpdateChecked:
        """Make the checks of a submission. If it names another queue and passes, it moves there."""
        state = self._state
        if (app := state.apps.get(wanted.id)) is None:
            return m.UpdateChecked(wanted.id, f"{wanted.id} has ended")
        leaf, groups = app.queue, wanted.groups or [wanted.user]
        try:
            if wanted.queue:
                path = admission.confirm_queue(state.tree, state.config.rules, wanted, groups)
                leaf = state.tree.leaf_at(path)
            if leaf is not app.queue:
                if any(request.granted for request in app.requests.values()):
                    raise Refusal(f"{app.id} has tasks running, so it cannot move to another queue")
                admission.check_size(wanted, groups, leaf, leaf.config)
            admission.check_policies(self._policies, wanted, leaf)
        except Refusal as refusal:
            state.tree.prune(leaf)
            return m.UpdateChecked(app.id, str(refusal))
        self._set_priority(app, priority)
        if leaf is not app.queue:
            self._move(app, leaf, groups)
        return m.UpdateChecked(app.id, "", leaf.path, leaf.properties.time_limit)

    def _set_priority(self, app: App, priority: int) -> None:
        app.priority = priority
        for request in app.requests.values():
            if request.priority != priority:
                was_waiting = request in self._backlog
                self._backlog.remove(request)
                self._state.ledger.set_priority(request, priority)
                if was_waiting:
                    self._backlog.add(request)
        for gang in app.running_gangs.values():
            gang.priority = priority

    def _move(self, app: App, leaf: Queue, groups: list[str]) -> None:
        """It has no allocation. It keeps its age, and loses its nominations and reservations."""
        state, backlog, old = self._state, self._backlog, app.queue
        for request in app.requests.values():
            if request in state.nominated:
                self._policies.nominations.cancel(request)
        waiting = [request for request in app.requests.values() if request in backlog]
        for request in waiting:
            backlog.remove(request)
        state.ledger.set_running(app, False)
        self._applications.close_account(app)
        for request in app.requests.values():
            size = request.shape.items
            leaf.requested[size] = leaf.requested.get(size, 0) + 1
            if left := old.requested.pop(size) - 1:
                old.requested[size] = left
        leaf.app_ids[app.id] = old.app_ids.pop(app.id)
        state.tree.prune(old)
        backlog.remove_app(app)

        app.queue, app.groups = leaf, groups
        self._applications.open_account(app)
        backlog.add_app(app)
        for request in waiting:
            backlog.add(request)

    def update_asks(self, message: m.UpdateAsks) -> None:
        """A waiting ask keeps its age, and a nominated one its node while that still suits it."""
        requests = self._state.requests
        asks = [ask for ask in message.asks if ask.key in requests]
        if all(_is_like(requests[ask.key], ask) for ask in asks):
            return
        first = requests[asks[0].key]
        was_waiting = first in self._backlog
        self._backlog.remove(first)
        self._set_shapes(first, asks)
        for ask in asks:
            request = requests[ask.key]
            if request.max_runtime != ask.max_runtime:
                request.max_runtime = ask.max_runtime
                for policy in self._policies:
                    policy.on_time_limit_changed(request)
            if request.node:  # it will end at another time
                self._state.ledger.note_change(request)
                self._state.ledger.capacity_freed(request.node)
        if was_waiting:
            self._backlog.add(first)

    def _set_shapes(self, first: Request, asks: list[m.Ask]) -> None:
        """Only the filter differs, so no usage changes. A running gang has no more use for one."""
        shapes = self._applications.shapes
        if not first.gang_id:
            first.shape = shapes.of(asks[0])
        elif (old := first.pending_gang) and len(asks) == len(old.members):
            terms = (old.shape.same_label, old.shape.same_required, old.shape.prefers_even)
            gang = PendingGang(old.members, shapes.of_gang(m.AskGang(asks, *terms)))
            for member, shape in zip(gang.members, gang.shape.members, strict=True):
                member.shape, member.pending_gang = shape, gang


def _is_like(request: Request, ask: m.Ask) -> bool:
    return (request.max_runtime, request.shape.filter) == (ask.max_runtime, ask.filter)
