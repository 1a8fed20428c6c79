"""When and where a waiting ask will fit, if every allocation keeps to its time limit."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from math import inf
from typing import NamedTuple

from raykorn.actors.core.model import node_search
from raykorn.actors.core.model.ledger import Trial
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState

MembersByNode = dict[Node, list[Shape]]


class Plan(NamedTuple):
    start: float  # infinite if it needs the capacity of an allocation with no time limit
    members_on: MembersByNode  # what will run on each node; empty in a plan for quotas alone


def earliest_start(
    state: PartitionState,
    shape: Shape,
    quotas: Iterable[Quota],
    running: Iterable[Request],
    ends_by: Callable[[Request], float],
    on_nodes: bool,
) -> Plan | None:
    """End the running allocations one by one until the shape fits. None if it never does."""
    excess = {
        (quota, name): quota.used[name] + amount - quota.max[name]
        for quota in quotas
        for name, amount in shape.items
        if name in quota.max
    }
    # Of those with no time limit, the youngest are the likeliest to end soon.
    ending = iter(sorted(running, key=lambda request: (ends_by(request), -request.since)))
    start = -inf
    with state.ledger.trial() as trial:
        nodes = _FutureNodes(state, trial, shape) if on_nodes else None
        while True:
            if max(excess.values(), default=0) <= 0:
                members_on = nodes.place() if nodes else {}
                if members_on is not None:
                    return Plan(start, members_on)
            if (request := next(ending, None)) is None:
                return None
            start = ends_by(request)
            for quota, name in excess:
                if quota in request.app.limits:
                    excess[quota, name] -= request.shape.resources.get(name, 0)
            if nodes:
                nodes.vacate(request)


class _FutureNodes:
    """The nodes as allocations end. It counts what fits, to try a placement only if it may work.

    A gang that must stay in one rack, say, is counted for each rack. That is its domain. For any
    other shape, all nodes are in the one domain "".
    """

    def __init__(self, state: PartitionState, trial: Trial, shape: Shape) -> None:
        self._state = state
        self._trial = trial
        self._members = shape.members or (shape,)
        self._needed = Counter(self._members)  # how many members have each shape
        self._label = shape.same_label if shape.same_required else ""
        self._vacated: set[Node] = set()  # the nodes on which something has ended
        # By domain: how many members of each shape it would accept, in all and on each node.
        self._totals: dict[str, Counter[Shape]] = defaultdict(Counter)
        self._counts: dict[str, dict[Node, list[int]]] = defaultdict(dict)
        self._untried: dict[str, None] = {}  # domains whose totals have changed and are enough
        for node in state.nodes:
            self._count(node)

    def vacate(self, request: Request) -> None:
        assert request.node
        self._trial.vacate([request])
        self._vacated.add(request.node)
        self._count(request.node)

    def place(self) -> MembersByNode | None:
        while self._untried:
            domain, _ = self._untried.popitem()
            # Busy nodes come first, which leaves to other asks the capacity that is free now.
            nodes = sorted(self._counts[domain], key=lambda node: node not in self._vacated)
            if placement := node_search.fill(self._state, self._members, nodes):
                members_on: MembersByNode = {}
                for member, (node, _) in zip(self._members, placement, strict=True):
                    members_on.setdefault(node, []).append(member)
                return members_on
        return None

    def _count(self, node: Node) -> None:
        domain = node.labels.get(self._label) if self._label else ""
        counts = [self._state.nodes.count_accepted(node, shape) for shape in self._needed]
        if domain is None or not any(counts):
            return
        totals, before = self._totals[domain], self._counts[domain].get(node, [0] * len(counts))
        self._counts[domain][node] = counts
        for shape, old, new in zip(self._needed, before, counts, strict=True):
            totals[shape] += new - old
        if totals >= self._needed:
            self._untried[domain] = None
