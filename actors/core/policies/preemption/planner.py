"""Whether a waiting ask may preempt, and with what plan. Both a review and `why` ask this."""

from collections.abc import Hashable
from typing import NamedTuple

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.policies import eligibility
from raykorn.actors.core.policies.backfill.reservations import BackfillReservations
from raykorn.actors.core.policies.preemption.gang import plan_for_gang
from raykorn.actors.core.policies.preemption.victims import Plan, VictimSelector
from raykorn.protocol.resources import show


class CandidateSet(NamedTuple):
    """One set of candidates to look for a plan in."""

    selector: VictimSelector
    by_priority: bool  # it includes the lower priorities of the preemptor's own leaf


class Planner:
    """It lasts for one review or one query, and changes nothing."""

    def __init__(
        self,
        state: PartitionState,
        backlog: Backlog,
        reservations: BackfillReservations,
        now: float,
    ) -> None:
        self._state = state
        self._backlog = backlog
        self._reservations = reservations
        self._now = now  # it only decides who has had their minimum run time
        # Finding candidates is the costly part, so asks share them by leaf, guarantor and priority.
        self._candidate_sets: dict[Hashable, list[CandidateSet]] = {}

    def why_not(self, ask_class: EquivalenceClass, preemptor: Request | None = None) -> str:
        """Why the class, or this ask of it, may evict nothing. It is "" if it may."""
        shape, leaf = ask_class.shape, ask_class.leaf
        if self._backlog.policy_obstacle(ask_class):
            return "it could not start even if there were room"
        if shape.members and not leaf.properties.preempts_gangs:
            return f"gangs of {leaf.title} do not preempt"
        if ask_class.starts_app:
            for quota in ask_class.limits:
                if quota.is_at_max_apps():
                    return f"{quota.title} is at its limit of {quota.max_apps} jobs"
        if shape.required_node:
            if shape.required_node not in self._state.nodes.by_name:
                return f"there is no node {shape.required_node}"
            full = ask_class.blocking_quota()
            return f"it would exceed the maximum of {full.title}" if full else ""
        if not self._state.config.preemption:
            return "it is off in this partition"
        if preemptor and not may_preempt(preemptor):
            return "this job may not preempt"
        return "" if leaf.properties.preempts_by_priority else _why_no_guarantee_helps(ask_class)

    def plan(self, preemptor: Request) -> Plan | None:
        state, ask_class = self._state, self._backlog.class_of(preemptor)
        if node := state.nodes.by_name.get(preemptor.shape.required_node):
            candidates = eligibility.on_required_node(state, preemptor, node)
            return VictimSelector(state, candidates).plan(preemptor, [node], excluded_nodes=())
        for selector, by_priority in self.candidate_sets(preemptor):
            # A guarantee goes before the backfill reservations of other queues. Nothing else does.
            binding = [
                reservation
                for reservation in self._reservations.binding(preemptor, ask_class)
                if by_priority or reservation.holder.app.queue is ask_class.leaf
            ]
            if any(reservation.forbids(ask_class) for reservation in binding):
                continue
            excluded_nodes = {
                node for reservation in binding for node in reservation.plan.members_on
            }
            if preemptor.pending_gang:
                plan = plan_for_gang(state, preemptor.pending_gang, selector, excluded_nodes)
            else:
                state.work += len(state.nodes.by_name) // 4
                plan = selector.plan(preemptor, state.nodes, excluded_nodes)
            if plan and (plan.victims or not by_priority):
                return plan
        return None

    def candidate_sets(self, preemptor: Request) -> list[CandidateSet]:
        """First with what other queues have borrowed, and then with its own leaf's work as well."""
        state, leaf, guarantor = self._state, preemptor.app.queue, self.guarantor(preemptor)
        key = (leaf, guarantor, preemptor.priority)
        if key in self._candidate_sets:
            return self._candidate_sets[key]
        candidate_sets = self._candidate_sets[key] = []
        borrowed: eligibility.Candidates = {}
        if guarantor:
            borrowed = eligibility.borrowers(state, preemptor, guarantor, self._now)
            candidate_sets.append(CandidateSet(VictimSelector(state, borrowed), by_priority=False))
        if leaf.properties.preempts_by_priority and (
            lower := eligibility.lower_priorities(state, preemptor, self._now)
        ):
            selector = VictimSelector(state, borrowed | lower)
            candidate_sets.append(CandidateSet(selector, by_priority=True))
        return candidate_sets

    def guarantor(self, preemptor: Request) -> Queue | None:
        """The queue whose guarantee lets the ask evict from other leaves, if there is one."""
        ask_class = self._backlog.class_of(preemptor)
        if _why_no_guarantee_helps(ask_class):
            return None
        return eligibility.covering_guarantee(ask_class.leaf, ask_class.shape)


def may_preempt(request: Request) -> bool:
    return request.may_preempt or bool(request.shape.required_node)


def delay_ends_at(preemptor: Request) -> float:
    """When the ask has waited long enough to preempt. One with a required node need not wait."""
    if preemptor.shape.required_node:
        return preemptor.since
    return preemptor.since + preemptor.app.queue.properties.preemption_delay


def _why_no_guarantee_helps(ask_class: EquivalenceClass) -> str:
    shape, leaf = ask_class.shape, ask_class.leaf
    # Evicting from other leaves can relieve a parent's maximum, and no other quota.
    for quota in ask_class.limits:
        if quota not in leaf.chain[1:] and quota.lacks(shape):
            return f"it would exceed the maximum of {quota.title}"
    if eligibility.covering_guarantee(leaf, shape):
        return ""
    return f"no guarantee of {leaf.title} covers another {show(shape.resources)}"
