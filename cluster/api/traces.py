"""Traces from the local store, with the spans that have not ended yet."""

import asyncio
import time

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.shim import task_spans
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.cluster.api import history
from raykorn.cluster.api.jobs import Jobs
from raykorn.cluster.api.service import Service
from raykorn.cluster.launch import actor_traces
from raykorn.protocol.errors import NotFound, quote
from raykorn.protocol.jobs import task_id
from raykorn.protocol.messages import ACTORS, SHIM
from raykorn.tracing.spans import WAIT, Span, SpanRecord, span_of
from raykorn.tracing.store import read_traces

TRACES_PER_JOB = 100


async def of_job(service: Service, jobs: Jobs, id: str) -> list[Span]:
    job, index = await jobs.find(id)
    indexes = job.spec.indexes(range(TRACES_PER_JOB)) if index is None else [index]
    # The four actors write their spans a moment after the fact.
    changes = [task.since for task in service.journal.tasks_by_index(job.number, indexes).values()]
    changes += [change.at for change in history.latest_changes(service.journal, job)]
    changes.append(job.finished or 0)
    await asyncio.sleep(min(max(changes, default=0) + 0.4 - time.time(), 0.4))
    views = (await jobs.one(id, 0, len(indexes), 0)).tasks
    tasks = service.journal.tasks_by_index(job.number, indexes)
    found = await _read(service, [task_id(job.id, index) for index in indexes])
    for index, view, spans in zip(indexes, views, found, strict=True):
        ongoing = _open_span(job, tasks[index], view.reason) if spans and index in tasks else None
        if job.waiting_for and not job.finished:  # it has no tasks yet, so only changes are stored
            root = task_spans.submission(job, task := task_spans.uncreated_task(job, index))
            spans.insert(0, span_of(service.cluster, SHIM, root, time.time()))
            ongoing = task_spans.dependency(job, task, time.time())
        if ongoing:
            span = span_of(service.cluster, SHIM, ongoing, time.time())
            span.attributes["raykorn.open"] = True
            if all(span.span_id != other.span_id for other in spans):
                spans.append(span)
    return [span for spans in found for span in spans]


async def of_actor(service: Service, name: str) -> list[Span]:
    """The starts and stops of its last few incarnations."""
    if name not in ACTORS:
        raise NotFound(f"no actor {quote(name)}; there are {', '.join(ACTORS)}")
    epoch = service.journal.epoch(name)
    return await in_thread(lambda: actor_traces.latest(service.spans, service.cluster, name, epoch))


async def _read(service: Service, names: list[str]) -> list[list[Span]]:
    return await in_thread(lambda: read_traces(service.spans, service.cluster, names))


def _open_span(job: Job, task: Task, reason: str) -> SpanRecord | None:
    if task.stage is Stage.WAITING:
        return task_spans.span(
            job, task, WAIT, task.since, time.time(), more={"waited_for": reason}
        )
    if task.stage is Stage.HELD:
        return task_spans.held(job, task, time.time())
    if task.stage is Stage.DELAYED and task.delayed:
        return task_spans.back_off(job, task, time.time())
    if task.started is not None and task.finished is None:
        return task_spans.run(job, task, time.time())
    return None
