"""Resource-hours over a period: those that the journal has recorded, and those of running tasks.

Also the GPUs that are held now, and not used.
"""

import math
import time

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import MEASURED
from raykorn.actors.store.usage import seconds_held, steps
from raykorn.protocol.resources import DIVISIBLE, GPU, MEMORY, MILLI
from raykorn.protocol.views import IdleGpus, UsageView

_UNITS = {MEMORY: 2**30} | dict.fromkeys(DIVISIBLE, MILLI)


def usage(journal: Journal, since: float, until: float, by: list[str]) -> list[UsageView]:
    """If the journal may change meanwhile, call this within a snapshot."""
    first, last, now = math.floor(since / 60), math.ceil(until / 60), time.time()
    history = journal.usage(first, last)
    history += steps(job.use(task, now) for job, task in journal.running_tasks())
    rows: dict[tuple[str, str], UsageView] = {}
    for (queue, user, name), seconds in seconds_held(history, first, last).items():
        resource = name.removeprefix(MEASURED)
        if round(hours := seconds / 3600 / _UNITS.get(resource, 1), 7):
            queue, user = queue if "queue" in by else "", user if "user" in by else ""
            row = rows.setdefault((queue, user), UsageView(queue or None, user or None, {}))
            totals = row.hours if resource == name else row.used
            totals[resource] = round(totals.get(resource, 0) + hours, 7)
    return [row for _, row in sorted(rows.items())]


def idle_gpus(journal: Journal, since: float) -> list[IdleGpus]:
    """Those that have been idle from then on. Of a Ray program, only the first bundle counts."""
    found = [
        IdleGpus(
            task=task.id,
            user=job.user,
            queue=job.queue,
            node=task.node,
            gpus=task.devices,
            granted=job.resources(task).get(GPU, 0) / MILLI,
            idle_since=task.gpus_idle_since,
        )
        for job, task in journal.running_tasks()
        if task.gpus_idle_since is not None and task.gpus_idle_since <= since
    ]
    return sorted(found, key=lambda one: one.idle_since)
