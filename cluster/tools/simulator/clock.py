"""Virtual time, and the simulator's only source of randomness."""

from collections.abc import Callable, Hashable
from heapq import heappop, heappush
from itertools import count
from random import Random

Action = Callable[[], object]


class Clock:
    def __init__(self, seed: int) -> None:
        self.random = Random(seed)
        self.now = 1000.0
        self.events = 0  # how many actions have run
        self.injects_faults = True  # until the run's quiet period begins
        self._scheduled: list[tuple[float, int, Action]] = []  # a heap, soonest first
        self._serial = count()  # keeps actions of the same time in order
        self._last_on_channel: dict[Hashable, float] = {}  # when its latest action is due

    def at(self, when: float, action: Action) -> None:
        heappush(self._scheduled, (max(when, self.now), next(self._serial), action))

    def after(self, delay: float, action: Action) -> None:
        self.at(self.now + delay, action)

    def chance(self, probability: float) -> bool:
        """Whether to inject a fault. Always False in the quiet period."""
        return self.injects_faults and self.random.random() < probability

    def lag(self) -> float:
        """A network delay: usually milliseconds, but sometimes longer than an actor's restart."""
        return self.random.uniform(0, 3.0 if self.chance(0.04) else 0.02)

    def in_order(self, channel: Hashable, action: Action, lag: float = 0.0) -> None:
        """Run the action after a delay, but not before the channel's earlier actions."""
        when = max(self.now + lag + self.lag(), self._last_on_channel.get(channel, 0.0))
        self._last_on_channel[channel] = when
        self.at(when, action)

    def run(self, until: float, done: Callable[[], bool] = lambda: False) -> bool:
        """Run actions until this time, or until `done`. Returns whether `done` came true."""
        while not done():
            if not self._scheduled or self._scheduled[0][0] > until:
                self.now = until
                return False
            self.now, _, action = heappop(self._scheduled)
            self.events += 1
            action()
        return True
