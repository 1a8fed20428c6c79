"""Serves the backlog in its order: each step grants an ask, or finds out why not."""

from raykorn.actors.core import gangs
from raykorn.actors.core.lines import Line
from raykorn.actors.core.model.nodes import Allowed
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.backfill.order import Backfill
from raykorn.actors.core.state import State
from raykorn.protocol.messages import GangGranted

# Messages, queries and a stop get their turn between passes, and the shim starts on one pass's
# grants while the core decides the next.
STEPS_PER_PASS = 250


def grant_in_order(state: State, backfill: Backfill) -> bool:
    """Returns whether it ran out of steps before it ran out of work."""
    backlog = state.backlog
    for _ in range(STEPS_PER_PASS):
        if (line := backlog.next_line()) is None:
            return False
        request = backfill.next_served(line) if state.bookings else line.first()
        assert request.lane
        line = request.lane.line
        if (places := _place(state, line, None)) is None:
            backlog.no_room_for(line)
        elif not backlog.backfills or (places := _pass(state, backfill, request, line, places)):
            grant(state, request, places, line.waited_for)
    return True


def grant(state: State, request: Request, places: gangs.Places, waited_for: str) -> None:
    if request.gang:
        members = request.gang.members
        for member, (node, devices) in zip(members, places, strict=True):
            state.take_room(member, node, devices)
        state.out.append(GangGranted([state.grant(member, waited_for) for member in members]))
    else:
        state.take_room(request, *places[0])
        state.out.append(state.grant(request, waited_for))


def _place(state: State, line: Line, allowed: Allowed) -> gangs.Places | None:
    shape, find = line.shape, state.packer.find if line.leaf.policy.packs_gpus else state.nodes.find
    if shape.members:
        return gangs.place(shape, state.nodes, find, allowed)
    node = find(shape, allowed)
    return None if node is None else [(node, node.pick_devices(shape))]


def _pass(
    state: State, backfill: Backfill, request: Request, line: Line, places: gangs.Places
) -> gangs.Places | None:
    """Where the ask can go without delaying a booking. With nowhere, its line is held back."""
    bookings = backfill.bookings_before(request, line)
    objectors = [booking for booking in bookings if booking.objects_to(line, state.now)]
    outlasted = [booking for booking in bookings if not booking.is_over_before(line, state.now)]

    def elsewhere() -> gangs.Places | None:
        if any(booking.objects_to(line, state.now) for booking in objectors):
            return None
        return _place(state, line, lambda *there: all(one.admits(*there) for one in outlasted))

    in_the_way = objectors or [b for b in outlasted if any(n in b.plan.held for n, _ in places)]
    reason = (line.leaf, line.shape, line.limits, line.needs_slot, *objectors, None, *outlasted)
    if not in_the_way or (not state.backlog.is_held(reason) and (places := elsewhere() or [])):
        backfill.passing(request, line, bookings)
        return places
    title = f"room is held for {in_the_way[0].request.app.id}"
    state.backlog.hold_back(line, title, reason, lambda: bool(elsewhere()))
    if any(booking.halts(line.leaf) and not booking.quota for booking in objectors):
        state.backlog.halted[line.leaf] = None
    return None
