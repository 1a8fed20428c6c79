"""The nodes sorted by how much they have free of each resource.

On a busy cluster few nodes have enough of the scarcest resource, so this rules out the others
without looking at them. It is brought up to date only when it is asked.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.ranking import Entry, Ranking
from raykorn.actors.core.model.shapes import Amounts


class Shortlist:
    """Some nodes, among which are all that have enough free. It lasts until a node changes."""

    def __init__(self, entries: list[Entry], length: int) -> None:
        self._entries = entries
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Node]:
        return (self._entries[index][-1] for index in range(self._length))


class FreeCapacity:
    def __init__(
        self,
        nodes: Mapping[str, Node],
        changes_since: Callable[[int], tuple[Iterable[Node], int]],
    ) -> None:
        self._nodes = nodes  # the partition's, by name
        self._changes_since = changes_since
        # For each resource that has been asked about, the nodes with some free, the most first.
        self._by_resource: dict[str, Ranking[Node]] = {}
        self._marks: dict[str, int] = {}  # how far each has read the log of changes

    def shortlist(self, amounts: Amounts) -> Shortlist:
        """The nodes that have enough of the one resource which the fewest have enough of."""
        shortest: list[Entry] = []
        least = len(self._nodes) + 1
        for name, amount in amounts:
            entries = self._ranking_of(name).entries
            if (length := bisect_left(entries, (1 - amount,))) < least:
                shortest, least = entries, length
                if not length:
                    break
        return Shortlist(shortest, least)

    def forget(self, node: Node) -> None:
        for ranking in self._by_resource.values():
            ranking.discard(node)

    def _ranking_of(self, name: str) -> Ranking[Node]:
        if (ranking := self._by_resource.get(name)) is None:
            ranking = self._by_resource[name] = Ranking()
        changed, self._marks[name] = self._changes_since(self._marks.get(name, -1))
        for node in changed:
            free = node.free.get(name, 0)
            if free > 0 and self._nodes.get(node.name) is node:
                ranking.put(node, (-free, node.serial))
            else:
                ranking.discard(node)
        return ranking
