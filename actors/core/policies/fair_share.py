"""`raykorn.fairshare.halflife`: what each queue and user has held, fading with time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

from raykorn.protocol.messages import PastUse
from raykorn.protocol.resources import Resources

if TYPE_CHECKING:
    from raykorn.actors.core.lines import Line
    from raykorn.actors.core.model.records import App

LOOKS_PER_HALF_LIFE = 1000
FORGOTTEN_AFTER = 20  # half-lives


class Trail:
    """A moving average of one holder's use, in which older use weighs less."""

    __slots__ = ("half_life", "at", "average", "used", "apps", "idle_since", "lines")

    def __init__(self, half_life: float, at: float, average: dict[str, float]) -> None:
        self.half_life = half_life
        self.at = self.idle_since = at
        self.average = average
        self.used: Resources = defaultdict(int)
        self.apps = 0
        self.lines: dict[Line, None] = {}  # a user's, kept by the backlog

    def advance(self, now: float) -> None:
        """Before each change of `used`, so the average is exact."""
        if now > self.at:
            kept, average = 0.5 ** ((now - self.at) / self.half_life), self.average
            for name in average | self.used:
                average[name] = kept * average.get(name, 0) + (1 - kept) * self.used.get(name, 0)
            self.at = now


class Trails:
    """They go by name, so one outlasts its dynamic queue."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._by_name: dict[tuple[str, str], Trail] = {}
        self._next_look = -inf
        self.unsaved = False

    def open(self, app: App) -> None:
        for queue in app.queue.chain:
            half_life = queue.parent.policy.half_life if queue.parent else 0
            queue.trail = self._trail(queue.path, "", half_life)
        app.own_trail = self._trail(app.queue.path, app.user, app.queue.policy.half_life)
        app.trails = tuple(filter(None, (app.own_trail, *(q.trail for q in app.queue.chain))))
        for trail in app.trails:
            trail.apps += 1

    def close(self, app: App) -> None:
        for trail in app.trails:
            trail.apps -= 1
            trail.idle_since = self._clock()

    def before_change(self, app: App) -> None:
        now, self.unsaved = self._clock(), True
        for trail in app.trails:
            trail.advance(now)

    def fade(self) -> bool:
        """Bring all up to date, if enough time has passed to matter. Returns whether it has."""
        if not self._by_name or (now := self._clock()) < self._next_look:
            return False
        shortest = min(trail.half_life for trail in self._by_name.values())
        self._next_look = now + shortest / LOOKS_PER_HALF_LIFE
        for name, trail in list(self._by_name.items()):
            trail.advance(now)
            if not trail.apps and now > trail.idle_since + FORGOTTEN_AFTER * trail.half_life:
                del self._by_name[name]
        return True

    def save(self, now: float) -> list[PastUse]:
        trails = self._by_name
        self.unsaved = any(any(trail.used.values()) for trail in trails.values())
        for trail in trails.values():
            trail.advance(now)
        return self.copy()

    def copy(self) -> list[PastUse]:
        return [
            PastUse(*name, t.half_life, t.at, dict(t.average)) for name, t in self._by_name.items()
        ]

    def restore(self, past: list[PastUse]) -> None:
        self._by_name = {(p.queue, p.user): Trail(p.half_life, p.at, dict(p.average)) for p in past}

    def _trail(self, queue: str, user: str, half_life: float) -> Trail | None:
        if not half_life:
            return None
        trail = self._by_name.setdefault((queue, user), Trail(half_life, self._clock(), {}))
        trail.advance(self._clock())
        if trail.half_life != half_life:
            trail.half_life, self._next_look = half_life, -inf
        return trail
