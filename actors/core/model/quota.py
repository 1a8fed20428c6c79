"""A bound on resources and on running applications: a queue's, a user's or a group's."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from raykorn.actors.core.shapes import Shape
from raykorn.protocol.resources import Resources

if TYPE_CHECKING:
    from raykorn.actors.core.lines import Line


class Quota:
    __slots__ = ("title", "max", "max_apps", "used", "running", "apps", "parked")

    def __init__(self, title: str, most: Resources, max_apps: int) -> None:
        self.title = title
        self.max = most
        self.max_apps = max_apps
        self.used: Resources = defaultdict(int)
        self.running = 0  # applications with a slot
        self.apps = 0  # applications charged here, with a slot or without
        self.parked: dict[Line, None] = {}

    def lacks(self, shape: Shape) -> str | None:
        """The first resource that would go over the maximum."""
        most, used = self.max, self.used
        for name, amount in shape.items:
            if name in most and used[name] + amount > most[name]:
                return name
        return None

    def has_no_slot(self) -> bool:
        return 0 < self.max_apps <= self.running

    def blocks(self, shape: Shape, needs_slot: bool) -> bool:
        return (needs_slot and self.has_no_slot()) or self.lacks(shape) is not None
