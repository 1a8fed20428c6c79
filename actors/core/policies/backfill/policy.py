"""`raykorn.reservation: backfill` and `strict`: EASY backfill, as in Slurm.

Theory of operation
-------------------
The first ask that lacks capacity gets a reservation, and is called its holder. The reservation
has a plan: the earliest time at which the holder will fit, and the nodes that it will then use.
Another ask may start before the holder only if it will have ended by that time, or fits beside the
holder. Under `strict`, none of that leaf may.

A plan is made from a forecast of when each allocation ends: at its time limit, or when
`raykorn.runtime: learned` predicts it. A task with no time limit is in the forecast only for a
while (`unlimited.py`). An ask that needs more than the forecast frees has no reservation.

Each kind of shape has one reservation on nodes, so that a wait for GPUs does not leave a wait for
CPUs unprotected. An ask that a quota blocks reserves its part of that quota instead. A holder
keeps its reservation until it starts, or until an ask that outranks it takes the reservation over.

A reservation charges nothing. It acts at four points of a pass:

1. `screen`: the backlog's search skips the asks that would delay a holder, without seeing each.
2. `goes_first`: a holder that may be able to start is served before the ask whose turn it is.
3. `approve`: an ask that fits is checked against the reservations. If it would delay one, it is
   moved to other nodes, or its class is held back. Missing reservations are made here, at the
   moment when an ask is about to overtake another.
4. `review`: plans are brought up to date, and whatever else is blocked gets its reservation.

What was held back is searched again when capacity is freed or a plan changes.
"""

from collections.abc import Iterator
from math import inf

from typing_extensions import Self

from raykorn.actors.core.model import node_search
from raykorn.actors.core.model.node_search import Placement
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.hooks import Screen
from raykorn.actors.core.pending.records import EquivalenceClass, Order
from raykorn.actors.core.policies.backfill import explain
from raykorn.actors.core.policies.backfill.holders import Holders
from raykorn.actors.core.policies.backfill.reservation import BackfillReservation, precedence
from raykorn.actors.core.policies.backfill.reservations import BackfillReservations, uses_backfill
from raykorn.actors.core.policies.interface import Policies, Policy, Review
from raykorn.protocol.views import Obstacle


class Backfill(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        self.reservations = BackfillReservations(self.backlog)
        self._holders = Holders(policies, self.reservations)

    # Events

    def on_class_added(self, ask_class: EquivalenceClass) -> None:
        if uses_backfill(ask_class):
            self._holders.count_class(ask_class, +1)

    def on_class_removed(self, ask_class: EquivalenceClass) -> None:
        if uses_backfill(ask_class):
            self._holders.count_class(ask_class, -1)

    def on_ask_dequeued(self, request: Request) -> None:
        self._holders.held_before_reload.pop(request, None)
        if self.reservations.on_nodes or self.reservations.on_quotas:
            self.cancel_reservations_of(request)

    def on_app_closed(self, app: App) -> None:
        """A reload can change every quota, so the holders are chosen afresh after one."""
        if app.requests:
            self._holders.end_times.drop()
            for reservation in self.reservations.relevant_to(app.limits):
                if reservation.holder.app is app:
                    self._holders.held_before_reload[reservation.holder] = reservation.created_at
                    self.reservations.remove(reservation)

    def cancel_reservations_of(self, request: Request) -> None:
        for reservation in self.reservations.relevant_to(request.app.limits):
            if reservation.holder is request:
                self.reservations.remove(reservation)

    # A pass

    def rank(self, queue: Queue, order: Order) -> Order:
        if queue.properties.smallest_first:  # there any ask may outrank a holder, by its size
            return order._replace(precedence=lambda leaf, priority: (-inf,))
        return order._replace(precedence=precedence)

    def next_wake(self) -> float | None:
        return self.reservations.next_pass_at

    def advance(self) -> None:
        self._holders.end_times.drop_if_unused()
        reservations = self.reservations
        if reservations.next_pass_at is not None and reservations.next_pass_at <= self.state.now:
            reservations.next_pass_at = None
            self.backlog.search_again(quota for r in reservations for quota in r.quotas)

    def screen(self) -> Screen | None:
        return self.reservations or None

    def goes_first(self, ask_class: EquivalenceClass) -> Request | None:
        if not self._holders.families:
            return None
        reservations = self.reservations
        for reservation in reservations.relevant_to(ask_class.limits):
            holder = reservation.holder
            if self._may_start(holder) and not reservations.outranks(ask_class.first(), holder):
                return self._foremost(holder)
        return None

    def _foremost(self, holder: Request) -> Request:
        """The holder, or one that it would wait for, perhaps in a quota that only they share.

        A refusal holds back a whole class. If the holder were tried first, it could hold back the
        very ask that it waits for, and neither would ever start.
        """
        while True:
            binding = self.reservations.binding(holder, self.backlog.class_of(holder))
            ahead = next((r.holder for r in binding if self._may_start(r.holder)), None)
            if ahead is None:
                return holder
            holder = ahead

    def _may_start(self, holder: Request) -> bool:
        return self.backlog.is_schedulable(self.backlog.class_of(holder))

    def approve(
        self, request: Request, ask_class: EquivalenceClass, placement: Placement
    ) -> Placement | None:
        if not self._holders.families:
            return placement
        self._holders.reserve_for_those_ahead(request, ask_class)
        if not self.reservations:
            return placement
        for reservation in self.reservations.binding(request, ask_class):
            if reservation.is_due_for_replanning():
                self._holders.replan(reservation)
        binding = self.reservations.binding(request, ask_class)

        approved = self._avoid_or_hold_back(ask_class, placement, binding)
        if approved:
            for reservation in self.reservations.relevant_to(ask_class.limits):
                if reservation in binding:
                    reservation.record_grant(ask_class)
                elif reservation.counts_on(ask_class, approved):
                    reservation.planned_at = -inf
        return approved

    def review(self) -> Review:
        holders, sweep = self._holders, self._holders.sweep
        if not holders.families:
            return Review()
        round_before = self.backlog.round
        are_up_to_date = holders.replan_oldest()
        holders.reserve_in_order()
        return Review(
            changed=self.backlog.round != round_before,
            again_at=sweep.again_at if are_up_to_date else self.state.now,
        )

    def _avoid_or_hold_back(
        self, ask_class: EquivalenceClass, placement: Placement, binding: list[BackfillReservation]
    ) -> Placement | None:
        """A placement that delays none of these holders. With none, the class is held back."""
        forbidding = [r for r in binding if r.forbids(ask_class)]
        outlasted = [r for r in binding if not r.has_time_for(ask_class)]
        conflicts = forbidding or [
            r for r in outlasted if any(node in r.plan.members_on for node, _ in placement)
        ]
        if not conflicts:
            return placement

        def fits_beside_holders(node: Node, shape: Shape) -> bool:
            return all(reservation.allows_on(node, shape) for reservation in outlasted)

        if not forbidding:
            find_node = ask_class.pending_queue.order.find_node
            harmless = node_search.place(
                self.state, ask_class.shape, find_node, fits_beside_holders
            )
            if harmless:
                return harmless
        for reservation in outlasted:
            self.reservations.note_refusal(reservation, ask_class)
        first = conflicts[0]
        self.backlog.hold_back(ask_class, first, f"capacity is reserved for {first.holder.app.id}")
        return None

    # Queries

    def copy_from(self, original: Self) -> None:
        for reservation in original.reservations.on_nodes.values():
            holder = self.state.requests.get(reservation.holder.key)
            if holder and holder in self.backlog:
                self._holders.reserve(holder, None, reservation.created_at)

    def explain_ask(self, request: Request, ask_class: EquivalenceClass) -> Iterator[Obstacle]:
        return explain.reserved_for_others(self.state, self.reservations, request, ask_class)

    def explain_app(self, app: App, now: float) -> Iterator[Obstacle]:
        yield from (reserved := list(explain.reserved_for(self.state, self.reservations, app)))
        group = next(iter(self.backlog.groups_of(app)), None)
        if not reserved and group and uses_backfill(group.ask_class):
            yield from explain.not_reserved_for(self.state, self._holders.end_times, group)

    def violations(self) -> Iterator[str]:
        for reservation in self.reservations:
            if reservation.holder not in self.backlog:
                yield f"{reservation.holder.key} no longer waits, but has a backfill reservation"
