"""A B-tree in which every block knows the least that the asks below it need.

Theory of operation
-------------------
A Branch keeps its members sorted by key. Up to `MAX_MEMBERS` are in the branch itself, and more
than that are in blocks below it. A branch can be a member of another, so the whole backlog is one
tree, and `above` leads from any class to its root.

Each part of the tree has two summaries of the classes in it. `precedence` is always exact.
`minima` is lowered at once when a class comes, but when one goes it is only marked as loose.
Minima that are too low cost a search some time and nothing else, so the search that finds
them wanting is the one to `tighten` them.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, Generic, TypeVar

from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.pending.needs import Minima, combined, lower

MAX_MEMBERS = 16

_precedence_of = attrgetter("precedence")


class Part:
    """A class, a branch, or one of a branch's blocks."""

    __slots__ = ("above", "key", "minima", "precedence", "is_parked", "failed_in")
    members: Sequence[Any] = ()  # only a block has any

    def __init__(self) -> None:
        self.above: Block | None = None  # None for the root, and for what is not in the tree
        self.key: Key = ()  # its place among its siblings
        self.minima: Minima = {}  # no ask in it needs less, leaving out what is parked within it
        self.precedence: Key = ()  # the smallest that a class in it has; see `Order`
        self.is_parked = False  # searches skip it, and the minima above it need not cover it
        self.failed_in = -1  # the last round of searches in which nothing in it could start

    def spread_minima(self) -> None:
        """Lower the minima of all that is above it, up to the first part that is parked."""
        part = self
        while not part.is_parked and part.above:
            part = part.above
            lower(part.minima, self.minima)

    def set_precedence(self, precedence: Key) -> None:
        self.precedence = precedence
        if self.above:
            self.above.update_precedence()


class Block(Part):
    __slots__ = ("members", "keys", "height", "is_loose")

    def __init__(self) -> None:
        super().__init__()
        self.members: list[Any] = []  # blocks, or at height zero the members of the branch
        self.keys: list[Key] = []  # of each member; for a block, no key in it is smaller
        self.height = 0
        self.is_loose = False  # something has left, so its minima may be too low

    def tighten(self) -> None:
        self.minima = combined(part.minima for part in self.members if not part.is_parked)
        self.is_loose = False
        if self.above:
            self.above.is_loose = True

    def update_precedence(self) -> None:
        block: Block | None = self
        while block and block.members:
            if (precedence := min(map(_precedence_of, block.members))) == block.precedence:
                return
            block.precedence = precedence
            block = block.above

    def fill(self, members: list[Any], keys: list[Key], height: int) -> None:
        self.members, self.keys, self.height = members, keys, height
        for part in members:
            part.above = self
        self.precedence = min(map(_precedence_of, members))
        self.tighten()


P = TypeVar("P", bound=Part)


class Branch(Block, Generic[P]):
    __slots__ = ()

    def __iter__(self) -> Iterator[P]:
        """In order. If the branch changes meanwhile, a member may be missed or come twice."""
        return _members_of(self) if self.height else iter(self.members.copy())

    def first(self) -> P:
        block: Block = self
        while block.height:
            block = block.members[0]
        member: P = block.members[0]
        return member

    def put(self, member: P, key: Key) -> None:
        """Add a member, or move it. A new member's minima are for the caller to spread."""
        old, member.key = member.above, key
        if old is self:  # the commonest case by far: a move within a branch that has no blocks
            members, keys = self.members, self.keys
            del keys[index := members.index(member)], members[index]
            keys.insert(index := bisect_right(keys, key), key)
            members.insert(index, member)
            return
        if old:
            index = old.members.index(member)
            del old.members[index], old.keys[index]
        block: Block = self
        while block.height:
            block = block.members[bisect_right(block.keys, key, 1) - 1]
        index = bisect_right(block.keys, key)
        block.keys.insert(index, key)
        block.members.insert(index, member)
        if block is not old:
            self._after_arrival(block, member)
            if old:
                self._after_departure(old)

    def remove(self, member: P) -> None:
        self._after_departure(_detach(member))

    def _after_arrival(self, bottom: Block, member: P) -> None:
        member.above = block = bottom
        while block is not self:
            assert block.above
            block.failed_in = -1
            if not member.is_parked:
                lower(block.minima, member.minima)
            block = block.above
        bottom.update_precedence()
        while len(bottom.members) > MAX_MEMBERS:
            bottom = self._split(bottom)

    def _after_departure(self, block: Block) -> None:
        while not block.members and block is not self:
            block = _detach(block)
        block.is_loose = True
        block.update_precedence()
        while self.height and len(self.members) == 1:
            only: Block = self.members[0]
            self.fill(only.members, only.keys, only.height)
        if not self.members:
            self.minima, self.precedence = {}, ()

    def _split(self, block: Block) -> Block:
        """Returns the block that has gained a member by it."""
        members, keys, height = block.members, block.keys, block.height
        if block is self:
            block = Block()
            block.above = self
            self.members, self.keys, self.height = [block], [keys[0]], height + 1
        parent, half, sibling = block.above, len(members) // 2, Block()
        assert parent
        sibling.above = parent
        block.fill(members[:half], keys[:half], height)
        sibling.fill(members[half:], keys[half:], height)
        index = parent.members.index(block) + 1
        parent.members.insert(index, sibling)
        parent.keys.insert(index, keys[half])
        return parent


def _detach(part: Part) -> Block:
    """Returns the block that it was in."""
    block, part.above = part.above, None
    assert block
    index = block.members.index(part)
    del block.members[index], block.keys[index]
    return block


def _members_of(block: Block) -> Iterator[Any]:
    if block.height:
        for below in block.members.copy():
            yield from _members_of(below)
    else:
        yield from block.members.copy()
