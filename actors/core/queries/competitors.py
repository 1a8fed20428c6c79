"""The other applications that wait for the same capacity, and which of them are served first."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import groupby

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import App
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.pending.obstacles.builder import Holdings, counted, obstacle
from raykorn.actors.core.pending.obstacles.never_fits import could_ever_fit
from raykorn.actors.core.pending.obstacles.nodes import fits_now
from raykorn.actors.core.pending.records import AskGroup
from raykorn.protocol.views import Obstacle

MAX_NODE_CHECKS = 100_000  # after so many in vain, any other shape is taken to be able to fit


class Competitors:
    """The applications of some ask groups, in the order in which they would be served."""

    def __init__(self, groups_in_order: Iterable[AskGroup]) -> None:
        self._first_groups: dict[App, AskGroup] = {}  # in the order of service
        for group in groups_in_order:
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


class WaitingOrder:
    """The backlog's order when it is first needed. It may be used after the backlog has changed."""

    def __init__(self, partition: Partition) -> None:
        self._state = partition.state
        self._backlog = partition.backlog
        # By the set of full quotas that they compete for; under None, those that compete for nodes.
        self._competitors: dict[frozenset[Quota] | None, Competitors] = {}
        self._fits_now = cache(partial(fits_now, self._state))
        self._could_ever_fit = cache(self._check_could_ever_fit)
        self._node_checks = 0

    def competitors_of(self, app: App) -> Competitors:
        """Everyone who waits. If only quotas stop the application, only those under them."""
        own = [group.ask_class for group in self._backlog.groups_of(app)]
        own = [ask_class for ask_class in own if self._could_ever_fit(ask_class.shape)]
        full = None
        if all(self._backlog.is_blocked(one) and self._fits_now(one.shape) for one in own):
            full = frozenset(quota for ask_class in own for quota in ask_class.blocking_quotas())
        if full not in self._competitors:
            groups = self._groups
            if full is not None:
                places = {place for quota in full for place in self._places_under[quota]}
                groups = [groups[place] for place in sorted(places)]
            self._competitors[full] = Competitors(groups)
        return self._competitors[full]

    def _check_could_ever_fit(self, shape: Shape) -> bool:
        if self._node_checks >= MAX_NODE_CHECKS:
            return True
        if not (could := could_ever_fit(self._state, shape)) or shape.has_node_constraints:
            self._node_checks += len(self._state.nodes.by_name)
        return could

    @cached_property
    def _places_under(self) -> dict[Quota, list[int]]:
        """Where each quota's groups are in the order."""
        places: dict[Quota, list[int]] = defaultdict(list)
        for place, group in enumerate(self._groups):
            for quota in group.ask_class.limits:
                places[quota].append(place)
        return places

    @cached_property
    def _groups(self) -> list[AskGroup]:
        """Those that the present nodes could hold, in the order of service."""
        classes = (one for one in self._backlog.all_classes() if self._could_ever_fit(one.shape))
        groups: list[AskGroup] = []
        for _, in_leaf in groupby(classes, key=lambda ask_class: ask_class.leaf):
            ranked = [
                (one.rank(entry), entry[-1]) for one in in_leaf for entry in one.groups.entries
            ]
            groups += (group for _, group in sorted(ranked))
        return groups
