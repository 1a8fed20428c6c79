"""What `why` says about preemption: whom an ask will evict and when, or why it cannot."""

from collections.abc import Callable
from math import inf

from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.obstacles.builder import holdings_of, name_jobs, obstacle
from raykorn.actors.core.pending.records import AskGroup
from raykorn.actors.core.policies import eligibility
from raykorn.actors.core.policies.preemption.planner import Planner, delay_ends_at
from raykorn.protocol.resources import show
from raykorn.protocol.units import show_duration
from raykorn.protocol.views import Obstacle


def preemption_obstacle(
    state: PartitionState, planner_at: Callable[[float], Planner], group: AskGroup, now: float
) -> Obstacle:
    preemptor, planner = group.first(), planner_at(now)
    if reason := planner.why_not(group.ask_class, preemptor):
        return obstacle("preemption", f"preemption does not help: {reason}")
    if plan := planner.plan(preemptor):
        left = delay_ends_at(preemptor) - now
        when = f"in {show_duration(round(left, 1))}" if left > 0.1 else "now"
        where = f"node {plan.nodes[0].name}" if len(set(plan.nodes)) == 1 else "several nodes"
        text = f"it will preempt on {where} {when}"
        return obstacle("preemption", text, holdings_of(plan.victims))
    if later := planner_at(inf).plan(preemptor):
        text = "it will preempt once its victims have had their minimum run time"
        return obstacle("preemption", text, holdings_of(later.victims))
    reason = _why_no_plan(state, planner, preemptor, now)
    return obstacle("preemption", f"preemption does not help: {reason}")


def _why_no_plan(state: PartitionState, planner: Planner, preemptor: Request, now: float) -> str:
    needed = show(preemptor.full_shape.resources)
    if node := preemptor.shape.required_node:
        return f"the tasks that it may evict on node {node} would not free {needed}"
    candidate_sets = planner.candidate_sets(preemptor)
    if jobs := name_jobs(v for each in candidate_sets for v in each.selector.candidates):
        where = "where its members can use it" if preemptor.pending_gang else "on one node"
        return f"the tasks of {jobs} that it may evict would not free {needed} {where}"

    leaf, reasons = preemptor.app.queue, []
    if guarantor := planner.guarantor(preemptor):
        reason = "no other queue runs a task that it may evict"
        for victim, queues in eligibility.within_reach(state, preemptor, guarantor, now):
            # There are no candidates, so some queue's guarantee protects each of these.
            queue = next(q for q in queues if not eligibility.is_borrowed([q], victim))
            guarantee = f"its guarantee of {show(queue.guaranteed)}"
            reason = f"evicting {victim.app.id} would take {queue.path} below {guarantee}"
            break
        reasons.append(reason)
    if leaf.properties.preempts_by_priority:
        reasons.append(
            f"no evictable task in {leaf.path} has a priority below {preemptor.priority}"
        )
    return ", and ".join(reasons)
