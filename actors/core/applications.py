"""The life of applications and their requests: arrival, states, timers and removal."""

from itertools import count

from raykorn.actors.core import admission
from raykorn.actors.core.model.queues import with_tagged_quota
from raykorn.actors.core.model.records import App, Party, Request
from raykorn.actors.core.policies.placement.chain import Refusal
from raykorn.actors.core.policies.preemption.claims import Claims
from raykorn.actors.core.shapes import Shape, Shapes
from raykorn.actors.core.state import State
from raykorn.actors.core.task_groups import Gang
from raykorn.actors.runtime.timers import Timers
from raykorn.protocol import messages as m
from raykorn.protocol.messages import AppState
from raykorn.protocol.queues.config import RECOVERY_QUEUE

COMPLETING_FOR = 30.0
TIMED_OUT = "the gang timed out"
COMPLETION, GANG_TIMEOUT, AGE = "completion", "gang timeout", "age"


class Applications:
    def __init__(self, state: State, claims: Claims) -> None:
        self._state = state
        self._claims = claims
        self._shapes = Shapes()
        self._serial = count()
        self._has_run: dict[App, None] = {}  # those that have had a real allocation
        self._expired: dict[App, None] = {}  # those past their time as Completing
        self.gangs: dict[App, Gang] = {}
        self.timers: Timers[tuple[App, str]] = Timers()
        self.quota_changed = False

    # Applications

    def add(self, message: m.AddApp) -> None:
        state = self._state
        if message.id in state.apps:
            state.out.append(m.Accepted(message.id, state.apps[message.id].queue.path))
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
                admission.check_size(message, groups, leaf, config)
        except Refusal as refusal:
            state.out.append(m.Rejected(message.id, str(refusal)))
            if leaf:
                state.tree.prune(leaf)
            return
        if config != leaf.config:
            leaf.configure(config)
            self.quota_changed = True
        app = App(message, groups, leaf, next(self._serial), state.now)
        state.apps[app.id] = leaf.members[app.id] = app
        state.ledger.open_account(app)
        self.watch_age(app)
        if message.task_groups:
            self.gangs[app] = Gang(state, message.task_groups)
        misfits = (admission.misfit(together, state.nodes) for together in message.demands)
        warnings += [f"{misfit}, so the job will wait" for misfit in misfits if misfit]
        state.out.append(m.Accepted(app.id, path, warnings))

    def remove(self, app: App) -> None:
        state = self._state
        self.gangs.pop(app, None)
        for request in list(app.requests.values()):
            self.end(request)
        state.ledger.set_slot(app, False)
        state.ledger.close_account(app)
        for table in (state.touched, self._has_run, self._expired):
            table.pop(app, None)
        for timer in (COMPLETION, GANG_TIMEOUT, AGE):
            self.timers.cancel((app, timer))
        del state.apps[app.id], app.queue.members[app.id]
        state.tree.prune(app.queue)

    def watch_age(self, app: App) -> None:
        policy, app.aged = app.queue.policy, False
        self.timers.cancel((app, AGE))
        if policy.smallest_first:
            self.timers.set((app, AGE), app.since + policy.age)

    # Requests

    def ask(self, ask: m.Ask) -> None:
        state = self._state
        if (request := self._record(ask, self._shapes.of(ask))) is None:
            return
        if ask.node:
            self._adopt(request, ask)
        elif ask.task_group:
            self._gang_of(request.app).add(request)
        elif ask.nominated_node in state.nodes.by_name:
            self._claims.make(request, [state.nodes.by_name[ask.nominated_node]])
        else:
            state.backlog.add(request, request.shape)

    def ask_gang(self, gang: m.AskGang) -> None:
        state, asks, shape = self._state, gang.members, self._shapes.of_gang(gang)
        recorded = [self._record(ask, own) for ask, own in zip(asks, shape.members, strict=True)]
        members = [request for request in recorded if request]
        for request in members:
            request.gang, request.unit = Party(members, shape), request.unit or asks[0].key
        if not members or len(members) < len(asks):
            return
        if all(ask.nominated_node in state.nodes.by_name for ask in asks):
            self._claims.make(members[0], [state.nodes.by_name[ask.nominated_node] for ask in asks])
        else:
            state.backlog.add(members[0], shape)

    def end(self, request: Request, node_is_gone: bool = False) -> None:
        """Every request ends here, once, whatever it is by then."""
        state, app, node = self._state, request.app, request.node
        del state.requests[request.key], app.requests[request.key]
        if request.gang and request in self._claims.held:
            self._claims.abandon(request)
        # A gang that lacks a member is never granted.
        state.backlog.remove(first := request.gang.members[0] if request.gang else request)
        state.unreserve(first)
        state.leave_unit(request)
        state.ledger.credit(request)
        state.leaving.pop(request.key, None)
        self._claims.held.pop(request, None)
        state.touched[app] = None
        if request.task_group and app in self.gangs:
            self.gangs[app].removed(request, None if node_is_gone else node)

    def drop(self, request: Request, reason: str, node_is_gone: bool = False) -> None:
        self._state.out.append(m.Dropped(request.key, reason, request.granted))
        self.end(request, node_is_gone)

    def _record(self, ask: m.Ask, shape: Shape) -> Request | None:
        state = self._state
        if ask.key in state.requests:
            return None
        app = state.apps.get(ask.app)
        if app is None or app.state is AppState.FAILING:
            reason = f"there is no application {ask.app}"
        elif not shape.items or min(shape.resources.values()) < 0:
            reason = "an ask needs a positive amount of something"
        elif ask.placeholder and not ask.task_group:
            reason = "a placeholder needs a task group"
        elif ask.node and ask.node not in state.nodes.by_name:
            reason = f"there is no node {ask.node}"
        else:
            request = Request(ask, app, shape, next(self._serial), state.now)
            state.requests[ask.key] = app.requests[ask.key] = request
            state.touched[app] = None
            if shape.gpu and app.queue.policy.packs_gpus:
                state.packer.note(shape)
            return request
        state.out.append(m.Dropped(ask.key, reason))
        return None

    def _adopt(self, request: Request, ask: m.Ask) -> None:
        """Charge what already runs, over any limit: that it runs is a fact."""
        state, node = self._state, self._state.nodes.by_name[ask.node]
        state.take_room(request, node, ask.devices or node.pick_devices(request.shape))
        state.grant(request, since=request.since)
        if ask.leaving:
            state.leave_unit(request)
            request.leaving = True
            state.leaving[request.key] = request

    def _gang_of(self, app: App) -> Gang:
        if app not in self.gangs:
            self.gangs[app] = Gang(self._state, m.TaskGroups({}))
        return self.gangs[app]

    # States

    def update(self) -> None:
        """Bring the applications that were touched up to date."""
        state = self._state
        for request in state.grants:
            if state.requests.get(request.key) is not request:
                continue
            if request.placeholder:
                self._gang_of(request.app).placed(request)
            # One member in place of one placeholder does not make an incomplete gang a running one.
            elif not (request.app in self.gangs and self.gangs[request.app].is_first_swap(request)):
                self._has_run[request.app] = None
        state.grants.clear()
        while state.touched:
            touched, state.touched = state.touched, {}
            for app in touched:
                self._update(app)

    def fire_timers(self) -> None:
        for app, timer in self.timers.due(self._state.now):
            self._state.touched[app] = None
            if timer == GANG_TIMEOUT:
                self._time_out(app, self.gangs[app])
            elif timer == AGE:
                app.aged = True
                self._state.backlog.usage_changed(app)
                self._state.backlog.open_gates()
            else:
                self._expired[app] = None
                if gang := self.gangs.get(app):
                    gang.evict_unused("the application completed")

    def _update(self, app: App) -> None:
        if gang := self.gangs.get(app):
            gang.match()
            if gang.deadline is None or not gang.placeholders:
                self.timers.cancel((app, GANG_TIMEOUT))
            elif (app, GANG_TIMEOUT) not in self.timers:
                self.timers.set((app, GANG_TIMEOUT), gang.deadline)
                self._state.out.append(m.AppChanged(app.id, app.state, gang.deadline))
        if not app.requests:
            self._state.ledger.set_slot(app, False)
        self._enter(app, self._next_state(app, gang))

    def _next_state(self, app: App, gang: Gang | None) -> AppState:
        placeholders = len(gang.placeholders) if gang else 0
        if app.state is AppState.FAILING:
            return AppState.FAILING if app.requests else AppState.FAILED
        if app.state is AppState.RESUMING:
            return AppState.RESUMING if placeholders else AppState.ACCEPTED
        if not app.requests:
            return AppState.COMPLETED if app in self._expired else AppState.COMPLETING
        if app in self._has_run:
            only_leftovers = gang and placeholders == len(app.requests) and not gang.unplaced
            return AppState.COMPLETING if only_leftovers else AppState.RUNNING
        return AppState.RUNNING if gang and gang.complete else AppState.ACCEPTED

    def _enter(self, app: App, new: AppState) -> None:
        if new is app.state:
            return
        app.state = new
        self._state.out.append(m.AppChanged(app.id, new))
        self._expired.pop(app, None)
        self.timers.cancel((app, COMPLETION))
        if new is AppState.COMPLETING and not app.keep:
            self.timers.set((app, COMPLETION), self._state.now + COMPLETING_FOR)
        elif new in (AppState.COMPLETED, AppState.FAILED):
            self.remove(app)

    def _time_out(self, app: App, gang: Gang) -> None:
        why = TIMED_OUT
        gang.deadline = None
        gang.evict_unused(why)
        doomed = gang.unplaced
        if gang.successors:  # a swap that is under way completes
            self._has_run[app] = None
        if not (gang.complete or app in self._has_run):
            self._enter(app, AppState.FAILING if gang.terms.hard else AppState.RESUMING)
            doomed = list(app.requests.values()) if gang.terms.hard else doomed
        for request in doomed:
            if not request.granted:
                self.drop(request, why)
            elif not request.leaving:
                self._state.evict(request, m.Cause.TIMEOUT, why)
