"""Room that is held for others, or for the application itself."""

from collections.abc import Iterator
from math import inf

from raykorn.actors.core.lines import Line
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.policies.backfill.booking import Booking
from raykorn.actors.core.queries.explain.words import obstacle
from raykorn.actors.core.state import State
from raykorn.protocol.views import Obstacle


def obstacles(state: State, request: Request, line: Line) -> Iterator[Obstacle]:
    for booking in state.bookings.binding(request, line):
        holder, in_time = booking.request.app, booking.is_over_before(line, state.now)
        parts = dict.fromkeys(line.shape.members or (line.shape,))
        nodes = [n.name for n in booking.plan.held if not in_time and any(map(n.could_hold, parts))]
        if holder is not request.app and (nodes or booking.objects_to(line, state.now)):
            hint = ", and this has no time limit" * (line.limit == inf)
            if unlimited := _unlimited(booking):
                hint += f"; {holder.id} waits for {unlimited}"
            text = f"{_what(booking)} is held for {holder.id}{hint}"
            yield obstacle("booked", text, [(holder.id, booking.shape.resources)], nodes)


def own(state: State, app: App) -> Iterator[Obstacle]:
    for booking in state.bookings:
        if booking.request.app is app:
            blind = f"; it waits for {unlimited}" if (unlimited := _unlimited(booking)) else ""
            nodes = (node.name for node in booking.plan.held)
            yield obstacle("booking", f"{_what(booking)} is held for it{blind}", (), nodes)


def _unlimited(booking: Booking) -> str:
    held = (r for node in booking.plan.held for r in node.requests.values() if r.ends == inf)
    if booking.plan.start < inf or not (jobs := list(dict.fromkeys(r.app.id for r in held))):
        return ""
    return f"tasks with no time limit, of {', '.join(jobs[:3])}{' and others' * (len(jobs) > 3)}"


def _what(booking: Booking) -> str:
    return f"room under the maximum of {booking.quota.title}" if booking.quota else "room"
