"""Who held what for how long, exact for any period of whole minutes.

The journal keeps steps, not attempts: by how much a holder's use rose or fell in a minute, and how
late in that minute. So a month-long attempt is two rows, and a million short ones share theirs.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from raykorn.actors.store.records import Use

Holding = tuple[str, str, str]  # queue, user, resource


class Step(NamedTuple):
    minute: int
    queue: str
    user: str
    resource: str
    rise: float
    lateness: float  # each part of the rise, times the seconds into the minute at which it came


def steps(uses: Iterable[Use]) -> Iterator[Step]:
    merged: dict[tuple[int, str, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for use in uses:
        for moment, sign in ((use.start, +1), (use.end, -1)):
            minute, second = divmod(moment, 60)
            for resource, amount in use.resources.items():
                sums = merged[int(minute), use.queue, use.user, resource]
                sums[0] += sign * amount
                sums[1] += sign * amount * second
    return (Step(*key, rise, lateness) for key, (rise, lateness) in merged.items())


def seconds_held(history: Iterable[Step], since: int, until: int) -> dict[Holding, float]:
    """Amount times seconds, between two minutes."""
    held: dict[Holding, float] = defaultdict(float)
    for step in history:
        if step.minute < until:
            whole = step.rise * 60 * (until - max(step.minute, since))
            held[step.queue, step.user, step.resource] += whole - step.lateness * (
                step.minute >= since
            )
    return held
