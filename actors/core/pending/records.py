"""What the backlog knows about waiting asks. `backlog.py` explains how the pieces are used.

PendingQueue > Association > EquivalenceClass > AskGroup > Request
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
from raykorn.actors.core.model.shapes import Amounts, Shape
from raykorn.actors.core.pending.tree import Branch, Part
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
    # Turns the key of an ask group into one that compares across the leaf's associations. It must
    # keep the order within each. With None the keys are the same.
    rank_in_leaf: Callable[[Association, Key], Key] | None = None
    # A key for an ask of this leaf and priority that compares across the partition, for a `Screen`.
    precedence: Callable[[Queue, int], Key] | None = None
    # Whether an application is ranked again when its usage changes.
    follows_usage: bool = False
    # Whether an application is ranked again whenever one of its asks comes or goes.
    follows_asks: bool = False
    # Whether fair sharing within this leaf can move a later application ahead of an earlier one.
    shares_fairly: bool = False


class AskGroup:
    """One application's waiting asks that differ only in priority and age."""

    __slots__ = ("key", "owner", "ask_class", "priorities", "exemptions", "_by_priority")

    def __init__(self, key: Hashable, owner: PendingApp, ask_class: EquivalenceClass) -> None:
        self.key = key  # in its owner's `groups`
        self.owner = owner
        self.ask_class = ask_class
        self.priorities: list[int] = []  # those that its asks have, ascending
        self.exemptions = 0  # how many a policy has given to its asks; see `Backlog.exempt`
        self._by_priority: dict[int, OrderedDict[Request, None]] = {}  # oldest first

    def __iter__(self) -> Iterator[Request]:
        for priority in reversed(self.priorities):
            yield from self._by_priority[priority]

    def count(self) -> int:
        return sum(map(len, self._by_priority.values()))

    def first(self) -> Request:
        """The oldest ask of the highest priority."""
        return next(iter(self._by_priority[self.priorities[-1]]))

    def add(self, request: Request) -> bool:
        """Returns whether it is the only ask of its priority."""
        is_only = request.priority not in self._by_priority
        if is_only:
            self._by_priority[request.priority] = OrderedDict()
            insort(self.priorities, request.priority)
        self._by_priority[request.priority][request] = None
        return is_only

    def move_to_front(self, request: Request) -> None:
        self._by_priority[request.priority].move_to_end(request, last=False)

    def remove(self, request: Request) -> bool:
        """Returns whether it was the only ask of its priority."""
        peers = self._by_priority[request.priority]
        del peers[request]
        if not peers:
            del self._by_priority[request.priority]
            del self.priorities[bisect_left(self.priorities, request.priority)]
        return not peers


ClassKey = tuple[Shape, bool, float, float]


class EquivalenceClass(Part):
    """The ask groups of one association that are so alike that whatever blocks one blocks all."""

    __slots__ = (
        "association", "pending_queue", "leaf", "limits", "shape", "amounts", "starts_app",
        "planned_runtime", "max_runtime", "groups", "first_entry", "priority", "exemptions",
        "created_in", "blocker", "waited_for", "is_explained", "_bounds",
    )  # fmt: skip

    def __init__(self, association: Association, key: ClassKey, created_in: int) -> None:
        super().__init__()
        self.association = association
        self.pending_queue = association.pending_queue
        self.leaf = self.pending_queue.queue

        # What its asks have in common.
        self.limits = association.limits
        self.shape = key[0]  # of one ask, or of a whole gang
        self.amounts: Amounts = self.shape.items
        self.starts_app = key[1]  # a grant would count one more against a `maxapplications`
        self.planned_runtime = key[2]  # the time limit, or less if a policy predicts that
        self.max_runtime = key[3]
        # The most that each quota may have in use for one more ask to fit. Every grant checks them.
        self._bounds = [
            (quota.used, name, quota.max[name] - amount)
            for quota in self.limits
            for name, amount in self.amounts
            if name in quota.max
        ]

        self.groups: Ranking[AskGroup] = Ranking()  # in the order of service; empty once it ends
        self.first_entry: Entry = ()  # the one in `groups` that it was last ranked by
        self.priority: int | None = None  # of its first ask
        self.exemptions = 0  # the sum over its groups
        self.created_in = created_in  # a round of searches
        # What its next grant will say that it waited for: a few words, until a review writes a
        # whole sentence.
        self.waited_for = ""
        self.is_explained = False  # a review has written that sentence
        self.blocker: object = None  # the quota, shape or reservation that those words are about

    @property
    def class_key(self) -> ClassKey:
        return (self.shape, self.starts_app, self.planned_runtime, self.max_runtime)

    def first(self) -> Request:
        group: AskGroup = self.groups.entries[0][-1]
        return group.first()

    def blocking_quota(self) -> Quota | None:
        for used, name, most in self._bounds:
            if used[name] > most:
                break
        else:
            if not self.starts_app:
                return None
        return next(iter(self.blocking_quotas()), None)

    def blocking_quotas(self) -> list[Quota]:
        return [quota for quota in self.limits if quota.blocks(self.shape, self.starts_app)]

    def rank(self, group_entry: Entry | None = None) -> Key:
        """Its key in its leaf, which comes from its first group, or from the group given."""
        return self.association.rank(group_entry[:-1] if group_entry else self.key)


class Scope(Branch[Any]):
    """A branch of the backlog whose asks all count against some quotas."""

    __slots__ = ("limits", "own_limits", "waited_for")

    def __init__(self, limits: tuple[Quota, ...], own_limits: tuple[Quota, ...]) -> None:
        super().__init__()
        self.limits = limits  # those that bound every ask in it
        self.own_limits = own_limits  # those of them that do not bound all of the branch above
        self.waited_for = ""  # the title of the quota that it was last parked on


class Association(Scope):
    """The classes of one leaf that have the same limits and the same fair share, as in Slurm.

    Usage moves an association as a whole, and never changes the order within it.
    """

    __slots__ = ("pending_queue", "policy_keys", "classes")

    def __init__(self, owner: PendingApp) -> None:
        leaf, limits = owner.pending_queue, owner.app.limits
        super().__init__(limits, tuple(quota for quota in limits if quota not in leaf.limits))
        self.pending_queue = leaf
        self.policy_keys = owner.policy_keys  # its applications' answers from `Policy.class_key`
        self.classes: dict[ClassKey, EquivalenceClass] = {}

    def rank(self, key: Key) -> Key:
        """The key in the leaf of one of its classes."""
        rank_in_leaf = self.pending_queue.order.rank_in_leaf
        return rank_in_leaf(self, key) if rank_in_leaf else key


class PendingApp:
    """An application's part of the backlog."""

    __slots__ = ("app", "pending_queue", "policy_keys", "groups", "priorities", "priority", "rank")

    def __init__(
        self, app: App, pending_queue: PendingQueue, policy_keys: tuple[Hashable, ...]
    ) -> None:
        self.app: App = app
        self.pending_queue = pending_queue  # its leaf's
        self.policy_keys = policy_keys  # it shares classes only with those that have the same
        self.groups: dict[Hashable, AskGroup] = {}
        self.priorities: list[int] = []  # those of each of its groups, ascending
        self.priority: int | None = None  # the highest of those; None when nothing waits
        self.rank: Key = ()  # the key of each of its groups begins with this


class PendingQueue(Scope):
    """A queue's part of the backlog. Its members are a leaf's associations, or child queues."""

    __slots__ = (
        "queue", "parent", "chain", "below_root", "order", "associations", "priorities",
        "priority", "pending_size", "entitlement",
    )  # fmt: skip

    def __init__(self, queue: Queue, parent: PendingQueue | None, order: Order) -> None:
        own = (queue,) if queue.max or queue.max_apps else ()
        super().__init__(own + parent.limits if parent else own, own)
        self.queue: Queue = queue
        self.parent = parent
        self.chain: tuple[PendingQueue, ...] = (self, *parent.chain) if parent else (self,)
        self.below_root = dict.fromkeys(self.chain[:-1])  # all that its usage gives a new key
        self.order = order
        self.associations: dict[Hashable, Association] = {}  # by their limits and policy keys
        self.priorities: list[int] = []  # those that its applications or children show, ascending
        # The highest of those, after its offset and fence. None when nothing waits in it.
        self.priority: int | None = None
        self.pending_size = 0  # the sum of `total_size` over all that waits in it
        self.entitlement: Resources = {}  # its usage is measured as a share of this
