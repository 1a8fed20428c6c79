"""Who else is waiting, and is served first."""

from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import groupby

from raykorn.actors.core.lines import Lane, Line
from raykorn.actors.core.model.records import App
from raykorn.actors.core.queries.explain.words import PlaceholderSnapshot, counted, obstacle
from raykorn.protocol.views import Obstacle


class Order:
    """The applications in some lines, as policy would serve them at this moment."""

    def __init__(self, in_order: Iterable[Line]) -> None:
        self._lanes: dict[App, Lane] = {}  # each one's first
        for _, lines in groupby(in_order, key=lambda line: line.leaf):
            ranked = (
                zip(map(line.rank_of, line.lanes.entries), line.lanes, strict=True)
                for line in lines
            )
            for _, lane in merge(*ranked):
                self._lanes.setdefault(lane.app, lane)
        self._ahead: dict[App, int] = {}  # counting only its own leaf's
        for _, apps in groupby(self._lanes, key=lambda app: app.queue):
            self._ahead |= {app: place for place, app in enumerate(apps)}

    def ahead(self, app: App) -> str:
        count = self._ahead.get(app, 0)
        return f"{counted(count, 'job', 'is', 'are')} ahead in {app.queue.path}" * bool(count)

    def obstacles(self, app: App) -> Iterator[Obstacle]:
        if app not in self._lanes:
            return
        neighbours = [other for other in self._lanes if other.queue is app.queue]
        place = self._ahead[app]
        if place:
            yield obstacle("ahead", self.ahead(app), self._wants(neighbours[:place]))
        # Their turn depends on who holds what when room comes free, or on what that room fits.
        rivals = [other for other in self._lanes if other.queue is not app.queue]
        if app.queue.order == "fair" or app.own_trail:
            rivals += neighbours[place + 1 :]
        if rivals:
            others = counted(len(rivals), "other job", "waits", "wait")
            text = f"{others} too, and may go first by fair share"
            yield obstacle("rivals", text, self._wants(rivals))

    def _wants(self, apps: list[App]) -> PlaceholderSnapshot:
        return ((app.id, self._lanes[app].line.shape.resources) for app in apps)
