"""What the backlog knows about waiting asks. `backlog.py` explains how the pieces are used.

PendingQueue > EquivalenceClass > AskGroup > Request
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from raykorn.actors.core.model.node_index import FindNode
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.ranking import Entry, Key, Ranking
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.protocol.resources import Resources


def _oldest_queue_first(pending: PendingQueue) -> Key:
    return (pending.queue.serial,)


def _oldest_app_first(pending: PendingApp) -> Key:
    return (pending.app.serial,)


class Order(NamedTuple):
    """How one queue is served. The policies fill it in, and the smallest key goes first."""

    # Chooses the node for an ask of this leaf.
    find_node: FindNode
    # The key of this queue among its siblings.
    rank_queue: Callable[[PendingQueue], Key] = _oldest_queue_first
    # The key of an application in this leaf.
    rank_app: Callable[[PendingApp], Key] = _oldest_app_first
    # Turns the key of an ask group into that of its class. With None they are the same.
    rank_class: Callable[[EquivalenceClass, Key], Key] | None = None
    # Whether an application is ranked again when its usage changes.
    follows_usage: bool = False
    # Whether an application is ranked again whenever one of its asks comes or goes.
    follows_asks: bool = False
    # Whether fair sharing within this leaf can move a later application ahead of an earlier one.
    shares_fairly: bool = False


class Waitlist:
    """Classes that fit, but that a policy holds back for one reason, as backfill does."""

    def __init__(self, is_clear: Callable[[], bool]) -> None:
        self.is_clear = is_clear  # whether the reason has gone


class PolicyBlock:
    """Classes that a policy's `blocks` has stopped are parked on the one object of this type."""


Blocker = Quota | Shape | Waitlist | PolicyBlock  # a Shape blocks when no node accepts it


class AskGroup:
    """One application's waiting asks that differ only in priority and age."""

    __slots__ = ("key", "owner", "ask_class", "priorities", "_by_priority")

    def __init__(self, key: Hashable, owner: PendingApp, ask_class: EquivalenceClass) -> None:
        self.key = key  # in its owner's `groups`
        self.owner = owner
        self.ask_class = ask_class
        self.priorities: list[int] = []  # those that its asks have, ascending
        self._by_priority: dict[int, OrderedDict[str, Request]] = {}  # by key, oldest first

    def __iter__(self) -> Iterator[Request]:
        for priority in reversed(self.priorities):
            yield from self._by_priority[priority].values()

    def count(self) -> int:
        return sum(map(len, self._by_priority.values()))

    def first(self) -> Request:
        """The oldest ask of the highest priority."""
        return next(iter(self._by_priority[self.priorities[-1]].values()))

    def add(self, request: Request) -> bool:
        """Returns whether it is the only ask of its priority."""
        is_only = request.priority not in self._by_priority
        if is_only:
            self._by_priority[request.priority] = OrderedDict()
            insort(self.priorities, request.priority)
        self._by_priority[request.priority][request.key] = request
        return is_only

    def move_to_front(self, request: Request) -> None:
        self._by_priority[request.priority].move_to_end(request.key, last=False)

    def remove(self, request: Request) -> bool:
        """Returns whether it was the only ask of its priority."""
        peers = self._by_priority[request.priority]
        del peers[request.key]
        if not peers:
            del self._by_priority[request.priority]
            del self.priorities[bisect_left(self.priorities, request.priority)]
        return not peers


ClassKey = tuple[Shape, tuple[Quota, ...], bool, float, tuple[Hashable, ...]]


class EquivalenceClass:
    """The ask groups of one leaf that are so alike that whatever blocks one blocks all."""

    __slots__ = (
        "key", "pending_queue", "leaf", "shape", "limits", "starts_app", "max_runtime",
        "policy_keys", "groups", "parked_on", "waited_for", "explained",
    )  # fmt: skip

    def __init__(self, pending_queue: PendingQueue, key: ClassKey) -> None:
        self.key = key  # in its queue's `classes`
        self.pending_queue = pending_queue
        self.leaf = pending_queue.queue

        # What its asks have in common.
        self.shape = key[0]  # of one ask, or of a whole gang
        self.limits = key[1]  # the quotas that bound their applications
        self.starts_app = key[2]  # a grant would count one more against a `maxapplications`
        self.max_runtime = key[3]
        self.policy_keys = key[4]  # their applications' answers from `Policy.class_key`

        self.groups: Ranking[AskGroup] = Ranking()  # in the order of service; never empty
        self.parked_on: Blocker | None = None  # None while it is in its queue's `ready`
        # What its next grant will say that it waited for: a few words, until a review writes a
        # whole sentence.
        self.waited_for = ""
        self.explained: Blocker | None = None  # the blocker that such a sentence is about

    def first(self) -> Request:
        group: AskGroup = self.groups.entries[0][-1]
        return group.first()

    def blocking_quota(self) -> Quota | None:
        for quota in self.limits:
            if quota.blocks(self.shape, self.starts_app):
                return quota
        return None

    def blocking_quotas(self) -> list[Quota]:
        return [quota for quota in self.limits if quota.blocks(self.shape, self.starts_app)]

    def rank(self, group_entry: Entry | None = None) -> Key:
        """Its key in its leaf, which comes from its first group, or from the group given."""
        key = (group_entry or self.groups.entries[0])[:-1]
        rank_class = self.pending_queue.order.rank_class
        return rank_class(self, key) if rank_class else key


class PendingApp:
    """An application's part of the backlog."""

    __slots__ = (
        "app", "pending_queue", "policy_keys", "groups", "priority_counts", "priority", "rank",
    )  # fmt: skip

    def __init__(
        self, app: App, pending_queue: PendingQueue, policy_keys: tuple[Hashable, ...]
    ) -> None:
        self.app: App = app
        self.pending_queue = pending_queue  # its leaf's
        self.policy_keys = policy_keys  # it shares classes only with those that have the same
        self.groups: dict[Hashable, AskGroup] = {}
        self.priority_counts: dict[int, int] = {}  # how many groups have an ask of each priority
        self.priority: int | None = None  # the highest of those; None when nothing waits
        self.rank: Key = ()  # the key of each of its groups begins with this


class PendingQueue:
    """A queue's part of the backlog."""

    __slots__ = (
        "queue", "parent", "chain", "order", "classes", "ready", "priority_counts", "priority",
        "pending_size", "entitlement",
    )  # fmt: skip

    def __init__(self, queue: Queue, parent: PendingQueue | None, order: Order) -> None:
        self.queue: Queue = queue
        self.parent = parent
        self.chain: tuple[PendingQueue, ...] = (self, *parent.chain) if parent else (self,)
        self.order = order
        self.classes: dict[ClassKey, EquivalenceClass] = {}  # a leaf's, parked or not
        # A leaf's classes that are not parked, or a parent's children that have such a class.
        self.ready: Ranking[Any] = Ranking()
        # How many of its applications, or of its children, show each priority.
        self.priority_counts: dict[int, int] = {}
        # The highest of those, after its offset and fence. None when nothing waits in it.
        self.priority: int | None = None
        self.pending_size = 0  # the sum of `total_size` over all that waits in it
        self.entitlement: Resources = {}  # its usage is measured as a share of this
