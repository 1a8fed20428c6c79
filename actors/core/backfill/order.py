"""Who holds a booking, and whom it binds.

One ask at a time books nodes. One that a quota blocks books that quota instead. A holder keeps its
booking until it starts or is outranked, and heeds only the bookings before its own.
"""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile
from math import inf

from raykorn.actors.core.backfill.booking import Booking
from raykorn.actors.core.lines import Line
from raykorn.actors.core.quota import Quota
from raykorn.actors.core.records import Request
from raykorn.actors.core.shapes import Shape
from raykorn.actors.core.state import State

REPLAN_EVERY = 0.5  # a plan that is this old is only more cautious than it need be


class Backfill:
    def __init__(self, state: State) -> None:
        self._state = state
        self._serial = count(1)
        self._hopeless: set[tuple[Shape, tuple[Quota, ...]]] = set()  # until the next review

    def next_served(self, line: Line) -> Request:
        """The line's first ask, or a holder that it would pass and that may start now."""
        first = line.first()
        for booking in _around(self._state, line):
            holder = booking.request
            assert holder.lane
            if self._state.backlog.is_ready(holder.lane.line) and not outranks(first, holder):
                return holder
        return first

    def bookings_before(self, request: Request, line: Line) -> list[Booking]:
        """Those that bind an ask that has room. Only now must those that it passes book theirs."""
        state = self._state
        first = state.bookings.get(None)
        if not any(booking.request is request for booking in _around(state, line)) and (
            first is None
            or first.request.app.queue.policy.smallest_first
            or outranks(request, first.request)
            or any(quota.parked and quota not in state.bookings for quota in line.limits)
        ):
            self._book(takewhile(lambda ahead: ahead is not line, state.backlog.all_lines()))
        for booking in list(binding(state, request, line)):
            if state.now >= booking.planned + REPLAN_EVERY:
                self._replan(booking)
        return list(binding(state, request, line))

    def passing(self, request: Request, line: Line) -> None:
        """The ask is about to be granted."""
        for booking in _around(self._state, line):
            if outranks(request, booking.request):
                booking.planned = -inf  # it may have taken the room
            else:
                booking.passed_by(line, self._state.now)

    def review(self, lines: Iterable[Line]) -> bool:
        """Returns whether anything has changed."""
        state = self._state
        before = {booking: booking.plan for booking in state.bookings.values()}
        self._hopeless.clear()
        for booking in before:
            if booking.planned < state.now:
                self._replan(booking)
        self._book(lines)
        return before != {booking: booking.plan for booking in state.bookings.values()}

    def book(self, request: Request, quota: Quota | None) -> bool:
        state = self._state
        booking = Booking(request, quota, next(self._serial) if quota else 0, state.now)
        if possible := booking.replan(state.nodes, state.apps.values(), state.now):
            state.bookings[quota] = booking
            state.backlog.open_gate()
        return possible

    def _book(self, blocked: Iterable[Line]) -> None:
        state = self._state
        outranked = None  # the leaf whose further lines cannot have the booking on nodes
        for line in blocked:
            if (line.leaf is outranked and not line.limits) or not books_ahead(line):
                continue
            full = [quota for quota in line.limits if quota.blocks(line.shape, line.needs_slot)]
            if line.needs_slot and any(quota.has_no_slot() for quota in full):
                continue
            request, quota = line.first(), min(full, key=lambda quota: quota.apps, default=None)
            if (old := state.bookings.get(quota)) and not outranks(request, old.request):
                outranked = outranked if quota else line.leaf
                continue
            # It must not escape a quota's booking by booking nodes.
            others = (booking for booking in binding(state, request, line) if booking.quota)
            if quota is None and any(booking.objects_to(line, state.now) for booking in others):
                continue
            if (line.shape, line.limits) not in self._hopeless and not self.book(request, quota):
                self._hopeless.add((line.shape, line.limits))

    def _replan(self, booking: Booking) -> None:
        state, before = self._state, booking.plan
        if not booking.replan(state.nodes, state.apps.values(), state.now):
            del state.bookings[booking.quota]
        if booking.plan != before or booking.quota not in state.bookings:
            state.backlog.open_gate()


def books_ahead(line: Line) -> bool:
    """The others reserve a node, as in YuniKorn."""
    plain = not (line.shape.choosy or line.shape.required_node)
    return plain and line.leaf.policy.reservation != "node"


def binding(state: State, request: Request, line: Line) -> Iterator[Booking]:
    for booking in () if line.shape.required_node else _around(state, line):
        if booking.request is request:
            return
        if not outranks(request, booking.request):
            yield booking


def outranks(one: Request, other: Request) -> bool:
    """By priority, or by size where the smallest go first. Fair share is no reason."""
    ours, theirs = one.app.queue, other.app.queue
    if ours is theirs:
        if one.priority != other.priority and ours.policy.by_priority:
            return one.priority > other.priority
        return ours.policy.smallest_first and one.app.rank < other.app.rank
    fork = next(queue for queue in ours.chain if queue in theirs.chain)

    def priority(request: Request) -> int:
        seen = request.priority
        for queue in takewhile(lambda queue: queue is not fork, request.app.queue.chain):
            seen = queue.policy.priority_offset + (0 if queue.policy.priority_fence else seen)
        return seen

    return fork.policy.by_priority and priority(one) > priority(other)


def _around(state: State, line: Line) -> list[Booking]:
    found = filter(None, map(state.bookings.get, (None, *line.limits)))
    return sorted(found, key=lambda booking: booking.serial)
