"""Preemption: for a guarantee, for a higher priority, for a required node, and for a maximum.

Theory of operation
-------------------
An ask that has waited for its queue's `preemption.delay` may become a preemptor.
`policies/eligibility.py` says which allocations it may evict, and `victims.py` and `gang.py`
choose among those. A plan counts only if the ask would then wholly fit, and no victim could be
spared. Victims may go for what they hold, or because a rule about other pods forbids the ask to
run beside them.

An eviction takes time. A victim stays charged, as stopping, until the shim releases it. So that
nobody else takes what it frees, the preemptor is nominated at once, which charges it to its node
and quotas on top of its victims. Each pass grants the nominees that really fit by then.

A review plans for the cluster as it will be, so that the same capacity is not freed twice. It runs
in one trial of the ledger, in which every stopping allocation has been released:

1. Cancel the nominations that do not fit even so, because a node shrank or a maximum fell.
2. Cut down the queues that have been over their maximum for too long (quota preemption).
3. In the order of service, plan for each waiting ask, evict its victims, and nominate it.

Most asks have no grounds to preempt, and a review does not look at those. It takes only the leaves
that are below a guarantee or run a lower priority than one that waits, and a `Sweep` bounds the
work on them.
"""

from collections.abc import Iterator
from functools import cache
from itertools import islice, takewhile
from math import inf

from raykorn.actors.core.model.ledger import Trial
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.pending.obstacles.builder import GROUPS_EXPLAINED
from raykorn.actors.core.pending.records import AskGroup, EquivalenceClass
from raykorn.actors.core.pending.sweep import WORK_PER_SHARE, Sweep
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
MAX_LEAVES_SORTED = 200  # with more that may preempt, it is cheaper to walk the whole order

LeafClasses = dict[Queue, set[EquivalenceClass]]  # no set is empty


class Preemption(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        self._nominations = policies.nominations
        self._nominees = Nominees(self.state, self._nominations)
        self._quota_preemption = QuotaPreemption(self.state)
        self._sweep = Sweep(self.state, self.backlog)
        self._with_guarantee: LeafClasses = {}  # in or below a queue that has one
        self._with_required_node: LeafClasses = {}

        # These last for one review.
        self._plans_made = 0
        self._stop_at = inf  # the amount of work after which it carries out no more plans
        self._lacked_victims = False  # more might be found when a minimum run time ends
        self._again_at: float | None = None  # when there will be more to do
        self._threshold = cache(self._find_threshold)

    def on_class_added(self, ask_class: EquivalenceClass) -> None:
        if ask_class.leaf.has_guarantee:
            self._with_guarantee.setdefault(ask_class.leaf, set()).add(ask_class)
        if ask_class.shape.required_node:
            self._with_required_node.setdefault(ask_class.leaf, set()).add(ask_class)

    def on_class_removed(self, ask_class: EquivalenceClass) -> None:
        for by_leaf in (self._with_guarantee, self._with_required_node):
            if classes := by_leaf.get(ask_class.leaf):
                classes.discard(ask_class)
                if not classes:
                    del by_leaf[ask_class.leaf]

    def on_configured(self) -> None:
        self._quota_preemption.update_deadlines()  # a lowered maximum's delay runs from now

    def before_grants(self) -> None:
        if self._nominations.nodes:
            reservations = self.policies[Backfill].reservations
            self._nominees.grant_those_that_fit(reservations.allow_on if reservations else None)

    def review(self) -> Review:
        state, decided_before = self.state, len(self.state.outbox)
        self._plans_made, self._stop_at = 0, inf
        self._lacked_victims, self._again_at = False, None
        with state.ledger.trial() as trial:
            trial.release(state.stopping.values())
            self._nominees.cancel_those_that_cannot_fit()
            self._enforce_maxima(trial)
            self._preempt_in_order(trial)
        self._threshold.cache_clear()
        # A nomination placed these nodes in the node index by the numbers of the trial.
        for request in state.stopping.values():
            assert request.node
            state.ledger.capacity_freed(request.node)
        if self._lacked_victims and (evictable_at := eligibility.next_evictable_at(state)):
            self._sweep.has_come(evictable_at)
        again_at = earliest(self._again_at, self._sweep.again_at)
        return Review(changed=len(state.outbox) > decided_before, again_at=again_at)

    def can_make_room_for(self, request: Request) -> bool:
        planner = self._planner_at(self.state.now)
        if planner.why_not(self.backlog.class_of(request), request):
            return False
        return planner.plan(request) is not None

    def explain_app(self, app: App, now: float) -> Iterator[Obstacle]:
        for group in islice(self.backlog.groups_of(app), GROUPS_EXPLAINED):
            yield explain.preemption_obstacle(self.state, self._planner_at, group, now)

    def _planner_at(self, now: float) -> Planner:
        return Planner(self.state, self.backlog, self.policies[Backfill].reservations, now)

    def _enforce_maxima(self, trial: Trial) -> None:
        for queue, deadline in self._quota_preemption.update_deadlines().items():
            if deadline > self.state.now:
                self._again_at = earliest(self._again_at, deadline)
            else:
                victims = self._quota_preemption.victims_in(queue)
                self._evict(trial, victims, by=f"the lowered maximum of {queue.title}")
                self._lacked_victims = True

    # Who may preempt

    def _candidate_classes(self) -> Iterator[EquivalenceClass]:
        """In the order of service, at least the classes that have grounds to preempt."""
        if len(self._with_guarantee) > MAX_LEAVES_SORTED:
            yield from self.backlog.all_classes()
            return
        leaves = {leaf for leaf in self._with_guarantee if _is_below_a_guarantee(leaf)}
        for leaf in self.state.ledger.busy_leaves():
            if leaf.properties.preempts_by_priority and self._runs_a_lower_priority(leaf):
                leaves.add(leaf)
        for classes in self.backlog.classes_by_leaf(leaves.union(self._with_required_node)):
            yield from takewhile(self._is_or_precedes_a_candidate, classes)

    def _is_or_precedes_a_candidate(self, ask_class: EquivalenceClass) -> bool:
        leaf = ask_class.leaf
        if leaf in self._with_required_node or not leaf.properties.by_priority:
            return True
        return (ask_class.groups.first().owner.priority or 0) > self._threshold(leaf)

    def _runs_a_lower_priority(self, leaf: Queue) -> bool:
        highest = self.backlog.highest_priority_in(leaf)
        return highest is not None and min(self.state.ledger.requests_in(leaf)) < highest

    def _find_threshold(self, leaf: Queue) -> float:
        """An ask of the leaf that has no required node can preempt only above this priority."""
        state = self.state
        if _is_below_a_guarantee(leaf):
            return -inf
        if not (leaf.properties.preempts_by_priority and leaf in state.ledger.busy_leaves()):
            return inf
        highest = self.backlog.highest_priority_in(leaf) or 0
        lowest = next(eligibility.evictable(state, leaf, state.now, below=highest), None)
        threshold = lowest.priority if lowest else inf
        self._lacked_victims |= min(state.ledger.requests_in(leaf)) < min(threshold, highest)
        return threshold

    # Preempting

    def _preempt_in_order(self, trial: Trial) -> None:
        planner = self._planner_at(self.state.now)
        for ask_class in self._sweep.classes(self._candidate_classes()):
            threshold = -inf if ask_class.shape.required_node else self._threshold(ask_class.leaf)
            if threshold < inf and not planner.why_not(ask_class):
                self._preempt_for_class(trial, planner, ask_class, threshold)
            if self._has_done_its_share():
                self._sweep.finish()
                if self._plans_made:  # if not, a nomination has to end first
                    self._again_at = self.state.now
                return

    def _preempt_for_class(
        self, trial: Trial, planner: Planner, ask_class: EquivalenceClass, threshold: float
    ) -> None:
        failed: set[int] = set()  # priorities; an equal ask of another application would fail too
        for entry in ask_class.groups.entries.copy():
            group: AskGroup = entry[-1]
            if (group.owner.priority or 0) <= threshold and ask_class.leaf.properties.by_priority:
                return
            self.state.work += 1
            if (priority := group.priorities[-1]) <= threshold or priority in failed:
                continue
            if not self._preempt_for_group(trial, planner, group):
                if self._has_done_its_share():
                    return
                failed.add(priority := group.priorities[-1])
                # So would a lower one, unless it could evict this application's own tasks.
                if not any(group.owner.app.used.values()):
                    threshold = max(threshold, priority)

    def _preempt_for_group(self, trial: Trial, planner: Planner, group: AskGroup) -> bool:
        """Nominate its asks one by one. Returns False if one that was due could not preempt."""
        latencies = self.state.latencies
        while group.priorities:
            preemptor = group.first()
            if not (may_preempt(preemptor) and self._sweep.has_come(delay_ends_at(preemptor))):
                break
            if planner.why_not(group.ask_class, preemptor) or self._has_done_its_share():
                return False
            began = latencies.clock()
            plan = planner.plan(preemptor)
            latencies.preemption_plans.add(latencies.clock() - began)
            if plan is None:
                self._lacked_victims = True
                return False
            self._plans_made += 1
            self._stop_at = min(self._stop_at, self.state.work + 4 * WORK_PER_SHARE)
            self._evict(trial, plan.victims, by=preemptor.key)
            self._nominations.nominate(preemptor, plan.nodes)
        return True

    def _has_done_its_share(self) -> bool:
        return (
            self._plans_made >= PLANS_PER_REVIEW
            or len(self._nominations.nodes) >= MAX_NOMINATIONS
            or self.state.work >= self._stop_at
        )

    def _evict(self, trial: Trial, victims: list[Request], by: str) -> None:
        for victim in victims:
            self.state.evict(victim, Cause.PREEMPTED, by)
        trial.release(victims)


def _is_below_a_guarantee(leaf: Queue) -> bool:
    return any(
        queue.used[name] < amount
        for queue in leaf.chain
        for name, amount in queue.guaranteed.items()
    )
