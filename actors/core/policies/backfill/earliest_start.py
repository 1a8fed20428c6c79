"""When and where a waiting ask will fit, if every allocation ends when it is forecast to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from raykorn.actors.core.model import node_search
from raykorn.actors.core.model.ledger import Trial
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.protocol.resources import Resources

WORK_PER_NODE = 4

MembersByNode = dict[Node, list[Shape]]


class Plan(NamedTuple):
    start: float  # infinite if it needs the capacity of an allocation with no time limit
    members_on: MembersByNode  # what will run on each node; empty in a plan for quotas alone


def earliest_start(
    state: PartitionState,
    shape: Shape,
    quotas: Iterable[Quota],
    ending: Iterator[tuple[float, Request]],
    on_nodes: bool,
) -> Plan | None:
    """End the running allocations one by one until the shape fits. None if it never does."""
    excess = {
        (quota, name): quota.used[name] + amount - quota.max[name]
        for quota in quotas
        for name, amount in shape.items
        if name in quota.max
    }
    if on_nodes and not _has_nodes_large_enough(state, shape):
        return None
    start = -inf
    with state.ledger.trial() as trial:
        nodes = _FutureNodes(state, trial, shape) if on_nodes else None
        while True:
            if not excess or max(excess.values()) <= 0:
                members_on = nodes.place() if nodes else {}
                if members_on is not None:
                    return Plan(start, members_on)
            if (following := next(ending, None)) is None:
                return None
            state.work += 1
            if following[1].is_permanent:
                continue
            start, request = following
            for quota, name in excess:
                if quota in request.app.limits:
                    excess[quota, name] -= request.shape.resources.get(name, 0)
            if nodes:
                nodes.vacate(request)


def _has_nodes_large_enough(state: PartitionState, shape: Shape) -> bool:
    """This spares a walk of all that runs for an ask that could never start."""
    for member in shape.distinct_members():
        for node in state.nodes.by_name.values():
            state.work += 1
            if node.could_hold(member):
                break
        else:
            return False
    return True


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
        # The nodes on which something has ended, each with what it would then have free.
        self._vacated: dict[Node, Resources] = {}
        # What has ended on a node is put into the trial only once that may make room for a member.
        self._put_off: dict[Node, list[Request]] = defaultdict(list)
        # By domain: how many members of each shape it would accept, in all and on each node.
        self._totals: dict[str, Counter[Shape]] = defaultdict(Counter)
        self._counts: dict[str, dict[Node, list[int]]] = defaultdict(dict)
        self._untried: dict[str, None] = {}  # domains whose totals have changed and are enough
        with_room = {n for member in self._needed for n in state.nodes.shortlist(member.items)}
        for node in sorted(with_room, key=state.nodes.ranking.entry_of.__getitem__):
            self._count(node)

    def vacate(self, request: Request) -> None:
        node = request.node
        assert node
        if (free := self._vacated.get(node)) is None:
            free = self._vacated[node] = node.free.copy()
        for name, amount in request.shape.items:
            free[name] += amount
        self._put_off[node].append(request)
        for member in self._needed:
            for name, amount in member.items:
                if free[name] < amount:
                    break
            else:
                self._trial.vacate(self._put_off.pop(node))
                self._count(node)
                return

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
        self._state.work += WORK_PER_NODE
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
