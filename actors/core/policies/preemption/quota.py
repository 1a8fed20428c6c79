"""Quota preemption: after its delay, a queue that is over its maximum is cut down to it."""

from collections import Counter

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.policies.eligibility import Candidates, evictable, keeps_guarantees
from raykorn.actors.core.policies.preemption.disruption import DisruptionBudgets
from raykorn.actors.core.policies.preemption.victims import (
    amount_held,
    choose_victims,
    eviction_order,
    tier,
)
from raykorn.protocol.resources import exceeding


class QuotaPreemption:
    def __init__(self, state: PartitionState) -> None:
        self._state = state
        self._over_since: dict[Queue, float] = {}  # when each was first seen over its maximum

    def update_deadlines(self) -> dict[Queue, float]:
        """Note which queues are over their maximum. Returns when to cut each, parents first."""
        state = self._state
        queues = state.tree.by_path.values() if state.config.quota_preemption else ()
        watched = (q for q in queues if q.properties.quota_preemption_delay and not q.dynamic)
        self._over_since = {
            queue: self._over_since.get(queue, state.now)
            for queue in watched
            if exceeding(queue.used, queue.max)
        }
        return {
            queue: since + queue.properties.quota_preemption_delay
            for queue, since in self._over_since.items()
        }

    def victims_in(self, queue: Queue) -> list[Request]:
        """As many as bring the queue down to its maximum, or as near as guarantees allow."""
        candidates: Candidates = {}
        keys: dict[Request, Key] = {}
        for leaf in queue.leaves():
            own = sorted(evictable(self._state, leaf, self._state.now), key=eviction_order)
            in_tier = Counter(map(tier, own))
            seen: Counter[Key] = Counter()
            for victim in own:
                # Within a tier the leaves take turns, in proportion to how many each has.
                own_tier = tier(victim)
                seen[own_tier] += 1
                keys[victim] = (*own_tier, seen[own_tier] / in_tier[own_tier])
                candidates[victim] = leaf.chain[: leaf.chain.index(queue) + 1]

        def may_evict(victim: Request) -> bool:
            over = exceeding(queue.used, queue.max)
            helps = any(amount_held(victim, name) for name in over)
            return helps and keeps_guarantees(candidates[victim], victim, over)

        def is_enough() -> bool:
            return not exceeding(queue.used, queue.max)

        order = sorted(keys, key=keys.__getitem__)
        ledger, budgets = self._state.ledger, DisruptionBudgets(self._state)
        victims, _ = choose_victims(ledger, budgets, lambda: order, may_evict, is_enough)
        return victims
