"""Nodes, their GPUs, and the index that finds room for a shape."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from heapq import heappop, heappush
from math import inf
from typing import TYPE_CHECKING

from raykorn.actors.core import filters
from raykorn.actors.core.policies.ordering import NODE_ORDERS
from raykorn.actors.core.ranking import Entry, Ranking
from raykorn.actors.core.shapes import Shape
from raykorn.actors.core.topology import Topology
from raykorn.protocol.filters import CORDON, Taint
from raykorn.protocol.messages import Devices, SetNode
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, Resources

if TYPE_CHECKING:
    from raykorn.actors.core.model.records import Request


class Node:
    __slots__ = (
        "name", "generation", "capacity", "labels", "drained", "free", "gpus", "gpu_use",
        "requests", "foreign", "reserved_for", "entry", "weights", "taints", "topology",
    )  # fmt: skip

    def __init__(self, name: str, topology: Topology) -> None:
        self.name = name
        self.topology = topology
        self.taints: tuple[Taint, ...] = ()
        self.generation = ""
        self.capacity: Resources = {}
        self.labels: dict[str, str] = {}
        self.drained = False
        self.free: Resources = defaultdict(int)  # below zero when overcommitted
        self.gpus = range(0)
        self.gpu_use: dict[int, int] = defaultdict(int)  # thousandths of each device
        self.requests: dict[str, Request] = {}
        self.foreign: dict[str, tuple[Shape, Devices]] = {}
        self.reserved_for: Request | None = None
        self.entry: Entry | None = None
        self.weights: tuple[tuple[str, float], ...] = ()

    def suits(self, shape: Shape) -> bool:
        """Whether the shape may run here at all. A drain lets through what needs this node."""
        return not self.mismatch(shape) and (not self.drained or shape.required_node == self.name)

    @property
    def schedulable(self) -> bool:
        return not (self.drained or any(taint.key == CORDON for taint in self.taints))

    def mismatch(self, shape: Shape) -> str:
        """What of the shape this node does not match, if anything."""
        if shape.required_node and shape.required_node != self.name:
            return "its required node"
        if shape.selector and not shape.selector.items() <= self.labels.items():
            return shape.selector_text
        return filters.mismatch(self, shape.filter) if shape.filter else ""

    def has_room(self, shape: Shape) -> bool:
        free = self.free
        for name, amount in shape.items:
            if free[name] < amount:
                return False
        if shape.choosy and self.topology.objection(self, shape):
            return False
        return not shape.gpu or all(
            self.gpu_use[device] + min(shape.gpu, MILLI) <= MILLI
            for device in self.pick_devices(shape)
        )

    def accepts(self, shape: Shape) -> bool:
        if not self.has_room(shape) or ((shape.picky or self.drained) and not self.suits(shape)):
            return False
        return self.reserved_for is None or not self.is_reserved_against(shape)

    def is_reserved_against(self, shape: Shape) -> bool:
        """A reservation stops smaller asks from overtaking. Among the others, policy decides."""
        holder = self.reserved_for
        if holder is None or shape.required_node:
            return False
        return bool(holder.shape.required_node) or not shape.covers(holder.shape)

    def could_hold(self, shape: Shape) -> bool:
        """Whether the shape would fit if all our work here ended."""
        return self.suits(shape) and all(
            self.capacity.get(name, 0)
            - sum(s.resources.get(name, 0) for s, _ in self.foreign.values())
            >= amount
            for name, amount in shape.items
        )

    def pick_devices(self, shape: Shape) -> Devices:
        """The fullest GPUs that have room, which leaves whole ones whole; else the emptiest."""
        if not shape.gpu:
            return ()
        room, use = MILLI - min(shape.gpu, MILLI), self.gpu_use
        best = sorted(self.gpus, key=lambda d: -use[d] if use[d] <= room else use[d])
        return tuple(sorted(best[: -(-shape.gpu // MILLI)]))

    def book(self, shape: Shape, devices: Devices, sign: int) -> None:
        free = self.free
        for name, amount in shape.items:
            free[name] -= sign * amount
        for device in devices:
            self.gpu_use[device] += sign * min(shape.gpu, MILLI)
        if shape.tags:
            self.topology.count(self, shape.tags, sign)

    def places_for(self, shape: Shape) -> int:
        """How many of the shape it would accept."""
        if not self.accepts(shape):
            return 0
        most = min(self.free[name] // amount for name, amount in shape.items)
        if shape.gpu:
            share = min(shape.gpu, MILLI)
            shares = sum(max(MILLI - self.gpu_use[device], 0) // share for device in self.gpus)
            most = min(most, shares // -(-shape.gpu // MILLI))
        return most

    def without(self, requests: Iterable[Request]) -> Node:
        """A copy to plan on, as if these had ended."""
        ghost = Node(self.name, Topology({}))
        ghost.capacity, ghost.labels, ghost.taints = self.capacity, self.labels, self.taints
        ghost.drained, ghost.reserved_for, ghost.gpus = self.drained, self.reserved_for, self.gpus
        ghost.free, ghost.gpu_use = self.free.copy(), self.gpu_use.copy()
        for request in requests:
            ghost.book(request.shape, request.devices, -1)
        return ghost

    def idleness(self) -> int:
        """The weighted share of the node that is free, in parts of 1e12."""
        free, share = self.free, 0.0
        for name, weight in self.weights:
            share += free[name] * weight
        return int(share * 1e12 + 0.5)  # so that nodes which are alike tie


Allowed = Callable[[Node, Shape], bool] | None  # a further test of a node, or none


class NodeIndex:
    """The nodes in the policy's order.

    A search for a shape goes on from where its last one ended, the shape's `floor`. A node before
    that can only have come to fit by changing, so the log of changes says which to look at again.
    """

    def __init__(self, config: PartitionConfig) -> None:
        self.by_name: dict[str, Node] = {}
        self.capacity: Resources = defaultdict(int)
        self.topology = Topology(self.by_name)
        self._order: Ranking[Node] = Ranking()
        self._log: list[Node] = []
        self._forgotten = 0  # how many changes came before the log's first
        self.configure(config)

    def __iter__(self) -> Iterator[Node]:
        return iter(self._order)

    def configure(self, config: PartitionConfig) -> None:
        self._score = NODE_ORDERS[config.node_policy]
        self._weights = config.node_weights or {CPU: 1.0, MEMORY: 1.0}
        for node in self.by_name.values():
            self._weigh(node)

    def set(self, message: SetNode) -> Node:
        node = self.by_name.get(message.name) or Node(message.name, self.topology)
        self.by_name[node.name] = node
        self._resize(node, message.capacity)
        node.labels, node.drained = message.labels, message.drained
        node.generation, node.taints = message.generation, message.taints
        self.topology.nodes_changed()
        self._weigh(node)
        return node

    def remove(self, node: Node) -> None:
        self._resize(node, {})
        self._order.discard(node)
        del self.by_name[node.name]
        self.topology.nodes_changed()

    def changed(self, node: Node) -> None:
        log = self._log
        # The change's number keeps apart the entries of two nodes that bore one name.
        self._order.put(node, (self._score(node.idleness()), node.name, self._forgotten + len(log)))
        log.append(node)
        if len(log) > 2 * len(self.by_name):  # by then, starting again is cheaper
            dropped = len(log) // 2
            del log[:dropped]
            self._forgotten += dropped

    def changes(self, since: int) -> tuple[Iterable[Node], int]:
        """At least the nodes that have changed since that mark, and the new mark."""
        log, mark = self._log, self._forgotten + len(self._log)
        if since < self._forgotten:
            return self.by_name.values(), mark
        return dict.fromkeys(log[since - self._forgotten :]), mark

    def find(self, shape: Shape, allowed: Allowed = None) -> Node | None:
        """The first node in order that accepts the shape."""
        if allowed:
            return next((n for n in self._order if n.accepts(shape) and allowed(n, shape)), None)
        if shape.required_node:
            only = self.by_name.get(shape.required_node)
            return only if only and only.accepts(shape) else None
        entries = self._order.entries
        if not entries:
            return None
        node: Node = entries[0][-1]
        if node.accepts(shape):
            return node
        if shape.choosy:  # what happens on one node can change whether others fit
            return next((node for node in self._order if node.accepts(shape)), None)

        start = self._catch_up(shape)
        while shape.passed:
            passed: Node = shape.passed[0][-1]
            if passed.entry is shape.passed[0]:
                return passed
            heappop(shape.passed)
        for place in range(start, len(entries)):
            later: Node = entries[place][-1]
            if later.accepts(shape):
                shape.floor = entries[place][:-1]
                return later
        shape.floor = (inf,)
        return None

    def _catch_up(self, shape: Shape) -> int:
        """Note the nodes before the shape's floor that fit by now. Returns the floor's place."""
        start = bisect_left(self._order.entries, shape.floor)
        unseen = self._forgotten + len(self._log) - shape.seen
        shape.seen += unseen
        if unseen > len(self._log) or unseen + len(shape.passed) > start:
            shape.floor, shape.passed = (), []
            return 0
        for node in dict.fromkeys(self._log[len(self._log) - unseen :]):
            if node.entry and node.entry < shape.floor and node.accepts(shape):
                heappush(shape.passed, node.entry)
        return start

    def _resize(self, node: Node, capacity: Resources) -> None:
        for name in node.capacity | capacity:
            growth = capacity.get(name, 0) - node.capacity.get(name, 0)
            node.free[name] += growth
            self.capacity[name] += growth
        node.capacity = capacity
        node.gpus = range(capacity.get(GPU, 0) // MILLI)

    def _weigh(self, node: Node) -> None:
        present = {n: w for n, w in self._weights.items() if w and node.capacity.get(n)}
        whole = sum(present.values())
        node.weights = tuple((n, w / whole / node.capacity[n]) for n, w in present.items())
        self.changed(node)
