"""Quota preemption: after its delay, a queue that is over its maximum is cut down to it."""

from collections import Counter

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.preemption.laws import evictable, keeps_guarantees
from raykorn.actors.core.policies.preemption.plan import choose_victims, reluctance, size
from raykorn.actors.core.ranking import Key
from raykorn.actors.core.state import State
from raykorn.protocol.resources import exceeding


class QuotaCuts:
    def __init__(self, state: State) -> None:
        self._state = state
        self._over_since: dict[Queue, float] = {}

    def due(self) -> dict[Queue, float]:
        """When each queue that is over its maximum is to be cut, parents first."""
        state = self._state
        watched = state.tree.by_path.values() if state.config.quota_preemption else ()
        self._over_since = {
            queue: self._over_since.get(queue, state.now)
            for queue in watched
            if queue.policy.quota_delay and not queue.dynamic and exceeding(queue.used, queue.max)
        }
        return {q: since + q.policy.quota_delay for q, since in self._over_since.items()}


def victims(queue: Queue, now: float) -> list[Request]:
    candidates = {}
    ranks: dict[Request, Key] = {}
    for leaf in queue.leaves():
        own = sorted(evictable(leaf, now), key=reluctance)
        peers = Counter(reluctance(victim)[:2] for victim in own)
        taken: Counter[Key] = Counter()
        for victim in own:
            # Leaves take turns, in proportion to what each holds.
            grade = reluctance(victim)[:2]
            taken[grade] += 1
            ranks[victim] = (*grade, taken[grade] / peers[grade])
            candidates[victim] = leaf.chain[: leaf.chain.index(queue) + 1]

    def excess() -> list[str]:
        return exceeding(queue.used, queue.max)

    def may_take(victim: Request) -> bool:
        helps = any(size(victim, name) for name in excess())
        return helps and keeps_guarantees(candidates[victim], victim, excess())

    return choose_victims(sorted(ranks, key=ranks.__getitem__), may_take, lambda: not excess())[0]
