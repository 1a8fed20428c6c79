"""The least that some asks need, in a form small enough to keep for every part of the backlog.

A need is a tuple of numbers, and one that is no larger in any of them can start whenever the other
can. So it is enough to keep the needs that no other is below: if none of those can start, nothing
can. Where even those are too many, the two most alike give way to the minimum of both. That may
send a search to look in vain, but never hides an ask from it.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import pairwise
from operator import le
from typing import Any
from weakref import WeakValueDictionary

from raykorn.actors.core.model.shapes import Shape

MAX_NEEDS = 8  # of one kind, in one set of minima

# How many members, what each needs of every resource that its kind names, the planned run time,
# and the time limit.
Need = tuple[Any, ...]


class Kind:
    """What asks must have in common for their needs to be comparable."""

    __slots__ = ("names", "example", "is_gang", "starts_app", "is_exempt", "__weakref__")

    def __init__(self, example: Shape, is_gang: bool, starts_app: bool, is_exempt: bool) -> None:
        self.names = tuple(example.resources)
        self.example = example  # only its constraints on nodes count, and not its amounts
        self.is_gang = is_gang
        self.starts_app = starts_app  # a grant would count one more against a `maxapplications`
        self.is_exempt = is_exempt  # no policy's screen applies to it


Minima = dict[Kind, list[Need]]  # the lists are shared, and so are never changed


class Needs:
    """Gives equal kinds the same object. A kind is forgotten when no minima have it any more."""

    def __init__(self) -> None:
        self._kinds: WeakValueDictionary[Hashable, Kind] = WeakValueDictionary()

    def of(
        self, shape: Shape, starts_app: bool, planned: float, max_runtime: float, is_exempt: bool
    ) -> Minima:
        """A gang of unlike members needs at least what its commonest members do."""
        member, count = Counter(shape.members).most_common(1)[0] if shape.members else (shape, 1)
        flags = (bool(shape.members), starts_app, is_exempt or bool(member.required_node))
        key: Hashable = (*flags, *member.resources)
        if member.has_node_constraints:
            key = (key, tuple(member.selector.items()), member.required_node, member.filter)
        if (kind := self._kinds.get(key)) is None:
            kind = self._kinds[key] = Kind(member, *flags)
        return {kind: [(count, *member.resources.values(), planned, max_runtime)]}


def lower(minima: Minima, others: Minima) -> None:
    """Make the minima cover the other asks too."""
    for kind, needs in others.items():
        if (known := minima.get(kind)) is None:
            minima[kind] = needs
        elif known != needs:
            for need in needs:
                if not _has_one_below(known, need):
                    kept = [other for other in known if not all(map(le, need, other))]
                    known = minima[kind] = _within_bound([*kept, need])


def combined(parts: Iterable[Minima]) -> Minima:
    every: dict[Kind, set[Need]] = {}
    for minima in parts:
        for kind, needs in minima.items():
            every.setdefault(kind, set()).update(needs)
    return {kind: _within_bound(_least_of(needs)) for kind, needs in every.items()}


def _has_one_below(needs: list[Need], need: Need) -> bool:
    for other in reversed(needs):  # noqa: SIM110 - a loop takes half the time of a generator
        if all(map(le, other, need)):
            return True
    return False


def _least_of(needs: Iterable[Need]) -> list[Need]:
    least: list[Need] = []
    for need in sorted(needs):  # so only an earlier one can be below a later one
        if not _has_one_below(least, need):
            least.append(need)
    return least


def _within_bound(needs: list[Need]) -> list[Need]:
    if len(needs) > MAX_NEEDS:
        needs.sort()
        likenesses = [_likeness(*pair) for pair in pairwise(needs)]
        while len(needs) > MAX_NEEDS:
            index = likenesses.index(max(likenesses))
            needs[index : index + 2] = [tuple(map(min, *needs[index : index + 2]))]
            del likenesses[index]
    return needs


def _likeness(one: Need, other: Need) -> float:
    """From 0, to 1 for equal needs."""
    likeness = 1.0
    for a, b in zip(one, other, strict=True):
        if a != b:
            likeness *= a / b if a < b else b / a
    return likeness
