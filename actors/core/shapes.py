"""Asks that need the same thing share a shape, and what is learnt about one holds for all."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from raykorn.actors.core.ranking import Entry
from raykorn.protocol.filters import NodeFilter
from raykorn.protocol.messages import Ask, AskGang, Demand
from raykorn.protocol.resources import GPU, Resources, nonzero, total

if TYPE_CHECKING:
    from raykorn.actors.core.lines import Line


class Shape:
    __slots__ = (
        "resources", "items", "gpu", "selector", "required_node", "members", "bulk", "heft",
        "selector_text", "filter", "tags", "kind", "picky", "choosy", "same", "same_required",
        "floor", "passed", "seen", "lines", "ready", "parked", "__weakref__",
    )  # fmt: skip

    def __init__(
        self,
        resources: Resources,
        selector: dict[str, str] | None = None,
        required_node: str = "",
        members: tuple[Shape, ...] = (),
        bulk: Resources | None = None,
        filter: NodeFilter | None = None,
        tags: tuple[str, ...] = (),
    ) -> None:
        self.resources = nonzero(resources)
        self.items = tuple(self.resources.items())
        self.heft = sum(resources.values())  # more of everything is more heft; it only breaks ties
        self.gpu = resources.get(GPU, 0)
        self.selector = selector or {}
        self.selector_text = ", ".join(map("=".join, self.selector.items()))
        self.required_node = required_node
        self.members = members  # a gang's, whose `resources` are the total
        self.bulk = bulk or self.resources  # a gang's member counts as large as its gang
        self.filter = filter
        self.tags = tags
        # Shapes of one kind want the same resources of the same nodes, in whatever amounts.
        self.kind: Hashable = (frozenset(resources), self.selector_text, filter)
        if members:
            self.kind = max(members, key=lambda member: len(member.items)).kind
        self.picky = bool(selector or required_node or filter)  # about nodes
        self.choosy = bool(filter and (filter.avoid or filter.near or filter.spread))  # neighbours
        self.same, self.same_required = "", False  # a gang's, as in `AskGang`

        # What the node index remembers of its last search.
        self.floor: Entry = ()
        self.passed: list[Entry] = []
        self.seen = -1

        # What the backlog knows: how many lines have this shape, and how many of those are ready.
        self.lines = 0
        self.ready = 0
        self.parked: dict[Line, None] = {}

    def demands(self, times: int = 1) -> list[Demand]:
        parts = Counter(self.members or (self,))
        return [Demand(part.resources, n * times, part.selector) for part, n in parts.items()]

    def with_tags(self, tags: tuple[str, ...]) -> Shape:
        return Shape(self.resources, self.selector, self.required_node, (), None, self.filter, tags)

    def covers(self, other: Shape) -> bool:
        return all(self.bulk.get(name, 0) >= amount for name, amount in other.items)


class Shapes:
    """A shape lives as long as an ask has it."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[Hashable, Shape] = WeakValueDictionary()

    def of(self, ask: Ask, bulk: Resources | None = None) -> Shape:
        key = (
            tuple(ask.resources.items()),
            tuple(ask.selector.items()),
            ask.required_node,
            tuple(bulk.items()) if bulk else None,
            ask.filter,
            ask.tags,
        )
        if (shape := self._known.get(key)) is None:
            shape = self._known[key] = Shape(
                ask.resources, ask.selector, ask.required_node, (), bulk, ask.filter, ask.tags
            )
        return shape

    def of_gang(self, gang: AskGang) -> Shape:
        whole = total(ask.resources for ask in gang.members)
        shape = Shape(whole, members=tuple(self.of(ask, whole) for ask in gang.members))
        shape.same, shape.same_required = gang.same, gang.same_required
        return self._known.setdefault((shape.members, gang.same, gang.same_required), shape)
