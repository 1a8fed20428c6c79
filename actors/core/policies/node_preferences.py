"""Preferred node affinity and `PreferNoSchedule`: a pod goes to the best nodes that accept it.

Nodes of equal score form a tier. The tiers are tried from the best down, and within one the queue's
usual order of nodes decides. Each try is an ordinary search, for a shape that excludes the worse
nodes, so it keeps its place from one pod to the next.
"""

from collections import defaultdict
from functools import lru_cache, partial
from weakref import WeakKeyDictionary

from raykorn.actors.core.model.filters import preference_score
from raykorn.actors.core.model.node_index import FindNode, NodePredicate
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.records import Order
from raykorn.actors.core.policies.interface import Policies, Policy
from raykorn.protocol.filters import Preference, Toleration

MAX_REMEMBERED = 64  # different sets of preferences
MAX_TIERS = 16  # the nodes of any further score share the last tier


class NodePreferences(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        # These hold until a node is added, changed or removed.
        self._revision = -1
        self._has_soft_taints = False
        self._worse_nodes = lru_cache(MAX_REMEMBERED)(self._find_worse_nodes)
        self._narrowed: WeakKeyDictionary[Shape, list[Shape]] = WeakKeyDictionary()

    def rank(self, queue: Queue, order: Order) -> Order:
        return order._replace(find_node=partial(self._find_node, order.find_node))

    def _find_node(
        self, find: FindNode, shape: Shape, allowed: NodePredicate | None
    ) -> Node | None:
        anywhere = find(shape, allowed)
        if anywhere is None or shape.filter is None:
            return anywhere
        for narrowed in self._narrowed_to_each_tier(shape):
            assert narrowed.filter
            if anywhere.name not in narrowed.filter.excluded:
                break
            if better := find(narrowed, allowed):
                return better
        return anywhere

    def _narrowed_to_each_tier(self, shape: Shape) -> list[Shape]:
        """The shape for the best tier, for the best two, and so on, but not for all of them."""
        nodes, filter = self.state.nodes, shape.filter
        assert filter
        if self._revision != nodes.revision:
            self._revision = nodes.revision
            self._has_soft_taints = any(node.soft_taints for node in nodes.by_name.values())
            self._worse_nodes.cache_clear()
            self._narrowed.clear()
        if not (filter.preferred or self._has_soft_taints):
            return []
        if shape not in self._narrowed:
            worse = self._worse_nodes(filter.preferred, filter.tolerations)
            self._narrowed[shape] = [shape.excluding(names) for names in worse]
        return self._narrowed[shape]

    def _find_worse_nodes(
        self, preferred: tuple[Preference, ...], tolerations: tuple[Toleration, ...]
    ) -> list[frozenset[str]]:
        """For each tier but the last, the names of the nodes in the tiers below it."""
        nodes = self.state.nodes.by_name
        self.state.work += len(nodes)
        by_score: dict[int, list[str]] = defaultdict(list)
        for node in nodes.values():
            by_score[preference_score(node, preferred, tolerations)].append(node.name)
        found, worse = [], frozenset(nodes)
        for score in sorted(by_score, reverse=True)[:MAX_TIERS][:-1]:
            found.append(worse := worse.difference(by_score[score]))
        return found
