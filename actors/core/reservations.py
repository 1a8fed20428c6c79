"""An ask that has waited reserves a node, so that smaller ones cannot starve it."""

from collections.abc import Iterator

from raykorn.actors.core.lines import Line
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.backfill.bookings import books_ahead
from raykorn.actors.core.shapes import Shape
from raykorn.actors.core.state import State
from raykorn.actors.runtime.timers import earliest

RESERVATION_DELAY = 2.0


def review(state: State, lines: list[Line]) -> float | None:
    """Drop the reservations that could not be used, and make new ones in policy order.

    Returns when the next ask will have waited long enough.
    """
    for node in list(state.reservations.values()):
        request = node.reserved_for
        assert request
        assert request.lane
        if request.lane.line.blocker() or not _is_worth_waiting_for(node, request.shape):
            state.unreserve(request)

    booked = {node for booking in state.bookings for node in booking.plan.held}
    unreserved = [node for node in state.nodes if node.reserved_for is None and node not in booked]
    searches: dict[Shape, Iterator[Node]] = {}
    soonest = None
    for line in lines:
        if books_ahead(line) or line.shape.members or line.blocker():
            continue
        if line.shape.required_node:
            _reserve_required_node(state, line.first())
            continue
        if line.shape not in searches:
            searches[line.shape] = _candidates(unreserved, line.shape)
        for request in _within_quota(line, len(state.nodes.by_name)):
            ripe = request.since + RESERVATION_DELAY
            if ripe > state.now:
                soonest = earliest(soonest, ripe)
            elif request.key not in state.reservations:
                if (found := next(searches[line.shape], None)) is None:
                    break
                state.reserve(request, found)
    return soonest


def _reserve_required_node(state: State, request: Request) -> None:
    """At once, and ahead of any ask that could go elsewhere."""
    node = state.nodes.by_name.get(request.shape.required_node)
    if node and _is_worth_waiting_for(node, request.shape):
        if node.reserved_for and not node.reserved_for.shape.required_node:
            state.unreserve(node.reserved_for)
        if not node.reserved_for:
            state.reserve(request, node)


def _candidates(nodes: list[Node], shape: Shape) -> Iterator[Node]:
    return (
        node for node in nodes if node.reserved_for is None and _is_worth_waiting_for(node, shape)
    )


def _is_worth_waiting_for(node: Node, shape: Shape) -> bool:
    return node.could_hold(shape) and not (shape.choosy and node.topology.objection(node, shape))


def _within_quota(line: Line, most: int) -> Iterator[Request]:
    """The line's first asks, as many as could run at once."""
    for quota in line.limits:
        for name, amount in line.shape.items:
            if name in quota.max:
                most = min(most, (quota.max[name] - quota.used[name]) // amount)
    for lane in line.lanes:
        for request in lane:
            if most <= 0:
                return
            most -= 1
            yield request
