"""The events that the runner offers to the scheduler.

Each gets the next sequence number, and the scheduler polls for the events after the last number
that it saw. Of a running attempt, the start is kept, and after it the latest measurement. An exit
replaces both, and is kept until the journal has it.

An exit is held back until the scheduler has all of the attempt's output, so that an ended task's
log is complete. Later events of its slot wait behind it, so that a slot's attempts are seen in the
order in which they ran. No other slot's events wait.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import takewhile
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire


class Events:
    def __init__(self, has_uncopied_output: Callable[[str], bool]) -> None:
        self._has_uncopied_output = has_uncopied_output  # takes an attempt's key
        self.sequence = 0  # the number of the latest event
        self.latest_urgent = 0  # the number of the latest one whose slot had no successor queued
        # By key and type, each with its number, in order.
        self._latest: dict[tuple[str, str], tuple[int, wire.Event]] = {}
        self.held: dict[str, deque[wire.Event]] = {}  # by slot; the first waits for its output

    def publish(self, event: wire.Event, slot: str, *, urgent: bool) -> None:
        if slot in self.held or self._must_wait(event):
            held = self.held.setdefault(slot, deque())
            if held and held[-1]["type"] == event["type"] == "Measured":
                held.pop()  # it is the same attempt's, as no exit has come between
            held.append(event)
        else:
            self._number(event, urgent)

    def release_held(self) -> None:
        """Call this when more output has been copied."""
        for slot, events in list(self.held.items()):
            while events and not self._must_wait(events[0]):
                self._number(events.popleft(), urgent=True)
            if not events:
                del self.held[slot]

    def since(self, sequence: int) -> list[wire.Event]:
        """The events with a higher number, oldest first."""
        newer = takewhile(lambda entry: entry[0] > sequence, reversed(self._latest.values()))
        return [event for _, event in newer][::-1]

    def has_any_since(self, sequence: int) -> bool:
        newest, _ = next(reversed(self._latest.values()), (0, None))
        return newest > sequence

    def forget(self, key: str) -> bool:
        """Returns False, and does nothing, unless the attempt's exit has been offered."""
        return self._latest.pop((key, "Exited"), None) is not None

    def _must_wait(self, event: wire.Event) -> bool:
        return event["type"] == "Exited" and self._has_uncopied_output(event["key"])

    def _number(self, event: wire.Event, urgent: bool) -> None:
        self.sequence += 1
        if urgent:
            self.latest_urgent = self.sequence
        key, kind = event["key"], event["type"]
        measured = self._latest.pop((key, "Measured"), None)
        if kind != "Measured":
            self._latest.pop((key, "Started"), None)
        self._latest[key, kind] = (self.sequence, event)
        if measured and kind == "Started":  # the start is repeated, with a new warning
            self._number(measured[1], urgent)
