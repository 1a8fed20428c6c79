"""The messages that one webhook has yet to be sent, and how far its cursor may move."""

import math
from collections import deque
from dataclasses import dataclass

from raykorn.actors.store.records import Event, EventKind

MAX_WAITING = 10_000  # beyond this many messages, the oldest are skipped
MERGE_WITHIN = 2.0  # a job's preemptions within this time of the first are one message


@dataclass(slots=True)
class Message:
    id: int  # of its first event
    event: Event  # the first
    last_id: int
    complete_at: float  # the monotonic time from which no further event can belong to it
    count: int = 1  # of its events


class Backlog:
    def __init__(self, cursor: int) -> None:
        self.read_to = cursor  # the id of the last event that has been looked at
        self.waiting: deque[Message] = deque()
        self.skipped = 0  # messages that were dropped, of which the receiver has not been told
        self._sending: Message | None = None
        self._preemptions: dict[int, Message] = {}  # each job's latest that waits, by its number
        self._taken_to = cursor  # the highest id of any event whose message has left `waiting`
        self._resume_at = cursor  # the cursor while a message is unfinished

    def add(self, id: int, event: Event, now: float, monotonic: float) -> None:
        message = Message(id, event, id, complete_at=-math.inf)
        if event.kind == EventKind.PREEMPTED:
            earlier = self._preemptions.get(event.job)
            if earlier and abs(event.at - earlier.event.at) <= MERGE_WITHIN:
                earlier.count, earlier.last_id = earlier.count + 1, id
                return
            # However old it is, its commit may have events that have not been read yet.
            age = min(max(now - event.at, 0), MERGE_WITHIN)
            message.complete_at = monotonic + MERGE_WITHIN - age
            self._preemptions[event.job] = message
        if not (self._sending or self.waiting):
            self._resume_at = id - 1
        self.waiting.append(message)
        if len(self.waiting) > MAX_WAITING:
            self._pop()
            self.skipped += 1

    def take(self, read_at: float) -> Message | None:
        """The next message, if the journal was last read after it was complete."""
        if not self._sending and self.waiting and self.waiting[0].complete_at <= read_at:
            self._sending = self._pop()
        return self._sending

    def finish(self) -> None:
        """The message from `take` has been delivered, or given up."""
        self._sending = None
        # A restart in the middle of merged events would send their rest again, under a new id.
        if self.waiting and self.waiting[0].id > self._taken_to:
            self._resume_at = self.waiting[0].id - 1

    @property
    def cursor(self) -> int:
        """A restart that reads the events after this id loses no message."""
        return self._resume_at if self._sending or self.waiting else self.read_to

    def _pop(self) -> Message:
        message = self.waiting.popleft()
        self._taken_to = max(self._taken_to, message.last_id)
        if self._preemptions.get(message.event.job) is message:
            del self._preemptions[message.event.job]
        return message
