"""The dispatcher's mailboxes: bounded, in order for each link, and one delivery at a time.

Losing a batch here is safe. Acknowledgements are end to end, so the sender still has whatever a
full mailbox, a failed delivery or a killed dispatcher loses.
"""

from typing import NamedTuple

from raykorn.actors.runtime.link import WINDOW
from raykorn.protocol.messages import Batch
from raykorn.tracing.spans import DISPATCH, Attributes, SpanRecord

CAPACITY = 2 * WINDOW  # batches in one mailbox


class Posted(NamedTuple):
    batch: Batch
    arrived: float


class Mailbox:
    """What one sender has posted for one receiver."""

    def __init__(self, session: tuple[int, int]) -> None:
        self.session = session  # the sender's epoch and the receiver's
        self.waiting: dict[int, Posted] = {}  # by sequence number, so a repeat takes no more space
        self.last_traced = 0  # the last sequence number whose spans were recorded


class Dispatcher:
    def __init__(self) -> None:
        self._mailboxes: dict[str, dict[str, Mailbox]] = {}  # by receiver, then by sender
        self._in_flight: dict[str, list[tuple[Mailbox, Posted]]] = {}  # each receiver's delivery

    def post(self, batch: Batch, now: float) -> None:
        mailboxes = self._mailboxes.setdefault(batch.receiver, {})
        session = (batch.sender_epoch, batch.receiver_epoch)
        mailbox = mailboxes.get(batch.sender)
        if mailbox is None or mailbox.session < session:
            mailbox = mailboxes[batch.sender] = Mailbox(session)
        earlier = mailbox.waiting.get(batch.seq)
        if mailbox.session == session and (earlier or len(mailbox.waiting) < CAPACITY):
            mailbox.waiting[batch.seq] = Posted(batch, earlier.arrived if earlier else now)

    def take(self, receiver: str) -> list[Batch]:
        """The next delivery, unless one is in flight. Follow it with `finish`."""
        if self._in_flight.get(receiver):
            return []
        delivery = self._in_flight[receiver] = [
            (mailbox, mailbox.waiting.pop(seq))
            for mailbox in self._mailboxes.get(receiver, {}).values()
            for seq in sorted(mailbox.waiting)
        ]
        return [posted.batch for _, posted in delivery]

    def finish(self, receiver: str, delivered: bool, now: float) -> list[SpanRecord]:
        """Returns a span for each traced hop that has been delivered for the first time."""
        spans = []
        for mailbox, (batch, arrived) in self._in_flight.pop(receiver, []):
            if delivered and batch.seq > mailbox.last_traced:
                mailbox.last_traced = batch.seq
                route: Attributes = {"from": batch.sender, "to": receiver}
                spans += [
                    SpanRecord(key, f"{DISPATCH} {topic}", arrived, now, route)
                    for key, topic in batch.traced
                ]
        return spans
