"""The loop that drives a state machine, in the real actors and in the simulator alike.

Input changes the machine at once, and asks for a turn. All the input that arrives before that turn
shares it, and so shares one journal commit. A turn's effects are carried out in a fixed order, with
the commit before all that others can act on. So no reply, command or acknowledgement is ever ahead
of the journal, and a crash between any two steps loses only what will be sent again. Most spans go
even before the commit, as a new shim repeats what was not committed and nothing else.

The loop does no I/O and reads no clock. Its host does both.
"""

from collections.abc import Callable
from typing import Any, Protocol

from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.store.records import Changes
from raykorn.protocol.messages import Batch
from raykorn.tracing.spans import SpanRecord


class TurnHost(Protocol):
    """What the loop needs from its host, which is a Ray actor or the simulator."""

    def now(self) -> float: ...

    def is_alive(self) -> bool:
        """False from the moment that a stop or a failure begins."""

    def set_alarm(self, when: float | None) -> None:
        """Call the loop's `take_turn` at this time. It may replace the alarm that was set."""

    def record(self, spans: list[SpanRecord]) -> None:
        """Hand the spans to the tracer, from which a kill does not take them."""

    def commit(self, changes: Changes) -> None:
        """Make the changes durable, or raise."""

    def reply(self, ticket: str, answer: object) -> None: ...

    def perform(self, commands: list[Any]) -> None:
        """Hand the commands to the backend, which carries them out in the background."""

    def send(self, batches: list[Batch]) -> None:
        """Hand the batches to the dispatcher. They may be lost; the links send them again."""

    def finish_turn(self) -> None: ...

    def fail(self, error: Exception) -> None:
        """End this incarnation, so that a new one is built from the journal or a snapshot."""


class TurnLoop:
    def __init__(self, host: TurnHost) -> None:
        self._host = host
        self._machine: StateMachine | None = None  # until `start`
        self._early_events: list[list[Any]] = []  # from the backend, before there was a machine

    @property
    def is_running(self) -> bool:
        return self._machine is not None and self._host.is_alive()

    def start(self, machine: StateMachine) -> None:
        self._machine = machine
        early, self._early_events = self._early_events, []
        for events in early:
            self.on_events(events)
        self.wake()

    def on_batches(self, batches: list[Batch]) -> None:
        """Input from the other actors. Before `start` it is dropped, and they send it again."""

        def receive(machine: StateMachine, now: float) -> None:
            for batch in batches:
                machine.receive(batch, now)

        self._apply(receive)

    def on_events(self, events: list[Any]) -> None:
        """Input from the backend. Before `start` it is kept, as it will not be sent again."""

        def apply(machine: StateMachine, now: float) -> None:
            for event in events:
                machine.on_event(event, now)

        if self._machine is None:
            self._early_events.append(events)
        else:
            self._apply(apply)

    def on_request(self, request: Callable[[], object]) -> None:
        """Input from a user or the supervisor: a call to one of the machine's own methods."""
        self._apply(lambda machine, now: request())

    def on_new_dispatcher(self) -> None:
        """The batches that its predecessor held are gone, so do not wait for their timeout."""
        if self._machine is not None:
            for link in self._machine.links.values():
                link.resend_now()
            self.wake()

    def wake(self) -> None:
        """Take a turn soon."""
        self._host.set_alarm(self._host.now())

    def take_turn(self) -> None:
        self._guarded(self._turn)

    def _turn(self, machine: StateMachine, now: float) -> None:
        host, effects = self._host, machine.turn(now)
        if effects.spans:
            host.record(effects.spans)
        if effects.changes:
            host.commit(effects.changes)
        if effects.late_spans:
            host.record(effects.late_spans)
        for ticket, answer in effects.replies:
            host.reply(ticket, answer)
        if effects.commands:
            host.perform(effects.commands)
        if effects.batches:
            host.send(effects.batches)
        host.finish_turn()
        host.set_alarm(machine.deadline())

    def _apply(self, change: Callable[[StateMachine, float], object]) -> None:
        if self._guarded(change):
            self.wake()

    def _guarded(self, step: Callable[[StateMachine, float], object]) -> bool:
        """Returns whether it ran. A machine that raises may be half changed, so it is given up."""
        if self._machine is None or not self._host.is_alive():
            return False
        try:
            step(self._machine, self._host.now())
        except Exception as error:
            self._host.fail(error)
            return False
        return True
