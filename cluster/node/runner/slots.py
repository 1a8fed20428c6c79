"""The queue of each slot, which runs one attempt at a time.

A slot is named by the key of the attempt that was granted it. Its successors name it in their
`Start`. Queues are kept only in memory: the shim recalls a slot that makes no progress.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

    from .output import LogSettings


class Queued(NamedTuple):
    start: wire.Start
    logs: LogSettings


def slot_of(start: wire.Start) -> str:
    return start.get("slot") or start["key"]


class Slots:
    def __init__(self) -> None:
        self._queues: dict[str, dict[str, Queued]] = {}  # by slot, then by key; none is empty
        self._slot_by_key: dict[str, str] = {}  # of every queued attempt
        self._busy: set[str] = set()  # the slots in which an attempt runs
        # An ordered set of the slots that have a queued attempt and no running one.
        self.ready: dict[str, None] = {}

    def is_queued(self, key: str) -> bool:
        return key in self._slot_by_key

    def has_queue(self, slot: str) -> bool:
        return slot in self._queues

    def queued(self) -> list[Queued]:
        return [queued for queue in self._queues.values() for queued in queue.values()]

    def add(self, queued: Queued) -> None:
        key, slot = queued.start["key"], slot_of(queued.start)
        self._queues.setdefault(slot, {})[key] = queued
        self._slot_by_key[key] = slot
        if slot not in self._busy:
            self.ready[slot] = None

    def remove(self, key: str) -> Queued:
        slot = self._slot_by_key.pop(key)
        queued = self._queues[slot].pop(key)
        if not self._queues[slot]:
            del self._queues[slot]
            self.ready.pop(slot, None)
        return queued

    def drop_successors(self, slot: str) -> None:
        for key in self._queues.get(slot, {}).keys() - {slot}:
            self.remove(key)

    def occupy(self, slot: str) -> Queued:
        """Take the first attempt of a ready slot, which is then busy until `vacate`."""
        del self.ready[slot]
        self._busy.add(slot)
        return self.remove(next(iter(self._queues[slot])))

    def vacate(self, slot: str) -> None:
        self._busy.remove(slot)
        if slot in self._queues:
            self.ready[slot] = None
