"""A partition together with its history."""

from raykorn.actors.core.history import History
from raykorn.actors.core.partition import Partition
from raykorn.protocol import messages as m


class RecordedPartition:
    def __init__(self, partition: Partition, history: History) -> None:
        self.partition = partition
        self.state = partition.state
        self.history = history

    def handle(self, message: m.Message, now: float) -> None:
        state = self.state
        self.history.hear(message, state, now)
        said = len(state.out)
        self.partition.handle(message, now)
        if len(state.out) > said or not isinstance(message, (m.Ask, m.Release)):
            self.history.note(state.out[said:], state, now)

    def schedule(self, now: float, may_grant: bool) -> list[m.Message]:
        said = len(self.state.out)
        decisions = self.partition.schedule(now, may_grant)
        self.history.note(decisions[said:], self.state, now)
        return decisions
