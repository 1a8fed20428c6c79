"""How the API submits and shows jobs. It reads the journal, which works while an actor is down."""

import time
from collections.abc import Sequence
from contextlib import closing
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from raykorn.actors.shim.jobs import dependencies, translate
from raykorn.actors.shim.views import job_view, own_obstacles, task_view
from raykorn.actors.store.journal import Filter, Journal, JournalError
from raykorn.actors.store.records import FIRST_PLACEHOLDER, Drain, Job, Stage, Task
from raykorn.cluster.api import history, isolation
from raykorn.cluster.api.service import Service, core_timeout
from raykorn.cluster.api.task_pages import TaskPages, TaskQuery
from raykorn.cluster.api.tokens import ADMIN, READER, Caller, os_groups
from raykorn.protocol.actor_calls import Receipt
from raykorn.protocol.errors import BadInput, Forbidden, NotFound, Unavailable
from raykorn.protocol.jobs import FINAL, Requester, Spec, job_id, parse_id, task_id
from raykorn.protocol.queues.config import ROOT, path_and_ancestors
from raykorn.protocol.uploads import MAX_ENVIRONMENT
from raykorn.protocol.views import (
    DryRun,
    Estimate,
    JobSummary,
    JobView,
    Obstacle,
    TaskView,
    WhyView,
    never_first,
)
from raykorn.tracing.spans import trace_id

TASKS_EXPLAINED = 20
NO_CORE = "the core cannot be asked"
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

    @cached_property
    def requester(self) -> Requester:
        caller, by_os = self._caller, self._service.partition.group_resolver == "os"
        groups = caller.groups or (os_groups(caller.user) if by_os else [])
        return Requester(caller.user, groups, caller.role == ADMIN)

    async def submit(self, request: str, spec: Spec, owner: Requester | None = None) -> Receipt:
        """`request` is an idempotency key among the caller's own."""
        return await self.submit_as(f"{self._caller.user}/{request}", spec, owner)

    async def submit_as(self, request: str, spec: Spec, owner: Requester | None = None) -> Receipt:
        """`request` is an idempotency key among everyone's. The owner is the caller by default."""
        service, by = self._service, self.requester
        if (status := await service.supervisor.status()).stopping:
            raise Unavailable("the scheduler is stopping, and takes no new jobs")
        if status.journal_error:
            raise JournalError(f"the job was not submitted: {status.journal_error}")
        await isolation.require_account(service.config, owner := owner or by)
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
        receipt = await service.actors.shim().submit(request, spec, owner, by)
        if spec.bundles and service.config.isolation.run_as_submitter and not owner.is_admin:
            receipt.warnings.append(isolation.AS_ROOT.format(user=owner.user))
        return receipt

    async def dry_run(self, spec: Spec) -> DryRun:
        """Where and when the job would start. It raises what a real submission would."""
        service, now = self._service, time.time()
        if service.config.backend == "kubernetes":
            raise BadInput("this scheduler binds pods; create them with kubectl")
        await isolation.require_account(service.config, self.requester)
        if refusal := dependencies.refusal(spec, self._journal.job):
            raise refusal
        by, drain_times = self.requester, service.settings().drain_times()
        job = Job(0, "", spec, by.user, by.groups, now, submitted_by=by)
        tasks = [
            Task(0, index, 1, Stage.WAITING, now) for index in range(spec.count if spec.gang else 1)
        ]
        asks = translate.asks(job, tasks, translate.outlasted(spec, drain_times, now))
        answer, estimate = await service.actors.core().dry_run(translate.application(job), asks)
        if answer.time_limit and not spec.time_limit:
            return await self.dry_run(replace(spec, time_limit=answer.time_limit))
        states = self.states(spec.dependencies)
        if unfinished := [id for id, state in states.items() if state not in FINAL]:
            estimate = Estimate(None, f"it waits for {', '.join(unfinished)}")
        elif spec.hold:
            estimate = Estimate(None, "it is held until it is released")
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
        reasons = await self.reasons(ahead)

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

    def filter(
        self,
        finished: bool,
        state: str,
        queue: str,
        user: str,
        search: str,
        name: str = "",
        node: str = "",
    ) -> Filter:
        if (queue := queue.lower()) and queue.partition(".")[0] != ROOT:
            queue = f"{ROOT}.{queue}"
        searcher = "" if self._caller.role == ADMIN else self._caller.user
        administered = sorted(self._administered) if searcher else []
        return Filter(
            finished, state, queue, user, search, searcher, administered, name=name, node=node
        )

    async def listed(self, numbers: list[int], tasks: int) -> list[JobView]:
        """Those of these jobs that are still kept, as a listing shows them."""

        def read(journal: Journal) -> list[Job]:
            return list(filter(None, map(journal.job, numbers)))

        reasons = await self.reasons(await self._service.read(read))
        # The jobs are read again, so that each agrees with its tasks.
        return await self._service.read(
            lambda journal: [self._listed(journal, job, tasks, reasons) for job in read(journal)]
        )

    async def summary(self, name: str) -> JobSummary:
        number, index = await self.parse(name)
        job = _existing(self._journal, number)
        if may_open := self.may_access(job):
            await self.find(name)  # it checks the task
        if not (views := await self.listed([number], 0)):
            raise NotFound(f"no job {job.id}")
        may_change = may_open and self._caller.role != READER
        may_release = self.administers(job) or job.held_by in (job.user, self._caller.user)
        task = None if index is None else task_id(job.id, index)
        return JobSummary(views[0], task, may_open, may_change, may_change and may_release)

    async def tasks(self, id: str, query: TaskQuery) -> tuple[list[TaskView], int]:
        """One page of a job's tasks, and how many match in all."""
        job, _ = await self.find(id)
        reason = (await self.reasons([job])).get(job.app or job.id, "")

        def read(journal: Journal) -> tuple[list[TaskView], int]:
            current = _existing(journal, job.number)
            return TaskPages(journal, self._service.cluster, current, reason).page(
                query, time.time()
            )

        return await self._service.read(read)

    async def one(
        self, id: str, offset: int, limit: int, wait: float, with_history: bool = False
    ) -> JobView:
        """A job, with one page of its tasks or with the task that the id names.

        It first waits up to `wait` seconds for that job or task to end.
        """
        job, index = await self.find(id)
        if wait and not self.has_ended(job, index):
            await self._service.endings.wait(job.number, index, wait)
            job = _existing(self._journal, job.number)
        reasons = await self.reasons([job])
        if index is not None:
            offset, limit = job.spec.position(index) or 0, 1

        def view(journal: Journal) -> JobView:
            current = _existing(journal, job.number)
            found = self._view(journal, current, range(offset, offset + limit), reasons)
            if with_history:
                found.history = history.of(journal, current, index)
            return found

        # The running tasks count too, since the first that waits comes after them.
        rows = job.spec.count if with_history and index is None else min(limit, job.spec.count)
        if rows + job.running > FEW_TASKS:
            return await self._service.read(view)
        with self._journal.snapshot():
            return view(self._journal)

    async def views(self, jobs: list[Job]) -> list[JobView]:
        """Of jobs that the caller may access, each with its first task."""
        reasons = await self.reasons(jobs)

        def read(journal: Journal) -> list[JobView]:
            # The jobs are read again, so that each agrees with its task.
            current = (journal.job(job.number) or job for job in jobs)
            return [self._view(journal, job, range(1), reasons) for job in current]

        return await self._service.read(read)

    async def why(self, id: str) -> WhyView:
        job, index = await self.find(id)
        view = await self.one(id, 0, 0, 0)
        subject = view if index is None else view.tasks[0]
        changes = history.latest_changes(self._journal, job)
        if self.has_ended(job, index) or not (subject is view or subject.state == "pending"):
            return WhyView(subject.id, subject.state, subject.reason, [], None, changes)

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
        if any(obstacle.kind == "drained" for obstacle in found):
            _add_drain_reasons(found, self._service.settings().drains)
        obstacles = never_first(obstacles + found)
        return WhyView(subject.id, subject.state, subject.reason, obstacles, estimate, changes)

    def states(self, ids: list[str]) -> dict[str, str | None]:
        numbers = {id: parse_id(id)[0] for id in ids}
        with self._journal.snapshot():
            states = self._journal.states(numbers.values())
        return {id: states.get(number) for id, number in numbers.items()}

    async def find(self, id: str) -> tuple[Job, int | None]:
        number, index = await self.parse(id)
        job = _existing(self._journal, number)
        if not self.may_access(job):
            raise Forbidden(f"{job.id} belongs to {job.user}")
        if job.app and (index or 0) >= FIRST_PLACEHOLDER:
            raise NotFound(f"that pod is a placeholder of {job.id}, and not one of its tasks")
        if index is not None and job.spec.position(index) is None:
            why = f"the last is .{job.spec.count - 1}"
            if job.spec.subset:
                why = f"it reruns only some tasks of {job.spec.rerun_of}"
            raise NotFound(f"no task {task_id(job.id, index)}; {why}")
        return job, index

    async def parse(self, id: str) -> tuple[int, int | None]:
        """On Kubernetes, an application's id and a pod's `namespace/name` will do too."""
        try:
            return parse_id(id)
        except NotFound:
            has_pods = self._service.config.backend == "kubernetes"
            if has_pods and (found := await self._service.read(lambda journal: journal.named(id))):
                return found
            raise

    def may_access(self, job: Job) -> bool:
        return self._caller.user == job.user or self.administers(job)

    def administers(self, job: Job) -> bool:
        is_admin = self._caller.role == ADMIN
        return is_admin or not self._administered.isdisjoint(path_and_ancestors(job.queue))

    @cached_property
    def _administered(self) -> set[str]:
        """The queues whose `adminacl` admits the caller."""
        user = self._caller.user
        groups, queues = self.requester.groups or [user], self._service.partition.queues
        return {queue.path for queue in queues if queue.admin_acl.admits(user, groups)}

    def task(self, job: Job, index: int) -> Task | None:
        return next(iter(self._journal.tasks(job.number, range(index, index + 1))), None)

    def has_ended(self, job: Job, index: int | None) -> bool:
        task = None if index is None else self.task(job, index)
        return job.finished is not None or bool(task and task.stage is Stage.DONE)

    async def reasons(self, jobs: list[Job], with_place: bool = True) -> dict[str, str]:
        """What the core has each of these wait for, if it has tasks that have not started."""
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

    def _view(self, journal: Journal, job: Job, page: range, reasons: dict[str, str]) -> JobView:
        reason, cluster = reasons.get(job.app or job.id, ""), self._service.cluster
        pending = journal.pending_tasks(job.number, 1) if _has_unstarted(job) else []
        view = job_view(job, next(iter(pending), None), reason)
        view.trace_id = trace_id(cluster, job.id)
        stored = journal.tasks_by_index(job.number, indexes := job.spec.indexes(page))
        view.tasks = [task_view(cluster, job, i, stored.get(i), reason) for i in indexes]
        return view

    def _redacted(self, job: Job, reasons: dict[str, str]) -> JobView:
        """It keeps the reason for waiting, but not one for failing, which may name a path."""
        reason = reasons.get(job.app or job.id, "") if _has_unstarted(job) else ""
        reason = f"held by {job.held_by}" if job.held_by else reason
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


def _add_drain_reasons(obstacles: list[Obstacle], drains: dict[str, Drain]) -> None:
    for obstacle in obstacles:
        known = (drains[node].reason for node in obstacle.nodes if node in drains)
        if obstacle.kind == "drained" and (reasons := list(dict.fromkeys(filter(None, known)))):
            obstacle.text += f": {'; '.join(reasons[:3])}"


def _has_unstarted(job: Job) -> bool:
    return job.finished is None and job.running + sum(job.results.values()) < job.spec.count
