"""The core as a peer: the shim's link on one side, a partition on the other."""

from raykorn.actors.core.history import History
from raykorn.actors.core.invariants import violations
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.phases import phases_of
from raykorn.actors.peer import Peer
from raykorn.protocol import messages as m
from raykorn.protocol.views import Books
from raykorn.tracing.spans import RELEASE, Phase


class Core(Peer):
    def __init__(self, epoch: int) -> None:
        super().__init__(m.CORE, epoch, (m.SHIM,))
        self._shim = self.links[m.SHIM]
        self.partition: Partition | None = None
        self.history = History()

    def on_session(self, peer: str, now: float) -> None:
        self.partition = None

    def on_message(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.Begin):
            self.partition = Partition(message.config)
            return
        assert self.partition, "a session begins with a snapshot"
        state = self.partition.state
        if isinstance(message, m.Release) and message.key in state.requests:
            self.phases.append(Phase(message.key, RELEASE, now))
        if is_news := self.partition.whole or not self.synced:  # a later snapshot repeats itself
            self.history.hear(message, state, now)
        said = len(state.out)
        self.partition.handle(message, now)
        if is_news:
            self.history.note(state.out[said:], state, now)
        if isinstance(message, m.End):
            self.history.resume(state)
            self.synced = True

    def advance(self, now: float) -> None:
        if self.partition is None:
            return
        said = len(self.partition.state.out)
        decisions = self.partition.schedule(now, may_grant=not self._shim.congested)
        self.history.note(decisions[said:], self.partition.state, now)
        self.phases += phases_of(decisions, now)
        for message in decisions:
            grants = message.members if isinstance(message, m.GangGranted) else [message]
            keys = [grant.key for grant in grants if isinstance(grant, m.Granted)]
            self._shim.send(message, keys, "allocation")

    def next_timer(self) -> float | None:
        return self.partition.deadline() if self.partition and not self._shim.congested else None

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
            nodes=list(state.nodes.by_name),
            violations=violations(self.partition),
        )
