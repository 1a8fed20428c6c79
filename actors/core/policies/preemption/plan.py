"""Chooses victims. A plan is tried on the real numbers, and taken back before anything changes."""

from collections.abc import Callable, Container, Iterable, Mapping
from itertools import chain, islice
from typing import NamedTuple

from raykorn.actors.core.model.ledger import book_all
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.preemption.laws import (
    is_borrowed,
    keeps_guarantees,
    whole,
    with_its_gang,
)
from raykorn.actors.core.ranking import Key
from raykorn.protocol.resources import GPU

PLANS_COMPARED = 16

Candidates = Mapping[Request, tuple[Queue, ...]]  # each with the queues whose guarantee protects it


class Plan(NamedTuple):
    nodes: list[Node]  # one for each member
    victims: list[Request]

    def cost(self) -> Key:
        worst = max(map(reluctance, self.victims), default=())
        return (sum(not v.preemptible for v in self.victims), worst[:2], len(self.victims), worst)


def reluctance(victim: Request) -> Key:
    """First the willing, then the lowest priority, then whichever has the least work to lose."""
    return (not victim.preemptible, victim.priority, -victim.since, -victim.serial)


def choose_victims(
    order: Iterable[Request], may_take: Callable[[Request], bool], enough: Callable[[], bool]
) -> tuple[list[Request], bool]:
    """Add victims until there is enough, then spare each that turns out not to be needed.

    Returns them, and whether they are enough.
    """
    victims: dict[Request, None] = {}
    for victim in order:
        if enough():
            break
        if not victim.leaving and victim not in victims and may_take(victim):
            book_all(taken := with_its_gang(victim), -1)
            victims |= dict.fromkeys(taken)
    needed = spare(list(victims), enough) if (reached := enough()) else list(victims)
    book_all(needed, +1)
    return needed, reached


def spare(victims: list[Request], enough: Callable[[], bool]) -> list[Request]:
    """Put back on the books each that is not needed, the last chosen first. Returns the rest."""
    spared: set[Request] = set()
    for victim in reversed({whole(victim): victim for victim in victims}.values()):
        book_all(together := with_its_gang(victim), +1)
        if enough():
            spared.update(together)
        else:
            book_all(together, -1)
    return [victim for victim in victims if victim not in spared]


class Planner:
    """Finds room for asks among one set of candidates."""

    def __init__(self, candidates: Candidates) -> None:
        self.candidates = candidates
        self._in_order = sorted(candidates, key=reluctance)
        self._hopeless: list[Request] = []
        self._by_node: dict[Node, list[Request]] = {}
        for victim in self._in_order:
            assert victim.node
            self._by_node.setdefault(victim.node, []).append(victim)

    def plan(self, asker: Request, nodes: Iterable[Node], barred: Container[Node]) -> Plan | None:
        """The cheapest plan among the first few that wholly place the ask."""
        shape = asker.shape
        if any(_is_at_least(asker, earlier) for earlier in self._hopeless):
            return None
        roomy = (n for n in nodes if n.has_room(shape) and n.suits(shape) and n not in barred)
        plans = []
        for node in chain(islice(roomy, 1), self._by_node):
            if node not in barred and (plan := self.plan_on(node, asker)):
                plans.append(plan)
                if not plan.victims or len(plans) == PLANS_COMPARED:
                    break
        if not (plans or barred):
            self._hopeless.append(asker)
        return min(plans, key=Plan.cost, default=None)

    def plan_on(self, node: Node, asker: Request) -> Plan | None:
        shape, limits, local = asker.shape, asker.app.limits, self._by_node.get(node, [])
        if not node.could_hold(shape):
            return None
        if any(node.free[name] + sum(size(v, name) for v in local) < n for name, n in shape.items):
            return None

        def may_take(victim: Request) -> bool:
            if node.has_room(shape):
                contested = [q.lacks(shape) or "" for q in limits if q in victim.app.limits]
            else:
                short = [name for name, amount in shape.items if node.free[name] < amount]
                contested = (short or [GPU]) if victim.node is node else []
            branch = self.candidates[victim]
            return (
                any(size(victim, name) for name in contested)
                and (victim.app is not asker.app or bool(shape.required_node))
                and is_borrowed(branch, victim)
                and keeps_guarantees(branch, victim, contested)
            )

        def enough() -> bool:
            return node.has_room(shape) and not any(quota.lacks(shape) for quota in limits)

        def then_others(victims: Iterable[Request]) -> Iterable[Request]:
            yield from victims
            if node.has_room(shape):  # a parent's maximum can be relieved on any node
                yield from self._in_order

        # A guarantee may allow one large victim or some small ones, but not both.
        by_size = sorted(local, key=lambda victim: [size(victim, name) for name, _ in shape.items])
        for order in dict.fromkeys(map(tuple, (local, by_size[::-1], by_size))):
            victims, reached = choose_victims(then_others(order), may_take, enough)
            if reached:
                return Plan([node], victims)
        return None


def size(victim: Request, name: str) -> int:
    return victim.shape.resources.get(name, 0)


def _is_at_least(asker: Request, other: Request) -> bool:
    """Whatever would make room for the asker would for the other too."""
    one, another = ((r.shape.selector, r.shape.filter, r.app.limits) for r in (asker, other))
    return one == another and asker.shape.covers(other.shape)
