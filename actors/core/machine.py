"""The core as a peer: the shim's link on one side, and its partition on the other.

Other resource managers are its `guests`, in partitions of their own.
"""

from raykorn.actors.core.decision_spans import spans_of
from raykorn.actors.core.history import History
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.queries.demand import explained
from raykorn.actors.core.queries.invariants import violations
from raykorn.actors.core.recorded_partition import RecordedPartition
from raykorn.actors.core.si.registry import ResourceManagers
from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol import messages as m
from raykorn.protocol.views import AuditSnapshot
from raykorn.tracing.spans import RELEASE, SpanRecord

SAVE_EVERY = 5.0


class Core(StateMachine):
    def __init__(self, epoch: int) -> None:
        super().__init__(m.CORE, epoch, (m.SHIM,))
        self._shim = self.links[m.SHIM]
        self._to_explain: list[str] = []
        self.desk: RecordedPartition | None = None
        self._saved_at = 0.0
        self.history = History()
        self.resource_managers = ResourceManagers()

    @property
    def partition(self) -> Partition | None:
        return self.desk.partition if self.desk else None

    def on_session(self, peer: str, now: float) -> None:
        self.desk, self._to_explain = None, []

    def on_message(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.SnapshotBegin):
            self.desk = RecordedPartition(Partition(message.config), self.history)
            return
        desk = self.desk
        assert desk, "a session begins with a snapshot"
        if isinstance(message, m.Explain):
            self._to_explain += message.keys
            return
        if isinstance(message, m.Release) and message.key in desk.state.requests:
            self.spans.append(SpanRecord(message.key, RELEASE, now))
        if desk.partition.whole or not self.synced:
            desk.handle(message, now)
        else:  # a later snapshot is no news
            desk.partition.handle(message, now)
        if isinstance(message, m.SnapshotEnd):
            self.history.resume(desk.state)
            self.synced = True

    def advance(self, now: float) -> None:
        self.resource_managers.advance(now)
        if self.desk is None:
            return
        decisions = self.desk.schedule(now, may_grant=not self._shim.congested)
        self.spans += spans_of(decisions, now)
        if (due := self._save_due()) is not None and due <= now:
            self._saved_at = now
            decisions.append(m.UsageCheckpoint(self.desk.state.trails.save(now)))
        if self._to_explain:
            decisions += explained(self.desk.state, self._to_explain)
            self._to_explain = []
        for message in decisions:
            grants = message.members if isinstance(message, m.GangGranted) else [message]
            keys = [grant.key for grant in grants if isinstance(grant, m.Granted)]
            self._shim.send(message, keys, "allocation")

    def next_timer(self) -> float | None:
        own = self.partition.deadline() if self.partition and not self._shim.congested else None
        return earliest(own, self.resource_managers.deadline(), self._save_due())

    def _save_due(self) -> float | None:
        """When the shim should next be given the past use to keep."""
        partition = self.partition
        if partition and partition.whole and partition.state.trails.unsaved:
            return self._saved_at + SAVE_EVERY
        return None

    def audit_snapshot(self) -> AuditSnapshot:
        if self.partition is None:
            return AuditSnapshot()
        state = self.partition.state
        return AuditSnapshot(
            apps=list(state.apps),
            attempts={
                key: request.node.name if request.node and request.granted else ""
                for key, request in state.requests.items()
            },
            foreign={key: node.name for node in state.nodes for key in node.foreign},
            nodes=list(state.nodes.by_name),
            violations=violations(self.partition),
        )
