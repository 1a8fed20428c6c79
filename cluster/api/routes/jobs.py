"""Routes that submit and show jobs, and that carry their uploads."""

import uuid
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Header, Query, Request, Response
from msgspec import Raw, Struct
from msgspec.structs import replace
from pydantic import Field

from raykorn.actors.store.job_filter import Filter, JobSort
from raykorn.cluster.api import traces
from raykorn.cluster.api.jobs import Jobs, Slice
from raykorn.cluster.api.openapi import documented
from raykorn.cluster.api.replies import offset_page, page, read, reply, while_connected, with_paging
from raykorn.cluster.api.routes.context import PAGE, Anyone, CallersJobs, Count, PageSize, QueryText
from raykorn.cluster.api.routes.sessions import Window
from raykorn.cluster.api.service import Service
from raykorn.cluster.api.spool import spooled_reply
from raykorn.cluster.api.task_pages import TaskQuery, TaskSort
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobfile import JobFile
from raykorn.protocol.jobs import FINAL, Spec, task_id
from raykorn.protocol.schema import Model, Text
from raykorn.protocol.views import DefaultsView, DryRun, JobSummary, JobView, TaskView, WhyView
from raykorn.tracing.spans import Span, parse_traceparent

router = APIRouter(prefix="/v1")

SORTED_SLICE = 50  # jobs, each of which may have megabytes

State = Literal["", "pending", "running", "succeeded", "failed", "cancelled"]


class Submission(Model):
    job: JobFile
    submitted_from: Text = ""
    call: Text = ""
    environment: Text = Field("", description="For export: the digest of an upload of `env -0`.")
    input: bool = Field(False, description="The first task's standard input comes by a session.")
    window: Window | None = Field(None, description="For pty: the terminal's first size.")

    def spec(self, default_memory: int) -> Spec:
        if self.job.export and not self.environment:
            raise BadInput("environment: export needs the digest of an upload of `env -0`")
        spec = self.job.spec(default_memory, self.submitted_from, self.call)
        return replace(
            spec,
            environment="" if self.job.export is False else self.environment,
            input=self.input and not spec.pty,
            pty=(self.window.rows, self.window.columns) if spec.pty and self.window else spec.pty,
        )


class Ids(Model):
    ids: list[Text] = Field(max_length=PAGE)


class Submitted(Struct):
    id: str
    queue: str
    warnings: list[str]


@router.post("/jobs", **documented(Submitted, Submission, 201))
async def submit(
    request: Request,
    service: Anyone,
    jobs: CallersJobs,
    idempotency_key: Annotated[str, Header(max_length=200)] = "",
    traceparent: Annotated[str, Header()] = "",
) -> Response:
    spec = (await read(request, Submission)).spec(service.config.defaults.memory)
    if parse_traceparent(traceparent):
        spec = replace(spec, caller=traceparent)
    return reply(Submitted(*await jobs.submit(idempotency_key or uuid.uuid4().hex, spec)), 201)


@router.get("/defaults", **documented(DefaultsView))
async def defaults(service: Anyone) -> Response:
    """What a client must know before it submits."""
    return reply(service.defaults)


@router.post("/dry-runs", **documented(DryRun, Submission))
async def dry_run(request: Request, service: Anyone, jobs: CallersJobs) -> Response:
    """Where a job would go and when it would start. Nothing is submitted."""
    body = await read(request, Submission)
    return reply(await jobs.dry_run(body.job.spec(service.config.defaults.memory)))


@router.get("/jobs", **documented(list[JobView]))
async def list_jobs(
    request: Request,
    service: Anyone,
    jobs: CallersJobs,
    all: bool = False,
    state: State = "",
    queue: QueryText = "",
    user: QueryText = "",
    search: QueryText = "",
    name: QueryText = "",
    node: QueryText = "",
    order: Literal["oldest", "newest"] = "oldest",
    after: Count = 0,
    limit: PageSize = PAGE,
    tasks: PageSize = 0,
    short: bool = False,
    sort: JobSort | None = None,
    descending: bool = False,
    offset: Count = 0,
) -> Response:
    """One page. `Link` names the next, and `Total-Count` counts all that match.

    A `short` page may end before `limit`, at about 4 MiB or 10,000 tasks, and is not counted.
    With `sort`, the pages go by `descending` and `offset`, and not by `order` and `after`.
    """
    filter = jobs.filter(all or state in FINAL, state, queue, user, search, name, node)
    if sort:
        numbers = await service.read(
            lambda journal: journal.sorted_numbers(filter, sort, descending, offset, limit)
        )
        return await _listing_of(request, service, jobs, filter, numbers, offset, tasks)
    if short:
        found = await jobs.slice(filter, after, limit, order == "newest", tasks)
        following = {"after": found.last} if found.more else {}
        return page(request, list(map(Raw, found.jobs)), None, **following)

    # Released clients take a page that is not full for the last, so this one cannot end early.
    following = {}

    async def slices() -> AsyncIterator[list[Raw]]:
        found, left = Slice([], after, True), limit
        while left and found.more:
            found = await jobs.slice(filter, found.last, left, order == "newest", tasks)
            left -= len(found.jobs)
            yield list(map(Raw, found.jobs))
        if limit and not left:
            following["after"] = found.last

    response = await spooled_reply(request, service.state.path, slices())
    total = sum((await service.read(lambda journal: journal.count(filter))).values())
    return with_paging(request, response, total, **following)


async def _listing_of(
    request: Request,
    service: Service,
    jobs: Jobs,
    filter: Filter,
    numbers: list[int],
    offset: int,
    tasks: int,
) -> Response:
    async def slices() -> AsyncIterator[list[JobView]]:
        for first in range(0, len(numbers), SORTED_SLICE):
            yield await jobs.listed(numbers[first : first + SORTED_SLICE], tasks)

    response = await spooled_reply(request, service.state.path, slices())
    total = sum((await service.read(lambda journal: journal.count(filter))).values())
    following = {"offset": offset + len(numbers)} if 0 < len(numbers) < total - offset else {}
    return with_paging(request, response, total, **following)


@router.get("/counts", **documented(dict[str, int]))
async def count_jobs(
    service: Anyone,
    jobs: CallersJobs,
    queue: QueryText = "",
    user: QueryText = "",
    search: QueryText = "",
) -> Response:
    """The jobs that are kept, by state."""
    filter = jobs.filter(True, "", queue, user, search)
    return reply(await service.read(lambda journal: journal.count(filter)))


@router.get("/counts/{by}", **documented(dict[str, dict[str, int]]))
async def count_unfinished_jobs(
    service: Anyone, jobs: CallersJobs, by: Literal["queue", "user"], queue: QueryText = ""
) -> Response:
    """The jobs that are pending or running, for each leaf queue or each user."""
    filter = jobs.filter(False, "", queue, "", "")
    return reply(await service.read(lambda journal: journal.count_by(filter, by)))


@router.get("/summary", **documented(JobSummary))
async def summarize(jobs: CallersJobs, name: QueryText = "") -> Response:
    """Of anyone's job, by any name that `/ids` takes."""
    return reply(await jobs.summary(name))


@router.get("/ids", **documented(dict[str, str]))
async def find_id(jobs: CallersJobs, name: QueryText = "") -> Response:
    """The job or task that stands for a Kubernetes application, or for `namespace/pod`."""
    job, index = await jobs.find(name)
    return reply({"id": job.id if index is None else task_id(job.id, index)})


@router.post("/states", **documented(dict[str, str | None], Ids))
async def job_states(request: Request, jobs: CallersJobs) -> Response:
    return reply(jobs.states((await read(request, Ids)).ids))


@router.get("/jobs/{id}", **documented(JobView))
async def get_job(
    request: Request,
    jobs: CallersJobs,
    id: str,
    offset: Count = 0,
    limit: PageSize = PAGE,
    wait: Annotated[float, Query(ge=0, le=60)] = 0,
    history: bool = True,
) -> Response:
    """With one page of its tasks, and its history on the first. `wait` waits for its end."""
    job = await while_connected(request, jobs.one(id, offset, limit, wait, history and not offset))
    more = limit and offset + limit < job.count and len(job.tasks) == limit
    return page(request, job, job.count, **({"offset": offset + limit} if more else {}))


@router.get("/jobs/{id}/tasks", **documented(list[TaskView]))
async def list_tasks(
    request: Request,
    jobs: CallersJobs,
    id: str,
    state: State = "",
    sort: TaskSort = "id",
    descending: bool = False,
    offset: Count = 0,
    limit: PageSize = PAGE,
) -> Response:
    """One page. If more than 10,000 match, they can be sorted only by id."""
    found, total = await jobs.tasks(id, TaskQuery(state, sort, descending, offset, limit))
    return offset_page(request, found, offset, total)


@router.get("/jobs/{id}/why", **documented(WhyView))
async def why(jobs: CallersJobs, id: str) -> Response:
    return reply(await jobs.why(id))


@router.get("/jobs/{id}/trace", **documented(list[Span]))
async def job_trace(service: Anyone, jobs: CallersJobs, id: str, own: bool = False) -> Response:
    """A task's trace, or those of a job's first 100 tasks. With `own`, the job's own trace."""
    return reply(await (traces.of_job if own else traces.of_tasks)(service, jobs, id))


@router.get("/uploads/{digest}", **documented(dict[str, bool]))
async def has_upload(service: Anyone, digest: str) -> Response:
    return reply({"present": service.uploads.has(digest)})


@router.put("/uploads/{digest}", **documented(dict[str, bool]))
async def upload(request: Request, service: Anyone, digest: str) -> Response:
    """The body is the file, and `digest` its SHA-256."""
    await service.uploads.store(digest, request.stream())
    return reply({"present": True})
