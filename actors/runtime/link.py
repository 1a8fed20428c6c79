"""One end of a link between two actors: each message arrives once, and in order.

The transport may delay, reorder, repeat or drop batches, and two incarnations of an actor may
overlap. A session lasts as long as both ends keep their epochs; a new one starts from nothing.
"""

from collections import deque
from collections.abc import Iterable

import msgspec

from raykorn.actors.runtime.timers import earliest
from raykorn.protocol.messages import AnyMessage, Batch, Message

BATCH_SIZE = 2000
WINDOW = 8  # batches that may be unacknowledged
RESEND_AFTER = 1.0
HELLO_EVERY = 0.25
ACK_DELAY = 0.05  # by then, a reply has usually carried the acknowledgement

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[AnyMessage]).decode


class Link:
    def __init__(self, name: str, epoch: int, peer: str) -> None:
        self._name, self._epoch, self._peer = name, epoch, peer
        self.peer_epoch = 0
        self._begin_session()

    def _begin_session(self) -> None:
        self._heard = False  # the peer has shown that it knows our epoch
        self._queued: deque[tuple[Message, Iterable[str], str]] = deque()
        self._unacked: deque[Batch] = deque()
        self._sent = 0
        self._applied = 0
        self._early: dict[int, Batch] = {}
        self._resend_at: float | None = 0.0
        self._ack_at: float | None = None

    @property
    def congested(self) -> bool:
        """Hold new work. Releases and acknowledgements go on regardless."""
        return len(self._queued) >= BATCH_SIZE

    @property
    def settled(self) -> bool:
        return self._heard and not self._queued and not self._unacked

    def send(self, message: Message, about: Iterable[str] = (), topic: str = "") -> None:
        """`about` names the attempts whose traces should show this hop.

        With no session the message is dropped, as the snapshot that opens one says it all.
        """
        if self.peer_epoch:
            self._queued.append((message, about, topic))

    def open_session_if_new(self, batch: Batch) -> bool:
        """Returns whether the batch comes from a new incarnation, and so opens a session."""
        if batch.sender_epoch <= self.peer_epoch or batch.receiver_epoch > self._epoch:
            return False
        self.peer_epoch = batch.sender_epoch
        self._begin_session()
        return True

    def receive(self, batch: Batch, now: float) -> list[Message]:
        """The messages that are next in order. The caller applies them before its next flush."""
        if (batch.sender_epoch, batch.receiver_epoch) != (self.peer_epoch, self._epoch):
            if batch.sender_epoch == self.peer_epoch and batch.receiver_epoch < self._epoch:
                self._ack_at = now  # it has yet to hear of us
            return []
        progress = not self._heard
        self._heard = True
        while self._unacked and self._unacked[0].seq <= batch.ack:
            self._unacked.popleft()
            progress = True
        if progress:
            self._resend_at = now + RESEND_AFTER if self._unacked else None
        if batch.seq > self._applied:
            self._early[batch.seq] = batch
        messages: list[Message] = []
        while ready := self._early.pop(self._applied + 1, None):
            self._applied += 1
            messages += _decode(ready.payload)
        if batch.seq or batch.hello:
            pressing = batch.hello or len(messages) >= BATCH_SIZE
            self._ack_at = earliest(self._ack_at, now if pressing else now + ACK_DELAY)
        return messages

    def resend_now(self) -> None:
        """The transport has been replaced, and what it held is gone."""
        self._resend_at = 0.0

    def flush(self, now: float) -> list[Batch]:
        batches = []
        if overdue := self._resend_at is not None and self._resend_at <= now:
            batches += [self._batch(old.seq, old.payload, old.traced) for old in self._unacked]
            self._resend_at = None
        while self._queued and len(self._unacked) < WINDOW:
            items = [self._queued.popleft() for _ in range(min(len(self._queued), BATCH_SIZE))]
            traced = [(key, topic) for _, about, topic in items for key in about]
            self._sent += 1
            self._unacked.append(self._batch(self._sent, _encode([i[0] for i in items]), traced))
            batches.append(self._unacked[-1])
        if not batches and (overdue or (self._ack_at is not None and self._ack_at <= now)):
            batches.append(self._batch(0, b"", []))
        if batches:
            self._ack_at = None
        if self._resend_at is None and not self.settled:
            self._resend_at = now + (RESEND_AFTER if self._heard else HELLO_EVERY)
        return batches

    def deadline(self) -> float | None:
        return earliest(self._resend_at, self._ack_at)

    def _batch(self, seq: int, payload: bytes, traced: list[tuple[str, str]]) -> Batch:
        epochs = (self._epoch, self.peer_epoch)
        hello = not self._heard
        return Batch(self._name, self._peer, *epochs, seq, self._applied, hello, payload, traced)
