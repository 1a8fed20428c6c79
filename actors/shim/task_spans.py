"""The spans that the shim adds to a task's trace.

The parent spans, `submit` and `run`, come from the journal's records, so a new shim can resend
them.
"""

from collections.abc import Mapping

from raykorn.actors.store.records import Job, Outcome, Stage, Task
from raykorn.tracing.spans import (
    BACK_OFF,
    CHANGE,
    DEPENDENCY,
    HELD,
    RUN,
    SUBMIT,
    Attributes,
    SpanRecord,
)

MAX_UNCREATED_TRACED = 100


def span(
    job: Job,
    task: Task,
    name: str,
    start: float,
    end: float,
    error: str = "",
    more: Mapping[str, str | int] | None = None,
) -> SpanRecord:
    """A span of the task's attempt, with the attributes that people search traces by."""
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
    """The root of the trace. It links to the submitter's own trace, if there is one."""
    root = span(job, task, SUBMIT, task.created or job.submitted, job.accepted, more={"node": ""})
    if job.spec.caller:
        root.links = (job.spec.caller,)
    return root


def uncreated_tasks(job: Job) -> list[Task]:
    """Stand-ins for the first of the tasks that a dependency keeps from being created."""
    return [uncreated_task(job, index) for index in job.spec.indexes(range(MAX_UNCREATED_TRACED))]


def uncreated_task(job: Job, index: int) -> Task:
    return Task(job.number, index, 1, Stage.WAITING, job.accepted)


def dependency(job: Job, task: Task, now: float, error: str = "") -> SpanRecord:
    awaited = job.spec.awaited(job.waiting_for or job.spec.dependencies)
    reason = " and ".join(f"{ids} had to {verb}" for verb, ids in awaited.items()) + " first"
    return span(job, task, DEPENDENCY, job.accepted, now, error, {"waited_for": reason})


def held(job: Job, task: Task, now: float, error: str = "") -> SpanRecord:
    limit = job.spec.max_running
    reason = f"at most {limit} of its job's tasks may run at once" if limit else "its job was held"
    return repeatable(span(job, task, HELD, task.since, now, error, {"waited_for": reason}))


def change(job: Job, task: Task, now: float, text: str) -> SpanRecord:
    return repeatable(span(job, task, CHANGE, now, now, more={"change": text}))


def repeatable(record: SpanRecord) -> SpanRecord:
    record.may_repeat = True
    return record


def back_off(job: Job, task: Task, now: float) -> SpanRecord:
    """`task.reason` says why it backs off or, once the attempt has ended, why it ended."""
    if task.outcome:
        return span(job, task, BACK_OFF, task.delayed, now, task.reason)
    return span(job, task, BACK_OFF, task.delayed, now, more={"waited_for": task.reason})


def run(job: Job, task: Task, now: float) -> SpanRecord:
    assert task.started is not None
    ended = task.finished is not None
    error = task.reason if ended and task.outcome is not Outcome.SUCCEEDED else ""
    code = "" if task.exit_code is None else task.exit_code
    ending: dict[str, str | int] = {
        "outcome": str(task.outcome) if ended else "",
        "exit_code": code,
    }
    return span(job, task, RUN, task.started, task.finished or now, error, ending)
