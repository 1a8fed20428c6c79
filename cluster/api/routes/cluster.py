"""Routes about the cluster as a whole: status, queues, usage, config and audit."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from msgspec import Struct
from pydantic import Field

from raykorn.actors.shim.budgets.queues import has_budgets
from raykorn.cluster.api import traces
from raykorn.cluster.api.openapi import describe, documented
from raykorn.cluster.api.replies import offset_page, read, reply, while_connected
from raykorn.cluster.api.routes.context import PAGE, Admin, Anyone, Count, PageSize
from raykorn.cluster.api.service import Service, core_timeout
from raykorn.cluster.api.spool import spooled_reply
from raykorn.cluster.api.usage import usage
from raykorn.protocol.errors import BadInput, Unavailable
from raykorn.protocol.schema import Model, Text
from raykorn.protocol.views import QueueDetails, QueueView, Sample, StatusView, UsageView
from raykorn.tracing.spans import Span

router = APIRouter()

UnixTime = Annotated[float, Field(ge=0, le=2**40)]


class QueuesUpload(Model):
    text: Text
    source: Text = "queues.yaml"


class Applied(Struct):
    changes: list[str]
    warnings: list[str]


class Audit(Struct):
    clean: bool
    differences: list[str]


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz", **documented(dict[str, bool]))
async def health(service: Anyone) -> Response:
    status = await service.supervisor.status()
    are_running = all(actor.state == "running" for actor in status.actors)
    healthy = are_running and status.scheduling and not status.journal_error
    return reply({"healthy": healthy}, 200 if healthy else 503)


@router.get("/v1/openapi.json", **documented(dict[str, Any]))
async def openapi(request: Request) -> Response:
    return reply(describe(request.app))


@router.get("/v1/status", **documented(StatusView))
async def status(service: Anyone) -> Response:
    return reply(await service.supervisor.status())


@router.get("/v1/actors/{name}/trace", **documented(list[Span]))
async def actor_trace(service: Anyone, name: str) -> Response:
    """Its latest starts and stops."""
    return reply(await traces.of_actor(service, name))


@router.get("/v1/queues", **documented(list[QueueView]))
async def list_queues(
    request: Request, service: Anyone, offset: Count = 0, limit: PageSize = PAGE
) -> Response:
    found = await service.actors.core().queues()
    await _add_budgets(service, shown := found[offset : offset + limit])
    return offset_page(request, shown, offset, len(found))


@router.get("/v1/queues/{name:path}", **documented(QueueDetails))
async def get_queue(service: Anyone, name: str) -> Response:
    """With its policies, limits and users, and the queues above and below it."""
    found = await service.actors.core().queue(name.lower())
    await _add_budgets(service, [*found.above, found.queue])
    return reply(found)


async def _add_budgets(service: Service, queues: list[QueueView]) -> None:
    if has_budgets(service.partition):
        with suppress(Unavailable):  # the rest is worth having while the shim restarts
            async with core_timeout():
                budgets = await service.actors.shim().budgets([queue.name for queue in queues])
            for queue in queues:
                queue.budgets = budgets.get(queue.name, [])


@router.get("/v1/history", **documented(list[Sample]))
async def history(
    request: Request, service: Anyone, span: Literal["hour", "day"] = "hour", since: UnixTime = 0
) -> Response:
    """Use so far: every 5 seconds of the last hour, or every minute of the last day."""
    samples = list(service.last_hour if span == "hour" else service.last_day)

    async def one_by_one() -> AsyncIterator[list[Sample]]:
        for sample in samples:  # each names every busy queue
            if sample.time > since:
                yield [sample]
                await asyncio.sleep(0)

    return await spooled_reply(request, service.state.path, one_by_one())


@router.get("/v1/usage", **documented(list[UsageView]))
async def resource_hours(
    service: Anyone,
    since: UnixTime = 0,
    until: UnixTime | None = None,
    by: Literal["queue", "user"] | None = None,
) -> Response:
    end = time.time() if until is None else until
    if end < since:
        raise BadInput("the period ends before it begins")
    columns: list[str] = [by] if by else ["queue", "user"]
    return reply(await service.read(lambda journal: usage(journal, since, end, columns)))


@router.get("/v1/config", **documented(dict[str, str]))
async def get_config(service: Anyone) -> Response:
    return reply({"text": service.settings().text})


@router.put("/v1/config", **documented(Applied, QueuesUpload))
async def apply_config(request: Request, service: Admin) -> Response:
    body = await read(request, QueuesUpload)
    return reply(Applied(*await service.apply_queues(body.text, body.source, request.user.user)))


@router.get("/v1/audit", **documented(Audit))
async def audit(request: Request, service: Admin) -> Response:
    found = await while_connected(request, service.audit())
    return reply(Audit(not found, found))
