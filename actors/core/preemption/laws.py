"""Who may take room from whom, toward a guarantee."""

from collections.abc import Iterable, Iterator

from raykorn.actors.core.queues import Queue
from raykorn.actors.core.records import Request
from raykorn.actors.core.shapes import Shape


def owed_heights(leaf: Queue, shape: Shape) -> list[int]:
    """How far above the leaf are the parents among whose children it may reclaim."""
    return [h for h in range(1, len(leaf.chain)) if _owed(leaf.chain[:h], shape)]


def candidates(asker: Request) -> dict[Request, tuple[Queue, ...]]:
    """The allocations that the asker may evict, each with the queues that protect it.

    Two queues settle the matter below their lowest common parent. That parent's own guarantee
    does not count, since its usage is the same whoever wins.
    """
    chain, priority = asker.app.queue.chain, asker.priority
    found = {}
    for height, own in enumerate(chain[:-1], start=1):
        if own.policy.preemption == "fence":
            break
        priority = own.policy.priority_offset + (0 if own.policy.priority_fence else priority)
        if not _owed(chain[:height], asker.shape):
            continue
        for sibling in chain[height].children.values():
            if sibling is not own:
                for leaf, ceiling in _reach(sibling, priority):
                    branch = leaf.chain[: len(leaf.chain) - len(chain) + height]
                    for victim in evictable(leaf):
                        if victim.priority <= ceiling and can_spare(branch, victim):
                            found[victim] = branch
    return found


def evictable(leaf: Queue) -> Iterator[Request]:
    if leaf.policy.preemption == "disabled":
        return
    if leaf.guaranteed and all(leaf.used[name] <= n for name, n in leaf.guaranteed.items()):
        return
    for app in leaf.members.values():
        if any(app.used.values()):
            yield from filter(is_movable, app.requests.values())


def is_movable(request: Request) -> bool:
    return request.granted and not request.leaving and not request.shape.required_node


def can_spare(branch: Iterable[Queue], victim: Request) -> bool:
    """Each guarantee is exceeded in something that the victim holds, and none would be broken."""
    for queue in branch:
        if queue.guaranteed:
            surpluses = [
                (queue.used[name] - queue.guaranteed[name], amount)
                for name, amount in victim.shape.items
                if name in queue.guaranteed
            ]
            if not any(surplus > 0 for surplus, _ in surpluses):
                return False
            if any(0 <= surplus < amount for surplus, amount in surpluses):
                return False
    return True


def _owed(branch: tuple[Queue, ...], shape: Shape) -> bool:
    """The ask fits within every guarantee on the branch, and at least one covers it."""
    margins = [
        queue.guaranteed[name] - queue.used[name] - amount
        for queue in branch
        for name, amount in shape.items
        if name in queue.guaranteed
    ]
    return bool(margins) and min(margins) >= 0


def _reach(queue: Queue, ceiling: float) -> Iterator[tuple[Queue, float]]:
    """The leaves under a queue, each with the highest priority that can be evicted there."""
    ceiling -= queue.policy.priority_offset
    if queue.policy.priority_fence:
        if ceiling < 0:
            return
        ceiling = float("inf")  # from outside a fence, all within look alike
    if queue.leaf:
        yield queue, ceiling
    for child in queue.children.values():
        yield from _reach(child, ceiling)
