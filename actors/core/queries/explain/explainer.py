from collections.abc import Iterator
from functools import cache, cached_property

from raykorn.actors.core.lines import Line
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.queries.explain import bookings, preemption, quotas, room
from raykorn.actors.core.queries.explain.order import Order
from raykorn.actors.core.queries.explain.words import obstacle
from raykorn.actors.core.shapes import Shape
from raykorn.actors.core.state import State
from raykorn.protocol.views import Obstacle

IN_A_SUMMARY = 3


class Explainer:
    """Good for one look at the state. Applications that share a line share the work."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._lines: dict[Line, str] = {}
        self.shapes: dict[Shape, list[Obstacle]] = {}
        self._orders: dict[frozenset[Quota] | None, Order] = {}
        self._fits = cache(lambda shape: room.fits(shape, state.nodes))
        self._could_run = cache(lambda shape: room.could_ever_fit(shape, state.nodes))

    def obstacles(self, app: App, now: float) -> list[Obstacle]:
        """All of them, with their holders."""
        state, found = self._state, list(self._promised(app))
        for lane in app.lanes.values():
            found += quotas.obstacles(lane.line, state.apps.values())
            found += room.obstacles(lane.line.shape, state.nodes, with_holders=True)
            found += bookings.obstacles(state, lane.first(), lane.line)
        if app.lanes:
            found += self._order(app).obstacles(app)
        found += bookings.own(state, app)
        found += [preemption.prospect(state, lane, now) for lane in app.lanes.values()]
        return list({one.text: one for one in found}.values())

    def reason(self, app: App, with_place: bool = True) -> str:
        """The first of them, in one sentence. Its place in the queue takes a walk through all."""
        for lane in app.lanes.values():
            place = self._order(app).ahead(app) if with_place else ""
            return "; ".join(filter(None, [self.summary(lane.line), place]))
        return next((one.text for one in self._promised(app)), "")

    def summary(self, line: Line) -> str:
        if line not in self._lines:
            found = list(quotas.obstacles(line, ())) or self._room(line.shape)
            found = found or list(bookings.obstacles(self._state, line.first(), line))
            self._lines[line] = "; ".join(one.text for one in found[:IN_A_SUMMARY])
        return self._lines[line]

    def _room(self, shape: Shape) -> list[Obstacle]:
        if shape not in self.shapes:
            found = list(room.obstacles(shape, self._state.nodes, with_holders=False))
            whole = [one for one in found if one.kind == "no-node"]
            self.shapes[shape] = (found[len(whole) :] if shape.filter else whole) or found
        return self.shapes[shape]

    def _promised(self, app: App) -> Iterator[Obstacle]:
        """Of the asks that wait outside the backlog."""
        outside: list[Request] = [r for r in app.requests.values() if not (r.granted or r.lane)]
        for request in outside:
            if request.node:
                yield preemption.under_way(self._state, request)
            elif request.task_group:
                text = f"task group {request.task_group} waits for its placeholders"
                yield obstacle("placeholders", text)

    def _order(self, app: App) -> Order:
        """Of its competitors. If only quotas stop it, those are the others under them."""
        lines = [lane.line for lane in app.lanes.values() if self._could_run(lane.line.shape)]
        full = None
        if all(line.blocker() and self._fits(line.shape) for line in lines):
            full = frozenset(
                quota
                for line in lines
                for quota in line.limits
                if quota.blocks(line.shape, line.needs_slot)
            )
        if full not in self._orders:
            self._orders[full] = Order(
                line for line in self._hopeful if full is None or not full.isdisjoint(line.limits)
            )
        return self._orders[full]

    @cached_property
    def _hopeful(self) -> list[Line]:
        return [line for line in self._state.backlog.all_lines() if self._could_run(line.shape)]
