"""`raykorn.packing: gpu`: an ask goes to the node where it strands the least GPU capacity.

A node's usable capacity is the GPU capacity that typical asks could still use there: on devices
that are free enough for them, and only as much as its free CPUs and memory can serve. An ask goes
where it lowers that the least. What is typical is learnt from the asks seen so far.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from functools import lru_cache
from typing import NamedTuple

from raykorn.actors.core.model.node_index import NodePredicate
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.ranking import Entry
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.records import Order
from raykorn.actors.core.policies.interface import Policies, Policy
from raykorn.protocol.resources import GPU, MILLI

TYPICAL_SIZES = 32  # the commonest so many sizes of ask count as typical
RELEARN_EVERY = 2048  # asks; before the first time, also at each power of two
MAX_RANKINGS = 256
ROUNDED_TO_BITS = 3  # once there are more sizes than rankings; it takes off a fifth at most

Size = tuple[tuple[str, int], ...]  # a shape's `items`


class _TypicalAsk(NamedTuple):
    weight: float  # its fraction of all the typical asks
    gpu: int
    needs: list[tuple[int, int]]  # for each other resource, its index in `names` and the amount


class _Workload:
    """The typical asks at one moment, and what they make each node worth."""

    def __init__(self, seen: Counter[Size]) -> None:
        common = [(dict(size), count) for size, count in seen.most_common(TYPICAL_SIZES)]
        total = sum(count for _, count in common)
        # The resources other than GPUs that they need.
        self._names = sorted({name for needs, _ in common for name in needs} - {GPU})
        self._asks = [
            _TypicalAsk(
                weight=count / total,
                gpu=needs[GPU],
                needs=[(i, needs[name]) for i, name in enumerate(self._names) if name in needs],
            )
            for needs, count in common
        ]
        self._usable = lru_cache(maxsize=20_000)(self._compute_usable)

    def stranded_by(self, node: Node, shape: Shape) -> float:
        """How much usable capacity the node would lose to an ask of this shape."""
        if not node.free[GPU]:
            return 0.0
        devices = [MILLI - node.gpu_use[device] for device in node.gpus]
        free = tuple(node.free[name] for name in self._names)
        before = self._usable(free, tuple(sorted(devices)))
        for device in node.pick_devices(shape):
            devices[device] -= min(shape.gpu, MILLI)
        free = tuple(node.free[name] - shape.resources.get(name, 0) for name in self._names)
        return round(before - self._usable(free, tuple(sorted(devices))), 3)

    def _compute_usable(self, free: tuple[int, ...], devices: tuple[int, ...]) -> float:
        """`devices` holds the free thousandths of each GPU, in ascending order."""
        average = 0.0
        for weight, gpu, needs in self._asks:
            usable = sum(devices[bisect_left(devices, min(gpu, MILLI)) :])
            if usable >= gpu:
                for index, amount in needs:
                    usable = min(usable, max(free[index], 0) // amount * max(gpu, MILLI))
                average += weight * usable
        return average


class _NodeRanking:
    """The nodes that have enough free for one size of ask, best first."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []  # sorted; each ends with its node
        self.entry_of: dict[Node, Entry] = {}
        self.mark = -1  # how far it has read the node index's log of changes


class GpuPacking(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        self._seen: Counter[Size] = Counter()  # asks with a GPU; older ones count for less
        self._asks_seen = 0
        self._workload = _Workload(self._seen)
        self._rankings: OrderedDict[Size, _NodeRanking] = OrderedDict()  # least recently used first
        self._rounds_sizes = False

    def on_request_added(self, request: Request) -> None:
        if not (request.shape.gpu and request.app.queue.properties.packs_gpus):
            return
        self._seen[request.shape.items] += 1
        self._asks_seen += 1
        if self._asks_seen % RELEARN_EVERY == 0:
            self._relearn()
            common = self._seen.most_common(8 * TYPICAL_SIZES)
            self._seen = Counter({size: count // 2 for size, count in common})
        elif self._asks_seen.bit_count() == 1:
            self._relearn()

    def rank(self, queue: Queue, order: Order) -> Order:
        return order._replace(find_node=self._find_node) if queue.properties.packs_gpus else order

    def _relearn(self) -> None:
        self._workload = _Workload(self._seen)
        self._rankings.clear()

    def _find_node(self, shape: Shape, allowed: NodePredicate | None) -> Node | None:
        nodes = self.state.nodes
        if shape.required_node or not nodes.capacity[GPU]:
            return nodes.find(shape, allowed)
        for entry in self._ranking_for(shape).entries:
            node: Node = entry[-1]
            if (
                node in nodes
                and nodes.accepts(node, shape)
                and (not allowed or allowed(node, shape))
            ):
                return node
        return None

    def _ranking_for(self, shape: Shape) -> _NodeRanking:
        """Only the nodes that have changed since it was last used are scored again."""
        nodes = self.state.nodes
        if self._rounds_sizes:
            shape = Shape({name: _rounded_down(name, amount) for name, amount in shape.items})
        ranking = self._rankings[shape.items] = self._rankings.pop(shape.items, _NodeRanking())
        if len(self._rankings) > MAX_RANKINGS:
            self._rankings.popitem(last=False)
            self._rounds_sizes = True  # or else each new size would score every node
        changed, ranking.mark = nodes.changes_since(ranking.mark)
        for node in changed:
            if old := ranking.entry_of.pop(node, None):
                del ranking.entries[bisect_left(ranking.entries, old)]
            usual_entry = nodes.ranking.entry_of.get(node)  # None if the node has been removed
            if usual_entry and all(node.free[name] >= amount for name, amount in shape.items):
                # Nodes with no GPUs come first, and the usual order of nodes breaks ties.
                score = (bool(node.gpus), self._workload.stranded_by(node, shape), node.free[GPU])
                ranking.entry_of[node] = entry = (*score, *usual_entry)
                insort(ranking.entries, entry)
        return ranking


def _rounded_down(name: str, amount: int) -> int:
    dropped = 0 if name == GPU else max(amount.bit_length() - ROUNDED_TO_BITS, 0)
    return amount >> dropped << dropped
