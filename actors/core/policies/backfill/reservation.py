"""One backfill reservation: its plan, and whether another ask may start without delaying it."""

from collections import Counter
from math import inf

from raykorn.actors.core.model import node_search
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.policies.backfill.earliest_start import Plan, earliest_start
from raykorn.protocol.resources import exceeding

MIN_STAY = 60.0  # how long a plan with no known start keeps its nodes, at least


class BackfillReservation:
    """Capacity that is promised to one waiting ask: on nodes and in all its quotas, or in one."""

    def __init__(
        self,
        state: PartitionState,
        holder: Request,
        quota: Quota | None,
        serial: int,
        created_at: float,
    ) -> None:
        self._state = state
        self.holder = holder  # the ask, or the first member of the gang
        self.shape = holder.full_shape
        self.quota = quota  # the quota that blocks the holder; None for a reservation on nodes
        self.quotas = (quota,) if quota else holder.app.limits  # those in which it holds capacity
        self.serial = serial  # its place in the order of creation
        self.created_at = created_at

        self.plan = Plan(inf, {})
        self.planned_at = -inf  # when the plan was last checked; -inf if it may be invalid
        # The allocations that the plan expects the holder to preempt, and from when it may.
        self.evictions: dict[Request, float] = {}
        self._stays_until = -inf  # before then, a plan with no known start keeps its nodes
        # What will be left of each quota's resources at the planned start, beside the holder.
        self._spare: Counter[tuple[Quota, str]] = Counter()

    # Planning

    def replan(self, evictions: dict[Request, float]) -> bool:
        """Returns whether the holder can still start. It moves only to start sooner, or if it must.

        `evictions` says from when the holder may preempt each allocation.
        """
        now = self._state.now
        if not self._waits_only_for_capacity():
            return False
        running = self._running_in_quota() if self.quota else self._running_on_nodes()
        self.evictions = evictions
        new = self._plan_with(running)
        if new and evictions and new.start <= now:
            # It could have preempted by now and has not, so it cannot. Go by time limits alone.
            self.evictions = {}
            new = self._plan_with(running)
        if new is None:
            return False

        old, self.planned_at = self.plan, now
        # With no known start it tries other nodes now and then, and stays twice as long each time.
        # So neither a task that never ends nor a stream of short ones keeps it waiting for ever.
        may_stay = old.start < inf or now < self._stays_until
        if not (may_stay and old.start <= new.start and self._check_plan(running)):
            self.plan = new
            self._stays_until = now + max(now - self.created_at, MIN_STAY)
            self._check_plan(running)
        return True

    def _plan_with(self, running: list[Request]) -> Plan | None:
        return earliest_start(
            self._state, self.shape, self.quotas, running, self._ends_by, on_nodes=not self.quota
        )

    def _waits_only_for_capacity(self) -> bool:
        """If it waits for anything else, holding other asks back might never let it start."""
        state, app, shape = self._state, self.holder.app, self.shape
        if not app.counts_as_running and any(quota.is_at_max_apps() for quota in app.limits):
            return False
        if self.quota is None:
            return True  # its own plan covers the nodes and all the quotas
        if shape.members:
            running = self._running_on_nodes()
            plan = earliest_start(state, shape, app.limits, running, self._ends_by, on_nodes=True)
            return plan is not None
        if any(exceeding(shape.resources, quota.max) for quota in app.limits):
            return False
        nodes = state.nodes
        return any(n.could_hold(shape) and not nodes.is_reserved_against(n, shape) for n in nodes)

    def _check_plan(self, running: list[Request]) -> bool:
        """Count what the plan leaves spare in each quota. Returns whether the plan still works."""
        self._spare.clear()
        for quota in self.quotas:
            ending = [r for r in running if self._ends_in_time(r) and quota in r.app.limits]
            for name, amount in self.shape.items:
                if name in quota.max:
                    freed = sum(request.shape.resources.get(name, 0) for request in ending)
                    self._spare[quota, name] = quota.max[name] - quota.used[name] + freed - amount
        if min(self._spare.values(), default=0) < 0:
            return False
        return all(self._will_fit(node, members) for node, members in self.plan.members_on.items())

    def _will_fit(self, node: Node, members: list[Shape]) -> bool:
        if node not in self._state.nodes:
            return False
        with self._state.ledger.trial() as trial:
            trial.vacate(self._ending_on(node))
            return node_search.fill(self._state, members, [node]) is not None

    # Judging other asks

    def has_time_for(self, ask_class: EquivalenceClass) -> bool:
        """Whether an ask that started now would have ended when the holder starts.

        With no known start, the holder risks a delay as long as it has waited already.
        """
        if self.plan.start == inf:
            return self.created_at + ask_class.max_runtime <= self._state.now
        return self._state.now + ask_class.max_runtime <= self.plan.start

    def is_strict_in(self, leaf: Queue) -> bool:
        return leaf is self.holder.app.queue and leaf.properties.reservation == "strict"

    def forbids(self, ask_class: EquivalenceClass) -> bool:
        """Whether an ask of the class must wait, on whatever node it were placed."""
        if self.is_strict_in(ask_class.leaf):
            return True
        both_start_apps = ask_class.starts_app and not self.holder.app.counts_as_running
        for quota in self.quotas:
            if quota not in ask_class.limits:
                continue
            if both_start_apps and 0 < quota.max_apps <= quota.running_apps + 1:
                return True  # it would be the last application that the quota allows
            if not self.has_time_for(ask_class) and any(
                amount > self._spare_in(quota, name)
                for name, amount in ask_class.shape.items
                if name in quota.max and name in self.shape.resources
            ):
                return True
        return False

    def allows_on(self, node: Node, shape: Shape) -> bool:
        """Whether the holder would still fit on the node beside an ask of this shape."""
        if (members := self.plan.members_on.get(node)) is None:
            return True
        devices = node.pick_devices(shape)
        with self._state.ledger.trial() as trial:
            if self.plan.start < inf:
                trial.vacate(self._ending_on(node))
            trial.occupy(node, shape, devices)
            if shape.gpu and any(member.gpu for member in members):
                return node_search.fill(self._state, members, [node]) is not None
            return all(
                node.free[name] >= sum(member.resources.get(name, 0) for member in members)
                for name, _ in shape.items
            )

    def record_grant(self, ask_class: EquivalenceClass) -> None:
        """An ask that will still run when the holder starts uses up what was spare."""
        if not self.has_time_for(ask_class):
            for quota in self.quotas:
                if quota in ask_class.limits:
                    for name, amount in ask_class.shape.items:
                        self._spare[quota, name] -= amount

    def _spare_in(self, quota: Quota, name: str) -> int:
        if self.plan.start < inf:
            return self._spare[quota, name]
        return quota.max[name] - quota.used[name] - self.shape.resources[name]

    # What runs, and when it ends

    def _running_on_nodes(self) -> list[Request]:
        state = self._state
        return [r for node in state.nodes.by_name.values() for r in state.ledger.requests_on(node)]

    def _running_in_quota(self) -> list[Request]:
        apps = (
            a for a in self._state.apps.values() if a.counts_as_running and self.quota in a.limits
        )
        return [request for app in apps for request in app.requests.values() if request.node]

    def _ending_on(self, node: Node) -> list[Request]:
        return list(filter(self._ends_in_time, self._state.ledger.requests_on(node)))

    def _ends_in_time(self, request: Request) -> bool:
        return self._ends_by(request) <= self.plan.start

    def _ends_by(self, request: Request) -> float:
        return min(request.ends_by, self.evictions.get(request, inf))
