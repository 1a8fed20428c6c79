"""Timers for state machines, which are given the time and never read a clock."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from itertools import count
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)


class Timers(Generic[K]):
    """At most one time for each key. A cancelled timer leaves nothing behind."""

    def __init__(self) -> None:
        self._by_key: dict[K, tuple[float, int, K]] = {}  # each entry is (when, serial, key)
        self._by_time: list[tuple[float, int, K]] = []  # the same entries, sorted
        self._serial = count()  # breaks ties, so that keys are never compared

    def __len__(self) -> int:
        return len(self._by_key)

    def __contains__(self, key: K) -> bool:
        return key in self._by_key

    def set(self, key: K, when: float) -> None:
        self.cancel(key)
        entry = self._by_key[key] = (when, next(self._serial), key)
        insort(self._by_time, entry)

    def cancel(self, key: K) -> None:
        if entry := self._by_key.pop(key, None):
            del self._by_time[bisect_left(self._by_time, entry)]

    def due(self, now: float) -> Iterator[K]:
        """Remove and yield the keys whose time has come, earliest first."""
        while self._by_time and self._by_time[0][0] <= now:
            key = self._by_time[0][2]
            self.cancel(key)
            yield key

    def deadline(self) -> float | None:
        return self._by_time[0][0] if self._by_time else None


def earliest(*times: float | None) -> float | None:
    found = [time for time in times if time is not None]
    return min(found) if found else None
