"""The shim's parts of a task's trace. Those that are parents need only the journal's records."""

from collections.abc import Mapping

from raykorn.actors.store.records import Job, Outcome, Stage, Task
from raykorn.tracing.spans import BACK_OFF, DEPENDENCY, RUN, SUBMIT, Attributes, SpanRecord


def phase(
    job: Job,
    task: Task,
    name: str,
    start: float,
    end: float,
    error: str = "",
    more: Mapping[str, str | int] | None = None,
) -> SpanRecord:
    """Each carries all that people search by."""
    about: Attributes = {
        "queue": job.queue,
        "user": job.user,
        "job_name": job.spec.name,
        "node": task.node,
        "pod": task.pod,
    }
    about.update(more or {})
    return SpanRecord(task.key, name, start, end, about, error)


def submission(job: Job, task: Task) -> SpanRecord:
    root = phase(job, task, SUBMIT, task.created or job.submitted, job.accepted, more={"node": ""})
    return root._replace(links=(job.spec.caller,)) if job.spec.caller else root


def unborn(job: Job, index: int) -> Task:
    """A stand-in for a task that a dependency keeps from being created."""
    return Task(job.number, index, 1, Stage.WAITING, job.accepted)


def dependency(job: Job, task: Task, now: float, error: str = "") -> SpanRecord:
    reason = f"{', '.join(job.waiting_for or job.spec.after)} had to succeed first"
    return phase(job, task, DEPENDENCY, job.accepted, now, error, {"waited_for": reason})


def back_off(job: Job, task: Task, now: float) -> SpanRecord:
    """Once the attempt has ended, its reason is why it did, and no longer why it paused."""
    if task.outcome:
        return phase(job, task, BACK_OFF, task.delayed, now, task.reason)
    return phase(job, task, BACK_OFF, task.delayed, now, more={"waited_for": task.reason})


def run(job: Job, task: Task, now: float) -> SpanRecord:
    assert task.started is not None
    ended = task.finished is not None
    error = task.reason if ended and task.outcome is not Outcome.SUCCEEDED else ""
    code = "" if task.exit_code is None else task.exit_code
    ending: dict[str, str | int] = {
        "outcome": str(task.outcome) if ended else "",
        "exit_code": code,
    }
    return phase(job, task, RUN, task.started, task.finished or now, error, ending)
