"""One end of a link between two actors, on which each message arrives once and in order.

Theory of operation
-------------------
Ray may delay, reorder, repeat or drop a call, and two incarnations of an actor may overlap for a
moment. A link hides that, much as TCP does.

Sessions. Each incarnation of an actor has an epoch, and every batch names the epochs of both ends.
A session lasts while both stay the same. A batch from a higher epoch opens a new session, which
starts empty: the shim then sends a snapshot, so no message has to survive a restart. A batch from
any other pair of epochs is dropped, which is why a replaced incarnation can do no harm. A new
incarnation sends `hello` batches until the peer answers with the right epochs.

Delivery. Messages are packed into numbered batches. The receiver applies them in order, and keeps
those that come early. Each batch also acknowledges the highest number that its sender has applied.
It leaves the actor only after the turn's commit, so an acknowledged batch is in the journal. What
is not acknowledged in time is sent again.

Flow control. At most `WINDOW` batches are unacknowledged, and later messages wait in a queue. When
that holds a whole batch the link is `congested`, and its owner holds back new work.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from raykorn.actors.runtime.timers import earliest
from raykorn.protocol.messages import AnyMessage, Batch, Hop, Message

BATCH_SIZE = 2000  # messages
WINDOW = 8  # batches
RESEND_AFTER = 1.0
HELLO_EVERY = 0.25
ACK_DELAY = 0.05  # by then, a reply has usually carried the acknowledgement

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[AnyMessage]).decode

Queued = tuple[Message, Sequence[Hop]]  # the arguments of `send`


class Delivery(NamedTuple):
    """A batch whose turn has come."""

    batch: Batch
    messages: Sequence[Message]


class Link:
    def __init__(self, name: str, epoch: int, peer: str) -> None:
        self._name, self._epoch, self._peer = name, epoch, peer
        self.peer_epoch = 0  # zero until the peer is first heard from
        self._begin_session()

    def _begin_session(self) -> None:
        self._established = False  # whether the peer has shown that it knows our epoch

        # Sending
        self._queued: deque[Queued] = deque()  # not yet in a batch
        self._unacked: deque[Batch] = deque()  # sent and not yet acknowledged, oldest first
        self._sent = 0  # the number of the last batch made
        self._resend_at: float | None = 0.0  # when to send `_unacked`, or a hello, again

        # Receiving
        self._applied = 0  # the number of the last batch handed to the state machine
        self._early: dict[int, Batch] = {}  # by number: those that overtook an earlier batch
        self._ack_at: float | None = None  # when to acknowledge, if no batch has done so by then

    @property
    def congested(self) -> bool:
        """Whether new work should wait. Releases and acknowledgements are sent regardless."""
        return len(self._queued) >= BATCH_SIZE

    @property
    def settled(self) -> bool:
        """Whether the peer has acknowledged everything."""
        return self._established and not self._queued and not self._unacked

    def send(self, message: Message, hops: Sequence[Hop] = ()) -> None:
        """There is a hop for each attempt whose trace should show the message.

        Without a session the message is dropped, because the snapshot that opens one covers it.
        """
        if self.peer_epoch:
            self._queued.append((message, hops))

    def open_session_if_new(self, batch: Batch) -> bool:
        """Returns whether the batch comes from a new incarnation of the peer."""
        if batch.sender_epoch <= self.peer_epoch or batch.receiver_epoch > self._epoch:
            return False
        self.peer_epoch = batch.sender_epoch
        self._begin_session()
        return True

    def receive(self, batch: Batch, now: float) -> list[Delivery]:
        """The batches that are next in order. The caller applies them before its next flush."""
        if (batch.sender_epoch, batch.receiver_epoch) != (self.peer_epoch, self._epoch):
            if batch.sender_epoch == self.peer_epoch and batch.receiver_epoch < self._epoch:
                self._ack_at = now  # the peer does not know our epoch yet, so tell it
            return []
        self._take_acknowledgement(batch.ack, now)
        if batch.seq > self._applied:
            self._early[batch.seq] = batch
        deliveries = []
        while ready := self._early.pop(self._applied + 1, None):
            self._applied += 1
            deliveries.append(Delivery(ready, _decode(ready.payload)))
        if batch.seq or batch.hello:
            # A peer that is starting, or whose window is filling up, is waiting for the answer.
            urgent = batch.hello or sum(len(one.messages) for one in deliveries) >= BATCH_SIZE
            self._ack_at = earliest(self._ack_at, now if urgent else now + ACK_DELAY)
        return deliveries

    def resend_now(self) -> None:
        """Send all that is unacknowledged at the next flush."""
        self._resend_at = 0.0

    def flush(self, now: float) -> list[Batch]:
        """The batches to send now: overdue ones, then new ones, or else a bare acknowledgement."""
        batches = []
        overdue = self._resend_at is not None and self._resend_at <= now
        if overdue:
            hello = not self._established
            batches += [replace(old, ack=self._applied, hello=hello) for old in self._unacked]
            self._resend_at = None
        while self._queued and len(self._unacked) < WINDOW:
            self._unacked.append(self._next_batch(now))
            batches.append(self._unacked[-1])
        ack_is_due = self._ack_at is not None and self._ack_at <= now
        if not batches and (overdue or ack_is_due):
            batches.append(self._batch(0, b"", [], now))
        if batches:
            self._ack_at = None
        if self._resend_at is None and not self.settled:
            self._resend_at = now + (RESEND_AFTER if self._established else HELLO_EVERY)
        return batches

    def deadline(self) -> float | None:
        """When `flush` will next have something to send, if nothing happens before."""
        return earliest(self._resend_at, self._ack_at)

    def _take_acknowledgement(self, ack: int, now: float) -> None:
        progress = not self._established
        self._established = True
        while self._unacked and self._unacked[0].seq <= ack:
            self._unacked.popleft()
            progress = True
        if progress:
            self._resend_at = now + RESEND_AFTER if self._unacked else None

    def _next_batch(self, now: float) -> Batch:
        items = [self._queued.popleft() for _ in range(min(len(self._queued), BATCH_SIZE))]
        traced = [hop for _, hops in items for hop in hops]
        self._sent += 1
        return self._batch(self._sent, _encode([message for message, _ in items]), traced, now)

    def _batch(self, seq: int, payload: bytes, traced: list[Hop], now: float) -> Batch:
        return Batch(
            sender=self._name,
            receiver=self._peer,
            sender_epoch=self._epoch,
            receiver_epoch=self.peer_epoch,
            seq=seq,
            ack=self._applied,
            hello=not self._established,
            payload=payload,
            traced=traced,
            sent=now,
        )
