"""The dispatcher's mailboxes: bounded, in order for each link, and one delivery at a time.

Losing a batch here is safe. Acknowledgements are end to end, so the sender still has whatever a
full mailbox, a failed delivery or a killed dispatcher loses.
"""

from raykorn.actors.runtime.link import WINDOW
from raykorn.protocol.messages import Batch
from raykorn.tracing.spans import DISPATCH, Attributes, SpanRecord

CAPACITY = 2 * WINDOW  # batches in one mailbox


class Mailbox:
    """What one sender has posted for one receiver."""

    def __init__(self, session: tuple[int, int]) -> None:
        self.session = session  # the sender's epoch and the receiver's
        self.waiting: dict[int, Batch] = {}  # by sequence number, so a repeat takes no more space
        self.traced: set[int] = set()  # the latest sequence numbers whose spans were recorded

    def is_new(self, batch: Batch) -> bool:
        """True only once for each batch, in whatever order they come."""
        newest = max(self.traced, default=0)
        if batch.seq in self.traced or batch.seq <= newest - WINDOW:
            return False
        # A sender makes no batch until the one that is a window before it has been delivered.
        self.traced = {seq for seq in self.traced if seq > newest - WINDOW} | {batch.seq}
        return True


class Dispatcher:
    def __init__(self) -> None:
        self._mailboxes: dict[str, dict[str, Mailbox]] = {}  # by receiver, then by sender
        self._in_flight: set[str] = set()  # the receivers to which a delivery is under way

    def post(self, batch: Batch) -> None:
        mailboxes = self._mailboxes.setdefault(batch.receiver, {})
        session = (batch.sender_epoch, batch.receiver_epoch)
        mailbox = mailboxes.get(batch.sender)
        if mailbox is None or mailbox.session < session:
            mailbox = mailboxes[batch.sender] = Mailbox(session)
        has_room = batch.seq in mailbox.waiting or len(mailbox.waiting) < CAPACITY
        if mailbox.session == session and has_room:
            mailbox.waiting[batch.seq] = batch

    def take(self, receiver: str, now: float) -> tuple[list[Batch], list[SpanRecord]]:
        """The next delivery, unless one is in flight. Follow it with `finish`.

        Record its spans first, since they are the parents of those that the receiver will make.
        """
        batches: list[Batch] = []
        spans: list[SpanRecord] = []
        if receiver in self._in_flight:
            return batches, spans
        for mailbox in self._mailboxes.get(receiver, {}).values():
            for seq in sorted(mailbox.waiting):
                batches.append(batch := mailbox.waiting.pop(seq))
                if batch.traced and mailbox.is_new(batch):
                    spans += hop_spans(batch, now)
        if batches:
            self._in_flight.add(receiver)
        return batches, spans

    def finish(self, receiver: str) -> None:
        self._in_flight.remove(receiver)


def hop_spans(batch: Batch, now: float) -> list[SpanRecord]:
    route: Attributes = {"from": batch.sender, "to": batch.receiver}
    sent, tag = batch.sent, batch.tag
    return [
        SpanRecord(key, f"{DISPATCH} {topic}", sent, now, route, tag=tag, parent=cause)
        for key, topic, cause in batch.traced
    ]
