"""The shim's parts of a task's trace. Those that are parents need only the journal's records."""

from collections.abc import Mapping

from raykorn.actors.shim.records import Job, Outcome, Task
from raykorn.tracing.spans import RUN, SUBMIT, Attributes, Phase


def phase(
    job: Job,
    task: Task,
    name: str,
    start: float,
    end: float,
    error: str = "",
    more: Mapping[str, str | int] | None = None,
) -> Phase:
    """Each carries all that people search by."""
    about = {"queue": job.queue, "user": job.user, "job_name": job.spec.name, "node": task.node}
    about["pod"] = task.pod
    known: Attributes = {k: v for k, v in {**about, **(more or {})}.items() if v != ""}
    return Phase(task.key, name, start, end, known, error)


def submission(job: Job, task: Task) -> Phase:
    root = phase(job, task, SUBMIT, task.created or job.submitted, job.accepted, more={"node": ""})
    return root._replace(links=(job.spec.caller,)) if job.spec.caller else root


def run(job: Job, task: Task, now: float) -> Phase:
    assert task.started is not None
    ended = task.finished is not None
    error = task.reason if ended and task.outcome is not Outcome.SUCCEEDED else ""
    code = "" if task.exit_code is None else task.exit_code
    ending: dict[str, str | int] = {
        "outcome": str(task.outcome) if ended else "",
        "exit_code": code,
    }
    return phase(job, task, RUN, task.started, task.finished or now, error, ending)
