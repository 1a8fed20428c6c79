"""Mailboxes: bounded, in order for each sender and receiver, one delivery at a time.

Nothing here is precious. Acknowledgements are end to end, so the sender still has whatever a
full mailbox, a failed delivery or a killed dispatcher loses.
"""

from raykorn.actors.runtime.link import WINDOW
from raykorn.protocol.messages import Batch
from raykorn.tracing.spans import DISPATCH, SpanRecord

CAPACITY = 2 * WINDOW  # for each sender and receiver


class Lane:
    def __init__(self, session: tuple[int, int]) -> None:
        self.session = session
        self.batches: dict[int, tuple[Batch, float]] = {}  # by sequence number, with their arrival
        self.traced = 0  # the last sequence number that has its spans


class Dispatcher:
    def __init__(self) -> None:
        self._lanes: dict[str, dict[str, Lane]] = {}  # by receiver, then by sender
        self._under_way: dict[str, list[tuple[Lane, Batch, float]]] = {}

    def post(self, batch: Batch, now: float) -> None:
        lanes = self._lanes.setdefault(batch.receiver, {})
        session = (batch.sender_epoch, batch.receiver_epoch)
        lane = lanes.get(batch.sender)
        if lane is None or lane.session < session:
            lane = lanes[batch.sender] = Lane(session)
        if lane.session == session and (batch.seq in lane.batches or len(lane.batches) < CAPACITY):
            _, arrived = lane.batches.get(batch.seq, (batch, now))
            lane.batches[batch.seq] = (batch, arrived)

    def take(self, receiver: str) -> list[Batch]:
        """The next delivery, unless one is under way. Follow it with `finish`."""
        if self._under_way.get(receiver):
            return []
        taken = self._under_way[receiver] = []
        for lane in self._lanes.get(receiver, {}).values():
            taken += [(lane, *lane.batches.pop(seq)) for seq in sorted(lane.batches)]
        return [batch for _, batch, _ in taken]

    def finish(self, receiver: str, delivered: bool, now: float) -> list[SpanRecord]:
        phases = []
        for lane, batch, arrived in self._under_way.pop(receiver, []):
            if delivered and batch.seq > lane.traced:
                lane.traced = batch.seq
                route = {"from": batch.sender, "to": receiver}
                phases += [
                    SpanRecord(key, f"{DISPATCH} {topic}", arrived, now, {**route})
                    for key, topic in batch.traced
                ]
        return phases
