"""Creates a gang's placeholders, hands them over together, and removes them and their orphans.

It keeps nothing on disk. The shim's snapshot says what should exist, and the backend what does.
"""

from dataclasses import dataclass, field

from raykorn.actors.runtime.placement_groups import PlacementGroups, reserve_timeout
from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.timers import Timers, earliest
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.views import AuditSnapshot
from raykorn.tracing.spans import PLACEHOLDER, SpanRecord


@dataclass(eq=False)
class Forming:
    """A gang that is still waiting for some of its placeholders."""

    order: m.PlaceGang
    ready: dict[int, b.PlacementGroupReady] = field(default_factory=dict)


class PlaceholderManager(StateMachine):
    def __init__(self, epoch: int) -> None:
        super().__init__(m.PLACEHOLDERS, epoch, (m.SHIM,))
        self._shim = self.links[m.SHIM]
        self._forget_all()

    def _forget_all(self) -> None:
        self._reservations: PlacementGroups | None = None  # nothing is an orphan before a snapshot
        self._placeholders: dict[int, m.Placeholder] = {}
        self._forming: dict[int, Forming] = {}  # by each member's reservation
        self.timers: Timers[Forming] = Timers()

    def on_session(self, peer: str, now: float) -> None:
        self._forget_all()

    def on_message(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.PlaceholderSnapshot):
            self._reservations = PlacementGroups(self.commands, message.last_placement_group)
            self.synced = True
        assert self._reservations, "a session begins with a snapshot"
        match message:
            case m.PlaceholderSnapshot():
                for gang in message.gangs:
                    self._place(gang, self._reservations, now)
            case m.PlaceGang():
                self._place(message, self._reservations, now)
            case m.RemovePlaceholder():
                if forming := self._forming.get(message.placement_group):
                    self._conclude(forming, now, "the gang was withdrawn")
                self._placeholders.pop(message.placement_group, None)
                self._reservations.remove(message.placement_group)

    def on_event(self, event: b.Event, now: float) -> None:
        if self._reservations is None:
            return
        match event:
            case b.PlacementGroupReady() if (
                event.id in self._forming and self._reservations.confirm(event.id)
            ):
                forming = self._forming[event.id]
                forming.ready[event.id] = event
                if len(forming.ready) == len(forming.order.members):
                    self._hand_over(forming, now)
            case b.PlacementGroupsListed():
                for id in self._reservations.reconcile(event):
                    self._report_lost(self._placeholders[id], "was lost")

    def advance(self, now: float) -> None:
        for forming in self.timers.due(now):
            late = next(p for p in forming.order.members if p.placement_group not in forming.ready)
            self._conclude(forming, now, f"node {late.node} did not give the room in time")
            self._report_lost(late, f"was still pending after {now - forming.order.since:.0f}s")
        if self._reservations:
            self._reservations.advance(now)

    def next_timer(self) -> float | None:
        reconcile_at = self._reservations.reconcile_at if self._reservations else None
        return earliest(self.timers.deadline(), reconcile_at)

    def audit_snapshot(self) -> AuditSnapshot:
        return AuditSnapshot(placeholders={id: p.node for id, p in self._placeholders.items()})

    def _place(self, gang: m.PlaceGang, reservations: PlacementGroups, now: float) -> None:
        forming = Forming(gang)
        deadline = gang.since + reserve_timeout(len(gang.members))
        for rank, member in enumerate(gang.members):
            self._placeholders[member.placement_group] = member
            reservations.adopt(member.placement_group, ready=gang.handed_over)
            if not gang.handed_over:
                self._forming[member.placement_group] = forming
                if now < deadline:  # what has expired meanwhile is not made again
                    order = b.CreatePlacementGroup(
                        member.placement_group, member.node, member.resources, rank == 0
                    )
                    reservations.make(order)
        if not gang.handed_over:
            self.timers.set(forming, deadline)

    def _hand_over(self, forming: Forming, now: float) -> None:
        self._conclude(forming, now)
        members = forming.order.members
        devices = {member.key: forming.ready[member.placement_group].devices for member in members}
        address = forming.ready[members[0].placement_group].address
        self._shim.send(m.GangPlaced(devices, address), list(devices), "hand-over")

    def _conclude(self, forming: Forming, now: float, error: str = "") -> None:
        self.timers.cancel(forming)
        for member in forming.order.members:
            del self._forming[member.placement_group]
            where = {"node": member.node}
            self.spans.append(
                SpanRecord(member.key, PLACEHOLDER, forming.order.since, now, {**where}, error)
            )

    def _report_lost(self, placeholder: m.Placeholder, what: str) -> None:
        # Only the shim's word removes one: it alone knows whether a task runs there by now.
        reason = f"its placeholder on node {placeholder.node} {what}"
        self._shim.send(m.PlaceholderLost(placeholder.key, reason))
