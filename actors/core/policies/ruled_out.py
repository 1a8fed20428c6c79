"""Asks for which nothing could be reserved. Finding that out can take a walk of all that runs."""

from collections import deque
from collections.abc import Hashable

from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape

MAX_RULED_OUT = 16  # for one key


class RuledOut:
    """Each ask also rules out those under the same key that are no smaller and no older.

    A younger ask counts on no more tasks (`unlimited.py`). The key must hold whatever else could
    give one ask a reservation and not another.
    """

    def __init__(self) -> None:
        self._asks: dict[Hashable, deque[Request]] = {}

    def add(self, key: Hashable, ask: Request) -> None:
        self._asks.setdefault(key, deque(maxlen=MAX_RULED_OUT)).appendleft(ask)

    def clear(self) -> None:
        self._asks.clear()

    def includes(self, key: Hashable, ask: Request) -> bool:
        return any(
            ask.since >= known.since and _is_no_smaller(ask.full_shape, known.full_shape)
            for known in self._asks.get(key, ())
        )


def _is_no_smaller(shape: Shape, other: Shape) -> bool:
    """Whether the shape could fit only where the other does. Gangs are compared by member."""
    if shape is other:
        return True
    if shape.kind != other.kind or other.has_pod_affinity or other.volumes:
        return False
    if other.members:
        is_alike = not other.same_required and len(shape.members) >= len(other.members)
        return is_alike and all(map(_is_no_smaller, shape.members, other.members))
    amounts = shape.resources
    return not shape.members and all(amounts[name] >= amount for name, amount in other.items)
