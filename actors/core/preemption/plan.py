"""Chooses victims. A plan is tried on the real numbers, and taken back before anything changes."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain, islice
from typing import NamedTuple

from raykorn.actors.core.ledger import book
from raykorn.actors.core.nodes import Node
from raykorn.actors.core.preemption.laws import can_spare
from raykorn.actors.core.queues import Queue
from raykorn.actors.core.ranking import Key
from raykorn.actors.core.records import Request
from raykorn.protocol.resources import GPU

PLANS_COMPARED = 16

Candidates = Mapping[Request, tuple[Queue, ...]]  # each with the queues whose guarantee protects it


class Plan(NamedTuple):
    node: Node
    victims: list[Request]

    def cost(self) -> Key:
        worst = max(map(reluctance, self.victims), default=())
        return (sum(not v.preemptible for v in self.victims), worst[:2], len(self.victims), worst)


def reluctance(victim: Request) -> Key:
    """First the willing, then the lowest priority, then whichever has the least work to lose."""
    return (not victim.preemptible, victim.priority, -victim.since, -victim.serial)


def choose_victims(
    candidates: Candidates,
    order: Iterable[Request],
    helps: Callable[[Request], bool],
    enough: Callable[[], bool],
) -> tuple[list[Request], bool]:
    """Add victims until there is enough, then spare each that turns out not to be needed.

    Returns them, and whether they are enough.
    """
    victims: dict[Request, None] = {}
    for victim in order:
        if enough():
            break
        if victim.leaving or victim in victims:
            continue
        if helps(victim) and can_spare(candidates[victim], victim):
            book(victim, -1)
            victims[victim] = None
    if reached := enough():
        for victim in reversed(list(victims)):
            book(victim, +1)
            if enough():
                del victims[victim]
            else:
                book(victim, -1)
    for victim in victims:
        book(victim, +1)
    return list(victims), reached


class Planner:
    """Finds room for asks among one set of candidates."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates
        self._in_order = sorted(candidates, key=reluctance)
        self._by_node: dict[Node, list[Request]] = {}
        for victim in self._in_order:
            assert victim.node
            self._by_node.setdefault(victim.node, []).append(victim)

    def plan(self, asker: Request, nodes: Iterable[Node]) -> Plan | None:
        """The cheapest plan among the first few that wholly place the ask."""
        shape = asker.shape
        roomy = islice((node for node in nodes if node.has_room(shape) and node.suits(shape)), 1)
        plans = []
        for node in chain(roomy, self._by_node):
            if node.could_hold(shape) and (plan := self._plan_on(node, asker)):
                plans.append(plan)
                if not plan.victims or len(plans) == PLANS_COMPARED:
                    break
        return min(plans, key=Plan.cost, default=None)

    def _plan_on(self, node: Node, asker: Request) -> Plan | None:
        shape, local = asker.shape, self._by_node.get(node, [])

        def over_quota() -> bool:
            return any(quota.lacks(shape) for quota in asker.app.limits)

        def helps(victim: Request) -> bool:
            held = victim.shape.resources
            if not node.has_room(shape):
                short = [name for name, amount in shape.items if node.free[name] < amount]
                return victim.node is node and any(name in held for name in short or [GPU])
            return any(
                quota.lacks(shape) in held and quota in victim.app.limits
                for quota in asker.app.limits
            )

        def order(victims: list[Request]) -> Iterable[Request]:
            yield from victims
            if node.has_room(shape):  # a parent's maximum can be relieved on any node
                yield from self._in_order

        # A guarantee may allow one large victim or some small ones, but not both.
        largest_first = sorted(
            local, key=lambda v: [-v.shape.resources.get(n, 0) for n, _ in shape.items]
        )
        for victims in [local] if largest_first == local else [local, largest_first]:
            chosen, reached = choose_victims(
                self._candidates,
                order(victims),
                helps,
                enough=lambda: node.has_room(shape) and not over_quota(),
            )
            if reached:
                return Plan(node, chosen)
        return None
