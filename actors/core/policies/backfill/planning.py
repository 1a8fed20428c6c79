"""Makes a holder's plan from a forecast. Nothing here changes a reservation."""

from collections import Counter
from math import inf

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.policies.backfill.earliest_start import MembersByNode, Plan, earliest_start
from raykorn.actors.core.policies.backfill.end_times import EndTimes
from raykorn.actors.core.policies.backfill.forecast import Forecast
from raykorn.protocol.resources import exceeding, total


def plan_for(
    state: PartitionState, holder: Request, quota: Quota | None, forecast: Forecast
) -> Plan | None:
    """Within the one quota alone or, with none, on nodes and within all the holder's quotas."""
    if quota and not _could_start_beyond_its_quota(state, holder, forecast):
        return None
    quotas, ending = (quota,) if quota else holder.app.limits, forecast.in_order(quota)
    return earliest_start(state, holder.full_shape, quotas, ending, on_nodes=quota is None)


def start_on(state: PartitionState, members_on: MembersByNode, forecast: Forecast) -> float:
    """When enough will have ended on each of these nodes, if it ever will."""
    start = -inf
    for node, members in members_on.items():
        running = state.ledger.requests_on(node)
        state.work += len(running)
        ends = {task: end for task in running if (end := forecast.end_of(task)) is not None}
        lacking = Counter(total(member.resources for member in members))
        lacking.subtract(node.free)
        for task in sorted(ends, key=ends.__getitem__):
            if max(lacking.values()) <= 0:
                break
            start = max(start, ends[task])
            lacking.subtract(task.shape.resources)
    return start


def tasks_given_up_on(
    state: PartitionState, end_times: EndTimes, holder: Request, quota: Quota | None
) -> list[Request]:
    """The tasks with no time limit that leave the holder without a plan, if that is what does."""
    forecast = Forecast(end_times, holder, state.now, {})
    if plan_for(state, holder, quota, forecast):
        return []
    if_all_ended = Forecast(end_times, holder, state.now, {}, counts_on_all=True)
    if (plan := plan_for(state, holder, None, if_all_ended)) is None:
        return []
    in_the_way = [
        task
        for node in (state.nodes if quota else plan.members_on)
        for task in state.ledger.requests_on(node)
        if (node in plan.members_on or quota in task.app.limits) and not task.is_permanent
    ]
    return forecast.given_up_on(in_the_way)


def _could_start_beyond_its_quota(
    state: PartitionState, holder: Request, forecast: Forecast
) -> bool:
    """If its other quotas or the nodes would never admit it, the quota is held for nothing."""
    shape = holder.full_shape
    if shape.members:
        return plan_for(state, holder, None, forecast) is not None
    if any(exceeding(shape.resources, quota.max) for quota in holder.app.limits):
        return False
    for node in state.nodes:
        if node.could_hold(shape) and not state.nodes.is_reserved_against(node, shape):
            running = () if node.has_capacity_for(shape) else state.ledger.requests_on(node)
            state.work += len(running)
            if node.could_hold(shape, beside=forecast.given_up_on(running)):
                return True
    return False
