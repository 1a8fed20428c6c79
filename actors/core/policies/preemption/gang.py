"""`raykorn.preemption.gangs`: makes room for every member of a gang, on any nodes, or for none."""

from collections.abc import Container, Iterable, Iterator
from itertools import islice

from raykorn.actors.core import gangs
from raykorn.actors.core.model.ledger import book, book_all
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Party, Request
from raykorn.actors.core.policies.preemption.plan import (
    PLANS_COMPARED,
    Plan,
    Planner,
    reluctance,
    spare,
)
from raykorn.protocol.resources import MILLI

GRADES = 4


def plan(
    gang: Party, planner: Planner, nodes: Iterable[Node], barred: Container[Node]
) -> Plan | None:
    usable = [node for node in nodes if node not in barred]
    planners = list(_widening(planner))
    if gang.shape.same:
        domains = gangs.domains(gang.shape.same, usable).values()
        plans = filter(None, (_plan_within(gang.members, planners, domain) for domain in domains))
        best = min(islice(plans, PLANS_COMPARED), key=Plan.cost, default=None)
        if best or gang.shape.same_required:
            return best
    return _plan_within(gang.members, planners, usable)


def _widening(planner: Planner) -> Iterator[Planner]:
    """With no victims, then with the lowest priorities, and at last with all."""
    yield Planner({})
    candidates = planner.candidates
    for grade in sorted({reluctance(victim)[:2] for victim in candidates})[:-1][: GRADES - 1]:
        yield Planner({v: branch for v, branch in candidates.items() if reluctance(v)[:2] <= grade})
    yield planner


def _plan_within(members: list[Request], planners: list[Planner], nodes: list[Node]) -> Plan | None:
    """Members and victims go on and off the books one by one, so each step sees those before."""
    placed: dict[Request, Node] = {}
    victims: list[Request] = []
    kinds: dict[object, list[Request]] = {}
    for member in sorted(members, key=lambda member: gangs.ease(member.shape)):
        kinds.setdefault(member.shape, []).append(member)
    for waiting in kinds.values():
        for planner in planners:
            for node in _cheapest_first(planner, waiting[-1], nodes) if waiting else ():
                while waiting and (step := planner.plan_on(node, waiting[-1])):
                    _mark(step.victims, leaving=True)
                    book_all(step.victims, -1)
                    victims += step.victims
                    placed[member := waiting.pop()] = member.node = node
                    member.devices = node.pick_devices(member.shape)
                    book(member, +1)
    _mark(victims, leaving=False)
    if whole := len(placed) == len(members):
        victims = spare(victims, lambda: all(map(_is_within_bounds, placed)))
    book_all(victims, +1)
    book_all(placed, -1)
    for member in placed:
        member.node = None
    return Plan([placed[member] for member in members], victims) if whole else None


def _cheapest_first(planner: Planner, member: Request, nodes: list[Node]) -> list[Node]:
    plans = filter(None, (planner.plan_on(node, member) for node in nodes))
    return [plan.nodes[0] for plan in sorted(plans, key=Plan.cost)]


def _mark(victims: list[Request], leaving: bool) -> None:
    for victim in victims:
        victim.leaving = leaving


def _is_within_bounds(member: Request) -> bool:
    node, limits = member.node, member.app.limits
    assert node
    return all(node.gpu_use[device] <= MILLI for device in member.devices) and all(
        node.free[name] >= 0 and all(q.used[name] <= q.max.get(name, q.used[name]) for q in limits)
        for name, _ in member.shape.items
    )
