"""How the API changes jobs: hold, release, requeue, cancel, update and rerun."""

import asyncio
import uuid

from msgspec.structs import replace

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Job
from raykorn.cluster.api.jobs import Jobs
from raykorn.cluster.api.service import Service
from raykorn.protocol.actor_calls import Receipt
from raykorn.protocol.controls import Action, Control, Target, Update
from raykorn.protocol.errors import BadInput, Forbidden
from raykorn.protocol.jobs import FINAL, SUCCEEDED, Requester, Spec, task_id
from raykorn.protocol.subsets import without_tasks
from raykorn.protocol.views import ControlView

CONTROL_TIMEOUT = 60.0  # how long a cancel, a hold or the like waits for a shim that is recovering
TASKS_PER_COMMIT = 10_000  # about how many the jobs of one call to the shim have
LOOKAHEAD = 1000  # how many of a job's tasks exist beyond those that run

Subject = tuple[Job, int | None]  # a job and, for one of its tasks, the index


class Controls:
    """The changes that one caller may make in one request."""

    def __init__(self, service: Service, jobs: Jobs) -> None:
        self._service = service
        self._jobs = jobs

    async def apply(self, action: Action, id: str, request: str = "", node: str = "") -> bool:
        """Returns whether anything changed. `request` is an idempotency key."""
        (result,) = await self._send(action, [await self._find(action, id)], request, node)
        if result.error:
            raise (Forbidden if action == "release" else BadInput)(result.error)
        return result.changed

    async def apply_to_all(
        self, action: Action, ids: list[str], request: str, node: str
    ) -> list[ControlView]:
        """A refusal of one does not stop the others. The refused ones come first."""
        results, batch = [], []
        for id in ids:
            try:
                batch.append(await self._find(action, id))
            except BadInput as error:
                results.append(ControlView(id, False, str(error)))
            await asyncio.sleep(0)
        while batch:
            taken, size = 0, 0
            while taken < len(batch) and size < TASKS_PER_COMMIT:
                job = batch[taken][0]
                taken, size = taken + 1, size + job.running + min(job.spec.count, LOOKAHEAD)
            results += await self._send(action, batch[:taken], request, node)
            del batch[:taken]
        return results

    async def _find(self, action: str, id: str) -> Subject:
        job, index = await self._jobs.find(id)
        if index is not None and action not in ("cancel", "requeue"):
            raise BadInput(f"{action} takes a whole job, such as {job.id}, and not a task")
        return job, index

    async def _send(
        self, action: Action, subjects: list[Subject], request: str, node: str
    ) -> list[ControlView]:
        jobs, results = self._jobs, {}
        if live := [subject for subject in subjects if not jobs.has_ended(*subject)]:
            waiting = [job for job, _ in live] if action == "cancel" else []
            obstacles = await jobs.reasons(waiting, with_place=False)
            targets = [
                Target(job.number, index, jobs.administers(job), obstacles.get(job.id, ""))
                for job, index in live
            ]
            user = jobs.requester.user
            control = Control(f"{user}/{request or uuid.uuid4().hex}", action, user, targets, node)
            answers = await self._service.actors.shim(CONTROL_TIMEOUT).control(control)
            results = dict(zip(live, answers, strict=True))
        return [
            ControlView(
                job.id if index is None else task_id(job.id, index),
                *results.get((job, index), (False, "")),
            )
            for job, index in subjects
        ]

    async def update(
        self,
        id: str,
        priority: int | None,
        time_limit: float | None,
        queue: str | None,
        max_running: int | None,
    ) -> list[str]:
        """Returns what changed."""
        job, _ = await self._find("update", id)
        update = Update(job.number, self._jobs.requester, priority, time_limit, queue, max_running)
        return await self._service.actors.shim().update(update)

    async def rerun(self, id: str, request: str, only_failed: bool, environment: str) -> Receipt:
        """The new job has the same owner. `environment` replaces an export that has expired."""
        (job, _), by = await self._find("rerun", id), self._jobs.requester
        if job.app:
            raise BadInput("this scheduler binds pods; create them with kubectl")
        if job.spec.pty or job.spec.input or job.spec.ray_job:
            command = "ray job submit" if job.spec.ray_job else "raykorn run"
            raise BadInput(f"{job.id} cannot be rerun; start it again with `{command}`")
        # What follows depends on how other jobs stand, so a repeat could come to another spec.
        known = self._service.journal.job_for(f"{by.user}/{request}")
        if known and (known.spec.rerun_of, known.spec.only_failed) == (job.id, only_failed):
            return Receipt(known.id, known.queue, [])
        spec = replace(job.spec, hold=False, caller="", only_failed=only_failed)
        spec = replace(spec, rerun_of=job.id, first_run=spec.first_run or job.id)
        if only_failed:
            spec = await self._without_successes(job, spec)
        spec, warnings = self._without_ended_dependencies(spec)
        uploads = self._service.uploads
        for what, digest in (("working directory", spec.working_dir), ("call", spec.call)):
            if digest and not await uploads.keep(digest):
                raise BadInput(f"the {what} of {job.id} is no longer kept; submit it anew")
        if spec.environment and not await uploads.keep(spec.environment):
            expired = f"the environment that {job.id} exported is no longer kept"
            if not environment or by.user != job.user:
                raise BadInput(f"{expired}; submit it anew")
            spec = replace(spec, environment=environment)
            warnings.append(f"{expired}, so this job has your present one")
        owner = by if by.user == job.user else Requester(job.user, job.groups)
        receipt = await self._jobs.submit(request, spec, owner)
        return receipt._replace(warnings=warnings + receipt.warnings)

    async def _without_successes(self, job: Job, spec: Spec) -> Spec:
        if job.finished is None:
            raise BadInput(f"{job.id} has not ended, so which of its tasks fail is not known")
        if job.results.get(SUCCEEDED) == spec.count:
            raise BadInput(f"every task of {job.id} has succeeded")
        if spec.gang or SUCCEEDED not in job.results:  # a gang runs only whole
            return spec

        def read(journal: Journal) -> Spec:
            return without_tasks(spec, journal.succeeded_indexes(job.number))

        return await self._service.read(read)

    def _without_ended_dependencies(self, spec: Spec) -> tuple[Spec, list[str]]:
        """It waits for those that have not ended. One that ended badly gets a warning."""
        states = self._jobs.states(spec.dependencies)
        warnings = [
            f"it runs although {id} has ended as {state}"
            for id, state in states.items()
            if state in FINAL and not spec.may_follow(id, state)
        ]
        unfinished = {
            option: [id for id in getattr(spec, option) if states[id] not in (None, *FINAL)]
            for option in ("after", "after_any", "after_failure")
        }
        return replace(spec, **unfinished), warnings[:10]
