"""Jobs by their submission ids, described as Ray's Jobs API does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing, suppress
from typing import Any

from raykorn.actors.store.journal import Filter, Journal
from raykorn.actors.store.records import Job
from raykorn.cluster.api.controls import Controls
from raykorn.cluster.api.jobs import SLICE_JOBS, Jobs
from raykorn.cluster.api.service import Service
from raykorn.cluster.api.task_logs import TaskLogs
from raykorn.protocol.errors import BadInput, NotFound, quote
from raykorn.protocol.jobs import (
    CANCELLED,
    FAILED,
    PENDING,
    RAY_REQUEST,
    RUNNING,
    SUCCEEDED,
    Spec,
    parse_id,
)
from raykorn.protocol.views import JobView

STATUSES = {
    PENDING: "PENDING",
    RUNNING: "RUNNING",
    SUCCEEDED: "SUCCEEDED",
    FAILED: "FAILED",
    CANCELLED: "STOPPED",
}
MAX_LOG_REPLY = 8 * 2**20  # the end of a longer log
LOG_IN_MESSAGE = 2000  # so many of a failed job's last bytes
SHORTEST_PAUSE, LONGEST_PAUSE = 0.05, 1.0  # between looks at a log that is being followed

Details = dict[str, Any]


class RayJobs:
    """Those jobs, as one caller may see and change them. The access rules are the usual ones."""

    def __init__(self, service: Service, jobs: Jobs) -> None:
        self._service = service
        self._jobs = jobs
        self._logs = TaskLogs(service, jobs)

    async def submit(self, spec: Spec) -> str:
        """Returns its submission id. As on Ray, no two jobs have the same, whoever owns them."""
        assert spec.ray_job
        id, in_flight = spec.ray_job.submission_id, self._service.ray_submissions
        if id in in_flight or self._service.journal.job_for(RAY_REQUEST + id):
            raise BadInput(f"a job with submission_id {quote(id)} already exists; choose another")
        in_flight.add(id)
        try:
            await self._jobs.submit_as(RAY_REQUEST + id, spec)
        except BadInput as error:
            hint = "" if spec.queue else "; a Ray job names its queue in metadata, as raykorn.queue"
            raise BadInput(f"{error}{hint}") from None
        finally:
            in_flight.remove(id)
        return id

    async def find(self, id: str) -> Job:
        """By its submission id, or by our own id, which stands in for Ray's job id."""
        journal = self._service.journal
        job = journal.job_for(RAY_REQUEST + id)
        if job is None and id.startswith("job-"):
            with suppress(NotFound):
                job = journal.job(parse_id(id)[0])
        if job is None or not job.request.startswith(RAY_REQUEST):
            raise NotFound(f"Job {id[:200]} does not exist")  # programs look for Ray's wording
        return (await self._jobs.find(job.id))[0]

    async def details(self, id: str) -> Details:
        job = await self.find(id)
        details = _details(job, await self._jobs.one(job.id, 0, 1, 0))
        if job.state == FAILED and (end := await self.log(job, LOG_IN_MESSAGE)):
            details["message"] += f"; its log ends with:\n{end}"
        return details

    async def listed(self) -> AsyncIterator[list[Details]]:
        """Those that the caller may access, a slice at a time."""
        after = 0

        def read_slice(journal: Journal) -> list[Job]:
            from_ray = Filter(finished=True, from_ray=True)
            with closing(journal.scan(from_ray, after, SLICE_JOBS, newest_first=False)) as scan:
                return [job for job, _ in scan]

        while found := await self._service.read(read_slice):
            after, jobs = found[-1].number, list(filter(self._jobs.may_access, found))
            yield list(map(_details, jobs, await self._jobs.views(jobs)))

    async def stop(self, id: str) -> bool:
        return await Controls(self._service, self._jobs).apply("cancel", (await self.find(id)).id)

    async def delete(self, id: str) -> None:
        """Only Ray's Jobs API forgets it. Its usage counts, and our own commands still show it."""
        job = await self.find(id)
        if job.finished is None:
            raise BadInput(f"job {quote(id)} is {STATUSES[job.shown_state]}; stop it first")
        await self._service.actors.shim().delete_submission(job.number)

    async def log(self, job: Job, limit: int = MAX_LOG_REPLY) -> str:
        """The end of the latest attempt's log, as far as it has been written."""
        pieces, offset, size = [], 0, 0
        while size < limit:
            start, data = await self._logs.read(
                job.id, None, "stdout", offset, 0 if size else limit
            )
            if not data:
                break
            pieces.append(_text(data, dropped=start - offset))
            offset, size = start + len(data), size + len(data)
        if loss := await self._logs.loss(job.id):
            pieces.insert(0, f"raykorn: {loss}\n")
        return "".join(pieces)

    async def follow(self, job: Job) -> AsyncIterator[str]:
        """The log from the latest attempt on, until the job ends. A pause is an empty text."""
        attempt, offset, pause = 0, 0, SHORTEST_PAUSE
        while True:
            job, _ = await self._jobs.find(job.id)
            task = self._jobs.task(job, 0)
            attempts = [number for number, _ in task.runs] if task else []
            attempt = attempt or max(attempts, default=0)
            start, data = await self._logs.read(job.id, attempt, "stdout", offset, 0)
            if data:
                yield _text(data, dropped=start - offset)
                offset, pause = start + len(data), SHORTEST_PAUSE
                await asyncio.sleep(0)
            elif later := [number for number in attempts if number > attempt]:
                attempt, offset = later[0], 0
                yield f"raykorn: {job.id} starts again, as attempt {attempt}\n"
            elif job.finished is not None:
                return
            else:
                yield ""
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_PAUSE)


def _text(data: bytes, dropped: int) -> str:
    note = f"\nraykorn: {dropped:,} bytes are left out here\n" if dropped else ""
    return note + data.decode(errors="replace")


def _details(job: Job, view: JobView) -> Details:
    assert job.spec.ray_job
    task, error_type = view.tasks[0], None
    if view.state == FAILED:
        error_type = f"JOB_ENTRYPOINT_COMMAND_{'ERROR' if task.started else 'START_ERROR'}"
    return {
        "type": "SUBMISSION",
        "job_id": job.id,
        "submission_id": job.spec.ray_job.submission_id,
        "driver_info": None,
        "status": STATUSES[view.state],
        "entrypoint": job.spec.command[-1],
        "message": view.reason
        or f"{job.id} {'is running' if task.state == RUNNING else view.state}",
        "error_type": error_type,
        "start_time": round(view.submitted * 1000),
        "end_time": view.finished and round(view.finished * 1000),
        "metadata": job.spec.ray_job.metadata,
        "runtime_env": job.spec.ray_job.runtime_env,
        "driver_agent_http_address": None,
        "driver_node_id": None,
        "driver_exit_code": task.exit_code if view.state in (SUCCEEDED, FAILED) else None,
    }
