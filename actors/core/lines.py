"""Waiting asks in bundles, so that one look decides for many.

    queue > line > lane > ask

A lane is one application's like asks, in order. A line is a leaf's lanes that share a shape and
their limits, so that whatever blocks one blocks all.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.policies.fair_share import Trail
from raykorn.actors.core.policies.ordering.queues_fair import share_over_time
from raykorn.actors.core.ranking import Entry, Key, Ranking
from raykorn.actors.core.shapes import Shape


class Gate:
    """Where lines wait that have room but would delay a booking, all for the same reason."""

    def __init__(self, is_clear: Callable[[], bool]) -> None:
        self.is_clear = is_clear
        self.parked: dict[Line, None] = {}


Blocker = Quota | Shape | Gate
LineKey = tuple[Shape, tuple[Quota, ...], bool, float, Trail | None]


class Lane:
    __slots__ = ("key", "app", "line", "entry", "priorities", "_requests")

    def __init__(self, key: Hashable, app: App, line: Line) -> None:
        self.key = key
        self.app = app
        self.line = line
        self.entry: Entry | None = None
        self.priorities: list[int] = []  # ascending
        self._requests: dict[int, OrderedDict[str, Request]] = {}

    def __iter__(self) -> Iterator[Request]:
        for priority in reversed(self.priorities):
            yield from self._requests[priority].values()

    def __len__(self) -> int:
        return sum(map(len, self._requests.values()))

    def __bool__(self) -> bool:
        return True  # a request's `lane` is asked whether it is there, never how long

    def first(self) -> Request:
        return next(iter(self._requests[self.priorities[-1]].values()))

    def add(self, request: Request) -> bool:
        """Returns whether it is the only one of its priority."""
        if alone := request.priority not in self._requests:
            self._requests[request.priority] = OrderedDict()
            insort(self.priorities, request.priority)
        self._requests[request.priority][request.key] = request
        return alone

    def remove(self, request: Request) -> bool:
        """Returns whether it was the only one of its priority."""
        peers = self._requests[request.priority]
        del peers[request.key]
        if not peers:
            del self._requests[request.priority]
            del self.priorities[bisect_left(self.priorities, request.priority)]
        return not peers


class Line:
    __slots__ = (
        "leaf", "key", "shape", "limits", "needs_slot", "limit", "user", "lanes", "entry",
        "obstacle", "waited_for", "explained",
    )  # fmt: skip

    def __init__(self, leaf: Queue, key: LineKey) -> None:
        self.leaf = leaf
        self.key = key
        self.shape, self.limits, self.needs_slot, self.limit, self.user = key
        self.lanes: Ranking[Lane] = Ranking()
        self.entry: Entry | None = None
        self.obstacle: Blocker | None = None
        self.waited_for = ""  # the last obstacle: its title at once, and a sentence in time
        self.explained: Blocker | None = None  # the obstacle that the sentence is about

    def first(self) -> Request:
        lane: Lane = self.lanes.entries[0][-1]
        return lane.first()

    def blocker(self) -> Quota | None:
        for quota in self.limits:
            if quota.blocks(self.shape, self.needs_slot):
                return quota
        return None

    def rank(self) -> Key:
        entry = self.lanes.entries[0]
        return self.rank_of(entry) if self.user else entry[:-1]

    def rank_of(self, lane: Entry) -> Key:
        """A user's use counts after priority and age. It is here, so a grant moves few entries."""
        urgency, young, *rest, _ = lane
        share = share_over_time(self.user, self.leaf.fair_share) if self.user and young else 0.0
        return (urgency, young, share, *rest)
