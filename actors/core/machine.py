"""The core's state machine: the link to the shim on one side, and its partition on the other.

Other resource managers have partitions of their own, in `si/`.
"""

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.history.recorder import History
from raykorn.actors.core.history.spans import CoreSpans, hops_of
from raykorn.actors.core.model.state import rest_after
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.policies.interface import Policy
from raykorn.actors.core.queries.demand import Explanations
from raykorn.actors.core.queries.invariants import violations
from raykorn.actors.core.si.registry import ResourceManagers
from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol import messages as m
from raykorn.protocol.views import AuditSnapshot

SAVE_EVERY = 5.0  # how often the shim is given the policies' state to journal


class Core(StateMachine):
    def __init__(self, epoch: int) -> None:
        super().__init__(m.CORE, epoch, (m.SHIM,))
        self._shim = self.links[m.SHIM]
        self.recorded: RecordedPartition | None = None  # the shim's; each snapshot builds a new one
        self.history = History()  # of that partition; it outlasts a new snapshot
        self.resource_managers = ResourceManagers()
        self.tracing = CoreSpans(self.spans)
        self._to_explain: list[str] = []  # keys of asks, to be answered after the next pass
        self._explanations: Explanations | None = None
        self._next_save = 0.0

    @property
    def partition(self) -> Partition | None:
        return self.recorded.partition if self.recorded else None

    def on_session(self, peer: str, now: float) -> None:
        self.recorded, self._to_explain, self.tracing = None, [], CoreSpans(self.spans)

    def on_hops(self, batch: m.Batch, now: float) -> None:
        self.tracing.on_hops(batch, now)

    def on_message(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.SnapshotBegin):
            self.recorded = RecordedPartition(Partition(message.config), self.history)
            self._explanations = Explanations(self.recorded.partition)
            return
        recorded = self.recorded
        assert recorded, "a session begins with a snapshot"
        if isinstance(message, m.Explain):
            self._to_explain += message.keys
            return
        if isinstance(message, m.Withdraw):
            self.tracing.on_withdrawal(message)
        if isinstance(message, m.Pause):  # the policies' last chance to save their state
            self._next_save = now
        if self.synced and not recorded.partition.synced:
            self.history.record_repeat(message, now)
            recorded.partition.handle(message, now)
        else:
            recorded.handle(message, now)
        if isinstance(message, m.SnapshotEnd):
            self.history.resume(recorded.state)
            self.synced = True

    def advance(self, now: float) -> None:
        self.resource_managers.advance(now)
        if self.recorded is None:
            return
        decisions = self.recorded.schedule(now, may_grant=not self._shim.congested)
        self.tracing.on_decisions(decisions, now)
        if now >= self._next_save:
            state, work_before = self.recorded.state, self.recorded.state.work
            for policy in self._unsaved_policies():
                decisions += policy.save(now)
                self._next_save = now + SAVE_EVERY + rest_after(state.work - work_before)
        if self._to_explain and self._explanations:
            decisions += self._explanations.of(self._to_explain)
            self._to_explain = []
        for message in decisions:
            if not isinstance(message, m.Inherited):
                self._shim.send(message, hops_of(message, now))

    def next_timer(self) -> float | None:
        next_pass = (
            self.partition.deadline() if self.partition and not self._shim.congested else None
        )
        next_save = self._next_save if self._unsaved_policies() else None
        return earliest(next_pass, self.resource_managers.deadline(), next_save)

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

    def _unsaved_policies(self) -> list[Policy]:
        partition = self.partition
        if partition is None or not partition.synced:
            return []
        return [policy for policy in partition.policies if policy.has_unsaved_state]
