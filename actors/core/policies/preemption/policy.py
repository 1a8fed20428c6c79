"""Preemption: for a guarantee, for a higher priority, for a required node, and for a maximum.

Theory of operation
-------------------
An ask that has waited for its queue's `preemption.delay` may become a preemptor.
`policies/eligibility.py` says which allocations it may evict, and `victims.py` and `gang.py`
choose among those. A plan counts only if the ask would then wholly fit, and no victim could be
spared.

An eviction takes time. A victim stays charged, as stopping, until the shim releases it. So that
nobody else takes what it frees, the preemptor is nominated at once, which charges it to its node
and quotas on top of its victims. Each pass grants the nominees that really fit by then.

A review plans for the cluster as it will be, so that the same capacity is not freed twice. It runs
in one trial of the ledger, in which every stopping allocation has been released:

1. Cancel the nominations that do not fit even so, because a node shrank or a maximum fell.
2. Cut down the queues that have been over their maximum for too long (quota preemption).
3. In the order of service, plan for each waiting ask, evict its victims, and nominate it.
"""

from collections.abc import Iterator
from itertools import groupby

from raykorn.actors.core.model.ledger import Trial
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.pending.records import AskGroup, EquivalenceClass
from raykorn.actors.core.policies import eligibility
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.policies.interface import Policies, Policy, Review
from raykorn.actors.core.policies.preemption import explain
from raykorn.actors.core.policies.preemption.nominees import Nominees
from raykorn.actors.core.policies.preemption.planner import Planner, delay_ends_at, may_preempt
from raykorn.actors.core.policies.preemption.quota import QuotaPreemption
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol.messages import Cause
from raykorn.protocol.views import Obstacle

PLANS_PER_REVIEW = 100
MAX_NOMINATIONS = 2000


class Preemption(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        self._nominations = policies.nominations
        self._nominees = Nominees(self.state, self._nominations)
        self._quota_preemption = QuotaPreemption(self.state)

        # These last for one review.
        self._plans_left = 0  # how many more plans it may carry out
        self._lacked_victims = False  # more might be found when a minimum run time ends
        self._again_at: float | None = None  # when there will be more to do

    def on_configured(self) -> None:
        self._quota_preemption.update_deadlines()  # a lowered maximum's delay runs from now

    def before_grants(self) -> None:
        if self._nominations.nodes:
            reservations = self.policies[Backfill].reservations
            self._nominees.grant_those_that_fit(reservations.allow_on if reservations else None)

    def review(self, classes: list[EquivalenceClass]) -> Review:
        state, decided_before = self.state, len(self.state.outbox)
        self._plans_left = min(PLANS_PER_REVIEW, MAX_NOMINATIONS - len(self._nominations.nodes))
        self._lacked_victims, self._again_at = False, None
        with state.ledger.trial() as trial:
            trial.release(state.stopping.values())
            self._nominees.cancel_those_that_cannot_fit()
            self._enforce_maxima(trial)
            self._preempt_in_order(trial, classes)
        # A nomination placed these nodes in the node index by the numbers of the trial.
        for request in state.stopping.values():
            assert request.node
            state.ledger.capacity_freed(request.node)
        if self._lacked_victims:
            self._again_at = earliest(self._again_at, eligibility.next_evictable_at(state))
        return Review(changed=len(state.outbox) > decided_before, again_at=self._again_at)

    def explain_app(self, app: App, now: float) -> Iterator[Obstacle]:
        for group in self.backlog.groups_of(app):
            yield explain.preemption_obstacle(self.state, self._planner_at, group, now)

    def _planner_at(self, now: float) -> Planner:
        return Planner(self.state, self.backlog, self.policies[Backfill].reservations, now)

    def _enforce_maxima(self, trial: Trial) -> None:
        for queue, deadline in self._quota_preemption.update_deadlines().items():
            if self._has_come(deadline):
                victims = self._quota_preemption.victims_in(queue)
                self._evict(trial, victims, by=f"the lowered maximum of {queue.title}")
                self._lacked_victims = True

    def _preempt_in_order(self, trial: Trial, classes: list[EquivalenceClass]) -> None:
        planner = self._planner_at(self.state.now)
        for leaf, in_leaf in groupby(classes, key=lambda ask_class: ask_class.leaf):
            leaf_preempts = _has_grounds_to_preempt(leaf)
            for ask_class in in_leaf:
                if leaf_preempts or ask_class.shape.required_node:
                    self._preempt_for_class(trial, planner, ask_class)

    def _preempt_for_class(
        self, trial: Trial, planner: Planner, ask_class: EquivalenceClass
    ) -> None:
        if planner.why_not(ask_class):
            return
        failed: set[int] = set()  # priorities; an equal ask of another application would fail too
        for group in list(ask_class.groups):
            if group.first().priority in failed:
                continue
            if not self._preempt_for_group(trial, planner, group):
                failed.add(group.first().priority)

    def _preempt_for_group(self, trial: Trial, planner: Planner, group: AskGroup) -> bool:
        """Nominate its asks one by one. Returns False if one that was due could not preempt."""
        while group.priorities:
            preemptor = group.first()
            if not (may_preempt(preemptor) and self._has_come(delay_ends_at(preemptor))):
                break
            if planner.why_not(group.ask_class, preemptor):
                return False
            if self._plans_left <= 0:
                self._again_at = self.state.now
                return False
            if (plan := planner.plan(preemptor)) is None:
                self._lacked_victims = True
                return False
            self._plans_left -= 1
            self._evict(trial, plan.victims, by=preemptor.key)
            self._nominations.nominate(preemptor, plan.nodes)
        return True

    def _evict(self, trial: Trial, victims: list[Request], by: str) -> None:
        for victim in victims:
            self.state.evict(victim, Cause.PREEMPTED, by)
        trial.release(victims)

    def _has_come(self, time: float) -> bool:
        """If it has not, another review is asked for at that time."""
        if time > self.state.now:
            self._again_at = earliest(self._again_at, time)
        return time <= self.state.now


def _has_grounds_to_preempt(leaf: Queue) -> bool:
    return leaf.properties.preempts_by_priority or any(queue.guaranteed for queue in leaf.chain)
