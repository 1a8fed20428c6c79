"""How long the core's steps take, for YuniKorn's latency histograms. No decision reads them."""

from bisect import bisect_left
from collections.abc import Callable

from raykorn.protocol.metrics import Histogram

BOUNDS = [10.0**power for power in range(-4, 4)]  # in seconds, as YuniKorn's are


class Latency:
    def __init__(self) -> None:
        self._counts = [0] * (len(BOUNDS) + 1)
        self._total = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect_left(BOUNDS, seconds)] += 1
        self._total += seconds

    def histogram(self) -> Histogram:
        return Histogram(BOUNDS, list(self._counts), self._total)


class Latencies:
    """Only the real actor has a clock to give. Elsewhere every step takes no time."""

    def __init__(self, clock: Callable[[], float] = lambda: 0.0) -> None:
        self.clock = clock
        self.passes = Latency()
        self.node_searches = Latency()
        self.preemption_plans = Latency()
