"""`raykorn.packing: gpu`: the node where an ask strands the least of the GPUs.

A node is worth the GPU room that typical asks could still use there: room on devices that are free
enough for them, and only as much as its CPUs and memory can serve. An ask goes where it lowers that
the least. What is typical is learnt from the asks seen so far.
"""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from functools import lru_cache

from raykorn.actors.core.model.nodes import Allowed, Node, NodeIndex
from raykorn.actors.core.ranking import Entry
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.resources import GPU, MILLI

TYPICAL = 32  # kinds of ask
RELEARN_EVERY = 2048  # asks; at first, more often
LADDERS = 256
Items = tuple[tuple[str, int], ...]


class Ladder:
    """The nodes that have room for one size of ask, best first."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.by_node: dict[Node, Entry] = {}
        self.mark = -1  # in the node index's log of changes


class Packer:
    def __init__(self, nodes: NodeIndex) -> None:
        self._nodes = nodes
        self._seen: Counter[Items] = Counter()
        self._count = 0
        self._learn()

    def note(self, shape: Shape) -> None:
        self._seen[shape.items] += 1
        self._count += 1
        if self._count % RELEARN_EVERY == 0:
            self._learn()
            common = self._seen.most_common(8 * TYPICAL)
            self._seen = Counter({items: times // 2 for items, times in common})
        elif self._count.bit_count() == 1:
            self._learn()

    def find(self, shape: Shape, allowed: Allowed = None) -> Node | None:
        if shape.required_node or not self._nodes.capacity[GPU]:
            return self._nodes.find(shape, allowed)
        for entry in self._ladder(shape).entries:
            node: Node = entry[-1]
            if node.entry and node.accepts(shape) and (not allowed or allowed(node, shape)):
                return node
        return None

    def _ladder(self, shape: Shape) -> Ladder:
        ladder = self._ladders[shape.items] = self._ladders.pop(shape.items, Ladder())
        if len(self._ladders) > LADDERS:
            self._ladders.popitem(last=False)
        changed, ladder.mark = self._nodes.changes(ladder.mark)
        for node in changed:
            if old := ladder.by_node.pop(node, None):
                del ladder.entries[bisect_left(ladder.entries, old)]
            if node.entry and all(node.free[name] >= amount for name, amount in shape.items):
                standing = (bool(node.gpus), self._loss(node, shape), node.free[GPU])
                ladder.by_node[node] = entry = (*standing, *node.entry)
                insort(ladder.entries, entry)
        return ladder

    def _loss(self, node: Node, shape: Shape) -> float:
        if not node.free[GPU]:
            return 0.0
        devices = [MILLI - node.gpu_use[device] for device in node.gpus]
        free = tuple(node.free[name] for name in self._names)
        before = self._worth(free, tuple(sorted(devices)))
        for device in node.pick_devices(shape):
            devices[device] -= min(shape.gpu, MILLI)
        free = tuple(node.free[name] - shape.resources.get(name, 0) for name in self._names)
        return round(before - self._worth(free, tuple(sorted(devices))), 3)

    def _learn(self) -> None:
        common = [(dict(items), times) for items, times in self._seen.most_common(TYPICAL)]
        names = self._names = sorted({name for needs, _ in common for name in needs} - {GPU})
        whole = sum(times for _, times in common) or 1
        kinds = [
            (
                times / whole,
                needs[GPU],
                [(n, needs[name]) for n, name in enumerate(names) if name in needs],
            )
            for needs, times in common
        ]

        @lru_cache(maxsize=20_000)
        def worth(free: tuple[int, ...], devices: tuple[int, ...]) -> float:
            value = 0.0
            for weight, gpu, needs in kinds:
                usable = sum(devices[bisect_left(devices, min(gpu, MILLI)) :])
                if usable >= gpu:
                    for place, amount in needs:
                        usable = min(usable, max(free[place], 0) // amount * max(gpu, MILLI))
                    value += weight * usable
            return value

        self._worth = worth
        self._ladders: OrderedDict[Items, Ladder] = OrderedDict()
