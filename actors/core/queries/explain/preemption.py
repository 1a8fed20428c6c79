"""Why preemption has not made room, or is about to."""

from math import inf

from raykorn.actors.core.lines import Lane
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.preemption import review
from raykorn.actors.core.queries.explain.words import obstacle
from raykorn.actors.core.state import State
from raykorn.protocol.units import show_duration
from raykorn.protocol.views import Obstacle


def prospect(state: State, lane: Lane, now: float) -> Obstacle:
    asker = lane.first()
    if objection := review.objection(state, lane.line, asker):
        return obstacle("preemption", f"preemption does not help: {objection}")
    known: review.Planners = {}
    if (plan := review.find_plan(state, asker, known, now)) is None:
        if later := review.find_plan(state, asker, {}, inf):
            text = "it will preempt once its victims have had their minimum run time"
            return obstacle(
                "preemption", text, ((v.app.id, v.shape.resources) for v in later.victims)
            )
        cause = (
            f"evicting what it may would not make enough room{' on one node' * (not asker.gang)}"
        )
        if known and not any(p.candidates for found in known.values() for _, p in found):
            cause = _nobody(asker)
        return obstacle("preemption", f"preemption does not help: {cause}")
    left = review.ripe_at(lane.line, asker) - now
    when = f"in {show_duration(round(left, 1))}" if left > 0.1 else "now"
    where = f"node {plan.nodes[0].name}" if len(set(plan.nodes)) == 1 else "several nodes"
    victims = ((victim.app.id, victim.shape.resources) for victim in plan.victims)
    return obstacle("preemption", f"it will preempt on {where} {when}", victims)


def _nobody(asker: Request) -> str:
    policy = asker.app.queue.policy
    lower = " or has a lower priority in its own" * policy.preempts_by_priority
    return f"no task that it may evict is beyond its queue's guarantee{lower}"


def under_way(state: State, claim: Request) -> Obstacle:
    assert claim.node
    near = [victim for victim in state.leaving.values() if victim.node is claim.node]
    victims = ((v.app.id, v.shape.resources) for v in near or state.leaving.values())
    text = f"waiting for preempted tasks on node {claim.node.name} to stop"
    return obstacle("victims", text, victims, [claim.node.name])
