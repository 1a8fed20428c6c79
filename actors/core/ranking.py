"""The one ordered index: of nodes, of lanes, of lines and of queues."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any, Generic, Protocol, TypeVar

Key = tuple[Any, ...]
Entry = tuple[Any, ...]  # an item's key, then the item


class Ranked(Protocol):
    entry: Entry | None


T = TypeVar("T", bound=Ranked)


class Ranking(Generic[T]):
    """Items by ascending key. Keys are unique, and an item is in one ranking at most."""

    __slots__ = ("entries",)

    def __init__(self) -> None:
        self.entries: list[Entry] = []

    def __iter__(self) -> Iterator[T]:
        return (entry[-1] for entry in self.entries)

    def first(self) -> T:
        item: T = self.entries[0][-1]
        return item

    def put(self, item: T, key: Key) -> None:
        entries = self.entries
        if (old := item.entry) is not None:
            del entries[0 if entries[0] is old else bisect_left(entries, old)]
        item.entry = entry = (*key, item)
        insort(entries, entry)

    def discard(self, item: T) -> None:
        if item.entry is not None:
            del self.entries[bisect_left(self.entries, item.entry)]
            item.entry = None
