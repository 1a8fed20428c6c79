"""Reads a job's history from the journal, within bounds."""

from raykorn.actors.shim import history
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Job
from raykorn.protocol.views import HistoryEntry

LATEST_EVENTS = 1000  # of a job itself, and of a task that is asked about alone
FIRST_TASKS = 1000  # a job's history has the plain starts and successes of so many
TASK_EVENTS = 10_000  # and so many of the other events of all its tasks
CHANGES_SHOWN = 3  # by `why`


def of(journal: Journal, job: Job, index: int | None) -> list[HistoryEntry]:
    """With an index, the events of the job's other tasks are left out."""
    recorded = journal.events.latest_of(job.number, None, LATEST_EVENTS)
    if index is None:
        recorded += journal.events.of_tasks(job.number, TASK_EVENTS)
    else:
        recorded += journal.events.latest_of(job.number, index, LATEST_EVENTS)
    indexes = job.spec.indexes(range(FIRST_TASKS)) if index is None else [index]
    tasks = journal.tasks_by_index(job.number, indexes).values()
    return history.entries(job, [event for _, event in sorted(recorded)], tasks)


def latest_changes(journal: Journal, job: Job) -> list[HistoryEntry]:
    """Oldest first."""
    events = [event for _, event in journal.events.latest_of(job.number, None, CHANGES_SHOWN + 1)]
    changes = [history.entry(event) for event in events if event.kind in history.COMMANDS]
    return changes[:CHANGES_SHOWN][::-1]
