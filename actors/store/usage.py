"""Usage accounting: who held which resources for how long, exact for any period of whole minutes.

The journal does not keep a row for each attempt. It keeps steps: how much the usage of a queue and
user rose or fell in a minute, and how late in that minute. So an attempt that runs for a month
takes two rows, and a million short attempts share their rows.

It also keeps the total of those steps for each hour and each day. A query reads whole days, and
hours and minutes only at the edges of its period.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from raykorn.actors.store.records import Use

Holding = tuple[str, str, str]  # queue, user, resource

TOTALLED = (1440, 60)  # the lengths, in minutes, of the periods that have totals
END_OF_TIME = 1440 * 10**7  # a minute that begins a day


class Step(NamedTuple):
    """The change, during one minute, in how much of a resource a user holds in a queue."""

    minute: int  # since the Unix epoch
    queue: str
    user: str
    resource: str
    rise: float  # the net change in the amount held; negative if it fell
    lateness: float  # the sum of each change times the seconds into the minute at which it came

    def in_period(self, length: int) -> "Step":
        """The same change, counted from the start of its hour or day."""
        into = self.minute % length
        lateness = self.lateness + self.rise * 60 * into
        return Step(self.minute - into, self.queue, self.user, self.resource, self.rise, lateness)


class UsageReader(Protocol):
    """What budgets read from the journal. `Journal` describes both."""

    def usage_from(self, minute: int) -> list[Step]: ...
    def steps_of(self, queues: Iterable[str], minute: int, length: int) -> list[Step]: ...


def steps(uses: Iterable[Use]) -> Iterator[Step]:
    """Each use is a rise at its start and a fall at its end. Those of one minute are merged."""
    merged: dict[tuple[int, str, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for use in uses:
        for moment, sign in ((use.start, +1), (use.end, -1)):
            minute, second = divmod(moment, 60)
            for resource, amount in use.resources.items():
                sums = merged[int(minute), use.queue, use.user, resource]
                sums[0] += sign * amount
                sums[1] += sign * amount * second
    return (Step(*key, rise, lateness) for key, (rise, lateness) in merged.items())


def periods_covering(
    start: int, stop: int, lengths: tuple[int, ...] = (*TOTALLED, 1)
) -> Iterator[tuple[int, int, int]]:
    """Split a range of minutes into runs of whole days, hours and minutes: length, start, stop."""
    if start >= stop:
        return
    length, shorter = lengths[0], lengths[1:]
    first, last = start + -start % length, stop - stop % length
    if first >= last:
        yield from periods_covering(start, stop, shorter)
    else:
        yield from periods_covering(start, first, shorter)
        yield length, first, last
        yield from periods_covering(last, stop, shorter)


def seconds_held(history: Iterable[Step], since: int, until: int) -> dict[Holding, float]:
    """The resource-seconds from minute `since` up to minute `until`."""
    held: dict[Holding, float] = defaultdict(float)
    for step in history:
        if step.minute < until:
            seconds = step.rise * 60 * (until - max(step.minute, since))
            if step.minute >= since:
                seconds -= step.lateness
            held[step.queue, step.user, step.resource] += seconds
    return held
