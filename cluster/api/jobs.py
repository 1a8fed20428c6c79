"""What the API does with jobs. They come from the journal, so they show while an actor is down."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.views import job_view, own_obstacles, task_view
from raykorn.actors.store.journal import Filter
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.cluster.api.service import Service, core_timeout
from raykorn.cluster.api.tokens import ADMIN, Caller, os_groups
from raykorn.cluster.node.runner.logs import Log
from raykorn.protocol.actor_calls import Receipt
from raykorn.protocol.errors import BadInput, Forbidden, NotFound, Unavailable
from raykorn.protocol.jobs import CANCELLED, FAILED, Spec, attempt_key, job_id, parse_id, task_id
from raykorn.protocol.queues.config import ROOT, path_and_ancestors
from raykorn.protocol.views import DryRun, Estimate, JobView, Obstacle, WhyView

LOG_CHUNK = 2**20
TASKS_EXPLAINED = 20
NO_CORE = "the core cannot be asked"


class Jobs:
    """The jobs, as one caller may see and change them."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self._service = service
        self._journal = service.journal
        self._caller = caller

    async def submit(self, request: str, spec: Spec) -> Receipt:
        service, user = self._service, self._caller.user
        if service.status().stopping:
            raise Unavailable("the scheduler is stopping, and takes no new jobs")
        if spec.working_dir:
            await service.uploads.require("working_dir", spec.working_dir, as_folder=True)
        if spec.call:
            await service.uploads.require("call", spec.call, as_folder=False)
        own_request = f"{user}/{request}"
        return await service.actors.shim().submit(own_request, spec, user, self._groups())

    async def dry_run(self, spec: Spec) -> DryRun:
        """Where and when the job would start. It raises what a real submission would."""
        service, now = self._service, time.time()
        if service.config.backend == "kubernetes":
            raise BadInput("this scheduler binds pods; create them with kubectl")
        dependencies = {id: self._journal.job(parse_id(id)[0]) for id in spec.after}
        for id, other in dependencies.items():
            if other is None or other.state in (FAILED, CANCELLED):
                raise BadInput(f"after: {id} {'did not succeed' if other else 'does not exist'}")
        job = Job(0, "", spec, self._caller.user, self._groups(), now)
        tasks = [
            Task(0, index, 1, Stage.WAITING, now) for index in range(spec.count if spec.gang else 1)
        ]
        answer, estimate = await service.actors.core().dry_run(
            translate.application(job), translate.asks(job, tasks)
        )
        if unfinished := [id for id, other in dependencies.items() if other and not other.finished]:
            estimate = Estimate(None, f"it waits for {', '.join(unfinished)}")
        return DryRun(answer.queue, answer.warnings, estimate)

    async def page(
        self, filter: Filter, after: int, limit: int, newest_first: bool, tasks: int
    ) -> list[JobView]:
        """Everyone's jobs. For another user's, whatever could reveal its command is left out."""
        jobs = self._journal.page(filter, after, limit, newest_first)
        reasons = await self._reasons(jobs)
        with self._journal.snapshot():
            return [
                self._view(job, range(tasks), reasons)
                if self._may_access(job)
                else self._redacted(job, reasons)
                for job in self._journal.page(filter, after, limit, newest_first)
            ]

    def filter(self, finished: bool, state: str, queue: str, user: str, search: str) -> Filter:
        if (queue := queue.lower()) and queue.partition(".")[0] != ROOT:
            queue = f"{ROOT}.{queue}"
        searcher = "" if self._caller.role == ADMIN else self._caller.user
        return Filter(finished, state, queue, user, search, searcher)

    async def one(self, id: str, offset: int, limit: int, wait: float) -> JobView:
        """A job, with one page of its tasks or with the task that the id names.

        It first waits up to `wait` seconds for that job or task to end.
        """
        deadline, pause = time.monotonic() + wait, 0.005
        job, index = self.find(id)
        while not self._has_ended(job, index) and time.monotonic() < deadline:
            pause = min(1.5 * pause, 0.1)
            await asyncio.sleep(pause)
            job, index = self.find(id)
        reasons = await self._reasons([job])
        indexes = range(offset, offset + limit) if index is None else range(index, index + 1)
        with self._journal.snapshot():
            return self._view(self.find(id)[0], indexes, reasons)

    async def why(self, id: str) -> WhyView:
        job, index = self.find(id)
        view = await self.one(id, 0, 0, 0)
        subject = view if index is None else view.tasks[0]
        if self._has_ended(job, index) or not (subject is view or subject.state == "pending"):
            return WhyView(subject.id, subject.state, subject.reason, [])
        tasks: Sequence[Task | None] = (
            self._journal.pending_tasks(job.number, TASKS_EXPLAINED, include_waiting=False)
            if index is None
            else [self._task(job, index)]
        )
        # The journal knows whether anything waits, even when the core cannot say for what.
        waits = subject.state == "pending" or bool(self._journal.pending_tasks(job.number, 1))
        obstacles = own_obstacles(job, tasks)
        if waits and self._service.status().stopping:
            obstacles.insert(0, Obstacle("stopping", "the scheduler is stopping"))
        try:
            async with core_timeout():
                found, estimate = await self._service.actors.core().why(job.app or job.id)
        except Unavailable:
            text = f"{NO_CORE}, so its obstacles are not known; see `raykorn status`"
            found, estimate = ([Obstacle("unknown", text)] if waits else []), None
        return WhyView(subject.id, subject.state, subject.reason, obstacles + found, estimate)

    def states(self, ids: list[str]) -> dict[str, str | None]:
        with self._journal.snapshot():
            jobs = {id: self._journal.job(parse_id(id)[0]) for id in ids}
        return {id: job.shown_state if job else None for id, job in jobs.items()}

    async def cancel(self, id: str) -> bool:
        """Returns whether there was anything to cancel."""
        job, index = self.find(id)
        if self._has_ended(job, index):
            return False
        reason = f"cancelled by {self._caller.user}"
        obstacle = (await self._reasons([job], with_place=False)).get(job.id, "")
        await self._service.actors.shim().cancel(job.number, index, reason, obstacle)
        return True

    def log(
        self, id: str, attempt: int | None, stream: str, offset: int, tail: int
    ) -> tuple[int, bytes]:
        """An offset, and the log's bytes from there. The offset skips what has been dropped."""
        job, index = self.find(id)
        index = index or 0
        task = self._task(job, index)
        if task and task.pod:
            namespace, pod = task.pod.split("/")
            raise NotFound(f"a pod's log is with its kubelet: kubectl logs -n {namespace} {pod}")
        latest = task.runs[-1][0] if task and task.runs else 0
        if attempt and attempt > latest:
            raise NotFound(f"attempt {attempt} of {task_id(job.id, index)} has no log")
        log = Log(self._service.output, attempt_key(job.id, index, attempt or latest), stream)
        return log.read(max(offset, log.end() - tail) if tail else offset, LOG_CHUNK)

    def find(self, id: str) -> tuple[Job, int | None]:
        number, index = self._parse(id)
        if (job := self._journal.job(number)) is None:
            raise NotFound(f"no job {job_id(number)}")
        if not self._may_access(job):
            raise Forbidden(f"{job.id} belongs to {job.user}")
        if index is not None and index >= job.spec.count:
            raise NotFound(f"no task {task_id(job.id, index)}; the last is .{job.spec.count - 1}")
        return job, index

    def _parse(self, id: str) -> tuple[int, int | None]:
        """On Kubernetes, an application's id and a pod's `namespace/name` will do too."""
        try:
            return parse_id(id)
        except NotFound:
            if self._service.config.backend == "kubernetes" and (found := self._journal.named(id)):
                return found
            raise

    def _may_access(self, job: Job) -> bool:
        caller = self._caller
        if caller.role == ADMIN or caller.user == job.user:
            return True
        above, groups = path_and_ancestors(job.queue), self._groups() or [caller.user]
        queues = (queue for queue in self._service.partition.queues if queue.path in above)
        return any(queue.admin_acl.admits(caller.user, groups) for queue in queues)

    def _groups(self) -> list[str]:
        by_os = self._service.partition.group_resolver == "os"
        return self._caller.groups or (os_groups(self._caller.user) if by_os else [])

    def _task(self, job: Job, index: int) -> Task | None:
        return next(iter(self._journal.tasks(job.number, range(index, index + 1))), None)

    def _has_ended(self, job: Job, index: int | None) -> bool:
        task = None if index is None else self._task(job, index)
        return job.finished is not None or bool(task and task.stage is Stage.DONE)

    async def _reasons(self, jobs: list[Job], with_place: bool = True) -> dict[str, str]:
        ids = [job.app or job.id for job in jobs if _has_unstarted(job)]
        if ids:
            with suppress(Unavailable):
                async with core_timeout(2):
                    return await self._service.actors.core(restart_timeout=0).reasons(
                        ids, with_place
                    )
        return dict.fromkeys(ids, NO_CORE)

    def _view(self, job: Job, indexes: range, reasons: dict[str, str]) -> JobView:
        reason, cluster = reasons.get(job.app or job.id, ""), self._service.cluster
        pending = self._journal.pending_tasks(job.number, 1) if _has_unstarted(job) else []
        view = job_view(job, next(iter(pending), None), reason)
        if indexes := range(indexes.start, min(indexes.stop, job.spec.count)):
            stored = {task.index: task for task in self._journal.tasks(job.number, indexes)}
            view.tasks = [task_view(cluster, job, i, stored.get(i), reason) for i in indexes]
        return view

    def _redacted(self, job: Job, reasons: dict[str, str]) -> JobView:
        """It keeps the reason for waiting, but not one for failing, which may name a path."""
        reason = reasons.get(job.app or job.id, "") if _has_unstarted(job) else ""
        return replace(
            job_view(job, None, ""),
            command=[],
            groups=[],
            selector={},
            user_groups=[],
            reason=reason,
        )


def _has_unstarted(job: Job) -> bool:
    return job.finished is None and job.running + sum(job.results.values()) < job.spec.count
