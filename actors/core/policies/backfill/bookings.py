"""The bookings in force, and whom they bind.

Each kind of ask has one on nodes, so that a wait for GPUs leaves no wait for CPUs unprotected. An
ask that a quota blocks books that quota instead. Holders heed only those before them, so no two
can wait for each other.
"""

from collections.abc import Hashable, Iterator
from itertools import takewhile
from math import inf

from raykorn.actors.core.lines import Line
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.backfill.booking import Booking
from raykorn.actors.core.shapes import Shape

MAX_ON_NODES = 16


class Bookings:
    def __init__(self) -> None:
        self.on_nodes: dict[Hashable, Booking] = {}  # by kind, the oldest first
        self.on_quotas: dict[Quota, Booking] = {}

    def __bool__(self) -> bool:
        return bool(self.on_nodes or self.on_quotas)

    def __iter__(self) -> Iterator[Booking]:
        return iter([*self.on_nodes.values(), *self.on_quotas.values()])

    @property
    def first(self) -> Booking | None:
        return next(iter(self.on_nodes.values()), None)

    @property
    def promised(self) -> Booking | None:
        """The first, if its plan is up to date and rests on time limits alone."""
        first = self.first
        is_firm = first and first.planned > -inf and first.plan.start < inf and not first.evictions
        return first if is_firm else None

    def get(self, shape: Shape, quota: Quota | None) -> Booking | None:
        return self.on_quotas.get(quota) if quota else self.on_nodes.get(shape.kind)

    def add(self, booking: Booking) -> None:
        if booking.quota:
            self.on_quotas[booking.quota] = booking
        else:
            self.on_nodes[booking.shape.kind] = booking

    def remove(self, booking: Booking) -> None:
        if booking.quota:
            del self.on_quotas[booking.quota]
        else:
            del self.on_nodes[booking.shape.kind]

    def around(self, limits: tuple[Quota, ...]) -> list[Booking]:
        """Those that an ask with these limits can meet, in their order."""
        found = list(self.on_nodes.values())
        if self.on_quotas:
            found += sorted(filter(None, map(self.on_quotas.get, limits)), key=lambda b: b.serial)
        return found

    def binding(self, request: Request, line: Line) -> list[Booking]:
        found, is_before = [], True
        for booking in () if line.shape.required_node else self.around(line.limits):
            holder = booking.request
            is_before &= holder is not request
            if not outranks(request, holder) if is_before else outranks(holder, request):
                found.append(booking)
        return found

    def admit(self, node: Node, shape: Shape) -> bool:
        return all(booking.admits(node, shape) for booking in self.on_nodes.values())


def books_ahead(line: Line) -> bool:
    """The others reserve a node, as in YuniKorn."""
    plain = not (line.shape.choosy or line.shape.required_node)
    return plain and line.leaf.policy.reservation != "node"


def outranks(one: Request, other: Request) -> bool:
    """By priority, or by size where the smallest go first. Fair share is no reason."""
    ours, theirs = one.app.queue, other.app.queue
    if ours is theirs:
        if one.priority != other.priority and ours.policy.by_priority:
            return one.priority > other.priority
        return ours.policy.smallest_first and one.app.rank < other.app.rank
    fork = next(queue for queue in ours.chain if queue in theirs.chain)

    def priority(request: Request) -> int:
        seen = request.priority
        for queue in takewhile(lambda queue: queue is not fork, request.app.queue.chain):
            seen = queue.policy.priority_offset + (0 if queue.policy.priority_fence else seen)
        return seen

    return fork.policy.by_priority and priority(one) > priority(other)
