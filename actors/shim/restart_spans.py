"""Shows an actor's restart in the traces of the jobs and attempts that lived through it.

They are read from the journal, off the shim's event loop. The restart is over by then, so those
that have ended since it began are read too.

The shim's own restart also ends the submissions that it had not answered. The journal has nothing
of those, but their asks may have been traced.
"""

from collections.abc import Iterator
from itertools import chain, islice, takewhile
from pathlib import Path

from raykorn.actors.runtime.lifecycle import START, STOP
from raykorn.actors.shim import job_spans, task_spans
from raykorn.actors.store.journal import Filter, Journal
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.protocol.actor_calls import Restart
from raykorn.protocol.jobs import PENDING, RUNNING, parse_id
from raykorn.protocol.messages import DISPATCHER, SHIM
from raykorn.tracing.spans import (
    ASK,
    ATTEMPT,
    DISPATCH,
    RESTART,
    SUBMIT,
    WAIT,
    SpanRecord,
    lifecycle_key,
)
from raykorn.tracing.store import records_since

MAX_RECORDS = 50_000  # jobs and tasks that are read for one restart
LATEST_ENDED = 1000  # how many ended jobs are looked at, and how many ended tasks of each job
UNANSWERED_FOR = 30.0  # seconds; a submission has been answered or given up by then
UNANSWERED = "the shim was replaced before it had accepted the job"


def spans_of(journal: Journal, restart: Restart) -> list[SpanRecord]:
    actor, start, end = restart.actor, restart.stopped_at, restart.started_at
    name, tag = f"{RESTART} {actor}", str(restart.started_epoch)
    about: dict[str, str | int] = {"actor": actor, "epoch": restart.started_epoch}
    about["cause"] = restart.cause
    links = (
        lifecycle_key(actor, restart.stopped_epoch, STOP),
        lifecycle_key(actor, restart.started_epoch, START),
    )
    roots, spans = [], []
    for job, task in islice(_candidates(journal, start), MAX_RECORDS):
        if task is None and job.submitted <= end:
            roots += job_spans.missing_root(job)
            spans.append(job_spans.span(job, name, start, end, "", about, tag))
        elif task and job.waiting_for:  # it has no attempt yet
            spans.append(task_spans.span(job, task, name, start, end, "", about, tag, SUBMIT))
        elif task and _lived_through(task, restart):
            spans.append(task_spans.span(job, task, name, start, end, "", about, tag))
    for span in spans:
        span.links = links
    return roots + spans


def of_unanswered(journal: Journal, store: Path, restart: Restart) -> Iterator[SpanRecord]:
    """The parents of the asks of the submissions that ended with the previous shim."""
    cluster, end = journal.cluster(), restart.stopped_at
    hops = records_since(store, cluster, DISPATCHER, end - UNANSWERED_FOR)
    asks = {
        hop.key: hop
        for hop in hops
        # The tag begins with the sender's epoch. When that shim died may be only an estimate.
        if hop.name == f"{DISPATCH} {ASK}"
        and int(hop.tag.partition(".")[0]) < restart.started_epoch
    }
    jobs = {key: parse_id(key.partition(".")[0])[0] for key in asks}
    accepted = journal.states(set(jobs.values()))
    if not (unknown := [key for key, job in jobs.items() if job not in accepted]):
        return
    own = records_since(store, cluster, SHIM, end - UNANSWERED_FOR)
    refused = {record.key for record in own if record.name == ATTEMPT}  # those have their parents
    for hop in (asks[key] for key in unknown if key not in refused):
        yield SpanRecord(hop.key, SUBMIT, hop.start, end, error=UNANSWERED)
        yield SpanRecord(hop.key, ATTEMPT, hop.start, end, error=UNANSWERED, parent=SUBMIT)
        yield SpanRecord(hop.key, WAIT, hop.start, end, tag=hop.parent.partition("@")[2])


def _candidates(journal: Journal, since: float) -> Iterator[tuple[Job, Task | None]]:
    """Each job, and then its tasks. Those that only wait come last."""
    ended = journal.last_finished_jobs(LATEST_ENDED)
    live = (
        job
        for state in (RUNNING, PENDING)
        for job, _ in journal.scan(Filter(finished=True, state=state), 0, -1, newest_first=False)
    )
    for job in chain(takewhile(lambda job: (job.finished or 0) >= since, ended), live):
        if job.queue:
            yield job, None
            if job.waiting_for and job.has_trace:
                yield from ((job, task) for task in task_spans.uncreated_tasks(job))
            done = journal.last_done_tasks(job.number, LATEST_ENDED) if job.results else []
            yield from ((job, task) for task in chain(journal.live_tasks_of(job.number), done))


def _lived_through(task: Task, restart: Restart) -> bool:
    began = task_spans.began(task)
    if task.stage in (Stage.ENDED, Stage.DONE):
        has_no_trace = task.pod and began == task.since  # it had ended when it was first seen
        if has_no_trace or task.since < restart.stopped_at:
            return False
    return began <= restart.started_at
