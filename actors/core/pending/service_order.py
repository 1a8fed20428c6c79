"""Keeps queues, associations and classes in the order of service, as one tree.

Only what has something waiting is in the tree. A change marks the keys that it outdates, and
`refresh` computes them, so that many changes between two grants cost one update.
"""

from bisect import bisect_right, insort
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from heapq import heappop, heappush

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.records import (
    Association,
    EquivalenceClass,
    Order,
    PendingApp,
    PendingQueue,
    Scope,
)
from raykorn.protocol.resources import Resources

ScopeTest = Callable[[Scope], bool]


class ServiceOrder:
    """A dict whose values are None is an ordered set, which keeps decisions repeatable."""

    def __init__(
        self, state: PartitionState, rank_hooks: Sequence[Callable[[Queue, Order], Order]]
    ) -> None:
        self._state = state
        self._rank_hooks = rank_hooks
        # A queue gets its entry with its first application, and keeps it as long as it exists.
        self.by_queue: dict[Queue, PendingQueue] = {}
        self.by_policy_key: dict[Hashable, dict[Association, None]] = {}
        self._with_quotas: dict[PendingQueue, None] = {}  # entitled to other than the whole cluster
        # What needs a new key.
        self.stale_queues: dict[PendingQueue, None] = {}
        self.stale_associations: dict[Association, None] = {}
        self.root = self.open(state.tree.root)

    # Queues and associations come and go

    def open(self, queue: Queue) -> PendingQueue:
        if queue not in self.by_queue:
            order = Order(find_node=self._state.nodes.find)
            for rank in self._rank_hooks:
                order = rank(queue, order)
            parent = self.open(queue.parent) if queue.parent else None
            pending = self.by_queue[queue] = PendingQueue(queue, parent, order)
            pending.entitlement = self._state.nodes.capacity
            if any(above.max or above.guaranteed for above in queue.chain):
                pending.entitlement = entitlement(queue, pending.entitlement)
                self._with_quotas[pending] = None
        return self.by_queue[queue]

    def forget_if_removed(self, leaf: Queue) -> None:
        for queue in leaf.chain:
            if self._state.tree.by_path.get(queue.path) is queue:
                return
            if pending := self.by_queue.pop(queue, None):
                self._with_quotas.pop(pending, None)

    def association_of(self, owner: PendingApp) -> Association:
        associations, key = owner.pending_queue.associations, (owner.app.limits, owner.policy_keys)
        if (association := associations.get(key)) is None:
            association = associations[key] = Association(owner)
            for policy_key in owner.policy_keys:
                self.by_policy_key.setdefault(policy_key, {})[association] = None
        return association

    def put(self, ask_class: EquivalenceClass, key: Key) -> None:
        """Add a class, with each branch above it that was empty, or move it."""
        association = ask_class.association
        association.put(ask_class, key)
        leaf = association.pending_queue
        if association.above:
            if len(leaf.members) > 1:
                self.stale_associations[association] = None
            return
        if len(leaf.members) == 1:
            self.stale_associations[leaf.first()] = None
        leaf.put(association, association.rank(key))
        for queue in leaf.chain:
            if queue.above or not (parent := queue.parent):
                return
            if len(parent.members) == 1:
                self.stale_queues[parent.first()] = None
            parent.put(queue, queue.order.rank_queue(queue))

    def remove(self, ask_class: EquivalenceClass) -> None:
        """Take out a class, with each branch that it leaves empty."""
        association, leaf = ask_class.association, ask_class.pending_queue
        association.remove(ask_class)
        if association.members:
            self.stale_associations[association] = None
            return
        del leaf.associations[association.limits, association.policy_keys]
        for policy_key in association.policy_keys:
            del self.by_policy_key[policy_key][association]
            if not self.by_policy_key[policy_key]:
                del self.by_policy_key[policy_key]
        leaf.remove(association)
        for queue in leaf.chain:
            if queue.members or not queue.parent:
                return
            queue.parent.remove(queue)

    # Keys

    def refresh(self) -> None:
        """A member that waits alone in its branch needs no new key until a sibling joins it."""
        if self.stale_associations:
            for association in self.stale_associations:
                leaf = association.pending_queue
                if association.above and len(leaf.members) > 1:
                    leaf.put(association, association.rank(association.first().key))
            self.stale_associations.clear()
        for queue in self.stale_queues:
            if (parent := queue.parent) and len(parent.members) > 1 and queue.above:
                parent.put(queue, queue.order.rank_queue(queue))
        self.stale_queues.clear()

    def update_priority(self, leaf: PendingQueue, old: int | None, new: int | None) -> None:
        """An application's highest priority has changed. Each queue shows its highest member's."""
        for pending in leaf.chain:
            highest = replace_priority(pending.priorities, old, new)
            old = pending.priority
            new = None if highest is None else pending.queue.priority_seen_by_parent(highest)
            if old == new:
                return
            pending.priority = new

    def capacity_changed(self) -> None:
        """A queue that uses nothing has a share of zero, whatever the capacity."""
        for pending in self._with_quotas:
            pending.entitlement = entitlement(pending.queue, self._state.nodes.capacity)
        for leaf in self._state.ledger.busy_leaves():
            self.stale_queues |= self.by_queue[leaf].below_root

    # Reading the order, after a `refresh`

    def sorted_leaves(self, leaves: Iterable[Queue]) -> list[PendingQueue]:
        waiting = (pending for leaf in leaves if (pending := self.by_queue[leaf]).members)
        return sorted(waiting, key=lambda leaf: [queue.key for queue in reversed(leaf.chain)])


def classes_in(pending: PendingQueue, skip: ScopeTest | None = None) -> Iterator[EquivalenceClass]:
    """The classes in and below a queue, in order. Each costs nothing until it is taken."""
    members = (member for member in pending if not (skip and skip(member)))
    if pending.queue.leaf:
        yield from _merged(members)
    else:
        for child in members:
            yield from classes_in(child, skip)


def _merged(associations: Iterator[Association]) -> Iterator[EquivalenceClass]:
    """An association is opened only when its first class is the next."""
    opened: list[tuple[Key, int, EquivalenceClass, Iterator[EquivalenceClass]]] = []  # a heap
    unopened = next(associations, None)
    while unopened or opened:
        if unopened and not (opened and opened[0][0] < unopened.key):
            rest, unopened = iter(unopened), next(associations, None)
        else:
            *_, ask_class, rest = heappop(opened)
            if ask_class.above:
                yield ask_class
        if following := next(rest, None):
            heappush(opened, (following.rank(), id(rest), following, rest))


def entitlement(queue: Queue, cluster: Resources) -> Resources:
    """For each resource the queue's guarantee, else the nearest maximum, else the whole cluster."""
    amounts = dict(cluster)
    for above in reversed(queue.chain):
        amounts |= above.max
    return amounts | queue.guaranteed


def replace_priority(ascending: list[int], old: int | None, new: int | None) -> int | None:
    """Take one priority out of the list and put one in. Returns the highest that it then has."""
    if old is not None:
        del ascending[bisect_right(ascending, old) - 1]
    if new is not None:
        insort(ascending, new)
    return ascending[-1] if ascending else None
