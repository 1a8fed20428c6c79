"""The partition's nodes in sorted order, and the search for the first that accepts a shape.

A search need not start from the first node each time. For each shape, a cursor remembers where
the last search stopped. The nodes before that point refused the shape, and can only have come to
accept it by changing. So the next search looks at those of them that are in the log of changes,
and then goes on from the cursor. A shape with no cursor has `free_capacity.py` to rule out nodes.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from heapq import heappop, heappush
from itertools import count, islice
from math import inf
from typing import NamedTuple
from weakref import WeakKeyDictionary

from raykorn.actors.core.model.free_capacity import FreeCapacity, Shortlist
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.ranking import Entry, Key, Ranking
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Amounts, Shape
from raykorn.actors.core.model.topology import Topology
from raykorn.protocol.messages import SetNode
from raykorn.protocol.resources import GPU, MILLI, Resources

FEW_NODES = 32  # looking at so many costs no more than asking for a shortlist

NodePredicate = Callable[[Node, Shape], bool]  # a further test that a node must pass
FindNode = Callable[[Shape, NodePredicate | None], Node | None]


class NodeReservation(NamedTuple):
    """A policy keeps some shapes off a node, for the sake of one waiting ask."""

    request: Request
    excludes: Callable[[Shape], bool]


class _Cursor:
    """Where the last search for one shape stopped."""

    __slots__ = ("position", "candidates", "changes_seen")

    def __init__(self) -> None:
        self.position: Key = ()  # the nodes with smaller keys refused the shape
        self.candidates: list[Entry] = []  # a heap of those that have since come to accept it
        self.changes_seen = -1  # how many changes there had been at the time


class NodeIndex:
    def __init__(self) -> None:
        self.by_name: dict[str, Node] = {}
        self.capacity: Resources = defaultdict(int)  # the sum over all nodes
        self.topology = Topology(self.by_name)
        self.reservations: dict[Node, NodeReservation] = {}
        self.revision = 0  # grows when a node is added, updated or removed
        self.ranking: Ranking[Node] = Ranking()  # the order in which nodes are tried

        self._direction = 1  # +1 puts the fullest node first, and -1 the emptiest
        self._resource_weights: Mapping[str, float] = {}  # what each resource counts for in that
        # For each node, what one free unit of each resource adds to its free share.
        self._unit_weights: dict[Node, tuple[tuple[str, float], ...]] = {}
        self._log: list[Node] = []  # the node of each recent change, oldest first
        self._log_start = 0  # how many changes came before the first in the log
        self._longest_log = 0  # reading more than this costs more than a new search
        self.mark = 0  # how many changes there have been
        self._cursors: WeakKeyDictionary[Shape, _Cursor] = WeakKeyDictionary()
        self._free = FreeCapacity(self.by_name, self.changes_since)
        self._serial = count()

    def __iter__(self) -> Iterator[Node]:
        return iter(self.ranking)

    def __contains__(self, node: Node) -> bool:
        """False for a node that was removed, even if another has taken its name."""
        return node in self.ranking.entry_of

    # Changes

    def sort_by(self, resource_weights: Mapping[str, float], fullest_first: bool) -> None:
        self._resource_weights = resource_weights
        self._direction = 1 if fullest_first else -1
        for node in self.by_name.values():
            self._weigh(node)

    def set(self, message: SetNode) -> Node:
        """Add a node, or update it."""
        node = self.by_name.get(message.name) or Node(
            message.name, next(self._serial), self.topology
        )
        self.by_name[node.name] = node
        self._longest_log = 2 * len(self.by_name)
        self._resize(node, message.capacity)
        node.labels, node.taints = message.labels, message.taints
        node.generation, node.drained = message.generation, message.drained
        node.drain_at, node.soft_taints = message.drain_at, message.soft_taints
        self.revision += 1
        self.topology.nodes_changed()
        self._weigh(node)
        return node

    def remove(self, node: Node) -> None:
        self._resize(node, {})
        self.ranking.discard(node)
        self._free.forget(node)
        del self.by_name[node.name], self._unit_weights[node]
        self.revision += 1
        self.topology.nodes_changed()

    def changed(self, node: Node) -> None:
        """Move the node to its place in the order, and log that it may accept other shapes."""
        free, free_share, log = node.free, 0.0, self._log
        for name, weight in self._unit_weights[node]:
            free_share += free[name] * weight
        score = self._direction * int(free_share * 1e12 + 0.5)  # rounded, so that equal nodes tie
        # The number of the change tells apart two nodes that have had the same name.
        self.ranking.put(node, (score, node.name, self.mark))
        self.mark += 1
        log.append(node)
        if len(log) > self._longest_log:
            dropped = len(log) // 2
            del log[:dropped]
            self._log_start += dropped

    def changes_since(self, mark: int) -> tuple[Iterable[Node], int]:
        """At least the nodes that have changed since the mark, and the mark to pass next time."""
        if mark == self.mark:
            return (), mark
        if mark < self._log_start:
            return self.by_name.values(), self.mark
        return dict.fromkeys(self._log[mark - self._log_start :]), self.mark

    # One node

    def accepts(self, node: Node, shape: Shape) -> bool:
        """Whether an ask of this shape could be granted on the node now."""
        if not node.has_capacity_for(shape):
            return False
        if (shape.has_node_constraints or node.drained) and not node.suits(shape):
            return False
        return node not in self.reservations or not self.reservations[node].excludes(shape)

    def count_accepted(self, node: Node, shape: Shape) -> int:
        """How many asks of this shape the node would accept together."""
        return node.count_fitting(shape.items) if self.accepts(node, shape) else 0

    def reserved_for(self, node: Node) -> Request | None:
        return self.reservations[node].request if node in self.reservations else None

    def is_reserved_against(self, node: Node, shape: Shape) -> bool:
        return node in self.reservations and self.reservations[node].excludes(shape)

    # Searching

    def shortlist(self, amounts: Amounts) -> Shortlist | Collection[Node]:
        """At least the nodes that have so much free. Not for use in a trial that hides changes."""
        if len(self.by_name) <= FEW_NODES // 4:
            return self.by_name.values()
        return self._free.shortlist(amounts)

    def in_order(self, shape: Shape) -> Iterator[Node]:
        """At least the nodes that have enough free for the shape, in order."""
        nodes = iter(self.ranking)
        yield from islice(nodes, FEW_NODES)
        if len(self.by_name) > FEW_NODES:
            if len(shortlist := self._free.shortlist(shape.items)) < len(self.by_name) // 8:
                nodes = iter(sorted(shortlist, key=self.ranking.entry_of.__getitem__))
            yield from nodes

    def find(self, shape: Shape, allowed: NodePredicate | None = None) -> Node | None:
        """The first node in order that accepts the shape, and is allowed."""
        if allowed:
            accepting = (node for node in self.in_order(shape) if self.accepts(node, shape))
            return next((node for node in accepting if allowed(node, shape)), None)
        if shape.required_node:
            only = self.by_name.get(shape.required_node)
            return only if only and self.accepts(only, shape) else None
        entries = self.ranking.entries
        if not entries:
            return None
        first: Node = entries[0][-1]
        if self.accepts(first, shape):
            return first
        if shape.has_pod_affinity:  # a node can come to accept it without changing, so no cursor
            return next((node for node in self.in_order(shape) if self.accepts(node, shape)), None)

        if (cursor := self._cursors.get(shape)) is None:
            cursor = self._cursors[shape] = _Cursor()
        start = self._update_cursor(cursor, shape)
        while cursor.candidates:
            candidate: Node = cursor.candidates[0][-1]
            if self.ranking.entry_of.get(candidate) is cursor.candidates[0]:
                return candidate
            heappop(cursor.candidates)  # the node has changed again since
        onwards = (entries[index][-1] for index in range(start, len(entries)))
        for node in onwards if start else self.in_order(shape):
            if self.accepts(node, shape):
                cursor.position = self.ranking.entry_of[node][:-1]
                return node
        cursor.position = (inf,)
        return None

    def _update_cursor(self, cursor: _Cursor, shape: Shape) -> int:
        """Find the changed nodes before the cursor that accept the shape. Returns its index."""
        log, entry_of = self._log, self.ranking.entry_of
        start = bisect_left(self.ranking.entries, cursor.position)
        unseen = self.mark - cursor.changes_seen
        cursor.changes_seen += unseen
        if unseen > len(log) or unseen + len(cursor.candidates) > start:
            # The log does not go back far enough, or a search from the first node is cheaper.
            cursor.position, cursor.candidates = (), []
            return 0
        for node in dict.fromkeys(log[len(log) - unseen :]):
            entry = entry_of.get(node)
            if entry and entry < cursor.position and self.accepts(node, shape):
                heappush(cursor.candidates, entry)
        return start

    def _resize(self, node: Node, capacity: Resources) -> None:
        for name in node.capacity | capacity:
            growth = capacity.get(name, 0) - node.capacity.get(name, 0)
            node.free[name] += growth
            self.capacity[name] += growth
        node.capacity = capacity
        node.gpus = range(capacity.get(GPU, 0) // MILLI)

    def _weigh(self, node: Node) -> None:
        weights = {
            name: weight
            for name, weight in self._resource_weights.items()
            if weight and node.capacity.get(name)
        }
        total = sum(weights.values())
        self._unit_weights[node] = tuple(
            (name, weight / total / node.capacity[name]) for name, weight in weights.items()
        )
        self.changed(node)
