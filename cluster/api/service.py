"""What the API does. Jobs are read from the journal, so they can be seen while an actor is down."""

import asyncio
import grp
import os
import pwd
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from raykorn.actors.lifecycle import in_thread
from raykorn.actors.shim.jobs import Receipt
from raykorn.actors.shim.journal import Journal
from raykorn.actors.shim.records import Job, Stage
from raykorn.actors.shim.views import job_state, job_view, task_view
from raykorn.cluster.api.uploads import Uploads
from raykorn.cluster.api.usage import usage
from raykorn.cluster.audit import differences
from raykorn.cluster.backends.ray.runner.logs import Log
from raykorn.cluster.launch.crew import Crew
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.backend import Backend
from raykorn.protocol.errors import NotFound, Unavailable
from raykorn.protocol.jobfile import JobFile
from raykorn.protocol.jobs import attempt_key, job_id, parse_id, task_id
from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.messages import CORE, PLACEHOLDERS, SHIM
from raykorn.protocol.queues.load import load_queues
from raykorn.protocol.views import JobView, StatusView, UsageView
from raykorn.tracing.spans import Span, trace_id
from raykorn.tracing.store import read_trace

LOG_CHUNK = 2**20
TRACES_PER_JOB = 100
AUDIT_LOOKS = 12
AUDIT_PAUSE = 0.4


class Service:
    def __init__(
        self,
        config: LaunchConfig,
        crew: Crew,
        backend: Backend,
        journal: Journal,
        state: StateDir,
        status: Callable[[], StatusView],
    ) -> None:
        self.crew = crew
        self.status = status
        self._config = config
        self._backend = backend
        self._journal = journal
        self._spans = state.spans
        self._cluster = journal.cluster()
        self._output = state.output / self._cluster
        self.uploads = Uploads(state.uploads)
        self._user, self._os_groups = _owner()
        self._resolver = self._stored_resolver()

    # Jobs

    async def submit(self, request: str, job: JobFile, submitted_from: str, call: str) -> Receipt:
        if self.status().stopping:
            raise Unavailable("the scheduler is stopping, and takes no new jobs")
        spec = job.spec(self._config.defaults.memory, submitted_from, call)
        if spec.working_dir:
            await self.uploads.require("working_dir", spec.working_dir, as_folder=True)
        if call:
            await self.uploads.require("call", call, as_folder=False)
        groups = self._os_groups if self._resolver == "os" else []
        receipt: Receipt = await self.crew.call(SHIM, "submit", request, spec, self._user, groups)
        return receipt

    async def jobs(self, finished: bool, after: int, limit: int, tasks: int) -> list[JobView]:
        numbers = [job.id for job in self._journal.jobs(False, after, limit)]
        obstacles = await self._obstacles(numbers)
        with self._journal.snapshot():
            jobs = self._journal.jobs(finished, after, limit)
            return [self._view(job, range(tasks), obstacles) for job in jobs]

    async def job(self, id: str, offset: int, limit: int, wait: float) -> JobView:
        """For a task's id, its job with that task alone. `wait` is for the job or task to end."""
        deadline, pause = time.monotonic() + wait, 0.005
        while not self._has_ended(*(found := self._find(id))) and time.monotonic() < deadline:
            await asyncio.sleep(pause := min(1.5 * pause, 0.1))
        job, index = found
        idle = job.finished is None and job.running + sum(job.results.values()) < job.spec.count
        obstacles = await self._obstacles([job.id] if idle else [])
        indexes = range(offset, offset + limit) if index is None else range(index, index + 1)
        with self._journal.snapshot():
            return self._view(self._find(id)[0], indexes, obstacles)

    def states(self, ids: list[str]) -> dict[str, str | None]:
        with self._journal.snapshot():
            jobs = {id: self._journal.job(parse_id(id)[0]) for id in ids}
        return {id: job_state(job) if job else None for id, job in jobs.items()}

    async def cancel(self, id: str) -> bool:
        """Returns whether there was anything to cancel."""
        job, index = self._find(id)
        if self._has_ended(job, index):
            return False
        await self.crew.call(SHIM, "cancel", job.number, index, f"cancelled by {self._user}")
        return True

    def log(self, id: str, attempt: int | None, stream: str, offset: int) -> tuple[int, bytes]:
        """The next bytes that are kept, and their offset."""
        job, index = self._find(id)
        index = index or 0
        tasks = self._journal.tasks(job.number, range(index, index + 1))
        ran = [number for task in tasks for number, _ in task.runs]
        if attempt and not (ran and attempt <= max(ran)):
            raise NotFound(f"attempt {attempt} of {task_id(job.id, index)} has no log")
        key = attempt_key(job.id, index, attempt or max(ran, default=1))
        return Log(self._output, key, stream).read(offset, LOG_CHUNK)

    async def trace(self, id: str) -> list[Span]:
        job, index = self._find(id)
        indexes = (
            range(min(job.spec.count, TRACES_PER_JOB)) if index is None else range(index, index + 1)
        )
        # The four actors write their spans a moment after the fact.
        ends = [task.since for task in self._journal.tasks(job.number, indexes)]
        await asyncio.sleep(min(max(ends, default=0) + 0.4 - time.time(), 0.4))
        traces = [trace_id(self._cluster, task_id(job.id, index)) for index in indexes]
        return await in_thread(
            lambda: [s for trace in traces for s in read_trace(self._spans, trace)]
        )

    # The cluster

    def usage(self, since: float, until: float, by: list[str]) -> list[UsageView]:
        return usage(self._journal, since, until, by)

    def queues_text(self) -> str:
        settings = self._journal.settings()
        return settings.text if settings else ""

    async def apply_queues(self, text: str, source: str) -> tuple[list[str], list[str]]:
        """Returns what changed, and the file's warnings."""
        queues = await in_thread(partial(load_queues, text, source))
        config = queues.partition(self._config.partition)
        changes: list[str] = await self.crew.call(SHIM, "reload", config, text)
        self._resolver = self._stored_resolver()
        return changes, queues.warnings

    async def audit(self) -> list[str]:
        """A difference that is still there after several looks is no message under way."""
        lasting: list[str] | None = None
        for _ in range(AUDIT_LOOKS):
            shim, core, manager = [
                await self.crew.call(a, "books") for a in (SHIM, CORE, PLACEHOLDERS)
            ]
            found = differences(shim, core, manager, await self._backend.inventory())
            lasting = found if lasting is None else sorted(set(lasting) & set(found))
            if not lasting:
                break
            await asyncio.sleep(AUDIT_PAUSE)
        return lasting or []

    def _find(self, id: str) -> tuple[Job, int | None]:
        number, index = parse_id(id)
        if (job := self._journal.job(number)) is None:
            raise NotFound(f"no job {job_id(number)}")
        if index is not None and index >= job.spec.count:
            raise NotFound(f"no task {task_id(job.id, index)}; the last is .{job.spec.count - 1}")
        return job, index

    def _has_ended(self, job: Job, index: int | None) -> bool:
        tasks = [] if index is None else self._journal.tasks(job.number, range(index, index + 1))
        return job.finished is not None or any(task.stage is Stage.DONE for task in tasks)

    async def _obstacles(self, jobs: list[str]) -> dict[str, str]:
        if jobs:
            with suppress(Unavailable, TimeoutError):
                async with asyncio.timeout(2):
                    reasons: dict[str, str] = await self.crew.call(
                        CORE, "reasons", jobs, patience=0
                    )
                    return reasons
        return dict.fromkeys(jobs, "the core is not running")

    def _view(self, job: Job, indexes: range, obstacles: dict[str, str]) -> JobView:
        obstacle = obstacles.get(job.id, "")
        first = None if job.finished else self._journal.first_live_task(job.number)
        view = job_view(job, first, obstacle)
        if indexes := range(indexes.start, min(indexes.stop, job.spec.count)):
            stored = {task.index: task for task in self._journal.tasks(job.number, indexes)}
            view.tasks = [
                task_view(self._cluster, job, i, stored.get(i), obstacle) for i in indexes
            ]
        return view

    def _stored_resolver(self) -> str:
        settings = self._journal.settings()
        return settings.config.group_resolver if settings else ""


def _owner() -> tuple[str, list[str]]:
    """The token stands for whoever ran `up`."""
    groups = []
    for id in dict.fromkeys([os.getgid(), *os.getgroups()]):
        with suppress(KeyError):
            groups.append(grp.getgrgid(id).gr_name)
    try:
        return pwd.getpwuid(os.getuid()).pw_name, groups
    except KeyError:  # common in containers
        return f"uid{os.getuid()}", groups
