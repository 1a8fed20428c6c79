"""One partition's scheduler: messages and the time go in, and decisions come out.

`handle` records what a message says. `schedule` runs a pass, which is where decisions are made.
A partition begins with a snapshot from the shim, and grants nothing until that has ended.
"""

from math import inf

from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState, rest_after
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.pending.nominations import Nominations
from raykorn.actors.core.policies.interface import Policies
from raykorn.actors.core.policies.table import POLICIES
from raykorn.actors.core.scheduling.applications import Applications
from raykorn.actors.core.scheduling.granting import grant_in_order
from raykorn.actors.core.scheduling.reasons import Reasons
from raykorn.actors.core.scheduling.successors import Successors
from raykorn.actors.core.scheduling.updates import Updates
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol import messages as m
from raykorn.protocol.queues.config import PartitionConfig

REVIEW_INTERVAL = 0.5  # a review runs at most this often, and less often if it took much work
LONGEST_IDLE_WAIT = 31 * 86400.0  # see `next_event_time`; it allows for a monthly policy


class Partition:
    def __init__(self, config: PartitionConfig, explains: bool = True) -> None:
        self.state = PartitionState(config)
        self.backlog = Backlog(self.state)
        self.nominations = Nominations(self.state, self.backlog)
        self.policies = Policies(POLICIES, self.state, self.backlog, self.nominations)
        self.successors = Successors(self.policies)
        self.applications = Applications(self.policies, self.successors)
        self._updates = Updates(self.policies, self.applications)
        self.synced = False  # the snapshot has ended
        self._explains = explains  # a grant says in a whole sentence what it waited for
        self._paused = False  # the scheduler is going down, and decides nothing more
        self._needs_pass = False  # something has happened that no pass has fully acted on
        self._wake_at: float | None = None  # the earliest that a policy asked to be woken
        self._review_at: float | None = None  # when the next review is due
        self._no_review_before = -inf
        self._shares = 1  # how many times the usual work a pass may do
        self._stalled_in: int | None = None  # the backlog's round, if a pass ran out with no grant
        self._capacity = dict(self.state.nodes.capacity)  # as it was at the last pass
        self._last_message_at = -inf
        for policy in self.policies:
            policy.on_configured()

    def handle(self, message: m.Message, now: float) -> None:
        state, applications = self.state, self.applications
        state.now = self._last_message_at = now
        self._needs_pass = True
        match message:
            case m.Ask():
                applications.ask(message)
                if message.required_node:  # it reserves and preempts with no delay
                    self._no_review_before = -inf
            case m.Release():
                if request := state.requests.get(message.key):
                    applications.release(request, message.succeeded_after)
            case m.AskGang():
                applications.ask_gang(message)
            case m.AddApp():
                applications.add(message)
            case m.RemoveApp():
                if app := state.apps.get(message.id):
                    applications.remove(app)
            case m.CheckUpdate():
                state.outbox.append(self._updates.check(message.app, message.priority))
            case m.UpdateAsks():
                self._updates.update_asks(message)
            case m.Withdraw():
                for request in filter(None, map(state.requests.get, message.keys)):
                    applications.end(request)
                state.outbox.append(m.Withdrawn(message.keys[0]))
            case m.ShortTasks():
                self.successors.set_depth(message)
            case m.GiveBack():
                if request := state.requests.get(message.key):
                    self.successors.give_back(request)
            case m.ClosedSlot():
                self.successors.restore(message)
            case m.MoveDevices():
                self._move_devices(message)
            case m.SetTags():
                if (request := state.requests.get(message.key)) and request.node:
                    state.ledger.set_tags(request, message.tags, message.volumes)
            case m.SetNode():
                self.backlog.node_freed(state.nodes.set(message))
            case m.RemoveNode():
                self._remove_node(message.name)
            case m.SetVolumeLimits():
                if node := state.nodes.by_name.get(message.node):
                    state.ledger.set_volume_limits(node, message.limits)
            case m.SetDisruptionBudget():
                if message.allowed is None:
                    state.disruptions_allowed.pop(message.tag, None)
                else:
                    state.disruptions_allowed[message.tag] = message.allowed
            case m.SetForeign():
                self._set_foreign(message)
            case m.RemoveForeign():
                state.ledger.remove_foreign(message.key)
            case m.Reload():
                self._reload(message)
            case m.SnapshotEnd():
                self.synced = True
                state.tree.prune_all()
                state.outbox.append(m.Synced())
            case m.Pause():
                self._paused = True
            case _:  # it is for a policy
                for policy in self.policies:
                    policy.restore(message)

    def schedule(self, now: float, may_grant: bool = True) -> list[m.Message]:
        """Run a pass if one is due. Returns all that has been decided since the last call."""
        state = self.state
        state.now = now
        if may_grant and (due := self.deadline()) is not None and due <= now:
            began = state.latencies.clock()
            self._pass()
            state.latencies.passes.add(state.latencies.clock() - began)
        decisions, state.outbox = state.outbox, []
        return decisions

    def deadline(self) -> float | None:
        """When the next pass is due. None means that only a message can give it work."""
        if self._paused or not self.synced:
            return None
        if self._needs_pass:
            return self.state.now
        return earliest(self._review_at, self._wake_at, self.applications.timers.deadline())

    def next_event_time(self, next_message_at: float) -> float:
        """When a virtual clock must next stop, for a message or a pass. Infinity means never.

        A policy that follows the calendar asks for passes for ever. So with no message to come,
        what has not started `LONGEST_IDLE_WAIT` after the last one is taken never to start.
        """
        due = self.deadline()
        if due is None:
            return next_message_at
        if next_message_at == inf and due > self._last_message_at + LONGEST_IDLE_WAIT:
            return inf
        return min(due, next_message_at)

    # A pass

    def _pass(self) -> None:
        state, applications, policies = self.state, self.applications, self.policies
        woken = self._wake_at is not None and self._wake_at <= state.now

        # 1. Catch up with the messages that have come since the last pass.
        if applications.quota_changed:
            self._rebuild(None)
        if self._capacity != state.nodes.capacity:
            self._capacity = dict(state.nodes.capacity)
            self.backlog.capacity_changed()
            for policy in policies:
                policy.on_capacity_changed()
        applications.update_states()

        # 2. Catch up with the time.
        applications.fire_timers()
        for policy in policies.with_advance:
            policy.advance()
        if woken:
            self.backlog.recheck_policy_blocks()
        has_changed = self._needs_pass or woken or bool(state.changed_apps)
        applications.update_states()

        # 3. Grant what waits outside the backlog, such as an ask whose victims have stopped.
        for policy in policies.with_before_grants:
            policy.before_grants()

        # 4. Grant from the backlog, in order, until nothing fits or the pass has done its share.
        ran_out_of_steps = self._grant()
        self._needs_pass = ran_out_of_steps or bool(state.new_grants)
        self.successors.open_slots(state.new_grants)
        applications.update_states()

        # 5. Once nothing more can be granted, preempt and reserve for what still waits.
        if has_changed:
            state.version += 1
            self._request_review()
        if not self._needs_pass and self._review_at is not None and self._review_at <= state.now:
            self._review()

        # 6. Send the next short tasks to their nodes ahead of time, or take them back.
        self.successors.update(may_name=not ran_out_of_steps)

        # 7. Ask the policies when they need the next pass.
        self._wake_at = None
        for policy in policies.with_next_wake:
            if (wake_at := policy.next_wake()) is not None:
                self._wake_at = earliest(self._wake_at, wake_at)

    def _grant(self) -> bool:
        """Returns whether there may be more to grant.

        Each release sends the search back to the front. If more asks fail there than a pass has
        time for, those behind them would never be reached, so such passes get longer each time.
        """
        has_restarted = self._stalled_in is not None and self._stalled_in != self.backlog.round
        if has_restarted:
            self._shares *= 2
        ran_out_of_steps = grant_in_order(self.state, self.backlog, self.policies, self._shares)
        if ran_out_of_steps and not self.state.new_grants:
            self._stalled_in = self.backlog.round
        else:
            self._stalled_in, self._shares = None, 1
        return ran_out_of_steps

    def _request_review(self) -> None:
        if self.backlog or self.nominations.nodes or self.state.config.quota_preemption:
            soonest = max(self.state.now, self._no_review_before)
            self._review_at = earliest(self._review_at, soonest)
        else:
            self._review_at = None

    def _review(self) -> None:
        state = self.state
        work_before, again_at = state.work, None
        for policy in self.policies:
            decided_before = len(state.outbox)
            review = policy.review()
            self._needs_pass |= review.changed
            again_at = earliest(again_at, review.again_at)
            if len(state.outbox) > decided_before:
                self.successors.on_evictions(state.outbox[decided_before:])
        if self._explains:
            Reasons(self.policies).record_waited_for()
        rest = max(REVIEW_INTERVAL, rest_after(state.work - work_before))
        self._no_review_before = state.now + rest
        self._review_at = None if again_at is None else max(again_at, self._no_review_before)

    # Nodes

    def _remove_node(self, name: str) -> None:
        state = self.state
        if (node := state.nodes.by_name.get(name)) is None:
            return
        for request in list(state.ledger.requests_on(node)):
            if request.granted:
                self.applications.drop(request, f"node {name} is gone", node_is_gone=True)
            elif request in self.nominations.nodes:  # unless it was cancelled with its gang
                self.nominations.cancel(request)
        for policy in self.policies:
            policy.on_node_removed(node)
        state.ledger.forget_node(node)
        state.nodes.remove(node)

    def _set_foreign(self, message: m.SetForeign) -> None:
        ledger = self.state.ledger
        if node := self.state.nodes.by_name.get(message.node):
            shape = Shape(message.resources, tags=message.tags, volumes=message.volumes)
            ledger.add_foreign(message.key, node, shape, message.allocation_tags)
        else:
            ledger.remove_foreign(message.key)

    def _move_devices(self, message: m.MoveDevices) -> None:
        ledger, request = self.state.ledger, self.state.requests.get(message.key)
        if request and (node := request.node):
            ledger.credit(request)
            ledger.charge(request, node, message.devices)
            for key, foreign in list(node.foreign.items()):  # guess their devices again
                ledger.add_foreign(key, node, foreign.shape, foreign.allocation_tags)

    # Configuration

    def _reload(self, message: m.Reload) -> None:
        error = self.state.tree.reload_error(message.config)
        if not error:
            self.successors.close_all()
            self._rebuild(message.config)
            for policy in self.policies:
                policy.on_configured()
        self.state.outbox.append(m.Reloaded(message.ticket, error))

    def _rebuild(self, new_config: PartitionConfig | None) -> None:
        """Close every account and open it again, which is simpler than patching each index."""
        state, applications = self.state, self.applications
        with self.backlog.rebuilding():
            for app in state.apps.values():
                applications.close_account(app)
            if new_config:
                state.config = new_config
                state.tree.configure(new_config)
                state.tree.prune_all()
            for app in state.apps.values():
                applications.open_account(app)
        applications.quota_changed = False
