"""The backfill reservations in force, and which asks must respect each of them."""

from collections.abc import Hashable, Iterator
from math import inf

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.pending.hooks import LeastAsk
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.policies.backfill.reservation import Ask, BackfillReservation, rivalry
from raykorn.actors.runtime.timers import earliest


def uses_backfill(ask_class: EquivalenceClass) -> bool:
    """Whether its asks get backfill reservations. The others get node reservations."""
    if ask_class.shape.has_pod_affinity or ask_class.shape.required_node:
        return False
    return ask_class.leaf.properties.reservation != "node"


class BackfillReservations:
    """It is also the policy's `Screen`."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self.on_nodes: dict[Hashable, BackfillReservation] = {}  # by `rivalry`, oldest first
        self.on_quotas: dict[Quota, BackfillReservation] = {}
        # When a plan expires, or its holder will have waited so long that another ask may pass it.
        self.next_pass_at: float | None = None

    def __bool__(self) -> bool:
        return bool(self.on_nodes or self.on_quotas)

    def __iter__(self) -> Iterator[BackfillReservation]:
        return iter([*self.on_nodes.values(), *self.on_quotas.values()])

    @property
    def first(self) -> BackfillReservation | None:
        return next(iter(self.on_nodes.values()), None)

    @property
    def planned(self) -> BackfillReservation | None:
        """The first, if its plan is up to date, and rests only on time limits and predictions."""
        first = self.first
        if first and first.planned_at > -inf and first.plan.start < inf:
            return None if first.forecast.evictions or first.forecast.goes_by_age else first
        return None

    def get(self, request: Request, quota: Quota | None) -> BackfillReservation | None:
        """The one that the ask would compete for."""
        if quota:
            return self.on_quotas.get(quota)
        return self.on_nodes.get(rivalry(request.full_shape, request.app.queue))

    def add(self, reservation: BackfillReservation) -> None:
        """It replaces the one that `get` would have returned."""
        if replaced := self.get(reservation.holder, reservation.quota):
            self._end(replaced)
        self._backlog.exempt(reservation.holder, reservation)
        if reservation.quota:
            self.on_quotas[reservation.quota] = reservation
        else:
            self.on_nodes[reservation.rivalry] = reservation

    def remove(self, reservation: BackfillReservation) -> None:
        if reservation.quota:
            del self.on_quotas[reservation.quota]
        else:
            del self.on_nodes[reservation.rivalry]
        self._end(reservation)
        if not self:
            self.next_pass_at = None

    def _end(self, reservation: BackfillReservation) -> None:
        self._backlog.end_exemption(reservation)
        self._backlog.search_again(reservation.quotas)

    def relevant_to(self, limits: tuple[Quota, ...]) -> list[BackfillReservation]:
        """Those on nodes, and then those on any of these quotas, each oldest first."""
        found = list(self.on_nodes.values())
        if self.on_quotas:
            on_limits = filter(None, map(self.on_quotas.get, limits))
            found += sorted(on_limits, key=lambda reservation: reservation.serial)
        return found

    def binding(self, request: Request, ask_class: EquivalenceClass) -> list[BackfillReservation]:
        """Those that the ask must not delay.

        Age and rank can disagree, so that three holders are each ahead of the next, in a circle.
        None of them would ever start, so they do not bind each other.
        """
        if ask_class.shape.required_node:
            return []
        ahead = self._ahead_of(request)
        if not (ahead and ask_class.exemptions):  # only a holder can be waited for
            return ahead
        ruled_out: set[Request] = set()
        return [r for r in ahead if not self._waits_for(r.holder, request, ruled_out)]

    def _waits_for(self, one: Request, other: Request, ruled_out: set[Request]) -> bool:
        """Directly or through other holders. Those found not to are added to `ruled_out`."""
        seen, unvisited = set(), [one]
        while unvisited:
            if (holder := unvisited.pop()) is other:
                return True
            if holder not in seen and holder not in ruled_out:
                seen.add(holder)
                unvisited += (reservation.holder for reservation in self._ahead_of(holder))
        ruled_out |= seen
        return False

    def _ahead_of(self, request: Request) -> list[BackfillReservation]:
        """Each whose holder the ask does not outrank. One later than its own must outrank it."""
        found, is_after_own = [], False
        for reservation in self.relevant_to(request.app.limits):
            holder = reservation.holder
            is_after_own |= holder is request
            if is_after_own:
                binds = self.outranks(holder, request)
            else:
                binds = not self.outranks(request, holder)
            if binds:
                found.append(reservation)
        return found

    def allow_on(self, node: Node, shape: Shape) -> bool:
        return all(reservation.allows_on(node, shape) for reservation in self.on_nodes.values())

    def note_refusal(self, reservation: BackfillReservation, ask: Ask) -> None:
        """The ask is held back for it. If time alone will change that, remember when."""
        may_pass_at = reservation.created_at + ask.max_runtime
        if (
            reservation.plan.start == inf
            and may_pass_at < inf
            and not reservation.has_time_for(ask)
        ):
            self.wake_at(may_pass_at)

    def wake_at(self, time: float) -> None:
        if time < inf:
            self.next_pass_at = earliest(self.next_pass_at, time)

    def forbids(self, ask: LeastAsk) -> bool:
        for reservation in self.relevant_to(ask.limits):
            if reservation.screens(ask) and reservation.forbids(ask):
                self.note_refusal(reservation, ask)
                return True
        return False

    def keeps_off(self, ask: LeastAsk, node: Node) -> bool:
        for reservation in self.on_nodes.values():
            if (
                node in reservation.plan.members_on
                and reservation.screens(ask)
                and not reservation.has_time_for(ask)
                and not reservation.leaves_room_for(node, ask.member)
            ):
                self.note_refusal(reservation, ask)
                return True
        return False

    def outranks(self, one: Request, other: Request) -> bool:
        """By priority, or by size where the smallest go first. Fair share does not count."""
        leaf, other_leaf = one.app.queue, other.app.queue
        if leaf is other_leaf:
            if one.priority != other.priority and leaf.properties.by_priority:
                return one.priority > other.priority
            if not leaf.properties.smallest_first:
                return False
            return (
                self._backlog.pending_app(one.app).rank < self._backlog.pending_app(other.app).rank
            )
        common = next(queue for queue in leaf.chain if queue in other_leaf.chain)
        if not common.properties.by_priority:
            return False
        return _priority_seen_by(common, one) > _priority_seen_by(common, other)


def _priority_seen_by(ancestor: Queue, request: Request) -> int:
    priority, chain = request.priority, request.app.queue.chain
    for queue in chain[: chain.index(ancestor)]:
        priority = queue.priority_seen_by_parent(priority)
    return priority
