"""`raykorn.reservation: backfill` and `strict`: EASY backfill, as in Slurm.

Theory of operation
-------------------
The first ask that lacks capacity gets a reservation, and is called its holder. The reservation
has a plan: the earliest time at which the holder will fit if every allocation keeps to its time
limit, and the nodes that it will then use. Another ask may start before the holder only if it
will have ended by that time, or fits beside the holder. Under `strict`, none of that leaf may.

Each kind of shape has one reservation on nodes, so that a wait for GPUs does not leave a wait for
CPUs unprotected. An ask that a quota blocks reserves its part of that quota instead. A holder
keeps its reservation until it starts, or until an ask that outranks it takes the reservation over.

A reservation charges nothing. It acts at three points of a pass:

1. `goes_first`: a holder that may be able to start is served before the ask whose turn it is.
2. `approve`: an ask that fits is checked against the reservations. If it would delay one, it is
   moved to other nodes, or its class goes on a waitlist. Missing reservations are made here, at
   the moment when an ask is about to overtake another.
3. `review`: plans are brought up to date, and whatever else is blocked gets its reservation.

A waitlist is checked again when capacity is freed or a plan changes.
"""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile
from math import inf
from typing import Self

from raykorn.actors.core.model import node_search
from raykorn.actors.core.model.node_search import Placement
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.records import EquivalenceClass, Waitlist
from raykorn.actors.core.policies import eligibility
from raykorn.actors.core.policies.backfill import explain
from raykorn.actors.core.policies.backfill.reservation import BackfillReservation
from raykorn.actors.core.policies.backfill.reservations import BackfillReservations, uses_backfill
from raykorn.actors.core.policies.interface import Policies, Policy, Review
from raykorn.protocol.views import Obstacle

MAX_ON_NODES = 16  # reservations
REPLAN_EVERY = 0.5  # seconds; a plan that is this old is only more cautious than it need be


class Backfill(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        self.reservations = BackfillReservations(self.backlog)
        self._serial = count()
        self._classes = 0  # how many classes wait in leaves with backfill; at zero it does nothing
        # The shapes and limits for which no plan was found. They are tried again at each review.
        self._unplannable: set[tuple[Shape, tuple[Quota, ...]]] = set()
        # When a holder with no known start will have waited so long that another ask may pass it.
        self._next_pass_at: float | None = None

    # Events

    def on_class_added(self, ask_class: EquivalenceClass) -> None:
        if ask_class.leaf.properties.reservation != "node":
            self._classes += 1

    def on_class_removed(self, ask_class: EquivalenceClass) -> None:
        if ask_class.leaf.properties.reservation != "node":
            self._classes -= 1

    def on_ask_dequeued(self, request: Request) -> None:
        if self.reservations.on_nodes or self.reservations.on_quotas:
            self.cancel_reservations_of(request)

    def on_app_closed(self, app: App) -> None:
        """A reload can change every quota, so the holders are chosen afresh after one."""
        for reservation in self.reservations.relevant_to(app.limits):
            if reservation.holder.app is app:
                self.reservations.remove(reservation)

    def cancel_reservations_of(self, request: Request) -> None:
        for reservation in self.reservations.relevant_to(request.app.limits):
            if reservation.holder is request:
                self.reservations.remove(reservation)
                self.backlog.clear_waitlists()

    # A pass

    def goes_first(self, ask_class: EquivalenceClass) -> Request | None:
        if not self._classes:
            return None
        for reservation in self.reservations.relevant_to(ask_class.limits):
            holder = reservation.holder
            may_start = self.backlog.is_schedulable(self.backlog.class_of(holder))
            if may_start and not self.reservations.outranks(ask_class.first(), holder):
                return holder
        return None

    def approve(
        self, request: Request, ask_class: EquivalenceClass, placement: Placement
    ) -> Placement | None:
        if not self._classes:
            return placement
        self._reserve_for_those_ahead(request, ask_class)
        for reservation in self.reservations.binding(request, ask_class):
            if self.state.now >= reservation.planned_at + REPLAN_EVERY:
                self._replan(reservation)
        binding = self.reservations.binding(request, ask_class)

        approved = self._avoid_or_waitlist(ask_class, placement, binding)
        if approved:
            for reservation in self.reservations.relevant_to(ask_class.limits):
                if reservation in binding:
                    reservation.record_grant(ask_class)
                else:
                    reservation.planned_at = -inf  # the ask may take what the plan counted on
        return approved

    def review(self, classes: list[EquivalenceClass]) -> Review:
        now = self.state.now
        plans_before = {reservation: reservation.plan for reservation in self.reservations}
        self._unplannable.clear()
        for reservation in plans_before:
            if reservation.planned_at < now:
                self._replan(reservation)
        if self._classes:
            self._reserve_in_order(classes)

        another_may_pass = self._next_pass_at is not None and self._next_pass_at <= now
        if another_may_pass:
            self.backlog.clear_waitlists()
        self._next_pass_at = self._find_next_pass(classes)
        plans = {reservation: reservation.plan for reservation in self.reservations}
        return Review(
            changed=another_may_pass or plans != plans_before, again_at=self._next_pass_at
        )

    def _avoid_or_waitlist(
        self, ask_class: EquivalenceClass, placement: Placement, binding: list[BackfillReservation]
    ) -> Placement | None:
        """A placement that delays none of these holders. With none, the class is waitlisted."""
        forbidding = [r for r in binding if r.forbids(ask_class)]
        outlasted = [r for r in binding if not r.has_time_for(ask_class)]
        conflicts = forbidding or [
            r for r in outlasted if any(node in r.plan.members_on for node, _ in placement)
        ]
        if not conflicts:
            return placement

        def fits_beside_holders(node: Node, shape: Shape) -> bool:
            return all(reservation.allows_on(node, shape) for reservation in outlasted)

        def place_harmlessly() -> Placement | None:
            if any(reservation.forbids(ask_class) for reservation in forbidding):
                return None
            find_node = ask_class.pending_queue.order.find_node
            return node_search.place(self.state, ask_class.shape, find_node, fits_beside_holders)

        # Classes that differ only in time limit or user share a waitlist, and so one search.
        alike = (ask_class.leaf, ask_class.shape, ask_class.limits, ask_class.starts_app)
        reason = (alike, tuple(forbidding), tuple(outlasted))
        if not self.backlog.has_waitlist(reason) and (harmless := place_harmlessly()):
            return harmless
        self.backlog.waitlist(
            ask_class,
            reason,
            is_clear=lambda: place_harmlessly() is not None,
            waited_for=f"capacity is reserved for {conflicts[0].holder.app.id}",
        )
        if any(r.is_strict_in(ask_class.leaf) and not r.quota for r in forbidding):
            self.backlog.halt_leaf(ask_class)
        return None

    def _find_next_pass(self, classes: list[EquivalenceClass]) -> float | None:
        """The next time at which `has_time_for` turns true for a waitlisted class."""
        times = (
            reservation.created_at + ask_class.max_runtime
            for reservation in self.reservations
            if reservation.plan.start == inf
            for ask_class in classes
            if isinstance(ask_class.parked_on, Waitlist)
        )
        return min((time for time in times if self.state.now < time < inf), default=None)

    # Choosing the holders

    def _reserve_for_those_ahead(self, request: Request, ask_class: EquivalenceClass) -> None:
        """Walking the backlog is costly, so it is skipped if it could not change the holders."""
        reservations, backlog = self.reservations, self.backlog
        if any(r.holder is request for r in reservations.relevant_to(ask_class.limits)):
            return
        first = reservations.first
        if (
            first is None
            or first.holder.app.queue.properties.smallest_first
            or reservations.outranks(request, first.holder)
            or any(
                backlog.has_parked_on(quota) and quota not in reservations.on_quotas
                for quota in ask_class.limits
            )
        ):
            ahead = takewhile(lambda other: other is not ask_class, backlog.all_classes())
            self._reserve_in_order(ahead)

    def _reserve_in_order(self, blocked: Iterable[EquivalenceClass]) -> None:
        """Give each class a reservation, unless the one that it needs has a better holder."""
        reservations = self.reservations
        settled = set()  # leaves and kinds whose later classes cannot outrank the holder on nodes
        for ask_class in blocked:
            shape, limits = ask_class.shape, ask_class.limits
            if not limits and (ask_class.leaf, shape.kind) in settled:
                continue
            if not uses_backfill(ask_class) or self.backlog.policy_obstacle(ask_class):
                continue
            full = ask_class.blocking_quotas()
            if ask_class.starts_app and any(quota.is_at_max_apps() for quota in full):
                continue

            # Of the quotas that block it, it reserves the one that the fewest applications share.
            request, quota = ask_class.first(), min(full, key=lambda q: q.total_apps, default=None)
            existing = reservations.get(shape, quota)
            if existing and not reservations.outranks(request, existing.holder):
                if quota is None:
                    settled.add((ask_class.leaf, shape.kind))
                continue
            if quota is None:
                if not existing and len(reservations.on_nodes) >= MAX_ON_NODES:
                    continue
                # Reserving nodes must not be a way past the reservation on one of its quotas.
                binding = reservations.binding(request, ask_class)
                if any(other.quota and other.forbids(ask_class) for other in binding):
                    continue
            if (shape, limits) in self._unplannable:
                continue
            if not self._reserve(request, quota, self.state.now):
                self._unplannable.add((shape, limits))

    def _reserve(self, holder: Request, quota: Quota | None, created_at: float) -> bool:
        """Returns whether a plan was found."""
        reservation = BackfillReservation(self.state, holder, quota, next(self._serial), created_at)
        if not self._plan(reservation):
            return False
        self.reservations.add(reservation)
        self.backlog.clear_waitlists()
        return True

    def _replan(self, reservation: BackfillReservation) -> None:
        old = reservation.plan
        if not self._plan(reservation):
            self.reservations.remove(reservation)
            self.backlog.clear_waitlists()
            return
        new = reservation.plan
        # A later start, or the first known one, changes which asks would end in time.
        if new.start > old.start or (old.start == inf and new.start < inf):
            self.backlog.clear_waitlists()
        elif new != old:
            self.backlog.recheck_waitlists()

    def _plan(self, reservation: BackfillReservation) -> bool:
        state, holder = self.state, reservation.holder
        if self.backlog.policy_obstacle(self.backlog.class_of(holder)):
            return False
        evictions = eligibility.future_victims(state, holder) if state.config.preemption else {}
        return reservation.replan(evictions)

    # Queries

    def copy_from(self, original: Self) -> None:
        for reservation in original.reservations.on_nodes.values():
            holder = self.state.requests.get(reservation.holder.key)
            if holder and holder in self.backlog:
                self._reserve(holder, None, reservation.created_at)

    def explain_ask(self, request: Request, ask_class: EquivalenceClass) -> Iterator[Obstacle]:
        return explain.reserved_for_others(self.state, self.reservations, request, ask_class)

    def explain_app(self, app: App, now: float) -> Iterator[Obstacle]:
        return explain.reserved_for(self.state, self.reservations, app)

    def violations(self) -> Iterator[str]:
        for reservation in self.reservations:
            if reservation.holder not in self.backlog:
                yield f"{reservation.holder.key} no longer waits, but has a backfill reservation"
