"""What the shim's, the core's and the placeholder manager's state machines have in common."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from raykorn.actors.runtime.link import Link
from raykorn.actors.runtime.timers import earliest
from raykorn.actors.store.records import Changes
from raykorn.protocol.messages import Batch, Message
from raykorn.tracing.spans import SpanRecord


class Effects(NamedTuple):
    """What one turn asks of its host, in the order in which the turn loop carries it out."""

    spans: list[SpanRecord]  # for the tracer
    changes: Changes | None  # for the journal
    late_spans: list[SpanRecord]  # of attempts that exist only if those changes are committed
    replies: list[tuple[str, object]]  # for callers that wait, each under its ticket
    commands: list[Any]  # for the backend, whose kind decides their type
    batches: list[Batch]  # for the other actors


class StateMachine(ABC):
    """Input changes the state at once. What follows from it comes out of the next `turn`."""

    def __init__(self, name: str, epoch: int, peers: tuple[str, ...]) -> None:
        self.links = {peer: Link(name, epoch, peer) for peer in peers}  # by the other actor's name
        self.commands: list[Any] = []  # gathered for the next turn; a subclass gives their type
        self.spans: list[SpanRecord] = []  # gathered for the next turn
        self.synced = False  # whether it has sent or received one whole snapshot

    def receive(self, batch: Batch, now: float) -> None:
        link = self.links[batch.sender]
        if link.open_session_if_new(batch):
            self.on_session(batch.sender, now)
        for ready, messages in link.receive(batch, now):
            if ready.traced:
                self.on_hops(ready, now)
            for message in messages:
                self.on_message(message, now)

    def turn(self, now: float) -> Effects:
        self.advance(now)
        batches = [batch for link in self.links.values() for batch in link.flush(now)]
        # The machine's parts share these two lists, so they are emptied and not replaced.
        commands, spans = self.commands.copy(), self.spans.copy()
        self.commands.clear()
        self.spans.clear()
        changes, late_spans = self.take_changes(), self.take_late_spans()
        return Effects(spans, changes, late_spans, self.take_replies(), commands, batches)

    def deadline(self) -> float | None:
        """When to take a turn if nothing happens before."""
        return earliest(self.next_timer(), *(link.deadline() for link in self.links.values()))

    def on_event(self, event: Any, now: float) -> None:
        """An event from the backend, for the machines that use one."""
        raise NotImplementedError

    def on_hops(self, batch: Batch, now: float) -> None:
        """The batch's messages come next. Spans that they cause go under the dispatcher's."""
        raise NotImplementedError

    def take_changes(self) -> Changes | None:
        """What has changed since the last turn, for the machines that keep a journal."""
        return None

    def take_late_spans(self) -> list[SpanRecord]:
        """The spans that may be recorded only once this turn's changes are committed."""
        return []

    def take_replies(self) -> list[tuple[str, object]]:
        """The answers that are ready, for the machines that take requests."""
        return []

    @abstractmethod
    def on_session(self, peer: str, now: float) -> None:
        """One end of this link is a new incarnation, so no earlier message can be relied on."""

    @abstractmethod
    def on_message(self, message: Message, now: float) -> None: ...

    @abstractmethod
    def advance(self, now: float) -> None:
        """Fire the timers that are due, and do the work that has gathered."""

    @abstractmethod
    def next_timer(self) -> float | None: ...
