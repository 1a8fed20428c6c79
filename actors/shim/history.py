"""A job's history: the events that the shim records, and how they are put together for users.

Most attempts simply start and succeed, and their records say so already. So only the others have
events in the journal, and the rest of a history is read off the job and its tasks. That also gives
a history to the jobs of a release that kept none.
"""

from collections.abc import Iterable, Iterator

from raykorn.actors.store.records import Event, EventKind, Job, Outcome, Stage, Task
from raykorn.protocol.jobs import FINAL, job_id, task_id
from raykorn.protocol.views import HistoryEntry

PREEMPTED_BY = "preempted by "  # how the reason of an evicted attempt begins
# What people do to a job, and the command for each.
COMMANDS: dict[str, str] = {
    EventKind.HELD: "hold",
    EventKind.RELEASED: "release",
    EventKind.UPDATED: "update",
    EventKind.REQUEUED: "requeue",
    EventKind.STOPPING: "cancel",
}


def of_job(job: Job, at: float, kind: str, text: str) -> Event:
    return Event(at, kind, text, job.number, queue=job.queue)


def of_attempt(job: Job, task: Task, at: float, kind: str, text: str) -> Event:
    return Event(at, kind, text, job.number, task.index, task.attempt, job.queue, task.node)


def submission(job: Job, by: str = "") -> Event:
    text = f"submitted to {job.queue} by {by or job.user}"
    text += f", as a rerun of {job.spec.rerun_of}" if job.spec.rerun_of else ""
    return of_job(job, job.submitted, EventKind.SUBMITTED, text)


def ending(job: Job) -> Event:
    assert job.finished is not None
    return of_job(job, job.finished, job.state, job.reason or job.state)


def of_task(job: Job, task: Task) -> Iterator[Event]:
    """The start and the end of its present attempt, as far as it has got."""
    if task.started is not None:
        yield of_attempt(job, task, task.started, EventKind.STARTED, f"on node {task.node}")
    if task.stage in (Stage.ENDED, Stage.DONE) and task.outcome and task.finished:
        is_evicted = task.outcome is not Outcome.SUCCEEDED and task.reason.startswith(PREEMPTED_BY)
        kind = EventKind.PREEMPTED if is_evicted else str(task.outcome)
        yield of_attempt(job, task, task.finished, kind, task.reason or kind)


def entries(job: Job, recorded: list[Event], tasks: Iterable[Task]) -> list[HistoryEntry]:
    """The recorded events, which are in order, and those that the job and these tasks imply."""
    implied = [submission(job), *(event for task in tasks for event in of_task(job, task))]
    if job.finished is not None:
        implied.append(ending(job))
    known = set(map(_identity, recorded))
    events = recorded + [event for event in implied if _identity(event) not in known]
    return list(map(entry, sorted(events, key=_order)))


def entry(event: Event) -> HistoryEntry:
    task = None if event.task is None else task_id(job_id(event.job), event.task)
    return HistoryEntry(event.at, task, event.attempt, str(event.kind), event.text)


def _identity(event: Event) -> tuple[int | None, int | None, str]:
    """An attempt has one end, whatever a later cancel of its task makes of it."""
    is_end = event.kind in (*FINAL, EventKind.PREEMPTED, EventKind.INTERRUPTED)
    return event.task, event.attempt, "end" if is_end else event.kind


def _order(event: Event) -> tuple[int, float]:
    """By time, but a node's clock cannot put anything outside the job's own start and end."""
    if event.task is None and event.kind in (EventKind.SUBMITTED, *FINAL):
        return (-1 if event.kind == EventKind.SUBMITTED else 1), event.at
    return 0, event.at
