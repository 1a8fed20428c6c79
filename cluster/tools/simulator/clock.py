"""Virtual time, and the only source of chance."""

from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from itertools import count
from random import Random

Action = Callable[[], object]


class Clock:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.now = 1000.0
        self.events = 0
        self.hostile = True  # faults happen until this is cleared
        self._agenda: list[tuple[float, int, Action]] = []
        self._serial = count()
        self._last_on: dict[Hashable, float] = {}

    def at(self, when: float, action: Action) -> None:
        heappush(self._agenda, (max(when, self.now), next(self._serial), action))

    def after(self, delay: float, action: Action) -> None:
        self.at(self.now + delay, action)

    def chance(self, probability: float) -> bool:
        return self.hostile and self.random.random() < probability

    def lag(self) -> float:
        """Mostly milliseconds, and now and then long enough for a restart to overtake."""
        return self.random.uniform(0, 3.0 if self.chance(0.04) else 0.02)

    def in_order(self, channel: Hashable, action: Action, lag: float = 0.0) -> None:
        """After a lag, but not before what went down the same channel earlier."""
        when = max(self.now + lag + self.lag(), self._last_on.get(channel, 0.0))
        self._last_on[channel] = when
        self.at(when, action)

    def run(self, until: float, done: Callable[[], bool] = lambda: False) -> bool:
        """Returns whether `done` came true in time."""
        while not done():
            if not self._agenda or self._agenda[0][0] > until:
                self.now = until
                return False
            self.now, _, action = heappop(self._agenda)
            self.events += 1
            action()
        return True
