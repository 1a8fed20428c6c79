"""Which allocations an ask may evict. Preemption acts on this, and reservations plan with it.

A preemptor must fit within a guarantee of its own, and a victim's queue must keep its whole
guarantee in something that the victim holds. So a victim cannot preempt to regain it, and two
queues cannot evict each other in turn.

A running gang is evicted as one allocation. A guarantee that is too small for the whole gang does
not protect it.
"""

from collections.abc import Collection, Iterable, Iterator
from math import inf
from typing import NamedTuple

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import Request, RunningGang
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState

# Allocations that may be evicted, each with the queues whose guarantees limit that.
Candidates = dict[Request, tuple[Queue, ...]]


class Grounds(NamedTuple):
    """Why an ask may preempt. Asks with equal grounds may evict the same allocations."""

    leaf: Queue
    priority: int
    guarantor: Queue | None  # the queue whose guarantee covers the ask
    by_priority: bool  # it may evict the lower priorities that run in its leaf


def covering_guarantee(leaf: Queue, shape: Shape) -> Queue | None:
    """The lowest queue whose guarantee covers the ask. For each resource, the nearest counts."""
    found = []
    for name, amount in shape.items:
        if queue := next((queue for queue in leaf.chain if name in queue.guaranteed), None):
            if queue.used[name] + amount > queue.guaranteed[name]:
                return None
            found.append(queue)
    return min(found, key=leaf.chain.index, default=None)


# The candidates of each kind of preemption. `now` decides who has had their minimum run time.


def borrowers(
    state: PartitionState, preemptor: Request, guarantor: Queue, now: float
) -> Candidates:
    """What the ask may evict from other leaves, to reach the guarantee of `guarantor`."""
    reachable = within_reach(state, preemptor, guarantor, now)
    return {victim: queues for victim, queues in reachable if is_borrowed(queues, victim)}


def lower_priorities(state: PartitionState, preemptor: Request, now: float) -> Candidates:
    """What the ask may evict from its own leaf, with `raykorn.preemption.priority`."""
    own = evictable(state, preemptor.app.queue, now, below=preemptor.priority)
    return {victim: () for victim in own if eviction_unit(victim).priority < preemptor.priority}


def on_required_node(state: PartitionState, preemptor: Request, node: Node) -> Candidates:
    """An ask that can run on one node only may evict ordinary work there, despite guarantees."""
    here = filter(_is_movable, state.ledger.requests_on(node))
    return {victim: () for victim in here if victim.priority <= preemptor.priority}


def grounds_to_preempt(state: PartitionState, preemptor: Request) -> Grounds | None:
    """It is cheap, since it looks at no allocation. So there may be grounds and yet no victim."""
    leaf, priority = preemptor.app.queue, preemptor.priority
    if not (state.config.preemption and preemptor.may_preempt):
        return None
    if preemptor.pending_gang and not leaf.properties.preempts_gangs:
        return None
    guarantor = covering_guarantee(leaf, preemptor.full_shape)
    by_priority = (
        leaf.properties.preempts_by_priority
        and min(state.ledger.requests_in(leaf), default=inf) < priority
    )
    return Grounds(leaf, priority, guarantor, by_priority) if guarantor or by_priority else None


def future_candidates(state: PartitionState, preemptor: Request, grounds: Grounds) -> Candidates:
    """What a waiting ask may evict once every delay and minimum run time has passed."""
    found: Candidates = {}
    if grounds.guarantor:
        found |= borrowers(state, preemptor, grounds.guarantor, inf)
    if grounds.by_priority:
        found |= lower_priorities(state, preemptor, inf)
    return found


def future_victims(state: PartitionState, preemptor: Request) -> dict[Request, float]:
    """The same allocations, each with the time from which it may be evicted."""
    if (grounds := grounds_to_preempt(state, preemptor)) is None:
        return {}
    delay_ends = preemptor.since + grounds.leaf.properties.preemption_delay
    found = future_candidates(state, preemptor, grounds)
    return {victim: max(_protected_until(victim), delay_ends) for victim in found}


def within_reach(
    state: PartitionState, preemptor: Request, guarantor: Queue, now: float
) -> Iterator[tuple[Request, tuple[Queue, ...]]]:
    """The allocations in other leaves that fences and priorities allow the ask to evict.

    Each comes with the queues whose guarantees protect it. Those are the ones below the lowest
    common parent, because the usage of that parent is the same whoever gets the capacity.
    """
    chain, priority = preemptor.app.queue.chain, preemptor.priority
    for height, own in enumerate(chain[:-1], start=1):
        if own.properties.preemption == "fence":
            break
        priority = own.priority_seen_by_parent(priority)
        state.work += len(chain[height].children)
        for sibling in chain[height].children.values():
            if sibling is own or not any(sibling.used.values()):
                continue
            for leaf, ceiling in _leaves_with_ceilings(sibling, priority):
                queues = leaf.chain[: leaf.chain.index(sibling) + 1]
                # A guarantee that both sides share gives no right to evict from a side that has
                # no guarantee of its own.
                if guarantor in chain[:height] or any(queue.guaranteed for queue in queues):
                    for victim in evictable(state, leaf, now, below=ceiling + 1):
                        if eviction_unit(victim).priority <= ceiling:
                            yield victim, queues


def _leaves_with_ceilings(queue: Queue, ceiling: float) -> Iterator[tuple[Queue, float]]:
    """The leaves under a queue, each with the highest priority that can be evicted there."""
    ceiling -= queue.properties.priority_offset
    if queue.properties.priority_fence:
        if ceiling < 0:
            return
        ceiling = inf  # from outside a fence, all the priorities within it look the same
    if queue.leaf:
        yield queue, ceiling
    for child in queue.children.values():
        yield from _leaves_with_ceilings(child, ceiling)


# Gangs


def eviction_unit(victim: Request) -> Request | RunningGang:
    """The allocation itself, or its gang if that is only evicted whole."""
    if victim.gang_id and (not victim.task_group or victim.app.queue.properties.preempts_gangs):
        return victim.app.running_gangs.get(victim.gang_id, victim)
    return victim


def with_its_gang(victim: Request) -> tuple[Request, ...]:
    unit = eviction_unit(victim)
    return tuple(unit.members) if isinstance(unit, RunningGang) else (victim,)


# Minimum run times


def evictable(
    state: PartitionState, leaf: Queue, now: float, below: float = inf
) -> Iterator[Request]:
    """The leaf's allocations that may be evicted at all, from the lowest priority up to `below`."""
    movable = _movable_in(state, leaf, below)
    if leaf.properties.min_runtime:
        return (victim for victim in movable if _protected_until(victim) <= now)
    return movable


def next_evictable_at(state: PartitionState) -> float | None:
    """When the next allocation will have had its minimum run time."""
    leaves = (leaf for leaf in state.ledger.busy_leaves() if leaf.properties.min_runtime)
    times = (_protected_until(victim) for leaf in leaves for victim in _movable_in(state, leaf))
    return min((time for time in times if time > state.now), default=None)


def _protected_until(victim: Request) -> float:
    return eviction_unit(victim).since + victim.app.queue.properties.min_runtime


def _movable_in(state: PartitionState, leaf: Queue, below: float = inf) -> Iterator[Request]:
    if leaf.properties.preemption != "disabled":
        by_priority = state.ledger.requests_in(leaf)
        for priority in sorted(priority for priority in by_priority if priority < below):
            state.work += len(by_priority[priority])
            yield from filter(_is_movable, by_priority[priority])


def _is_movable(request: Request) -> bool:
    return request.granted and not request.stopping and not request.shape.required_node


# Guarantees


def is_borrowed(queues: Iterable[Queue], victim: Request) -> bool:
    """Whether each queue would keep its whole guarantee in something that the victim holds."""
    held = eviction_unit(victim).shape.resources
    return all(
        any(_can_spare(queue, victim, name) for name in held if name in queue.guaranteed)
        for queue in queues
        if queue.guaranteed
    )


def keeps_guarantees(queues: Iterable[Queue], victim: Request, contested: Collection[str]) -> bool:
    """Whether each queue would keep its guarantee of every resource that the eviction is for."""
    return all(
        _can_spare(queue, victim, name)
        for queue in queues
        for name in eviction_unit(victim).shape.resources
        if name in contested and name in queue.guaranteed
    )


def _can_spare(queue: Queue, victim: Request, name: str) -> bool:
    guaranteed, lost = queue.guaranteed[name], eviction_unit(victim).shape.resources[name]
    # A gang that is larger than the guarantee counts as one member. Otherwise it could never be
    # evicted, and would void the guarantee of every other queue.
    if lost > guaranteed:
        lost = victim.shape.resources.get(name, lost)
    return queue.used[name] - lost >= guaranteed
