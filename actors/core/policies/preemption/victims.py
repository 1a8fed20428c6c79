"""Chooses the victims for one ask on one node. Every choice is tried in a trial of the ledger."""

from collections.abc import Callable, Container, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from raykorn.actors.core.model.ledger import Ledger, Trial
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.policies.eligibility import (
    Candidates,
    eviction_unit,
    is_borrowed,
    keeps_guarantees,
    with_its_gang,
)
from raykorn.protocol.resources import GPU

PLANS_COMPARED = 16
WORK_PER_CANDIDATE = 3


class Plan(NamedTuple):
    nodes: list[Node]  # where each member of the preemptor will go
    victims: list[Request]

    def cost(self) -> Key:
        """Victims that opted out, the highest tier among the victims, their number, the worst."""
        opted_out = sum(not victim.preemptible for victim in self.victims)
        highest_tier = max(map(tier, self.victims), default=())
        worst = max(map(eviction_order, self.victims), default=())
        return (opted_out, highest_tier, len(self.victims), worst)


def tier(victim: Request) -> Key:
    """Those that allow preemption go first, and then those with the lowest priority."""
    return (not victim.preemptible, victim.priority)


def eviction_order(victim: Request) -> Key:
    """By tier, and then whichever started last, since it has the least work to lose."""
    return (not victim.preemptible, victim.priority, -victim.since, -victim.serial)


def amount_held(victim: Request, name: str) -> int:
    return victim.shape.resources.get(name, 0)


def choose_victims(
    ledger: Ledger,
    order: Iterable[Request],
    may_evict: Callable[[Request], bool],
    is_enough: Callable[[], bool],
) -> tuple[list[Request], bool]:
    """Add victims until they are enough, then spare each that turns out not to be needed.

    Returns them, and whether they are enough. Both callbacks see usage without those chosen so far.
    """
    victims: dict[Request, None] = {}
    with ledger.trial() as trial:
        for victim in order:
            if is_enough():
                break
            if not victim.stopping and victim not in victims and may_evict(victim):
                together = with_its_gang(victim)
                trial.release(together)
                victims |= dict.fromkeys(together)
        if not is_enough():
            return list(victims), False
        return spare_unneeded(trial, list(victims), is_enough), True


def spare_unneeded(
    trial: Trial, victims: list[Request], is_enough: Callable[[], bool]
) -> list[Request]:
    """Restore each victim that is not needed, trying the last chosen first. Returns the rest."""
    spared: set[Request] = set()
    one_of_each_unit = {eviction_unit(victim): victim for victim in victims}
    for victim in reversed(one_of_each_unit.values()):
        together = with_its_gang(victim)
        trial.restore(together)
        if is_enough():
            spared.update(together)
        else:
            trial.release(together)
    return [victim for victim in victims if victim not in spared]


class VictimSelector:
    """Makes plans from one set of candidates. It lasts for one review."""

    def __init__(self, state: PartitionState, candidates: Candidates) -> None:
        state.work += WORK_PER_CANDIDATE * len(candidates)
        self._state = state
        self.candidates = candidates
        self._in_order = sorted(candidates, key=eviction_order)
        self._by_node: dict[Node, list[Request]] = {}  # the same, for each node
        self._failed: list[Request] = []  # asks for which no node had a plan
        for victim in self._in_order:
            assert victim.node
            self._by_node.setdefault(victim.node, []).append(victim)

    def plan(
        self, preemptor: Request, nodes: Iterable[Node], excluded_nodes: Container[Node]
    ) -> Plan | None:
        """The cheapest among the first few plans that would let the ask start."""
        shape = preemptor.shape
        self._state.work += len(self._failed)
        if any(_needs_at_least(preemptor, earlier) for earlier in self._failed):
            return None
        # If only a quota blocks the ask, a node that it already fits is tried first.
        fitting = (
            n
            for n in nodes
            if n.has_capacity_for(shape) and n.suits(shape) and n not in excluded_nodes
        )
        plans = []
        for node in chain(islice(fitting, 1), self._by_node):
            if node not in excluded_nodes and (plan := self.plan_on(node, preemptor)):
                plans.append(plan)
                if not plan.victims or len(plans) == PLANS_COMPARED:
                    break
        if not (plans or excluded_nodes):
            self._failed.append(preemptor)
        return min(plans, key=Plan.cost, default=None)

    def plan_on(
        self, node: Node, preemptor: Request, already_chosen: Container[Request] = ()
    ) -> Plan | None:
        """`already_chosen` holds the victims that an enclosing trial has released."""
        shape, limits, local = preemptor.shape, preemptor.app.limits, self._by_node.get(node, [])
        self._state.work += WORK_PER_CANDIDATE + len(local)
        if not node.could_hold(shape):
            return None
        for name, amount in shape.items:
            if node.free[name] + sum(amount_held(victim, name) for victim in local) < amount:
                return None

        def contested_with(victim: Request) -> list[str]:
            """What the ask lacks, on the node or in a quota that it shares with the victim."""
            if node.has_capacity_for(shape):
                return [quota.lacks(shape) or "" for quota in limits if quota in victim.app.limits]
            if victim.node is not node:
                return []
            # If there is enough of everything in total, then no one device is free enough.
            return [name for name, amount in shape.items if node.free[name] < amount] or [GPU]

        def may_evict(victim: Request) -> bool:
            self._state.work += WORK_PER_CANDIDATE
            contested, queues = contested_with(victim), self.candidates[victim]
            return (
                victim not in already_chosen
                and any(amount_held(victim, name) for name in contested)
                and (victim.app is not preemptor.app or bool(shape.required_node))
                and is_borrowed(queues, victim)
                and keeps_guarantees(queues, victim, contested)
            )

        def is_enough() -> bool:
            return node.has_capacity_for(shape) and not any(quota.lacks(shape) for quota in limits)

        def then_other_nodes(victims: Iterable[Request]) -> Iterator[Request]:
            yield from victims
            if node.has_capacity_for(shape):  # an eviction anywhere can relieve a parent's maximum
                yield from self._in_order

        # A guarantee may allow one large victim or several small ones, but not both. So after the
        # usual order, try the largest first and the smallest first.
        by_size = sorted(local, key=lambda v: [amount_held(v, name) for name, _ in shape.items])
        for order in dict.fromkeys(map(tuple, (local, by_size[::-1], by_size))):
            victims, are_enough = choose_victims(
                self._state.ledger, then_other_nodes(order), may_evict, is_enough
            )
            if are_enough:
                return Plan([node], victims)
        return None


def _needs_at_least(preemptor: Request, other: Request) -> bool:
    """Whether any plan for the preemptor would also be a plan for the other ask."""
    return (
        preemptor.shape.selector == other.shape.selector
        and preemptor.shape.filter == other.shape.filter
        and preemptor.app.limits == other.app.limits
        and preemptor.shape.covers(other.shape)
    )
