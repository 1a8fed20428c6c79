"""Who may take room from whom, toward a guarantee.

An asker fits within its guarantee, and a victim's queue stays at or above its own in something that
the victim holds. So a victim is never owed its room back, and two queues cannot evict in turn.
A gang is evicted as one allocation. A guarantee that could not hold all of it does not shelter it.
"""

from collections.abc import Collection, Iterable, Iterator
from math import inf

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import Request, Unit
from raykorn.actors.core.shapes import Shape


def creditor(leaf: Queue, shape: Shape) -> Queue | None:
    """The lowest queue whose guarantee covers the ask. For each resource, the nearest counts."""
    found = []
    for name, amount in shape.items:
        if queue := next((queue for queue in leaf.chain if name in queue.guaranteed), None):
            if queue.used[name] + amount > queue.guaranteed[name]:
                return None
            found.append(queue)
    return min(found, key=leaf.chain.index, default=None)


def candidates(
    leaf: Queue, owed: Queue, priority: int, now: float
) -> dict[Request, tuple[Queue, ...]]:
    """What an ask in `leaf` may evict, each with the queues that protect it.

    Those are the queues below the lowest common parent, whose own usage is the same whoever wins.
    """
    chain = leaf.chain
    found: dict[Request, tuple[Queue, ...]] = {}
    for height, own in enumerate(chain[:-1], start=1):
        if own.policy.preemption == "fence":
            break
        priority = own.policy.priority_offset + (0 if own.policy.priority_fence else priority)
        for sibling in chain[height].children.values():
            for other, ceiling in _reach(sibling, priority) if sibling is not own else ():
                branch = other.chain[: other.chain.index(sibling) + 1]
                # A guarantee that both share gives no claim on one who has none of their own.
                if owed in chain[:height] or any(queue.guaranteed for queue in branch):
                    eligible = (v for v in evictable(other, now) if whole(v).priority <= ceiling)
                    found |= {victim: branch for victim in eligible if is_borrowed(branch, victim)}
    return found


def lower_in(leaf: Queue, priority: int, now: float) -> dict[Request, tuple[Queue, ...]]:
    """With `raykorn.preemption.priority`, what an ask may evict from its own leaf."""
    return {victim: () for victim in evictable(leaf, now) if whole(victim).priority < priority}


def prospects(asker: Request) -> dict[Request, float]:
    """What a waiting ask may come to evict, each with the time from which it may."""
    leaf, policy = asker.app.queue, asker.app.queue.policy
    if not asker.may_preempt or (asker.gang and not policy.whole_gangs):
        return {}
    owed = creditor(leaf, asker.gang.shape if asker.gang else asker.shape)
    found = candidates(leaf, owed, asker.priority, inf) if owed else {}
    found |= lower_in(leaf, asker.priority, inf) if policy.preempts_by_priority else {}
    return {
        victim: max(_safe_until(victim), asker.since + policy.preemption_delay) for victim in found
    }


def whole(victim: Request) -> Request | Unit:
    if victim.unit and (not victim.task_group or victim.app.queue.policy.whole_gangs):
        return victim.app.units.get(victim.unit, victim)
    return victim


def with_its_gang(victim: Request) -> tuple[Request, ...]:
    return tuple(unit.members) if isinstance(unit := whole(victim), Unit) else (victim,)


def evictable(leaf: Queue, now: float) -> Iterator[Request]:
    if leaf.policy.min_runtime:
        return (victim for victim in _movable(leaf) if _safe_until(victim) <= now)
    return _movable(leaf)


def next_evictable(root: Queue, now: float) -> float | None:
    """When the next allocation will have had its minimum run time."""
    guarded = (leaf for leaf in root.leaves() if leaf.policy.min_runtime)
    times = (_safe_until(victim) for leaf in guarded for victim in _movable(leaf))
    return min((time for time in times if time > now), default=None)


def _safe_until(victim: Request) -> float:
    return whole(victim).since + victim.app.queue.policy.min_runtime


def _movable(leaf: Queue) -> Iterator[Request]:
    if leaf.policy.preemption != "disabled":
        for app in leaf.members.values():
            if any(app.used.values()):
                yield from filter(is_movable, app.requests.values())


def is_movable(request: Request) -> bool:
    return request.granted and not request.leaving and not request.shape.required_node


def is_borrowed(branch: Iterable[Queue], victim: Request) -> bool:
    """Each queue that has a guarantee would still have all of it, in something the victim holds."""
    held = whole(victim).shape.resources
    return all(
        any(_can_spare(queue, victim, name) for name in held if name in queue.guaranteed)
        for queue in branch
        if queue.guaranteed
    )


def keeps_guarantees(branch: Iterable[Queue], victim: Request, contested: Collection[str]) -> bool:
    """No queue would be left below its guarantee in what the eviction is for."""
    return all(
        _can_spare(queue, victim, name)
        for queue in branch
        for name in whole(victim).shape.resources
        if name in contested and name in queue.guaranteed
    )


def _can_spare(queue: Queue, victim: Request, name: str) -> bool:
    guaranteed, weight = queue.guaranteed[name], whole(victim).shape.resources[name]
    if weight > guaranteed:  # or one large gang would void every other queue's guarantee
        weight = victim.shape.resources.get(name, weight)
    return queue.used[name] - weight >= guaranteed


def _reach(queue: Queue, ceiling: float) -> Iterator[tuple[Queue, float]]:
    """The leaves under a queue, each with the highest priority that can be evicted there."""
    ceiling -= queue.policy.priority_offset
    if queue.policy.priority_fence:
        if ceiling < 0:
            return
        ceiling = inf  # from outside a fence, all within look alike
    if queue.leaf:
        yield queue, ceiling
    for child in queue.children.values():
        yield from _reach(child, ceiling)
