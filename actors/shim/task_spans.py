"""The spans that the shim adds to a task's trace, and the hops that it causes.

A span that is another's parent is recorded when it ends, which may be under a later shim. So its
start, and with that its id, comes from the journal's record.
"""

from collections.abc import Iterable, Mapping

from raykorn.actors.store.records import NOT_ASKING, Job, Outcome, Stage, Task
from raykorn.protocol.messages import Batch, Hop
from raykorn.tracing.spans import (
    ASK,
    ATTEMPT,
    BACK_OFF,
    CHANGE,
    DEPENDENCY,
    DISPATCH,
    HELD,
    PLACEHOLDER,
    RECEIVE,
    RELEASE,
    RUN,
    SUBMIT,
    WAIT,
    Attributes,
    SpanRecord,
    tagged,
)

MAX_UNCREATED_TRACED = 100  # so many of a job's tasks have a trace from its acceptance on
# More would slow a recovery, and overflow the dispatcher's export. A later ask's grant has no hop.
MAX_SNAPSHOT_HOPS = 20_000
WAITING_STAGES = (Stage.WAITING, Stage.QUEUED)  # the span `wait` covers these


def span(
    job: Job,
    task: Task,
    name: str,
    start: float,
    end: float,
    error: str = "",
    more: Mapping[str, str | int] | None = None,
    tag: str = "",
    parent: str = ATTEMPT,
) -> SpanRecord:
    """A span of the task's attempt, with the attributes that people search traces by."""
    about: Attributes = {
        "queue": job.queue,
        "user": job.user,
        "job_name": job.spec.name,
        "node": task.node,
        "pod": task.pod,
    }
    if more:
        about.update(more)
    return SpanRecord(task.key, name, start, end, about, error, (), tag, parent)


# The root, and its children


def submission(job: Job, task: Task, error: str = "") -> SpanRecord:
    """It links to the submitter's own trace, if there is one."""
    root = span(job, task, SUBMIT, task.created or job.submitted, job.accepted, error, {"node": ""})
    if job.spec.caller:
        root.links = (job.spec.caller,)
    return root


def uncreated_tasks(job: Job) -> list[Task]:
    """Stand-ins for its first tasks, which a dependency may keep from being created."""
    return [uncreated_task(job, index) for index in job.spec.indexes(range(MAX_UNCREATED_TRACED))]


def has_early_root(job: Job, task: Task) -> bool:
    """Whether it is among those, so that its `submit` was recorded with its job's."""
    return job.has_trace and (job.spec.position(task.index) or 0) < MAX_UNCREATED_TRACED


def uncreated_task(job: Job, index: int) -> Task:
    return Task(job.number, index, 1, Stage.WAITING, job.accepted)


def dependency(job: Job, task: Task, now: float, error: str = "") -> SpanRecord:
    awaited = job.spec.awaited(job.waiting_for or job.spec.dependencies)
    reason = " and ".join(f"{ids} had to {verb}" for verb, ids in awaited.items()) + " first"
    about = {"waited_for": reason}
    return span(job, task, DEPENDENCY, job.accepted, now, error, about, parent=SUBMIT)


def change(job: Job, task: Task, now: float, text: str) -> SpanRecord:
    return span(job, task, CHANGE, now, now, "", {"change": text}, f"{now} {text}", SUBMIT)


def attempt(job: Job, task: Task, now: float) -> SpanRecord:
    outcome = task.outcome if task.finished is not None else None
    error = "" if outcome in (None, Outcome.SUCCEEDED) else task.reason
    about = {"outcome": str(outcome or "")}
    return span(job, task, ATTEMPT, began(task), now, error, about, parent=SUBMIT)


def began(task: Task) -> float:
    return task.began or task.delayed or task.started or task.since


# The phases of an attempt


def back_off(job: Job, task: Task, now: float) -> SpanRecord:
    """`task.reason` says why it backs off or, once the attempt has ended, why it ended."""
    if task.outcome:
        return span(job, task, BACK_OFF, task.delayed, now, task.reason)
    return span(job, task, BACK_OFF, task.delayed, now, more={"waited_for": task.reason})


def held(job: Job, task: Task, now: float, error: str = "") -> SpanRecord:
    limit = 0 if job.held_by else job.spec.max_running
    reason = f"at most {limit} of its job's tasks may run at once" if limit else "its job was held"
    return span(job, task, HELD, task.since, now, error, {"waited_for": reason}, str(task.since))


def wait(job: Job, task: Task, now: float, error: str = "", **more: str) -> SpanRecord:
    """It is the parent of the ask, so record it at every exit from `WAITING_STAGES`."""
    start = phase_start(task)
    return span(job, task, WAIT, start, now, error, more, str(start))


def phase_start(task: Task) -> float:
    """A pod may stay in one stage from one attempt to the next."""
    return max(task.since, task.began)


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


# Hops


def ask_hop(task: Task) -> Hop:
    is_waiting = task.stage in WAITING_STAGES
    return task.key, ASK, tagged(WAIT, str(phase_start(task))) if is_waiting else ATTEMPT


class SnapshotHops:
    """Those of one snapshot for the core, whose grants and evictions go under them."""

    def __init__(self) -> None:
        self._left = MAX_SNAPSHOT_HOPS

    def of(self, tasks: Iterable[Task]) -> list[Hop]:
        asking = (task for task in tasks if task.stage not in (*NOT_ASKING, Stage.ENDED))
        hops = list(map(ask_hop, asking)) if self._left > 0 else []
        self._left -= len(hops)
        return hops


def placeholder_hops(gang: Iterable[Task]) -> list[Hop]:
    return [(task.key, PLACEHOLDER, ATTEMPT) for task in gang]


def release_hop(key: str, has_run: bool = False) -> Hop:
    return key, RELEASE, RUN if has_run else ATTEMPT


def receipts(batch: Batch, now: float) -> list[SpanRecord]:
    """Where a grant or a hand-over comes back to the shim."""
    tag = batch.tag
    return [
        SpanRecord(
            key, f"{RECEIVE} {topic}", now, tag=tag, parent=tagged(f"{DISPATCH} {topic}", tag)
        )
        for key, topic, _ in batch.traced
    ]
