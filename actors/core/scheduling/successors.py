"""Successors: waiting asks that are sent to a node ahead of time, to follow a short task there.

Theory of operation
-------------------
A freed CPU would stay idle while its release travelled to the core and the next grant back. So if
an application's tasks have proved short, and policy would give it the freed capacity anyway, the
next few asks are named in advance. HyperQueue calls this prefill.

A slot is one allocation and its successors. It has one charge, and the node runs one of its members
at a time, so quotas hold. When the charged member ends, the charge passes to the next. A successor
is out of the backlog, and stays in its slot until the shim releases it or gives it back.

After each pass, every open slot is judged again: were it freed now, would it go to the same asks?
If not, the slot is closed, and the shim gives back the successors that have not started. So order
lags by one round trip and one task at most. A closed slot takes no more successors, and ends with
its last member.

A freed CPU can go only to an ask in the backlog. So while others wait, an application keeps two
asks there for each of its allocations, and its slots are closed when it is down to one.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.pending.records import AskGroup, EquivalenceClass
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.policies.interface import Policies
from raykorn.protocol import messages as m

# These two bound the work of judging the slots after a pass. Beyond either, tasks start as usual.
MAX_SLOTS = 256
MAX_WAITING_CLASSES = 32


@dataclass(eq=False)
class Slot:
    name: str  # the key of the ask that was granted it
    charged: Request  # the member that holds the allocation
    successors: dict[Request, float] = field(default_factory=dict)  # in order, and when named


class Successors:
    def __init__(self, policies: Policies) -> None:
        self._state = policies.state
        self._backlog = policies.backlog
        self._backfill = policies[Backfill].reservations
        self._depths: dict[App, int] = {}  # how many successors each slot of these may have
        self._slot_of: dict[Request, Slot] = {}  # for every member
        self._open: dict[Slot, None] = {}  # an ordered set of those that may get more successors

    def __contains__(self, request: Request) -> bool:
        return request in self._slot_of

    # Messages from the shim

    def set_depth(self, message: m.ShortTasks) -> None:
        if app := self._state.apps.get(message.app):
            self._depths[app] = message.successors

    def forget_app(self, app: App) -> None:
        self._depths.pop(app, None)

    def restore(self, message: m.ClosedSlot) -> None:
        requests = self._state.requests
        members = [requests[key] for key in message.keys if key in requests]
        if members and members[0].granted:
            slot = self._slot_of[members[0]] = Slot(message.slot, members[0])
            for request in members[1:]:
                self._add(slot, request)

    def give_back(self, request: Request) -> None:
        """It has not started, and waits again at the front of its application's asks."""
        if (slot := self._slot_of.get(request)) is None:
            return
        self._open.pop(slot, None)
        self.leave(request)
        self._state.withdraw_grant(request)
        self._backlog.put_back(request)

    def leave(self, request: Request) -> None:
        """The request is ending. If it holds a slot's charge, that passes to the next member."""
        if (slot := self._slot_of.pop(request, None)) is None:
            return
        if request is not slot.charged:
            del slot.successors[request]
        elif not slot.successors:
            self._open.pop(slot, None)
        else:
            state, slot.charged = self._state, next(iter(slot.successors))
            named_at = slot.successors.pop(slot.charged)
            state.ledger.transfer(request, slot.charged)
            grant = state.grant(slot.charged)
            state.outbox.append(m.Inherited(grant.key, grant.node, "", grant.devices, "", named_at))
            if request.stopping:
                state.mark_stopping(slot.charged)

    def successors_of(self, request: Request) -> list[Request]:
        slot = self._slot_of.get(request)
        return list(slot.successors) if slot and slot.charged is request else []

    # A pass

    def open_slots(self, grants: list[Request]) -> None:
        """Each new allocation of an application with short tasks may get successors."""
        if self._depths:
            for request in grants:
                if len(self._open) >= MAX_SLOTS:
                    return
                is_short = self._depths.get(request.app) and not request.gang_id
                if is_short and request.node and request not in self._slot_of:
                    self._slot_of[request] = slot = Slot(request.key, request)
                    self._open[slot] = None

    def update(self, may_name: bool) -> None:
        """Close the slots that policy would give to others. With `may_name`, top up the rest."""
        if not self._open:
            return
        self._backlog.refresh()
        waiting = list(islice(self._backlog.classes(), MAX_WAITING_CLASSES + 1))
        verdicts: dict[tuple[App, Shape, Node | None], bool] = {}
        kept = []
        for slot in list(self._open):
            charged = slot.charged
            alike = (charged.app, charged.shape, charged.node)
            if alike not in verdicts:
                verdicts[alike] = self._would_get_it_again(charged, waiting)
            if verdicts[alike]:
                kept.append(slot)
            else:
                self._close(slot)
        if may_name:
            for slot in kept:
                self._top_up(slot, waiting)

    def on_evictions(self, decisions: list[m.Message]) -> None:
        """A successor may have started by the time that its slot's eviction arrives."""
        if self._slot_of:
            for eviction in [one for one in decisions if isinstance(one, m.Evict)]:
                if slot := self._slot_of.get(self._state.requests[eviction.key]):
                    self._close(slot, eviction.by)

    def close_all(self) -> None:
        for slot in list(self._open):
            self._close(slot)

    def _close(self, slot: Slot, evicted_by: str = "") -> None:
        self._open.pop(slot, None)
        if slot.successors:
            self._state.outbox.append(m.CloseSlot(slot.name, evicted_by))

    def _top_up(self, slot: Slot, waiting: list[EquivalenceClass]) -> None:
        depth = self._depths[slot.charged.app]
        if 2 * len(slot.successors) > depth or (group := self._group_of(slot.charged)) is None:
            return
        spare = group.count()
        if any(_rivals(waiting, group)):
            spare -= 2 * _allocations_like(slot.charged)
        if spare <= 0:
            return
        waited_for = self._backlog.waited_for(group.ask_class)
        named = list(islice(group, min(depth - len(slot.successors), spare)))
        for request in named:
            self._add(slot, request)
        self._state.outbox.append(m.Successors(slot.name, [r.key for r in named], waited_for))

    def _add(self, slot: Slot, request: Request) -> None:
        self._backlog.remove(request)
        slot.successors[request] = self._state.now
        self._slot_of[request] = slot

    # Judging a slot

    def _would_get_it_again(self, charged: Request, waiting: list[EquivalenceClass]) -> bool:
        state, app, shape, node = self._state, charged.app, charged.shape, charged.node
        assert node
        if not self._depths[app] or len(waiting) > MAX_WAITING_CLASSES:
            return False
        own = self._group_of(charged)
        if own and self._backlog.policy_obstacle(own.ask_class):
            return False
        rivals = [
            (rival, bool(rival.ask_class.blocking_quota())) for rival in _rivals(waiting, own)
        ]
        if own and own.count() < _allocations_like(charged):
            own = None  # too few are left to take every CPU that may be freed
        with state.ledger.trial() as trial:
            trial.release([charged])
            if not state.nodes.accepts(node, shape) or any(q.lacks(shape) for q in app.limits):
                return False
            if self._delays_a_reservation(charged, node):
                return False
            for rival, was_over_quota in rivals:
                # A rival that waits for a quota might use the freed part of it on any node.
                fits = was_over_quota or self._accepts_a_member(node, rival.ask_class.shape)
                may_start = fits and not self._backlog.is_blocked(rival.ask_class)
                if may_start and (own is None or _goes_before(rival, own)):
                    return False
        return True

    def _delays_a_reservation(self, charged: Request, node: Node) -> bool:
        for reservation in self._backfill.relevant_to(charged.app.limits):
            holder = reservation.holder
            if holder.app is charged.app and holder.shape is charged.shape:
                continue  # it is the next successor
            if (
                node in reservation.plan.members_on
                or reservation.is_strict_in(charged.app.queue)
                or not set(reservation.quotas).isdisjoint(charged.app.limits)
                or self._accepts_a_member(node, reservation.shape)
            ):
                return True
        return False

    def _accepts_a_member(self, node: Node, shape: Shape) -> bool:
        return any(self._state.nodes.accepts(node, member) for member in shape.distinct_members())

    def _group_of(self, charged: Request) -> AskGroup | None:
        """The application's waiting asks that are like this allocation."""
        for group in self._backlog.groups_of(charged.app):
            first = group.first()
            if first.shape is charged.shape and first.max_runtime == charged.max_runtime:
                return group
        return None


def _rivals(waiting: list[EquivalenceClass], own: AskGroup | None) -> Iterator[AskGroup]:
    """The first group of each class, leaving out the slot's own."""
    for ask_class in waiting:
        if rival := next((group for group in ask_class.groups if group is not own), None):
            yield rival


def _allocations_like(charged: Request) -> int:
    """At most so many of its application's allocations have its shape."""
    used = charged.app.used
    return min((used[name] // amount for name, amount in charged.shape.items), default=1)


def _goes_before(one: AskGroup, other: AskGroup) -> bool:
    """By the usage in the present trial, which the backlog's stored keys do not reflect."""
    from_root = (reversed(group.owner.pending_queue.chain) for group in (one, other))
    for ours, theirs in zip(*from_root, strict=False):
        if ours is not theirs:
            return bool(ours.order.rank_queue(ours) < theirs.order.rank_queue(theirs))
    return _key_in_leaf(one) < _key_in_leaf(other)


def _key_in_leaf(group: AskGroup) -> Key:
    owner, first = group.owner, group.first()
    key = (*owner.pending_queue.order.rank_app(owner), -first.priority, first.serial)
    return group.ask_class.rank((*key, group))
