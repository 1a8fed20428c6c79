"""YuniKorn's reservations: a waiting ask reserves a node, so that smaller ones cannot starve it.

The ask may still start on any other node. Atomic gangs reserve no nodes, and neither do the asks
that get a backfill reservation instead.

Each reservation is checked once an hour, and is cancelled if it needs a task that may never end
(`unlimited.py`) and that the ask may not evict. The check walks the node's tasks, so a new
reservation is usually made without it. It comes first if the ask has waited an hour, or if the
node has failed the check before.
"""

from collections.abc import Iterator
from functools import partial
from math import inf

from raykorn.actors.core.model.node_index import NodeReservation
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.pending.sweep import Sweep
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.policies.backfill.reservations import uses_backfill
from raykorn.actors.core.policies.eligibility import Grounds, future_candidates, grounds_to_preempt
from raykorn.actors.core.policies.interface import Policies, Policy, Review
from raykorn.actors.core.policies.preemption.victims import VictimSelector
from raykorn.actors.core.policies.ruled_out import RuledOut
from raykorn.actors.core.policies.unlimited import UnlimitedTasks, counted_on_until
from raykorn.actors.runtime.timers import Timers, earliest

RESERVATION_DELAY = 2.0
HELD_FOR = 3600.0  # between two checks; also the least time that a task is counted on


class NodeReservations(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        # The node that each ask has reserved, by the ask's key. The node index has the reverse.
        self.nodes: dict[str, Node] = {}
        self._held_until: Timers[Request] = Timers()  # for each of those
        self._failed_check: set[Node] = set()
        self._selectors: dict[Grounds, VictimSelector] = {}  # they last for one review
        self._sweep = Sweep(self.state, self.backlog)
        self._classes = 0  # how many waiting classes may reserve nodes
        self._with_required_node = 0  # how many of those name their node

    def on_class_added(self, ask_class: EquivalenceClass) -> None:
        if _may_reserve(ask_class):
            self._classes += 1
            self._with_required_node += bool(ask_class.shape.required_node)

    def on_class_removed(self, ask_class: EquivalenceClass) -> None:
        if _may_reserve(ask_class):
            self._classes -= 1
            self._with_required_node -= bool(ask_class.shape.required_node)

    def on_ask_dequeued(self, request: Request) -> None:
        if request.key in self.nodes:
            self._cancel(request)

    def on_node_removed(self, node: Node) -> None:
        self._failed_check.discard(node)
        if holder := self.state.nodes.reserved_for(node):
            self._cancel(holder)

    def review(self) -> Review:
        before, again_at = dict(self.nodes), None
        self._cancel_useless()
        self._renew_or_cancel()
        if self._classes:
            self._reserve_in_order()
            again_at = self._sweep.again_at
        self._selectors.clear()
        again_at = earliest(again_at, self._held_until.deadline())
        return Review(changed=self.nodes != before, again_at=again_at)

    def violations(self) -> Iterator[str]:
        for node, (holder, _) in self.state.nodes.reservations.items():
            if self.nodes.get(holder.key) is not node:
                yield f"node {node.name} is reserved for {holder.key}, which has no record of that"
        for key in self.nodes:
            if key not in self.state.requests:
                yield f"{key} has ended, but still has a node reservation"

    def _cancel_useless(self) -> None:
        for key, node in list(self.nodes.items()):
            request = self.state.requests[key]
            is_blocked = self.backlog.is_blocked(self.backlog.class_of(request))
            if is_blocked or not _is_worth_waiting_for(node, request.shape):
                self._cancel(request)

    def _renew_or_cancel(self) -> None:
        for request in self._held_until.due(self.state.now):
            if self._can_count_on(node := self.nodes[request.key], request):
                self._held_until.set(request, self.state.now + HELD_FOR)
            else:
                self._failed_check.add(node)
                self._cancel(request)

    def _may_wait_for(self, node: Node, request: Request) -> bool:
        if node in self._failed_check or request.since + HELD_FOR <= self.state.now:
            return self._can_count_on(node, request)
        return True

    def _can_count_on(self, node: Node, request: Request) -> bool:
        running = self.state.ledger.requests_on(node)
        self.state.work += len(running)
        unlimited = (task for task in running if task.granted and task.ends_by == inf)
        now, least = self.state.now, max(HELD_FOR, self.policies[UnlimitedTasks].plausible_runtime)
        given_up_on = [task for task in unlimited if counted_on_until(task, request, least) <= now]
        if node.could_hold(request.shape, beside=given_up_on):
            return True
        return self._could_preempt_on(node, request, set(given_up_on))

    def _could_preempt_on(self, node: Node, request: Request, never_ending: set[Request]) -> bool:
        """Whether it could evict what is still in its way once the other tasks have ended."""
        state = self.state
        if (grounds := grounds_to_preempt(state, request)) is None:
            return False
        if grounds not in self._selectors:
            candidates = future_candidates(state, request, grounds)
            self._selectors[grounds] = VictimSelector(state, candidates)
        running = state.ledger.requests_on(node)
        ending = [task for task in running if not (task in never_ending or task.is_permanent)]
        with state.ledger.trial() as trial:
            trial.release(ending)
            return self._selectors[grounds].plan_on(node, request, set(ending)) is not None

    def _reserve_in_order(self) -> None:
        nodes, backfill_reservations = self.state.nodes, self.policies[Backfill].reservations
        taken = {node for other in backfill_reservations for node in other.plan.members_on}
        free = [node for node in nodes if node not in nodes.reservations and node not in taken]
        # Each search goes on from where it last stopped.
        searches: dict[tuple[Shape, Grounds | None], Iterator[Node]] = {}
        ruled_out = RuledOut()
        all_reserved = len(nodes.reservations) + len(free)
        for ask_class in self._sweep.classes(self.backlog.all_classes()):
            shape = ask_class.shape
            if len(nodes.reservations) >= all_reserved and not self._with_required_node:
                self._sweep.finish()
                return
            if not _may_reserve(ask_class) or self.backlog.is_blocked(ask_class):
                continue
            if shape.required_node:
                self._reserve_required_node(ask_class.first())
                continue
            grounds = grounds_to_preempt(self.state, ask_class.first())
            if ruled_out.includes((shape.kind, grounds), ask_class.first()):
                continue
            search = searches.setdefault((shape, grounds), self._candidates(free, shape))
            for request in _first_within_quotas(ask_class, at_most=len(nodes.by_name)):
                self.state.work += 1
                is_due = self._sweep.has_come(request.since + RESERVATION_DELAY)
                if is_due and request.key not in self.nodes:
                    found = (n for n in search if self._may_wait_for(n, request))
                    if (node := next(found, None)) is None:
                        ruled_out.add((shape.kind, grounds), request)
                        break
                    self._reserve(request, node)

    def _reserve_required_node(self, request: Request) -> None:
        """It reserves at once, and takes the node from an ask that could go elsewhere."""
        nodes = self.state.nodes
        node = nodes.by_name.get(request.shape.required_node)
        if node and _is_worth_waiting_for(node, request.shape):
            holder = nodes.reserved_for(node)
            if holder and not holder.shape.required_node:
                self._cancel(holder)
            if node not in nodes.reservations:
                self._reserve(request, node)

    def _candidates(self, nodes: list[Node], shape: Shape) -> Iterator[Node]:
        reserved = self.state.nodes.reservations
        for node in nodes:
            self.state.work += 1
            if node not in reserved and _is_worth_waiting_for(node, shape):
                yield node

    def _reserve(self, request: Request, node: Node) -> None:
        self.nodes[request.key] = node
        if not request.shape.required_node:  # that one evicts whatever is in its way
            self._held_until.set(request, self.state.now + HELD_FOR)
        excludes = partial(_excludes, request.shape)
        self.state.nodes.reservations[node] = NodeReservation(request, excludes)
        self.state.nodes.changed(node)

    def _cancel(self, request: Request) -> None:
        node = self.nodes.pop(request.key)
        self._held_until.cancel(request)
        del self.state.nodes.reservations[node]
        self.state.ledger.capacity_freed(node)
        # An ask can have both kinds of reservation after a reload has turned backfill on.
        self.policies[Backfill].cancel_reservations_of(request)


def _may_reserve(ask_class: EquivalenceClass) -> bool:
    return not (uses_backfill(ask_class) or ask_class.shape.members)


def _excludes(holder: Shape, other: Shape) -> bool:
    """A reservation stops smaller asks from overtaking. Among the rest, the usual order decides."""
    if other.required_node:
        return False
    return bool(holder.required_node) or not other.covers(holder)


def _is_worth_waiting_for(node: Node, shape: Shape) -> bool:
    if not node.could_hold(shape):
        return False
    return not (shape.has_pod_affinity and node.topology.broken_rule(node, shape))


def _first_within_quotas(ask_class: EquivalenceClass, at_most: int) -> Iterator[Request]:
    """The first asks of the class, as many as its quotas would let run at once."""
    for quota in ask_class.limits:
        for name, amount in ask_class.shape.items:
            if name in quota.max:
                at_most = min(at_most, (quota.max[name] - quota.used[name]) // amount)
    for group in ask_class.groups:
        for request in group:
            if at_most <= 0:
                return
            at_most -= 1
            yield request
