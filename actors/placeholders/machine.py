"""Creates a gang's placeholders, hands them over together, and removes them and any orphans.

On Ray, a gang has one placement group on each of its nodes, which is the placeholder of all its
members there. Once handed over, it is one of the shim's blocks, and is removed when the shim says.

The manager keeps nothing on disk. After a restart, the shim's snapshot says which placeholders
should exist, and the backend says which do.
"""

from collections import defaultdict
from dataclasses import dataclass

from raykorn.actors.runtime.placement_groups import PlacementGroups
from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.protocol import backend as b
from raykorn.protocol import messages as m
from raykorn.protocol.resources import total
from raykorn.protocol.views import AuditSnapshot
from raykorn.tracing.spans import DISPATCH, HAND_OVER, PLACEHOLDER, SpanRecord, tagged


@dataclass(eq=False)
class ReservingGang:
    """A gang that is still waiting for some of its placeholders."""

    request: m.PlaceGang  # from the shim
    tag: str  # of the batch that brought it
    members_in: dict[int, list[m.Placeholder]]  # by group id
    ready: int = 0  # how many of those groups are ready
    address: tuple[str, int] = ("", 0)  # of its first member, once that group is ready


class PlaceholderManager(StateMachine):
    commands: list[b.Command]

    def __init__(self, epoch: int) -> None:
        super().__init__(m.PLACEHOLDERS, epoch, (m.SHIM,))
        self._shim = self.links[m.SHIM]
        self._tag = ""  # of the last batch that had hops
        self._reset()

    def _reset(self) -> None:
        self.groups: PlacementGroups | None = None  # until a snapshot, nothing is an orphan
        self._nodes: dict[int, str] = {}  # of every group that should exist, by its id
        self._reserving: dict[int, ReservingGang] = {}  # by the id of each of its groups

    def on_session(self, peer: str, now: float) -> None:
        self._reset()

    def on_hops(self, batch: m.Batch, now: float) -> None:
        self._tag = batch.tag

    def on_message(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.PlaceholderSnapshot):
            self.groups = PlacementGroups(self.commands, message.last_placement_group)
            self.synced = True
        groups = self.groups
        assert groups, "a session begins with a snapshot"
        match message:
            case m.PlaceholderSnapshot():
                self._nodes |= message.handed_over
                for id in message.handed_over:
                    groups.adopt(id, ready=True)
                for request in message.gangs:
                    for command in self._open(request):
                        groups.create_again(command, request.since, now)
            case m.PlaceGang():
                for command in self._open(message):
                    groups.create(command)
            case m.RemovePlaceholder(placement_group=id) if id in self._nodes:
                if gang := self._reserving.get(id):
                    self._stop_waiting(gang, now, "the gang was withdrawn")
                del self._nodes[id]
                groups.remove(id)

    def on_event(self, event: b.Event, now: float) -> None:
        if self.groups is None:
            return
        match event:
            case b.PlacementGroupReady() if self.groups.mark_ready(event.id):
                if gang := self._reserving.get(event.id):
                    self._count_ready(gang, event, now)
            case b.PlacementGroupsListed():
                # A lost group stays on record until the shim asks for its removal.
                for id in self.groups.reconcile(event):
                    self._give_up(id, now, f"its placeholder on node {self._nodes[id]} was lost")
                    self._shim.send(m.BlockLost(id))

    def advance(self, now: float) -> None:
        if self.groups:
            # A gang does not wait for a second try, since its other placeholders would stay idle.
            while order := self.groups.next_miss(now):
                self._give_up(order.command.id, now, order.describe_miss())
            self.groups.send(now)

    def next_timer(self) -> float | None:
        return self.groups.next_timer() if self.groups else None

    def audit_snapshot(self) -> AuditSnapshot:
        return AuditSnapshot(placeholders=dict(self._nodes))

    def _open(self, request: m.PlaceGang) -> list[b.CreatePlacementGroup]:
        """Begin to wait for a gang's placeholders. Returns the orders for them."""
        gang = ReservingGang(request, self._tag, defaultdict(list))
        for member in request.members:
            gang.members_in[member.placement_group].append(member)
        commands = []
        for id, members in gang.members_in.items():
            self._nodes[id], self._reserving[id] = members[0].node, gang
            size = total(member.resources for member in members)
            has_first = members[0] is request.members[0]
            commands.append(b.CreatePlacementGroup(id, members[0].node, size, rendezvous=has_first))
        return commands

    def _count_ready(self, gang: ReservingGang, event: b.PlacementGroupReady, now: float) -> None:
        """With the last one the shim is told, so that all members start together."""
        members = gang.request.members
        gang.ready += 1
        if event.id == members[0].placement_group:
            gang.address = event.address
        if gang.ready == len(gang.members_in):
            self._stop_waiting(gang, now)
            keys = [member.key for member in members]
            hops = [(key, HAND_OVER, tagged(PLACEHOLDER, gang.tag)) for key in keys]
            self._shim.send(m.GangPlaced(keys, gang.address), hops)

    def _give_up(self, id: int, now: float, reason: str) -> None:
        if gang := self._reserving.get(id):
            self._stop_waiting(gang, now, reason)
            self._shim.send(m.PlaceholderLost(gang.members_in[id][0].key, reason))

    def _stop_waiting(self, gang: ReservingGang, now: float, error: str = "") -> None:
        for id in gang.members_in:
            del self._reserving[id]
        since, tag = gang.request.since, gang.tag
        hop = tagged(f"{DISPATCH} {PLACEHOLDER}", tag)
        self.spans += (
            SpanRecord(one.key, PLACEHOLDER, since, now, {"node": one.node}, error, (), tag, hop)
            for one in gang.request.members
        )
