"""The backlog's order of queues: keeps each parent's children in the order of service."""

from collections.abc import Callable, Iterator, Sequence

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.records import EquivalenceClass, Order, PendingQueue
from raykorn.protocol.resources import Resources


class QueueOrder:
    def __init__(
        self, state: PartitionState, rank_hooks: Sequence[Callable[[Queue, Order], Order]]
    ) -> None:
        self._state = state
        self._rank_hooks = rank_hooks
        # A queue gets its entry with its first application, and keeps it as long as it exists.
        self.by_queue: dict[Queue, PendingQueue] = {}
        self.root = self.open(state.tree.root)
        # Two ordered sets of leaves.
        self.stale: dict[PendingQueue, None] = {}  # they and those above need ranking again
        self.halted: dict[PendingQueue, None] = {}  # left out of the order, with all their classes

    def open(self, queue: Queue) -> PendingQueue:
        if queue not in self.by_queue:
            order = Order(find_node=self._state.nodes.find)
            for rank in self._rank_hooks:
                order = rank(queue, order)
            parent = self.open(queue.parent) if queue.parent else None
            self.by_queue[queue] = PendingQueue(queue, parent, order)
        return self.by_queue[queue]

    def forget_if_removed(self, leaf: Queue) -> None:
        for queue in leaf.chain:
            if self._state.tree.by_path.get(queue.path) is not queue:
                self.by_queue.pop(queue, None)

    def all_classes(self, pending: PendingQueue) -> Iterator[EquivalenceClass]:
        """Every class in and below a queue in the order of service, parked or not."""
        yield from sorted(pending.classes.values(), key=EquivalenceClass.rank)
        children = filter(None, map(self.by_queue.get, pending.queue.children.values()))
        waiting = [child for child in children if child.priority is not None]
        for child in sorted(waiting, key=lambda child: child.order.rank_queue(child)):
            yield from self.all_classes(child)

    def refresh(self) -> None:
        """Move each stale leaf, and each queue above it, to its place among its siblings."""
        for queue in self.stale:
            while parent := queue.parent:
                siblings = parent.ready
                if not queue.ready.entries or queue in self.halted:
                    siblings.discard(queue)
                # A queue that waits alone needs no new key until a sibling joins it.
                elif len(siblings.entries) > 1 or queue not in siblings.entry_of:
                    if len(siblings.entries) == 1:
                        alone: PendingQueue = siblings.first()
                        siblings.put(alone, alone.order.rank_queue(alone))
                    siblings.put(queue, queue.order.rank_queue(queue))
                queue = parent
        self.stale.clear()

    def update_priority(self, leaf: PendingQueue, old: int | None, new: int | None) -> None:
        """An application's highest priority has changed. Each queue shows its highest member's."""
        for pending in leaf.chain:
            tally(pending.priority_counts, old, -1)
            tally(pending.priority_counts, new, +1)
            old, new = pending.priority, max(pending.priority_counts, default=None)
            if new is not None:
                new = pending.queue.priority_seen_by_parent(new)
            if old == new:
                return
            pending.priority = new


def entitlement(queue: Queue, cluster: Resources) -> Resources:
    """For each resource the queue's guarantee, else the nearest maximum, else the whole cluster."""
    amounts = dict(cluster)
    for above in reversed(queue.chain):
        amounts |= above.max
    return amounts | queue.guaranteed


def tally(counts: dict[int, int], priority: int | None, change: int) -> None:
    if priority is not None:
        counts[priority] = counts.get(priority, 0) + change
        if not counts[priority]:
            del counts[priority]
