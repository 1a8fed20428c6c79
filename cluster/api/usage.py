"""Resource-hours over a period: those that the journal has recorded, and those of running tasks."""

import math
import time
from collections import defaultdict

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.usage import seconds_held, steps
from raykorn.protocol.resources import DIVISIBLE, MEMORY, MILLI
from raykorn.protocol.views import UsageView

_UNITS = {MEMORY: 2**30} | dict.fromkeys(DIVISIBLE, MILLI)


def usage(journal: Journal, since: float, until: float, by: list[str]) -> list[UsageView]:
    """If the journal may change meanwhile, call this within a snapshot."""
    first, last, now = math.floor(since / 60), math.ceil(until / 60), time.time()
    history = journal.usage(first, last)
    history += steps(job.use(task, now) for job, task in journal.running_tasks())
    rows: dict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (queue, user, resource), seconds in seconds_held(history, first, last).items():
        hours = seconds / 3600 / _UNITS.get(resource, 1)
        if round(hours, 7):
            rows[queue if "queue" in by else "", user if "user" in by else ""][resource] += hours
    return [
        UsageView(queue or None, user or None, {name: round(n, 7) for name, n in hours.items()})
        for (queue, user), hours in sorted(rows.items())
    ]
