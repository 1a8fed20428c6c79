"""The core as a peer: the shim's link on one side, a partition on the other."""

from raykorn.actors.core.invariants import violations
from raykorn.actors.core.partition import Partition
from raykorn.actors.peer import Peer
from raykorn.protocol import messages as m
from raykorn.protocol.views import Books
from raykorn.tracing.spans import ALLOCATE, PREEMPT, RELEASE, Attributes, Phase


class Core(Peer):
    def __init__(self, epoch: int) -> None:
        super().__init__(m.CORE, epoch, (m.SHIM,))
        self._shim = self.links[m.SHIM]
        self.partition: Partition | None = None

    def on_session(self, peer: str, now: float) -> None:
        self.partition = None

    def on_message(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.Begin):
            self.partition = Partition(message.config)
            return
        assert self.partition, "a session begins with a snapshot"
        if isinstance(message, m.Release) and message.key in self.partition.state.requests:
            self.phases.append(Phase(message.key, RELEASE, now))
        self.partition.handle(message, now)
        self.synced |= isinstance(message, m.End)

    def advance(self, now: float) -> None:
        if self.partition is None:
            return
        for message in self.partition.schedule(now, may_grant=not self._shim.congested):
            grants = []
            match message:
                case m.Granted():
                    grants = [message]
                case m.GangGranted():
                    grants = message.members
                case m.Evict(cause=m.Cause.PREEMPTED):
                    self.phases.append(Phase(message.key, PREEMPT, now, None, {"by": message.by}))
            self.phases += [Phase(g.key, ALLOCATE, now, None, _placement(g)) for g in grants]
            self._shim.send(message, [grant.key for grant in grants], "allocation")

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


def _placement(grant: m.Granted) -> Attributes:
    gpus = {"gpus": ",".join(map(str, grant.devices))} if grant.devices else {}
    return {"node": grant.node, **gpus}
