"""When a blocked ask will fit, if all that runs keeps to its limit and nothing new starts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from math import inf
from typing import NamedTuple

from raykorn.actors.core import gangs
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.shapes import Shape

Held = dict[Node, list[Shape]]


class Plan(NamedTuple):
    start: float  # infinite if it needs the room of something that has no limit
    held: Held


def plan(
    shape: Shape,
    quotas: Iterable[Quota],
    nodes: Iterable[Node] | None,
    running: Iterable[Request],
    ends: Callable[[Request], float],
) -> Plan | None:
    """With no nodes, for the quotas alone. None if it would never fit."""
    short = {
        (quota, name): quota.used[name] + amount - quota.max[name]
        for quota in quotas
        for name, amount in shape.items
        if name in quota.max
    }
    room = None if nodes is None else Room(shape, nodes)
    # Of those with no limit, the youngest are the likeliest to end soon.
    ending, start = iter(sorted(running, key=lambda request: (ends(request), -request.since))), -inf
    while True:
        if (
            max(short.values(), default=0) <= 0
            and (held := room.places() if room else {}) is not None
        ):
            return Plan(start, held)
        if (request := next(ending, None)) is None:
            return None
        start = ends(request)
        for quota, name in short:
            if quota in request.app.limits:
                short[quota, name] -= request.shape.resources.get(name, 0)
        if room:
            room.free(request)


class Room:
    """The nodes as they will be. It counts places, to try a placement only when it may work."""

    def __init__(self, shape: Shape, nodes: Iterable[Node]) -> None:
        self._members = shape.members or (shape,)
        self._wanted = Counter(self._members)
        self._label = shape.same * shape.same_required
        self._ghosts: dict[Node, Node] = {}
        self._places: dict[str, Counter[Shape]] = defaultdict(Counter)  # by domain
        self._useful: dict[str, dict[Node, list[int]]] = defaultdict(dict)
        self._promising: dict[str, None] = {}
        for node in nodes:
            self._count(node, node)

    def free(self, request: Request) -> None:
        node = request.node
        assert node
        if node not in self._ghosts:
            self._ghosts[node] = node.without(())
        self._ghosts[node].book(request.shape, request.devices, -1)
        self._count(node, self._ghosts[node])

    def places(self) -> Held | None:
        while self._promising:
            # Busy nodes first, which leaves the room that is free now to others.
            nodes = sorted(
                self._useful[self._promising.popitem()[0]], key=lambda n: n not in self._ghosts
            )
            real = {self._ghosts.get(node, node): node for node in nodes}
            if places := gangs.fill(self._members, list(real)):
                held: Held = {}
                for member, (ghost, _) in zip(self._members, places, strict=True):
                    held.setdefault(real[ghost], []).append(member)
                return held
        return None

    def _count(self, node: Node, ghost: Node) -> None:
        domain = node.labels.get(self._label) if self._label else ""
        counts = [ghost.places_for(kind) for kind in self._wanted]
        if domain is not None and any(counts):
            places, before = self._places[domain], self._useful[domain].get(node, [0] * len(counts))
            self._useful[domain][node] = counts
            for kind, old, new in zip(self._wanted, before, counts, strict=True):
                places[kind] += new - old
            if places >= self._wanted:
                self._promising[domain] = None
