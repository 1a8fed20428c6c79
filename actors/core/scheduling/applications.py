"""The lifecycle of applications and their requests: arrival, states, timers and removal."""

from itertools import count

from raykorn.actors.core.model.queues import with_tagged_quota
from raykorn.actors.core.model.records import App, PendingGang, Request
from raykorn.actors.core.model.shapes import Shape, Shapes
from raykorn.actors.core.pending.obstacles.never_fits import why_demands_never_fit
from raykorn.actors.core.policies.interface import Policies
from raykorn.actors.core.policies.placement.chain import Refusal
from raykorn.actors.core.scheduling import admission
from raykorn.actors.core.scheduling.successors import Successors
from raykorn.actors.core.scheduling.task_groups import PlaceholderGang
from raykorn.actors.runtime.timers import Timers
from raykorn.protocol import messages as m
from raykorn.protocol.messages import AppState
from raykorn.protocol.queues.config import RECOVERY_QUEUE

COMPLETING_FOR = 30.0  # how long an application with no requests waits for more
TIMED_OUT = "the gang timed out"
COMPLETION, GANG_TIMEOUT = "completion", "gang timeout"  # an application's two timers


class Applications:
    def __init__(self, policies: Policies, successors: Successors) -> None:
        self._state = policies.state
        self._backlog = policies.backlog
        self._nominations = policies.nominations
        self._policies = policies
        self._successors = successors
        self.shapes = Shapes()
        self._serial = count()  # numbers applications and requests in their order of arrival
        self._has_run: set[App] = set()  # those that have had an allocation that is no placeholder
        self._expired: set[App] = set()  # those that have been Completing for long enough
        self.gangs: dict[App, PlaceholderGang] = {}  # of those that have task groups
        self.timers: Timers[tuple[App, str]] = Timers()
        self.quota_changed = False  # an application's tags have changed its dynamic queue's quota

    # Applications

    def add(self, message: m.AddApp) -> None:
        state = self._state
        if message.id in state.apps:
            state.outbox.append(m.Accepted(message.id, state.apps[message.id].queue.path))
            return
        groups = message.groups or [message.user]
        leaf = None
        try:
            path, warnings = admission.choose_queue(state.tree, state.config.rules, message, groups)
            leaf = state.tree.leaf_at(path)
            config = leaf.config
            if message.tags and leaf.dynamic and path != RECOVERY_QUEUE:
                config = with_tagged_quota(config, message.tags)
            if not (message.placed or message.force):
                admission.check_policies(self._policies, message, leaf)
                admission.check_size(message, groups, leaf, config)
        except Refusal as refusal:
            state.outbox.append(m.Rejected(message.id, str(refusal)))
            if leaf:
                state.tree.prune(leaf)
            return
        if config != leaf.config:
            leaf.configure(config)
            self.quota_changed |= bool(leaf.app_ids)  # a new queue has no accounts to open again

        app = state.apps[message.id] = App(message, groups, leaf, next(self._serial), state.now)
        leaf.app_ids[app.id] = None
        self.open_account(app)
        self._backlog.add_app(app)
        if message.task_groups:
            self.gangs[app] = PlaceholderGang(state, self._backlog, message.task_groups)
        for together in () if message.placed else message.demands:
            if reason := why_demands_never_fit(together, state.nodes):
                warnings.append(f"{reason}, so the job will wait")
        state.outbox.append(m.Accepted(app.id, path, warnings, leaf.properties.time_limit))

    def remove(self, app: App) -> None:
        state = self._state
        self.gangs.pop(app, None)
        for request in list(app.requests.values()):
            self.end(request)
        state.ledger.set_running(app, False)
        self.close_account(app)
        for policy in self._policies:
            policy.on_app_removed(app)
        state.changed_apps.pop(app, None)
        self._successors.forget_app(app)
        self._has_run.discard(app)
        self._expired.discard(app)
        for timer in (COMPLETION, GANG_TIMEOUT):
            self.timers.cancel((app, timer))
        del state.apps[app.id], app.queue.app_ids[app.id]
        state.tree.prune(app.queue)
        self._backlog.remove_app(app)

    def open_account(self, app: App) -> None:
        self._state.ledger.open_account(app)
        for policy in self._policies:
            policy.on_app_opened(app)

    def close_account(self, app: App) -> None:
        self._state.ledger.close_account(app)
        for policy in self._policies:
            policy.on_app_closed(app)

    # Requests

    def ask(self, ask: m.Ask) -> None:
        nodes = self._state.nodes.by_name
        if (request := self._record(ask, self.shapes.of(ask))) is None:
            return
        if ask.node:
            self._adopt(request, ask)
        elif ask.task_group:
            self._gang_of(request.app).add(request)
        elif ask.nominated_node in nodes:
            self._nominations.nominate(request, [nodes[ask.nominated_node]])
        else:
            self._backlog.add(request)

    def ask_gang(self, message: m.AskGang) -> None:
        asks, shape, nodes = (
            message.members,
            self.shapes.of_gang(message),
            self._state.nodes.by_name,
        )
        recorded = [self._record(ask, own) for ask, own in zip(asks, shape.members, strict=True)]
        members = [request for request in recorded if request]
        for request in members:
            request.pending_gang = PendingGang(members, shape)
            request.gang_id = request.gang_id or asks[0].key
        if not members or len(members) < len(asks):
            return  # a gang that lacks a member is never granted
        if all(ask.nominated_node in nodes for ask in asks):
            self._nominations.nominate(members[0], [nodes[ask.nominated_node] for ask in asks])
        else:
            self._backlog.add(members[0])

    def release(self, request: Request, succeeded_after: float | None) -> None:
        self.end(request)
        if succeeded_after is not None:
            for policy in self._policies.with_on_task_succeeded:
                policy.on_task_succeeded(request, succeeded_after)

    def end(self, request: Request, node_is_gone: bool = False) -> None:
        """Every request ends here, exactly once, whether it waits or runs by then."""
        state, app, node = self._state, request.app, request.node
        del state.requests[request.key], app.requests[request.key]
        requested, size = app.queue.requested, request.shape.items
        if left := requested.pop(size) - 1:
            requested[size] = left
        self._successors.leave(request)
        if request.granted:
            state.leave_running_gang(request)
            state.stopping.pop(request.key, None)
        elif request.pending_gang:  # the rest of its gang can never be granted
            if request in self._nominations.nodes:
                self._nominations.cancel(request)
            self._backlog.remove(request.pending_gang.members[0])
        else:
            self._backlog.remove(request)
            self._nominations.nodes.pop(request, None)
        state.ledger.credit(request)
        state.changed_apps[app] = None
        if request.task_group and app in self.gangs:
            self.gangs[app].on_ended(request, None if node_is_gone else node)

    def drop(self, request: Request, reason: str, node_is_gone: bool = False) -> None:
        """End a request that the shim has not released, and tell the shim."""
        for successor in self._successors.successors_of(request):
            self.drop(successor, reason)
        self._state.outbox.append(m.Dropped(request.key, reason, request.granted))
        self.end(request, node_is_gone)

    def _record(self, ask: m.Ask, shape: Shape) -> Request | None:
        """The new request. None if the ask is a repeat, or is invalid and has been dropped."""
        state = self._state
        if ask.key in state.requests:
            return None
        app = state.apps.get(ask.app)
        if app is None or app.state is AppState.FAILING:
            reason = f"there is no application {ask.app}"
        elif not shape.is_valid:
            reason = "an ask needs a positive amount of something"
        elif ask.placeholder and not ask.task_group:
            reason = "a placeholder needs a task group"
        elif ask.node and ask.node not in state.nodes.by_name:
            reason = f"there is no node {ask.node}"
        else:
            request = Request(ask, app, shape, next(self._serial), state.now)
            state.requests[ask.key] = app.requests[ask.key] = request
            requested = app.queue.requested
            requested[shape.items] = requested.get(shape.items, 0) + 1
            state.changed_apps[app] = None
            for policy in self._policies.with_on_request_added:
                policy.on_request_added(request)
            return request
        state.outbox.append(m.Dropped(ask.key, reason))
        return None

    def _adopt(self, request: Request, ask: m.Ask) -> None:
        """Charge an allocation that already runs, even if that takes usage over a limit."""
        state, node = self._state, self._state.nodes.by_name[ask.node]
        state.ledger.charge(request, node, ask.devices or node.pick_devices(request.shape))
        state.grant(request, since=request.since)
        if ask.stopping:
            state.mark_stopping(request)

    def _gang_of(self, app: App) -> PlaceholderGang:
        if app not in self.gangs:
            self.gangs[app] = PlaceholderGang(self._state, self._backlog, m.TaskGroups({}))
        return self.gangs[app]

    # States

    def update_states(self) -> None:
        """Move each application that has changed to the state that its requests call for."""
        state, running = self._state, AppState.RUNNING
        for request in state.new_grants:
            app = request.app
            changes_nothing = app in self._has_run and not request.placeholder
            if changes_nothing or state.requests.get(request.key) is not request:
                continue
            if request.placeholder:
                self._gang_of(app).on_placed(request)
            # One member in place of one placeholder does not make an incomplete gang a running one.
            elif not (app in self.gangs and self.gangs[app].is_lone_replacement(request)):
                self._has_run.add(app)
        state.new_grants.clear()
        while state.changed_apps:  # an update can evict placeholders, which is another change
            changed, state.changed_apps = state.changed_apps, {}
            for app in changed:
                # Most changes are to a running application that goes on running.
                if app.state is not running or not app.requests or app in self.gangs:
                    self._update(app)

    def fire_timers(self) -> None:
        for app, timer in self.timers.due(self._state.now):
            self._state.changed_apps[app] = None
            if timer == GANG_TIMEOUT:
                self._time_out(app, self.gangs[app])
            else:
                self._expired.add(app)
                if gang := self.gangs.get(app):
                    gang.evict_unused("the application completed")

    def _update(self, app: App) -> None:
        if gang := self.gangs.get(app):
            gang.match()
            if gang.deadline is None or not gang.placeholders:
                self.timers.cancel((app, GANG_TIMEOUT))
            elif (app, GANG_TIMEOUT) not in self.timers:
                self.timers.set((app, GANG_TIMEOUT), gang.deadline)
                self._state.outbox.append(m.AppChanged(app.id, app.state, gang.deadline))
        if not app.requests:
            self._state.ledger.set_running(app, False)
        self._enter(app, self._next_state(app, gang))
        if app.state is AppState.ACCEPTED and app in self._has_run:  # while it was resuming
            self._enter(app, self._next_state(app, gang))

    def _next_state(self, app: App, gang: PlaceholderGang | None) -> AppState:
        placeholders = len(gang.placeholders) if gang else 0
        if app.state is AppState.FAILING:
            return AppState.FAILING if app.requests else AppState.FAILED
        if app.state is AppState.RESUMING:
            return AppState.RESUMING if placeholders else AppState.ACCEPTED
        if not app.requests:
            return AppState.COMPLETED if app in self._expired else AppState.COMPLETING
        if app in self._has_run:
            only_unused_placeholders = (
                gang and placeholders == len(app.requests) and not gang.unplaced
            )
            return AppState.COMPLETING if only_unused_placeholders else AppState.RUNNING
        return AppState.RUNNING if gang and gang.complete else AppState.ACCEPTED

    def _enter(self, app: App, new: AppState) -> None:
        if new is app.state:
            return
        app.state = new
        self._state.outbox.append(m.AppChanged(app.id, new))
        self._expired.discard(app)
        self.timers.cancel((app, COMPLETION))
        if new is AppState.COMPLETING and not app.keep:
            self.timers.set((app, COMPLETION), self._state.now + COMPLETING_FOR)
        elif new in (AppState.COMPLETED, AppState.FAILED):
            self.remove(app)

    def _time_out(self, app: App, gang: PlaceholderGang) -> None:
        """Its placeholders go. If it never got going, a hard gang fails and a soft one resumes."""
        gang.deadline = None
        gang.evict_unused(TIMED_OUT)
        to_end = gang.unplaced
        if gang.replacements:  # a replacement that is under way is allowed to finish
            self._has_run.add(app)
        if not (gang.complete or app in self._has_run):
            self._enter(app, AppState.FAILING if gang.terms.hard else AppState.RESUMING)
            if gang.terms.hard:
                to_end = list(app.requests.values())
        for request in to_end:
            if not request.granted:
                self.drop(request, TIMED_OUT)
            elif not request.stopping:
                self._state.evict(request, m.Cause.TIMEOUT, TIMED_OUT)
