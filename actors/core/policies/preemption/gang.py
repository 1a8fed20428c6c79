"""`raykorn.preemption.gangs`: a plan for every member of a gang, on any nodes, or for none."""

from collections.abc import Container, Iterator
from itertools import islice

from raykorn.actors.core.model import node_search
from raykorn.actors.core.model.ledger import Ledger
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import PendingGang, Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.policies.preemption.victims import (
    PLANS_COMPARED,
    Plan,
    VictimSelector,
    spare_unneeded,
    tier,
)
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import MILLI

TIERS_TRIED_APART = 3  # the lowest so many tiers of victims are each tried without the higher ones


def plan_for_gang(
    state: PartitionState,
    gang: PendingGang,
    selector: VictimSelector,
    excluded_nodes: Container[Node],
) -> Plan | None:
    usable = [node for node in state.nodes if node not in excluded_nodes]
    selectors = list(_widening(state, selector))
    if gang.shape.same_label:
        domains = node_search.domains(gang.shape.same_label, usable).values()
        plans = (_plan_within(state.ledger, gang.members, selectors, nodes) for nodes in domains)
        best = min(islice(filter(None, plans), PLANS_COMPARED), key=Plan.cost, default=None)
        if best or gang.shape.same_required:
            return best
    return _plan_within(state.ledger, gang.members, selectors, usable)


def _widening(state: PartitionState, selector: VictimSelector) -> Iterator[VictimSelector]:
    """Selectors with no candidates, then with the lowest tiers, and at last with all."""
    yield VictimSelector(state, {})
    candidates = selector.candidates
    lower_tiers = sorted(set(map(tier, candidates)))[:-1]
    for highest in lower_tiers[:TIERS_TRIED_APART]:
        yield VictimSelector(state, {v: qs for v, qs in candidates.items() if tier(v) <= highest})
    yield selector


def _plan_within(
    ledger: Ledger, members: list[Request], selectors: list[VictimSelector], nodes: list[Node]
) -> Plan | None:
    """Members are placed one by one in one trial, so that each step sees the steps before it."""
    by_shape: dict[Shape, list[Request]] = {}
    for member in sorted(members, key=lambda member: node_search.hardest_first(member.shape)):
        by_shape.setdefault(member.shape, []).append(member)
    placed: dict[Request, tuple[Node, Devices]] = {}
    victims: dict[Request, None] = {}

    def all_still_fit() -> bool:
        return all(_is_within_bounds(member, *where) for member, where in placed.items())

    with ledger.trial() as trial:
        for waiting in by_shape.values():
            for selector in selectors:
                if not waiting:
                    break
                for node in _cheapest_first(selector, waiting[-1], nodes, victims):
                    while waiting and (step := selector.plan_on(node, waiting[-1], victims)):
                        trial.release(step.victims)
                        victims |= dict.fromkeys(step.victims)
                        member = waiting.pop()
                        placed[member] = (node, trial.place(member, node))
        if len(placed) < len(members):
            return None
        needed = spare_unneeded(trial, list(victims), all_still_fit)
    return Plan([placed[member][0] for member in members], needed)


def _cheapest_first(
    selector: VictimSelector, member: Request, nodes: list[Node], victims: Container[Request]
) -> list[Node]:
    plans = filter(None, (selector.plan_on(node, member, victims) for node in nodes))
    return [plan.nodes[0] for plan in sorted(plans, key=Plan.cost)]


def _is_within_bounds(member: Request, node: Node, devices: Devices) -> bool:
    """Whether nothing that the placed member is charged to is over its capacity or maximum."""
    if any(node.gpu_use[device] > MILLI for device in devices):
        return False
    for name, _ in member.shape.items:
        if node.free[name] < 0:
            return False
        if any(name in q.max and q.used[name] > q.max[name] for q in member.app.limits):
            return False
    return True
