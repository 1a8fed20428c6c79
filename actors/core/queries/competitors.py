"""The other applications that wait for the same capacity, and which of them are served first."""

from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import groupby

from raykorn.actors.core.model.records import App
from raykorn.actors.core.pending.obstacles.builder import Holdings, counted, obstacle
from raykorn.actors.core.pending.records import AskGroup, EquivalenceClass
from raykorn.protocol.views import Obstacle


class Competitors:
    """The applications in some classes, in the order in which they would be served now."""

    def __init__(self, classes_in_order: Iterable[EquivalenceClass]) -> None:
        self._first_groups: dict[App, AskGroup] = {}  # in the order of service
        for _, in_leaf in groupby(classes_in_order, key=lambda ask_class: ask_class.leaf):
            ranked = (
                [(ask_class.rank(entry), entry[-1]) for entry in ask_class.groups.entries]
                for ask_class in in_leaf
            )
            for _, group in merge(*ranked):
                self._first_groups.setdefault(group.owner.app, group)
        self._ahead: dict[App, int] = {}  # how many are before each in its own leaf
        for _, apps in groupby(self._first_groups, key=lambda app: app.queue):
            self._ahead |= {app: place for place, app in enumerate(apps)}

    def jobs_ahead(self, app: App) -> str:
        count = self._ahead.get(app, 0)
        return f"{counted(count, 'job', 'is', 'are')} ahead in {app.queue.path}" if count else ""

    def obstacles(self, app: App) -> Iterator[Obstacle]:
        if app not in self._first_groups:
            return
        in_leaf = [other for other in self._first_groups if other.queue is app.queue]
        place = self._ahead[app]
        if place:
            yield obstacle("ahead", self.jobs_ahead(app), self._wants(in_leaf[:place]))
        # Whether these go first depends on who holds what when capacity becomes free.
        rivals = [other for other in self._first_groups if other.queue is not app.queue]
        if self._first_groups[app].owner.pending_queue.order.shares_fairly:
            rivals += in_leaf[place + 1 :]
        if rivals:
            others = counted(len(rivals), "other job", "waits", "wait")
            text = f"{others} too, and may go first by fair share"
            yield obstacle("rivals", text, self._wants(rivals))

    def _wants(self, apps: list[App]) -> Holdings:
        return ((app.id, self._first_groups[app].ask_class.shape.resources) for app in apps)
