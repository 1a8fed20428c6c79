"""A partition together with its history."""

from raykorn.actors.core.history.recorder import History
from raykorn.actors.core.partition import Partition
from raykorn.protocol import messages as m


class RecordedPartition:
    """It shows the history each message that goes in, and each decision that comes out, once."""

    def __init__(self, partition: Partition, history: History) -> None:
        self.partition = partition
        self.state = partition.state
        self.history = history
        self.state.latencies = history.latencies

    def handle(self, message: m.Message, now: float) -> None:
        state = self.state
        self.history.record_message(message, state, now)
        recorded = len(state.outbox)
        self.partition.handle(message, now)
        if len(state.outbox) > recorded or state.tree.changes != []:
            self.history.record_decisions(state.outbox[recorded:], state, now)

    def schedule(self, now: float, may_grant: bool) -> list[m.Message]:
        recorded = len(self.state.outbox)
        decisions = self.partition.schedule(now, may_grant)
        self.history.record_decisions(decisions[recorded:], self.state, now)
        return decisions
