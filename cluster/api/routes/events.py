"""YuniKorn's events, in a batch or as a stream. They begin again with each new core."""

import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from raykorn.cluster.api.replies import reply
from raykorn.cluster.api.routes.context import Anyone, Count
from raykorn.cluster.api.service import Service
from raykorn.protocol.errors import Unavailable

LARGEST_BATCH = 10_000
MAX_STREAMS = 100

router = APIRouter(prefix="/ws/v1/events")


class EventStream(StreamingResponse):
    """Keeps count of the open streams, however each one ends."""

    open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        EventStream.open += 1
        try:
            await super().__call__(scope, receive, send)
        finally:
            EventStream.open -= 1


@router.get("/batch")
async def batch(
    service: Anyone,
    start: Annotated[int | None, Query(ge=0, le=2**63)] = None,
    count: Annotated[int, Query(ge=1)] = LARGEST_BATCH,
) -> Response:
    epoch, _ = await service.actors.core().event_ids(-1, 0)
    found = await service.reports.events_report(
        service.partition.name, start, min(count, LARGEST_BATCH)
    )
    return reply({"InstanceUUID": _instance(service, epoch), **found})


@router.get("/stream")
async def stream(request: Request, service: Anyone, count: Count = 0) -> Response:
    epoch, ids = await service.actors.core().event_ids(-1, 0)
    if EventStream.open >= MAX_STREAMS:
        raise Unavailable(f"{MAX_STREAMS} streams are open already")
    authorization = request.headers["authorization"]
    lines = _follow(service, authorization, epoch, max(ids.stop - count, ids.start))
    return EventStream(lines, media_type="application/json")


async def _follow(
    service: Service, authorization: str, epoch: int, start: int
) -> AsyncIterator[bytes]:
    """It ends if the core restarts, the token is revoked, or the reader falls too far behind."""
    yield msgspec.json.encode({"InstanceUUID": _instance(service, epoch)}) + b"\n"
    with suppress(Unavailable):
        while not (await service.supervisor.status()).stopping:
            current_epoch, ids = await service.actors.core(restart_timeout=2).event_ids(start, 1.0)
            if (
                current_epoch != epoch
                or start < ids.start
                or not service.tokens.for_header(authorization)
            ):
                return
            if start < ids.stop:
                found = await service.reports.events_report(
                    service.partition.name, start, LARGEST_BATCH
                )
                start += len(found["EventRecords"])
                yield msgspec.json.Encoder().encode_lines(found["EventRecords"])


def _instance(service: Service, epoch: int) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{service.cluster}/{epoch}"))
