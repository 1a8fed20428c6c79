"""A job's own trace, which has a span for each of its tasks with a link to the task's trace."""

from collections.abc import Mapping

from raykorn.actors.shim import task_spans
from raykorn.actors.store.records import Job, Outcome, Stage, Task
from raykorn.protocol.jobs import FAILED, SUCCEEDED
from raykorn.tracing.spans import (
    CHANGE,
    JOB,
    SUBMIT,
    SUBMIT_JOB,
    TASK,
    Attributes,
    SpanRecord,
    job_key,
)

MAX_TASKS = 1000  # it shows the first so many tasks, and as many of the others that fail


def span(
    job: Job,
    name: str,
    start: float,
    end: float,
    error: str = "",
    more: Mapping[str, str | int] | None = None,
    tag: str = "",
) -> SpanRecord:
    about: Attributes = {"queue": job.queue, "user": job.user, "job_name": job.spec.name}
    about.update(more or {})
    return SpanRecord(job_key(job.id), name, start, end, about, error, (), tag, SUBMIT)


def submission(job: Job) -> SpanRecord:
    """It links to the tasks whose traces begin with it, as a `task` span comes only at the end."""
    root = span(job, SUBMIT_JOB, job.submitted, job.accepted)
    tasks = (one.key for one in task_spans.uncreated_tasks(job))
    root.links = (*filter(None, [job.spec.caller]), *tasks)
    return root


def missing_root(job: Job) -> list[SpanRecord]:
    """A job that an earlier release accepted has none yet."""
    return [] if job.has_trace else [submission(job)]


def whole(job: Job, now: float) -> SpanRecord:
    """From its acceptance to its end."""
    outcome = job.state if job.finished is not None else ""
    error = job.reason if outcome not in ("", SUCCEEDED) else ""
    about: dict[str, str | int] = {"outcome": outcome, "tasks": job.spec.count}
    return span(job, JOB, job.accepted, job.finished or now, error, about)


def change(job: Job, now: float, text: str) -> SpanRecord:
    return span(job, CHANGE, now, now, more={"change": text}, tag=f"{now} {text}")


def shows(job: Job, task: Task) -> bool:
    position = job.spec.position(task.index)
    if position is None or not job.queue:  # it is a placeholder pod, or the job has no trace yet
        return False
    is_early_failure = task.outcome is Outcome.FAILED and job.results.get(FAILED, 0) <= MAX_TASKS
    return position < MAX_TASKS or is_early_failure


def task(job: Job, task: Task, now: float) -> SpanRecord:
    """Its last attempt's process, or the attempt itself if that had none."""
    outcome = task.outcome if task.stage is Stage.DONE else None
    error = "" if outcome in (None, Outcome.SUCCEEDED) else task.reason
    about: dict[str, str | int] = {"task": task.id, "attempt": task.attempt, "node": task.node}
    about |= {"pod": task.pod, "outcome": str(outcome or "")}
    start = task_spans.began(task) if task.started is None else task.started
    found = span(job, TASK, start, task.finished or now, error, about, str(task.index))
    found.links = (task.key,)
    return found
