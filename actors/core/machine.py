"""The core as a peer: the shim's link on one side, and its partition on the other.

Other resource managers are its `guests`, in partitions of their own.
"""

from raykorn.actors.core.demand import explained
from raykorn.actors.core.desk import Desk
from raykorn.actors.core.guests.registry import Guests
from raykorn.actors.core.history import History
from raykorn.actors.core.invariants import violations
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.phases import phases_of
from raykorn.actors.peer import Peer
from raykorn.actors.timers import earliest
from raykorn.protocol import messages as m
from raykorn.protocol.views import Books
from raykorn.tracing.spans import RELEASE, Phase

SAVE_EVERY = 5.0


class Core(Peer):
    def __init__(self, epoch: int) -> None:
        super().__init__(m.CORE, epoch, (m.SHIM,))
        self._shim = self.links[m.SHIM]
        self._to_explain: list[str] = []
        self.desk: Desk | None = None
        self._saved_at = 0.0
        self.history = History()
        self.guests = Guests()

    @property
    def partition(self) -> Partition | None:
        return self.desk.partition if self.desk else None

    def on_session(self, peer: str, now: float) -> None:
        self.desk, self._to_explain = None, []

    def on_message(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.Begin):
            self.desk = Desk(Partition(message.config), self.history)
            return
        desk = self.desk
        assert desk, "a session begins with a snapshot"
        if isinstance(message, m.Explain):
            self._to_explain += message.keys
            return
        if isinstance(message, m.Release) and message.key in desk.state.requests:
            self.phases.append(Phase(message.key, RELEASE, now))
        if desk.partition.whole or not self.synced:
            desk.handle(message, now)
        else:  # a later snapshot is no news
            desk.partition.handle(message, now)
        if isinstance(message, m.End):
            self.history.resume(desk.state)
            self.synced = True

    def advance(self, now: float) -> None:
        self.guests.advance(now)
        if self.desk is None:
            return
        decisions = self.desk.schedule(now, may_grant=not self._shim.congested)
        self.phases += phases_of(decisions, now)
        if (due := self._save_due()) is not None and due <= now:
            self._saved_at = now
            decisions.append(m.Remember(self.desk.state.trails.save(now)))
        if self._to_explain:
            decisions += explained(self.desk.state, self._to_explain)
            self._to_explain = []
        for message in decisions:
            grants = message.members if isinstance(message, m.GangGranted) else [message]
            keys = [grant.key for grant in grants if isinstance(grant, m.Granted)]
            self._shim.send(message, keys, "allocation")

    def next_timer(self) -> float | None:
        own = self.partition.deadline() if self.partition and not self._shim.congested else None
        return earliest(own, self.guests.deadline(), self._save_due())

    def _save_due(self) -> float | None:
        """When the shim should next be given the past use to keep."""
        partition = self.partition
        if partition and partition.whole and partition.state.trails.unsaved:
            return self._saved_at + SAVE_EVERY
        return None

    def books(self) -> Books:
        if self.partition is None:
            return Books()
        state = self.partition.state
        return Books(
            apps=list(state.apps),
            attempts={
                key: request.node.name if request.node and request.granted else ""
                for key, request in state.requests.items()
            },
            foreign={key: node.name for node in state.nodes for key in node.foreign},
            nodes=list(state.nodes.by_name),
            violations=violations(self.partition),
        )
