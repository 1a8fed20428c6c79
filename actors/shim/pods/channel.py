"""The pod shim's end of a link, for a machine that handles its input some turns after it came."""

from collections import deque
from collections.abc import Iterator, Sequence

from raykorn.actors.runtime.link import Link
from raykorn.protocol.messages import Hop, Message


class Channel:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.received: deque[Message] = deque()  # not handled yet
        self.needs_snapshot = False  # a session has begun, and its snapshot has not

    def begin_session(self) -> None:
        """What the old session left unhandled is dropped, as if it had been lost on the way."""
        self.received.clear()
        self.needs_snapshot = True

    def send(self, message: Message, hops: Sequence[Hop] = ()) -> None:
        """Until the snapshot begins the message is dropped, because the snapshot covers it."""
        if not self.needs_snapshot:
            self._link.send(message, hops)

    def take_received(self) -> Iterator[Message]:
        """Those that have come so far. Later ones wait, so that other input gets its share."""
        for _ in range(len(self.received)):
            if self.received:  # a new session may have emptied it meanwhile
                yield self.received.popleft()
