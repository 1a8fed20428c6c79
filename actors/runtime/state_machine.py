"""What the shim's, the core's and the placeholder manager's state machines have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from raykorn.actors.runtime.link import Link
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol.messages import Batch, Message
from raykorn.tracing.spans import SpanRecord


@dataclass(slots=True)
class Effects:
    """The instructions that a state machine gives its shell."""

    batches: list[Batch] = field(default_factory=list)
    commands: list[Any] = field(default_factory=list)
    spans: list[SpanRecord] = field(default_factory=list)


class StateMachine(ABC):
    """Events change the state at once. What follows from them comes out of the next `turn`."""

    def __init__(self, name: str, epoch: int, peers: tuple[str, ...]) -> None:
        self.links = {peer: Link(name, epoch, peer) for peer in peers}
        self.commands: list[Any] = []
        self.spans: list[SpanRecord] = []
        self.synced = False  # it has taken part in one whole snapshot

    def receive(self, batch: Batch, now: float) -> None:
        link = self.links[batch.sender]
        if link.greet(batch):
            self.on_session(batch.sender, now)
        for message in link.receive(batch, now):
            self.on_message(message, now)

    def turn(self, now: float) -> Effects:
        self.advance(now)
        batches = [batch for link in self.links.values() for batch in link.flush(now)]
        turn = Effects(batches, self.commands.copy(), self.spans.copy())
        self.commands.clear()
        self.spans.clear()
        return turn

    def deadline(self) -> float | None:
        """When to take a turn if nothing happens before."""
        return earliest(self.next_timer(), *(link.deadline() for link in self.links.values()))

    def on_event(self, event: Any, now: float) -> None:
        """News from the backend, for those that use one."""
        raise NotImplementedError

    @abstractmethod
    def on_session(self, peer: str, now: float) -> None:
        """One end of this link is new. Nothing said before can be relied on."""

    @abstractmethod
    def on_message(self, message: Message, now: float) -> None: ...

    @abstractmethod
    def advance(self, now: float) -> None:
        """Fire the timers that are due, and do the work that has gathered."""

    @abstractmethod
    def next_timer(self) -> float | None: ...
