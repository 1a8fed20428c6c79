"""Who holds a booking: the first that is blocked, until it starts or is outranked."""

from collections.abc import Iterable
from itertools import count, takewhile
from math import inf

from raykorn.actors.core.lines import Gate, Line
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.backfill.booking import Booking
from raykorn.actors.core.policies.backfill.bookings import MAX_ON_NODES, books_ahead, outranks
from raykorn.actors.core.policies.preemption import laws
from raykorn.actors.core.shapes import Shape
from raykorn.actors.core.state import State

REPLAN_EVERY = 0.5  # a plan that is this old is only more cautious than it need be


class Backfill:
    def __init__(self, state: State) -> None:
        self._state = state
        self._bookings = state.bookings
        self._serial = count()
        self._hopeless: set[tuple[Shape, tuple[Quota, ...]]] = set()  # until the next review
        self.due: float | None = None  # when a holder has waited so long that another may pass

    def next_served(self, line: Line) -> Request:
        """The line's first ask, or a holder that it would pass and that may start now."""
        first = line.first()
        for booking in self._bookings.around(line.limits):
            holder = booking.request
            assert holder.lane
            if self._state.backlog.is_ready(holder.lane.line) and not outranks(first, holder):
                return holder
        return first

    def bookings_before(self, request: Request, line: Line) -> list[Booking]:
        """Those that bind an ask that has room. Only now must those that it passes book theirs."""
        state, bookings = self._state, self._bookings
        if not any(booking.request is request for booking in bookings.around(line.limits)) and (
            (first := bookings.first) is None
            or first.request.app.queue.policy.smallest_first
            or outranks(request, first.request)
            or any(quota.parked and quota not in bookings.on_quotas for quota in line.limits)
        ):
            self._book(takewhile(lambda ahead: ahead is not line, state.backlog.all_lines()))
        for booking in bookings.binding(request, line):
            if state.now >= booking.planned + REPLAN_EVERY:
                self._replan(booking)
        return bookings.binding(request, line)

    def passing(self, request: Request, line: Line, heeded: list[Booking]) -> None:
        """The ask is about to be granted."""
        for booking in self._bookings.around(line.limits):
            if booking in heeded:
                booking.passed_by(line, self._state.now)
            else:
                booking.planned = -inf  # it may have taken the room

    def review(self, lines: list[Line]) -> bool:
        """Returns whether anything has changed."""
        state, now = self._state, self._state.now
        before = {booking: booking.plan for booking in self._bookings}
        self._hopeless.clear()
        for booking in before:
            if booking.planned < now:
                self._replan(booking)
        self._book(lines)
        if is_due := self.due is not None and self.due <= now:
            state.backlog.open_gates()
        blind = [booking.made for booking in self._bookings if booking.plan.start == inf]
        times = (
            made + line.limit for made in blind for line in lines if isinstance(line.obstacle, Gate)
        )
        self.due = min((time for time in times if now < time < inf), default=None)
        return is_due or before != {booking: booking.plan for booking in self._bookings}

    def book(self, request: Request, quota: Quota | None, since: float) -> bool:
        booking = Booking(request, quota, next(self._serial), since)
        if possible := self._plan(booking):
            self._bookings.add(booking)
            self._state.backlog.open_gates()
        return possible

    def _book(self, blocked: Iterable[Line]) -> None:
        bookings, now = self._bookings, self._state.now
        outranked = set()  # the leaves and kinds whose further lines cannot book nodes
        for line in blocked:
            if not line.limits and (line.leaf, line.shape.kind) in outranked:
                continue
            if not books_ahead(line):
                continue
            full = [quota for quota in line.limits if quota.blocks(line.shape, line.needs_slot)]
            if line.needs_slot and any(quota.has_no_slot() for quota in full):
                continue
            request, quota = line.first(), min(full, key=lambda quota: quota.apps, default=None)
            if (old := bookings.get(line.shape, quota)) and not outranks(request, old.request):
                outranked |= set() if quota else {(line.leaf, line.shape.kind)}
                continue
            if quota is None and not old and len(bookings.on_nodes) >= MAX_ON_NODES:
                continue
            # It must not escape a quota's booking by booking nodes.
            others = (booking for booking in bookings.binding(request, line) if booking.quota)
            if quota is None and any(booking.objects_to(line, now) for booking in others):
                continue
            if (line.shape, line.limits) not in self._hopeless and not self.book(
                request, quota, now
            ):
                self._hopeless.add((line.shape, line.limits))

    def _replan(self, booking: Booking) -> None:
        backlog, before = self._state.backlog, booking.plan
        if not self._plan(booking):
            self._bookings.remove(booking)
            backlog.open_gates()
        elif booking.plan.start > before.start or before.start == inf > booking.plan.start:
            backlog.open_gates()
        elif booking.plan != before:
            backlog.try_gates()

    def _plan(self, booking: Booking) -> bool:
        state = self._state
        evictions = laws.prospects(booking.request) if state.config.preemption else {}
        return booking.replan(state.nodes, state.apps.values(), evictions, state.now)
