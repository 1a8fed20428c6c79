"""A sorted list with updatable keys. It orders nodes, ask groups, classes and queues."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

Key = tuple[Any, ...]
Entry = tuple[Any, ...]  # the elements of an item's key, and then the item

T = TypeVar("T")


class Ranking(Generic[T]):
    """Items by ascending key. No two items may have the same key."""

    __slots__ = ("entries", "entry_of")

    def __init__(self) -> None:
        self.entries: list[Entry] = []  # sorted
        self.entry_of: dict[T, Entry] = {}  # each item's entry in that list

    def __iter__(self) -> Iterator[T]:
        return (entry[-1] for entry in self.entries)

    def first(self) -> T:
        item: T = self.entries[0][-1]
        return item

    def put(self, item: T, key: Key) -> None:
        """Add the item, or move it to its new key."""
        entries, entry_of = self.entries, self.entry_of
        if item in entry_of:
            old = entry_of[item]
            del entries[0 if entries[0] is old else bisect_left(entries, old)]
        entry_of[item] = entry = (*key, item)
        insort(entries, entry)

    def discard(self, item: T) -> None:
        if item in self.entry_of:
            del self.entries[bisect_left(self.entries, self.entry_of.pop(item))]
