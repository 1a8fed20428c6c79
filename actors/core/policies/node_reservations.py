"""YuniKorn's reservations: a waiting ask reserves a node, so that smaller ones cannot starve it.

The ask may still start on any other node. Atomic gangs reserve no nodes, and neither do the asks
that get a backfill reservation instead.
"""

from collections.abc import Iterator
from functools import partial

from raykorn.actors.core.model.node_index import NodeReservation
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.policies.backfill.reservations import uses_backfill
from raykorn.actors.core.policies.interface import Policies, Policy, Review
from raykorn.actors.runtime.timers import earliest

RESERVATION_DELAY = 2.0


class NodeReservations(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        # The node that each ask has reserved, by the ask's key. The node index has the reverse.
        self.nodes: dict[str, Node] = {}

    def on_ask_dequeued(self, request: Request) -> None:
        if request.key in self.nodes:
            self._cancel(request)

    def on_node_removed(self, node: Node) -> None:
        if holder := self.state.nodes.reserved_for(node):
            self._cancel(holder)

    def review(self, classes: list[EquivalenceClass]) -> Review:
        before = dict(self.nodes)
        self._cancel_useless()
        again_at = self._reserve_in_order(classes)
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

    def _reserve_in_order(self, classes: list[EquivalenceClass]) -> float | None:
        """Returns when the next ask will have waited long enough to reserve a node."""
        nodes, backfill_reservations = self.state.nodes, self.policies[Backfill].reservations
        taken = {node for other in backfill_reservations for node in other.plan.members_on}
        free = [node for node in nodes if node not in nodes.reservations and node not in taken]
        searches: dict[Shape, Iterator[Node]] = {}  # each goes on from where it last stopped
        soonest = None
        for ask_class in classes:
            shape = ask_class.shape
            if uses_backfill(ask_class) or shape.members or self.backlog.is_blocked(ask_class):
                continue
            if shape.required_node:
                self._reserve_required_node(ask_class.first())
                continue
            if shape not in searches:
                searches[shape] = self._candidates(free, shape)
            for request in _first_within_quotas(ask_class, at_most=len(nodes.by_name)):
                may_reserve_at = request.since + RESERVATION_DELAY
                if may_reserve_at > self.state.now:
                    soonest = earliest(soonest, may_reserve_at)
                elif request.key not in self.nodes:
                    if (node := next(searches[shape], None)) is None:
                        break
                    self._reserve(request, node)
        return soonest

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
        return (n for n in nodes if n not in reserved and _is_worth_waiting_for(n, shape))

    def _reserve(self, request: Request, node: Node) -> None:
        self.nodes[request.key] = node
        excludes = partial(_excludes, request.shape)
        self.state.nodes.reservations[node] = NodeReservation(request, excludes)
        self.state.nodes.changed(node)

    def _cancel(self, request: Request) -> None:
        node = self.nodes.pop(request.key)
        del self.state.nodes.reservations[node]
        self.state.ledger.capacity_freed(node)
        # An ask can have both kinds of reservation after a reload has turned backfill on.
        self.policies[Backfill].cancel_reservations_of(request)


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
