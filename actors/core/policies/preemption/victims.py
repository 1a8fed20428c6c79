"""Chooses the victims for one ask on one node. Every choice is tried in a trial of the ledger."""

from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from raykorn.actors.core.model.ledger import Ledger, Trial
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.model.topology import Crowd, domain_of
from raykorn.actors.core.policies.eligibility import (
    Candidates,
    eviction_unit,
    is_borrowed,
    keeps_guarantees,
    with_its_gang,
)
from raykorn.actors.core.policies.preemption.disruption import DisruptionBudgets
from raykorn.protocol.resources import GPU

PLANS_COMPARED = 16
WORK_PER_CANDIDATE = 3


class Plan(NamedTuple):
    nodes: list[Node]  # where each member of the preemptor will go
    victims: list[Request]
    over_budget: int = 0  # how many of the evictions break a disruption budget

    def cost(self) -> Key:
        """Broken budgets, victims that opted out, their highest tier, their number, the worst."""
        opted_out = sum(not victim.preemptible for victim in self.victims)
        highest_tier = max(map(tier, self.victims), default=())
        worst = max(map(eviction_order, self.victims), default=())
        return (self.over_budget, opted_out, highest_tier, len(self.victims), worst)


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
    budgets: DisruptionBudgets | None,
    order: Callable[[], Iterable[Request]],
    may_evict: Callable[[Request], bool],
    is_enough: Callable[[], bool],
) -> tuple[list[Request], bool]:
    """Add victims until they are enough, then spare each that turns out not to be needed.

    Returns them, and whether they are enough. The callbacks see usage without those chosen so far.
    Disruption budgets are broken only once all that they allow has proved too little.
    """
    victims: dict[Request, None] = {}
    with ledger.trial() as trial:
        for respected in (budgets, None) if budgets else (None,):
            for victim in order():
                if is_enough():
                    break
                is_protected = respected and not respected.allow(victim, victims)
                if not (victim.stopping or victim in victims or is_protected) and may_evict(victim):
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
        # The same for each tag and topology, by domain. Filled on demand.
        self._by_domain: dict[tuple[str, str], dict[str | None, list[Request]]] = {}
        self._failed: list[Request] = []  # asks for which no node had a plan
        for victim in self._in_order:
            assert victim.node
            self._by_node.setdefault(victim.node, []).append(victim)

    def plan(
        self, preemptor: Request, nodes: Iterable[Node], excluded_nodes: Container[Node]
    ) -> Plan | None:
        """The cheapest among the first few plans that would let the ask start."""
        self._state.work += len(self._failed)
        if any(_needs_at_least(preemptor, earlier) for earlier in self._failed):
            return None
        budgets, plans, compared = DisruptionBudgets(self._state), [], 0
        for node in self._nodes_to_try(preemptor.shape, nodes, excluded_nodes):
            if plan := self.plan_on(node, preemptor, budgets=budgets):
                plans.append(plan)
                compared += not plan.over_budget  # a later node may have one within the budgets
                if not plan.victims or compared == PLANS_COMPARED:
                    break
        if not (plans or excluded_nodes):
            self._failed.append(preemptor)
        return min(plans, key=Plan.cost, default=None)

    def plan_on(
        self,
        node: Node,
        preemptor: Request,
        already_chosen: Container[Request] = (),
        budgets: DisruptionBudgets | None = None,
    ) -> Plan | None:
        """`already_chosen` holds the victims that an enclosing trial has released."""
        shape, limits, local = preemptor.shape, preemptor.app.limits, self._by_node.get(node, [])
        self._state.work += WORK_PER_CANDIDATE + len(local)
        if not node.could_hold(shape):
            return None
        for name, amount in shape.items:
            if node.free[name] + sum(amount_held(victim, name) for victim in local) < amount:
                return None
        in_the_way = self._in_the_way(node, shape)

        def contested_with(victim: Request) -> list[str]:
            """What the ask lacks, on the node or in a quota that it shares with the victim."""
            if node.has_capacity_for(shape):
                return [quota.lacks(shape) or "" for quota in limits if quota in victim.app.limits]
            if _breaks_a_rule(victim, node, shape):
                return list(shape.resources)  # it goes for no one resource, so all of them count
            if victim.node is not node or node.count_fitting(shape.items):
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

        def with_other_nodes(victims: Iterable[Request]) -> Iterator[Request]:
            yield from in_the_way  # first, as what they hold may be all that the ask lacks
            yield from victims
            if node.has_capacity_for(shape):  # an eviction anywhere can relieve a parent's maximum
                yield from self._in_order

        for order in _orders_to_try(local, shape):
            victims, are_enough = choose_victims(
                self._state.ledger, budgets, partial(with_other_nodes, order), may_evict, is_enough
            )
            if are_enough:
                return Plan([node], victims, budgets.excess(victims) if budgets else 0)
        return None

    def _nodes_to_try(
        self, shape: Shape, nodes: Iterable[Node], excluded: Container[Node]
    ) -> Iterator[Node]:
        # If only a quota blocks the ask, a node that it already fits is tried first.
        fitting = (node for node in nodes if node.has_capacity_for(shape) and node.suits(shape))
        yield from islice((node for node in fitting if node not in excluded), 1)
        yield from (node for node in self._by_node if node not in excluded)
        if shape.has_pod_affinity:  # evictions elsewhere in a zone can open a node with no victim
            others = (node for node in nodes if node not in excluded and node not in self._by_node)
            yield from (node for node in others if self._in_the_way(node, shape))

    def _in_the_way(self, node: Node, shape: Shape) -> list[Request]:
        """The candidates, on any node, that a rule about other pods keeps the shape away from."""
        crowds = node.topology.crowded_domains(node, shape) if shape.has_pod_affinity else []
        self._state.work += len(crowds)
        return [victim for crowd in crowds for victim in self._candidates_in(crowd)]

    def _candidates_in(self, crowd: Crowd) -> list[Request]:
        if (by_domain := self._by_domain.get(crowd[:2])) is None:
            self._state.work += len(self._in_order) // 4
            by_domain = self._by_domain[crowd[:2]] = {}
            for victim in self._in_order:
                if victim.node and crowd.tag in victim.shape.tags:
                    by_domain.setdefault(domain_of(victim.node, crowd.topology), []).append(victim)
        return by_domain.get(crowd.domain, [])


def _orders_to_try(local: list[Request], shape: Shape) -> Iterable[tuple[Request, ...]]:
    """A guarantee may allow one large victim or several small ones, but not both.

    So after the usual order come the largest first and the smallest first.
    """
    by_size = sorted(local, key=lambda v: [amount_held(v, name) for name, _ in shape.items])
    orders = [local, by_size[::-1], by_size]
    if near := shape.filter and shape.filter.near:  # it needs some of these pods to stay
        orders = [sorted(order, key=lambda v: near.tag in v.shape.tags) for order in orders]
    return dict.fromkeys(map(tuple, orders))


def _breaks_a_rule(victim: Request, node: Node, shape: Shape) -> bool:
    """Whether the victim is among those that keep the shape off the node, whatever is free."""
    assert victim.node
    if victim.node is node and victim.shape.volumes:
        full = node.volumes.exceeded_by(shape.volumes)
        if any(use.pool in full for use in victim.shape.volumes):
            return True
    if not (shape.has_pod_affinity and victim.shape.tags):
        return False
    return any(
        crowd.tag in victim.shape.tags and domain_of(victim.node, crowd.topology) == crowd.domain
        for crowd in node.topology.crowded_domains(node, shape)
    )


def _needs_at_least(preemptor: Request, other: Request) -> bool:
    """Whether any plan for the preemptor would also be a plan for the other ask."""
    return (
        preemptor.shape.selector == other.shape.selector
        and preemptor.shape.filter == other.shape.filter
        and preemptor.shape.volumes == other.shape.volumes
        and preemptor.app.limits == other.app.limits
        and preemptor.shape.covers(other.shape)
    )
