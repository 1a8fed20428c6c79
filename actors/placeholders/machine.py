"""Creates a gang's placeholders, hands them over together, and removes them and any orphans.

On Ray a placeholder is a placement group for one member. The manager keeps nothing on disk. After a
restart, the shim's snapshot says which placeholders should exist, and the backend says which do.
"""

from dataclasses import dataclass, field

from raykorn.actors.runtime.placement_groups import (
    PlacementGroups,
    describe_timeout,
    reserve_timeout,
)
from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.timers import Timers, earliest
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.views import AuditSnapshot
from raykorn.tracing.spans import PLACEHOLDER, SpanRecord


@dataclass(eq=False)
class ReservingGang:
    """A gang that is still waiting for some of its placeholders."""

    request: m.PlaceGang  # from the shim
    ready: dict[int, b.PlacementGroupReady] = field(default_factory=dict)  # so far, by group id


class PlaceholderManager(StateMachine):
    commands: list[b.Command]

    def __init__(self, epoch: int) -> None:
        super().__init__(m.PLACEHOLDERS, epoch, (m.SHIM,))
        self._shim = self.links[m.SHIM]
        self._reset()

    def _reset(self) -> None:
        self._groups: PlacementGroups | None = None  # until a snapshot, nothing is an orphan
        self._placeholders: dict[int, m.Placeholder] = {}  # all that should exist, by group id
        self._reserving: dict[int, ReservingGang] = {}  # by the group id of each member
        self.timers: Timers[ReservingGang] = Timers()  # when each times out

    def on_session(self, peer: str, now: float) -> None:
        self._reset()

    def on_message(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.PlaceholderSnapshot):
            self._groups = PlacementGroups(self.commands, message.last_placement_group)
            self.synced = True
        assert self._groups, "a session begins with a snapshot"
        match message:
            case m.PlaceholderSnapshot():
                for request in message.gangs:
                    self._place(request, self._groups, now)
            case m.PlaceGang():
                self._place(message, self._groups, now)
            case m.RemovePlaceholder():
                if gang := self._reserving.get(message.placement_group):
                    self._stop_waiting(gang, now, "the gang was withdrawn")
                self._placeholders.pop(message.placement_group, None)
                self._groups.remove(message.placement_group)

    def on_event(self, event: b.Event, now: float) -> None:
        if self._groups is None:
            return
        match event:
            case b.PlacementGroupReady():
                gang = self._reserving.get(event.id)
                if gang and self._groups.mark_ready(event.id):
                    gang.ready[event.id] = event
                    if len(gang.ready) == len(gang.request.members):
                        self._hand_over(gang, now)
            case b.PlacementGroupsListed():
                for id in self._groups.reconcile(event):
                    lost = self._placeholders[id]
                    self._report_lost(lost, f"its placeholder on node {lost.node} was lost")

    def advance(self, now: float) -> None:
        for gang in self.timers.due(now):
            members = gang.request.members
            late = next(member for member in members if member.placement_group not in gang.ready)
            reason = describe_timeout(late.resources, [late.node], reserve_timeout(len(members)))
            self._stop_waiting(gang, now, reason)
            self._report_lost(late, reason)
        if self._groups:
            self._groups.advance(now)

    def next_timer(self) -> float | None:
        reconcile_at = self._groups.reconcile_at if self._groups else None
        return earliest(self.timers.deadline(), reconcile_at)

    def audit_snapshot(self) -> AuditSnapshot:
        return AuditSnapshot(placeholders={id: p.node for id, p in self._placeholders.items()})

    def _place(self, request: m.PlaceGang, groups: PlacementGroups, now: float) -> None:
        """Create a gang's placeholders, or only adopt them if they have been handed over."""
        gang = ReservingGang(request)
        deadline = request.since + reserve_timeout(len(request.members))
        for rank, member in enumerate(request.members):
            id = member.placement_group
            self._placeholders[id] = member
            groups.adopt(id, ready=request.handed_over)
            if not request.handed_over:
                self._reserving[id] = gang
                if now < deadline:  # a gang that timed out during a restart is not created again
                    groups.create(
                        b.CreatePlacementGroup(
                            id, member.node, member.resources, rendezvous=rank == 0
                        )
                    )
        if not request.handed_over:
            self.timers.set(gang, deadline)

    def _hand_over(self, gang: ReservingGang, now: float) -> None:
        """Tell the shim that every placeholder is ready, so that all members start together."""
        self._stop_waiting(gang, now)
        members = gang.request.members
        devices = {member.key: gang.ready[member.placement_group].devices for member in members}
        address = gang.ready[members[0].placement_group].address
        self._shim.send(m.GangPlaced(devices, address), list(devices), "hand-over")

    def _stop_waiting(self, gang: ReservingGang, now: float, error: str = "") -> None:
        self.timers.cancel(gang)
        since = gang.request.since
        for member in gang.request.members:
            del self._reserving[member.placement_group]
            self.spans.append(
                SpanRecord(member.key, PLACEHOLDER, since, now, {"node": member.node}, error)
            )

    def _report_lost(self, placeholder: m.Placeholder, reason: str) -> None:
        # It stays until the shim asks for its removal: only the shim knows if a task runs in it.
        self._shim.send(m.PlaceholderLost(placeholder.key, reason))
