"""What the API does with jobs. They come from the journal, so they show while an actor is down."""

import time
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.views import job_view, own_obstacles, task_view
from raykorn.actors.store.journal import Filter, Journal
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.cluster.api import log_text
from raykorn.cluster.api.service import Service, core_timeout
from raykorn.cluster.api.tokens import ADMIN, Caller, os_groups
from raykorn.cluster.node.runner.logs import Log
from raykorn.protocol.actor_calls import Receipt
from raykorn.protocol.errors import BadInput, Forbidden, NotFound, Unavailable
from raykorn.protocol.jobs import CANCELLED, FAILED, Spec, attempt_key, job_id, parse_id, task_id
from raykorn.protocol.queues.config import ROOT, path_and_ancestors
from raykorn.protocol.uploads import MAX_ENVIRONMENT
from raykorn.protocol.views import DryRun, Estimate, JobView, Obstacle, WhyView

LOG_CHUNK = 2**20
TASKS_EXPLAINED = 20
NO_CORE = "the core cannot be asked"
CANCEL_TIMEOUT = 60.0  # how long a cancel waits for a shim that is recovering
FEW_TASKS = 32  # so many are read sooner than a thread could be asked

# A slice of a listing ends with the job that reaches one of these.
SLICE_JOBS = 250
SLICE_TASKS = 10_000
SLICE_BYTES = 4 * 2**20


class Slice(NamedTuple):
    """A part of a listing that is quick to make and small to hold."""

    jobs: list[bytes]  # each is the JSON of a `JobView`
    last: int  # the number of the last job
    more: bool  # whether others may follow


class Jobs:
    """The jobs, as one caller may see and change them in one request."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self._service = service
        self._journal = service.journal
        self._caller = caller
        self._core_answers = True  # a long listing waits only once for a core that does not

    async def submit(self, request: str, spec: Spec) -> Receipt:
        """`request` is an idempotency key among the caller's own."""
        return await self.submit_as(f"{self._caller.user}/{request}", spec)

    async def submit_as(self, request: str, spec: Spec) -> Receipt:
        """`request` is an idempotency key among everyone's."""
        service, user = self._service, self._caller.user
        if (await service.supervisor.status()).stopping:
            raise Unavailable("the scheduler is stopping, and takes no new jobs")
        if spec.working_dir:
            await service.uploads.require("working_dir", spec.working_dir, as_folder=True)
        if spec.call:
            await service.uploads.require("call", spec.call, as_folder=False)
        if spec.environment:
            await service.uploads.require("environment", spec.environment, as_folder=False)
            if service.uploads.size(spec.environment) > MAX_ENVIRONMENT:
                raise BadInput(
                    f"an exported environment has at most {MAX_ENVIRONMENT // 2**20} MiB"
                )
        return await service.actors.shim().submit(request, spec, user, self._groups())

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

    async def slice(
        self, filter: Filter, after: int, limit: int, newest_first: bool, tasks: int
    ) -> Slice:
        """The next few of everyone's jobs, each with up to `tasks` of its tasks."""
        limit = min(limit, SLICE_JOBS)

        def look_ahead(journal: Journal) -> tuple[list[Job], bool]:
            jobs, rows, size = [], 0, 0
            with closing(journal.scan(filter, after, limit, newest_first)) as scan:
                for job, job_size in scan:
                    jobs.append(job)
                    rows, size = rows + min(job.spec.count, tasks), size + job_size
                    if len(jobs) == limit or rows >= SLICE_TASKS or size >= SLICE_BYTES:
                        return jobs, True
            return jobs, False

        ahead, more = await self._service.read(look_ahead)
        reasons = await self._reasons(ahead)

        def encode(journal: Journal) -> Slice:
            # The jobs are read again, so that each agrees with its tasks.
            encoded, last, size = [], after, 0
            count = len(ahead) if more else limit
            with closing(journal.scan(filter, after, count, newest_first)) as scan:
                for job, _ in scan:
                    encoded.append(msgspec.json.encode(self._listed(journal, job, tasks, reasons)))
                    last, size = job.number, size + len(encoded[-1])
                    if size >= SLICE_BYTES:
                        return Slice(encoded, last, True)
            return Slice(encoded, last, more or 0 < limit == len(encoded))

        return await self._service.read(encode)

    def filter(self, finished: bool, state: str, queue: str, user: str, search: str) -> Filter:
        if (queue := queue.lower()) and queue.partition(".")[0] != ROOT:
            queue = f"{ROOT}.{queue}"
        searcher = "" if self._caller.role == ADMIN else self._caller.user
        return Filter(finished, state, queue, user, search, searcher)

    async def one(self, id: str, offset: int, limit: int, wait: float) -> JobView:
        """A job, with one page of its tasks or with the task that the id names.

        It first waits up to `wait` seconds for that job or task to end.
        """
        job, index = await self.find(id)
        if wait and not self._has_ended(job, index):
            await self._service.endings.wait(job.number, index, wait)
            job = _existing(self._journal, job.number)
        reasons = await self._reasons([job])
        indexes = range(offset, offset + limit) if index is None else range(index, index + 1)

        def view(journal: Journal) -> JobView:
            return self._view(journal, _existing(journal, job.number), indexes, reasons)

        # The running tasks count too, since the first that waits comes after them.
        if min(len(indexes), job.spec.count) + job.running > FEW_TASKS:
            return await self._service.read(view)
        with self._journal.snapshot():
            return view(self._journal)

    async def views(self, jobs: list[Job]) -> list[JobView]:
        """Of jobs that the caller may access, each with its first task."""
        reasons = await self._reasons(jobs)

        def read(journal: Journal) -> list[JobView]:
            # The jobs are read again, so that each agrees with its task.
            current = (journal.job(job.number) or job for job in jobs)
            return [self._view(journal, job, range(1), reasons) for job in current]

        return await self._service.read(read)

    async def why(self, id: str) -> WhyView:
        job, index = await self.find(id)
        view = await self.one(id, 0, 0, 0)
        subject = view if index is None else view.tasks[0]
        if self._has_ended(job, index) or not (subject is view or subject.state == "pending"):
            return WhyView(subject.id, subject.state, subject.reason, [])

        def read_pending(journal: Journal) -> tuple[Sequence[Task], bool]:
            tasks = (
                journal.pending_tasks(job.number, TASKS_EXPLAINED, include_waiting=False)
                if index is None
                else journal.tasks(job.number, range(index, index + 1))
            )
            # The journal knows whether anything waits, even when the core cannot say for what.
            return tasks, subject.state == "pending" or bool(journal.pending_tasks(job.number, 1))

        tasks, waits = await self._service.read(read_pending)
        obstacles = own_obstacles(job, tasks)
        if waits and (await self._service.supervisor.status()).stopping:
            obstacles.insert(0, Obstacle("stopping", "the scheduler is stopping"))
        try:
            async with core_timeout():
                found, estimate = await self._service.actors.core().why(job.app or job.id)
        except Unavailable:
            text = f"{NO_CORE}, so its obstacles are not known; see `raykorn status`"
            found, estimate = ([Obstacle("unknown", text)] if waits else []), None
        return WhyView(subject.id, subject.state, subject.reason, obstacles + found, estimate)

    def states(self, ids: list[str]) -> dict[str, str | None]:
        numbers = {id: parse_id(id)[0] for id in ids}
        with self._journal.snapshot():
            states = self._journal.states(numbers.values())
        return {id: states.get(number) for id, number in numbers.items()}

    async def cancel(self, id: str) -> bool:
        """Returns whether there was anything to cancel."""
        job, index = await self.find(id)
        if self._has_ended(job, index):
            return False
        reason = f"cancelled by {self._caller.user}"
        obstacle = (await self._reasons([job], with_place=False)).get(job.id, "")
        await self._service.actors.shim(CANCEL_TIMEOUT).cancel(job.number, index, reason, obstacle)
        return True

    async def log(
        self, id: str, attempt: int | None, stream: str, offset: int, tail: int
    ) -> tuple[int, bytes]:
        """An offset, and the log's bytes from there. The offset skips what has been dropped."""
        job, index = await self.find(id)
        index = index or 0
        task = self.task(job, index)
        if task and task.pod:
            namespace, pod = task.pod.split("/")
            raise NotFound(f"a pod's log is with its kubelet: kubectl logs -n {namespace} {pod}")
        latest = task.runs[-1][0] if task and task.runs else 0
        if attempt and attempt > latest:
            raise NotFound(f"attempt {attempt} of {task_id(job.id, index)} has no log")
        log = Log(self._service.output, attempt_key(job.id, index, attempt or latest), stream)
        start = max(offset, log.end() - tail) if tail else offset
        if stream == "result":
            return log.read(start, LOG_CHUNK)
        is_live = task is not None and task.attempt == (attempt or latest) and not task.finished
        return log_text.read(log, start, LOG_CHUNK, is_cut=start > offset, has_ended=not is_live)

    async def log_loss(self, id: str) -> str:
        return log_text.loss(self._service.output, job_id((await self._parse(id))[0]))

    async def find(self, id: str) -> tuple[Job, int | None]:
        number, index = await self._parse(id)
        job = _existing(self._journal, number)
        if not self.may_access(job):
            raise Forbidden(f"{job.id} belongs to {job.user}")
        if index is not None and index >= job.spec.count:
            raise NotFound(f"no task {task_id(job.id, index)}; the last is .{job.spec.count - 1}")
        return job, index

    async def _parse(self, id: str) -> tuple[int, int | None]:
        """On Kubernetes, an application's id and a pod's `namespace/name` will do too."""
        try:
            return parse_id(id)
        except NotFound:
            has_pods = self._service.config.backend == "kubernetes"
            if has_pods and (found := await self._service.read(lambda journal: journal.named(id))):
                return found
            raise

    def may_access(self, job: Job) -> bool:
        if self._caller.role == ADMIN or self._caller.user == job.user:
            return True
        return not self._administered.isdisjoint(path_and_ancestors(job.queue))

    @cached_property
    def _administered(self) -> set[str]:
        """The queues whose `adminacl` admits the caller."""
        user = self._caller.user
        groups, queues = self._groups() or [user], self._service.partition.queues
        return {queue.path for queue in queues if queue.admin_acl.admits(user, groups)}

    def _groups(self) -> list[str]:
        by_os = self._service.partition.group_resolver == "os"
        return self._caller.groups or (os_groups(self._caller.user) if by_os else [])

    def task(self, job: Job, index: int) -> Task | None:
        return next(iter(self._journal.tasks(job.number, range(index, index + 1))), None)

    def _has_ended(self, job: Job, index: int | None) -> bool:
        task = None if index is None else self.task(job, index)
        return job.finished is not None or bool(task and task.stage is Stage.DONE)

    async def _reasons(self, jobs: list[Job], with_place: bool = True) -> dict[str, str]:
        ids = [job.app or job.id for job in jobs if _has_unstarted(job)]
        if ids and self._core_answers:
            try:
                async with core_timeout(2):
                    core = self._service.actors.core(restart_timeout=0)
                    return await core.reasons(ids, with_place)
            except Unavailable:
                self._core_answers = False
        return dict.fromkeys(ids, NO_CORE)

    def _listed(self, journal: Journal, job: Job, tasks: int, reasons: dict[str, str]) -> JobView:
        """For another user's job, whatever could reveal its command is left out."""
        if self.may_access(job):
            return self._view(journal, job, range(tasks), reasons)
        return self._redacted(job, reasons)

    def _view(self, journal: Journal, job: Job, indexes: range, reasons: dict[str, str]) -> JobView:
        reason, cluster = reasons.get(job.app or job.id, ""), self._service.cluster
        pending = journal.pending_tasks(job.number, 1) if _has_unstarted(job) else []
        view = job_view(job, next(iter(pending), None), reason)
        if indexes := range(indexes.start, min(indexes.stop, job.spec.count)):
            stored = {task.index: task for task in journal.tasks(job.number, indexes)}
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
            warnings=[],
            reason=reason,
        )


def _existing(journal: Journal, number: int) -> Job:
    if (job := journal.job(number)) is None:
        raise NotFound(f"no job {job_id(number)}")
    return job


def _has_unstarted(job: Job) -> bool:
    return job.finished is None and job.running + sum(job.results.values()) < job.spec.count
