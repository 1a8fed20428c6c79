"""One backfill reservation: its plan, and whether another ask may start without delaying it."""

from collections import Counter
from collections.abc import Callable, Hashable
from math import inf

from raykorn.actors.core.model import node_search
from raykorn.actors.core.model.node_search import Placement
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.ranking import Entry, Key
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Amounts, Shape
from raykorn.actors.core.model.state import PartitionState, rest_after
from raykorn.actors.core.pending.hooks import LeastAsk
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.policies.backfill.earliest_start import Plan
from raykorn.actors.core.policies.backfill.end_times import EndTimes
from raykorn.actors.core.policies.backfill.forecast import Forecast
from raykorn.actors.core.policies.backfill.planning import plan_for, start_on
from raykorn.protocol.resources import Resources, total

MIN_STAY = 60.0  # how long a plan with no certain start keeps its nodes, at least
# A guessed start moves with the clock. What it holds back is searched again only once the time left
# has grown by this share, or each review would cause another.
NOTABLE_DELAY = 0.25
REPLAN_EVERY = 0.5  # seconds; a plan that is this old is only more cautious than it need be

Ask = EquivalenceClass | LeastAsk


def precedence(leaf: Queue, priority: int) -> Key:
    """An ask that outranks another by priority has the smaller key. Each fence adds a level."""
    within_fences: Key = ()
    for queue in leaf.chain[:-1]:
        if queue.properties.priority_fence:
            within_fences = (-priority, *within_fences)
        priority = queue.priority_seen_by_parent(priority)
    return (-priority, *within_fences)


def rivalry(shape: Shape, leaf: Queue) -> Hashable:
    """Asks with the same answer compete for one reservation on nodes.

    A strict leaf has its own, since that also keeps its order while it holds no capacity.
    """
    return (shape.kind, leaf) if leaf.properties.reservation == "strict" else shape.kind


class BackfillReservation:
    """Capacity that is promised to one waiting ask: on nodes and in all its quotas, or in one."""

    def __init__(
        self,
        state: PartitionState,
        end_times: EndTimes,
        holder: Request,
        quota: Quota | None,
        serial: int,
        created_at: float,
    ) -> None:
        self._state = state
        self._end_times = end_times
        self.holder = holder  # the ask, or the first member of the gang
        self._precedence = precedence(holder.app.queue, holder.priority)
        self.shape = holder.full_shape
        self.quota = quota  # the quota that blocks the holder; None for a reservation on nodes
        self.quotas = (quota,) if quota else holder.app.limits  # those in which it holds capacity
        self.rivalry = rivalry(self.shape, holder.app.queue)
        self.serial = serial  # its place in the order of creation
        self.created_at = created_at

        self.plan = Plan(inf, {})
        self.forecast = Forecast(end_times, holder, state.now, {})  # that the plan was made from
        # It is false while a strict holder waits for a task that it has given up on. The
        # reservation then only keeps the order of its leaf.
        self.holds_capacity = True
        self.planned_at = -inf  # when the plan was last checked; -inf if it may be invalid
        self.version = -1  # of the state at that time
        self._rests_until = -inf  # a plan that took much work is not made again before then
        self._stays_until = -inf  # before then, a plan with no certain start keeps its nodes
        self._announced_start = inf  # the start for which the backlog was last searched again
        self._predictions_pass_until = -inf  # an ask may pass if it is predicted to end by then
        # What will be left of each quota's resources at the planned start, beside the holder.
        self.spare: Counter[tuple[Quota, str]] = Counter()
        # What each planned node will gain by then, less what the holder needs there. It is valid
        # while the node keeps the entry in the node index that is given with it.
        self._gains: dict[Node, tuple[Entry | None, Resources]] = {}

    # Planning

    def is_due_for_replanning(self) -> bool:
        return self._state.now >= max(self.planned_at + REPLAN_EVERY, self._rests_until)

    def replan(
        self, evictions: dict[Request, float], can_preempt_now: Callable[[Request], bool]
    ) -> bool:
        """Returns whether the holder can still start. It moves only to start sooner, or if it must.

        `evictions` says from when the holder may preempt each allocation.
        """
        state, now, work_before = self._state, self._state.now, self._state.work
        app = self.holder.app
        if not app.counts_as_running and any(quota.is_at_max_apps() for quota in app.limits):
            return False  # holding capacity would not let it start
        self._gains.clear()
        new = self._earliest(evictions)
        # Preemption acts only at the next review, and until then the capacity must stay held. It
        # may also find no plan, since a guarantee can spare each victim and yet not all of them.
        if new and evictions and new.start <= now and not can_preempt_now(self.holder):
            new = self._earliest({})
        if new:
            self._move_if_worthwhile(new)
        elif self.is_strict_in(self.holder.app.queue) and self._could_start_if_all_ended():
            self.plan = Plan(inf, {})
        else:
            return False
        self.holds_capacity = new is not None
        self.planned_at, self.version = now, state.version
        self._rests_until = now + rest_after(state.work - work_before)
        return True

    @property
    def expires_at(self) -> float:
        """When the plan must be made again even if nothing happens. Infinity means never."""
        if not self.holds_capacity:
            return inf
        times = [self.forecast.expires_at]
        if self.forecast.is_guess or self.plan.start == inf:
            times += [self._stays_until, self._announced_start]
        return min((time for time in times if time > self._state.now), default=inf)

    @property
    def held_capacity(self) -> object:
        """Only for comparing, before and after a replanning."""
        return (self.holds_capacity, self.plan.members_on, dict(self.spare))

    def announce_start(self) -> bool:
        """Returns whether the start has moved so far that the backlog should be searched again."""
        start, now = self.plan.start, self._state.now
        if self.forecast.is_guess and self._announced_start <= start < inf:
            has_moved = start - self._announced_start > NOTABLE_DELAY * max(start - now, 0)
        else:
            has_moved = start != self._announced_start
        if has_moved:
            self._announced_start = start
        return has_moved

    def _earliest(self, evictions: dict[Request, float]) -> Plan | None:
        self.forecast = Forecast(self._end_times, self.holder, self._state.now, evictions)
        return plan_for(self._state, self.holder, self.quota, self.forecast)

    def _could_start_if_all_ended(self) -> bool:
        forecast = Forecast(self._end_times, self.holder, self._state.now, {}, counts_on_all=True)
        return plan_for(self._state, self.holder, self.quota, forecast) is not None

    def _move_if_worthwhile(self, earliest: Plan) -> None:
        """With no certain start, it may move only now and then, and stays twice as long each time.

        If it followed each forecast, it could leave every node just before that was empty.
        """
        old, now = self.plan, self._state.now
        must_stay = now < self._stays_until
        if self.forecast.is_guess and must_stay and old.members_on:
            start = max(earliest.start, start_on(self._state, old.members_on, self.forecast))
            self.plan = Plan(start, old.members_on)
            may_stay = True
        else:
            may_stay = (old.start < inf or must_stay) and old.start <= earliest.start
        if not (may_stay and self.holds_capacity and self._check_plan()):
            self.plan = earliest
            self._stays_until = now + max(now - self.created_at, MIN_STAY)
            self._check_plan()

    def _check_plan(self) -> bool:
        """Count what the plan leaves spare in each quota. Returns whether the plan still works."""
        self.spare.clear()
        needed: list[Request] = []  # the allocations that must end before the holder can start
        for quota in self.quotas:
            ending = self._ending_in(quota) if self.plan.start < inf else None
            freed = quota.used if ending is None else total(r.shape.resources for r in ending)
            for name, amount in self.shape.items:
                if name in quota.max:
                    left = quota.max[name] - quota.used[name] - amount
                    self.spare[quota, name] = left + freed.get(name, 0)
            if self.quota and ending:
                needed += ending
        works = min(self.spare.values(), default=0) >= 0
        for node, members in self.plan.members_on.items():
            needed += (ending := self._ending_on(node))
            works = works and self._will_fit(node, members, ending)
        self._rely_on(needed)
        return works

    def _will_fit(self, node: Node, members: list[Shape], ending: list[Request]) -> bool:
        if node not in self._state.nodes:
            return False
        with self._state.ledger.trial() as trial:
            trial.vacate(ending)
            return node_search.fill(self._state, members, [node]) is not None

    def _rely_on(self, needed: list[Request]) -> None:
        """An ask that passes on a prediction may outlive it, and so delay the holder.

        If the next ask could pass within that delay, and so on, the holder would never start. So
        only the allocations that are older than the reservation make time for such asks.
        """
        for request in needed:
            self.forecast.rely_on(request)
        self._predictions_pass_until = -inf
        if self.holder.app.queue.properties.learns_runtimes:
            ends = (self.forecast.end_of(r) for r in needed if r.since <= self.created_at)
            self._predictions_pass_until = max(filter(None, ends), default=-inf)

    # Judging other asks

    def is_never_outranked_by(self, precedence: Key) -> bool:
        return self._precedence <= precedence

    def screens(self, ask: LeastAsk) -> bool:
        """An old plan rules out nothing, so that the first ask to reach `approve` renews it."""
        return self.is_never_outranked_by(ask.precedence) and not self.is_due_for_replanning()

    def has_time_for(self, ask_class: Ask) -> bool:
        """Whether an ask that started now would have ended when the holder starts.

        With no known start, the holder risks a delay as long as it has waited already.
        """
        now = self._state.now
        if self.plan.start == inf:
            return self.created_at + ask_class.max_runtime <= now
        if now + ask_class.planned_runtime <= self._predictions_pass_until:
            return True
        return now + ask_class.max_runtime <= self.plan.start

    def is_strict_in(self, leaf: Queue | None) -> bool:
        own = self.holder.app.queue
        return leaf is own and own.properties.reservation == "strict"

    def forbids(self, ask_class: Ask) -> bool:
        """Whether an ask of the class must wait, on whatever node it were placed."""
        if self.is_strict_in(ask_class.leaf):
            return True
        if not self.holds_capacity:
            return False
        both_start_apps = ask_class.starts_app and not self.holder.app.counts_as_running
        for quota in self.quotas:
            if quota not in ask_class.limits:
                continue
            if both_start_apps and 0 < quota.max_apps <= quota.running_apps + 1:
                return True  # it would be the last application that the quota allows
            if not self.has_time_for(ask_class) and any(
                amount > self._spare_in(quota, name)
                for name, amount in ask_class.amounts
                if name in quota.max and name in self.shape.resources
            ):
                return True
        return False

    def allows_on(self, node: Node, shape: Shape) -> bool:
        """Whether the holder would still fit on the node beside an ask of this shape."""
        if (members := self.plan.members_on.get(node)) is None:
            return True
        if not (shape.gpu and any(member.gpu for member in members)):
            return self.leaves_room_for(node, shape.items)
        devices = node.pick_devices(shape)
        with self._state.ledger.trial() as trial:
            if self.plan.start < inf:
                trial.vacate(self._ending_on(node))
            trial.occupy(node, shape, devices)
            return node_search.fill(self._state, members, [node]) is not None

    def leaves_room_for(self, node: Node, amounts: Amounts) -> bool:
        """The same for a planned node, by amounts alone."""
        entry, known = self._state.nodes.ranking.entry_of.get(node), self._gains.get(node)
        if known is None or known[0] is not entry:
            ending = self._ending_on(node) if self.plan.start < inf else []
            gains = Counter(total(request.shape.resources for request in ending))
            gains.subtract(total(member.resources for member in self.plan.members_on[node]))
            known = self._gains[node] = (entry, gains)
        return all(node.free[name] + known[1][name] >= amount for name, amount in amounts)

    def counts_on(self, ask_class: EquivalenceClass, placement: Placement) -> bool:
        """Whether the plan uses any of the nodes or quotas that this grant would."""
        shares_a_quota = any(quota in ask_class.limits for quota in self.quotas)
        return shares_a_quota or any(node in self.plan.members_on for node, _ in placement)

    def record_grant(self, ask_class: EquivalenceClass) -> None:
        """An ask that will still run when the holder starts uses up what was spare."""
        if not self.has_time_for(ask_class):
            for quota in self.quotas:
                if quota in ask_class.limits:
                    for name, amount in ask_class.shape.items:
                        self.spare[quota, name] -= amount

    def _spare_in(self, quota: Quota, name: str) -> int:
        if self.plan.start < inf:
            return self.spare[quota, name]
        return quota.max[name] - quota.used[name] - self.shape.resources[name]

    # What runs, and when it ends

    def _ending_in(self, quota: Quota) -> list[Request]:
        ending = [request for _, request in self.forecast.in_order(quota, until=self.plan.start)]
        self._state.work += len(ending)
        return ending

    def _ending_on(self, node: Node) -> list[Request]:
        requests = self._state.ledger.requests_on(node)
        self._state.work += len(requests)
        return list(filter(self.ends_in_time, requests))

    def ends_in_time(self, request: Request) -> bool:
        end = self.forecast.end_of(request)
        return end is not None and end <= self.plan.start
