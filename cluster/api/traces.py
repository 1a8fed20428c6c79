"""Traces from the local store, with the spans that have not ended yet."""

import asyncio
import time
from collections.abc import Iterable, Iterator

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.shim import job_spans, task_spans
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.cluster.api import history
from raykorn.cluster.api.jobs import Jobs
from raykorn.cluster.api.service import Service
from raykorn.cluster.launch import actor_traces
from raykorn.protocol.errors import NotFound, quote
from raykorn.protocol.jobs import task_id
from raykorn.protocol.messages import ACTORS, SHIM
from raykorn.tracing.spans import RESERVE, START, Span, SpanRecord, span_of
from raykorn.tracing.store import read_traces

TRACES_PER_JOB = 100
STORED_WITHIN = 0.4  # the four actors store their spans a moment after the fact


async def of_tasks(service: Service, jobs: Jobs, id: str) -> list[Span]:
    """The trace of a task, or those of a job's first tasks."""
    job, index = await jobs.find(id)
    indexes = job.spec.indexes(range(TRACES_PER_JOB)) if index is None else [index]
    await _wait_for_the_store(service, job, indexes)
    views = (await jobs.one(id, 0, len(indexes), 0)).tasks
    tasks, now = service.journal.tasks_by_index(job.number, indexes), time.time()
    found = await _read(service, [task_id(job.id, index) for index in indexes])
    for index, view, spans in zip(indexes, views, found, strict=True):
        if job.waiting_for and not job.finished:  # it has no tasks yet
            root = task_spans.submission(job, task := task_spans.uncreated_task(job, index))
            if not spans or spans[0].parent_id:
                spans.insert(0, span_of(service.cluster, SHIM, root, now))
            _add_open(service, spans, [task_spans.dependency(job, task, now)])
        elif spans and index in tasks:
            _add_open(service, spans, _open_spans(job, tasks[index], view.reason, now))
    return [span for spans in found for span in spans]


async def of_job(service: Service, jobs: Jobs, id: str) -> list[Span]:
    """The job's own trace."""
    job, _ = await jobs.find(id)
    await _wait_for_the_store(service, job, indexes := job.spec.indexes(range(TRACES_PER_JOB)))
    tasks, now = service.journal.tasks_by_index(job.number, indexes).values(), time.time()
    (spans,) = await _read(service, [job.id])
    if spans and job.finished is None:
        live = (job_spans.task(job, task, now) for task in tasks if task.stage is not Stage.DONE)
        _add_open(service, spans, [job_spans.whole(job, now), *live])
    return spans


async def of_actor(service: Service, name: str) -> list[Span]:
    """The starts and stops of its last few incarnations."""
    if name not in ACTORS:
        raise NotFound(f"no actor {quote(name)}; there are {', '.join(ACTORS)}")
    epoch = service.journal.epoch(name)
    return await in_thread(lambda: actor_traces.latest(service.spans, service.cluster, name, epoch))


async def _wait_for_the_store(service: Service, job: Job, indexes: list[int]) -> None:
    changes = [task.since for task in service.journal.tasks_by_index(job.number, indexes).values()]
    changes += [change.at for change in history.latest_changes(service.journal, job)]
    latest = max([*changes, job.accepted, job.finished or 0])
    await asyncio.sleep(min(latest + STORED_WITHIN - time.time(), STORED_WITHIN))


async def _read(service: Service, names: list[str]) -> list[list[Span]]:
    return await in_thread(lambda: read_traces(service.spans, service.cluster, names))


def _add_open(service: Service, spans: list[Span], records: Iterable[SpanRecord]) -> None:
    stored = {span.span_id for span in spans}
    for span in (span_of(service.cluster, SHIM, record, time.time()) for record in records):
        if span.span_id not in stored:  # or it has ended since the journal was read
            span.attributes["raykorn.open"] = True
            spans.append(span)


def _open_spans(job: Job, task: Task, reason: str, now: float) -> Iterator[SpanRecord]:
    if task.stage in (Stage.ENDED, Stage.DONE):
        return
    yield task_spans.attempt(job, task, now)
    if task.started is not None:
        yield task_spans.run(job, task, now)
    elif task.stage in task_spans.WAITING_STAGES:
        yield task_spans.wait(job, task, now, waited_for=reason)
    elif task.stage is Stage.HELD:
        yield task_spans.held(job, task, now)
    elif task.stage is Stage.DELAYED and task.delayed:
        yield task_spans.back_off(job, task, now)
    elif task.stage in (Stage.RESERVING, Stage.STARTING):
        name = RESERVE if task.stage is Stage.RESERVING else START
        yield task_spans.span(job, task, name, task.since, now)
