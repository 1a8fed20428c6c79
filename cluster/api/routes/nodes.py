"""Routes that show and drain nodes, and that find idle GPUs on them."""

import time
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from msgspec import Struct
from pydantic import Field

from raykorn.cluster.api.openapi import documented
from raykorn.cluster.api.replies import offset_page, read, reply
from raykorn.cluster.api.routes.context import PAGE, Admin, Anyone, Count, PageSize
from raykorn.cluster.api.service import Service
from raykorn.cluster.api.usage import idle_gpus
from raykorn.protocol.controls import DrainRequest
from raykorn.protocol.errors import BadInput
from raykorn.protocol.schema import Model, Text
from raykorn.protocol.units import LONGEST, show_time
from raykorn.protocol.views import IdleGpus, NodeDetails, NodeView

router = APIRouter(prefix="/v1")

CLOCK_SKEW = 60.0  # a drain's time may be so far in the past, and then means now


class DrainTerms(Model):
    reason: Text = Field("", max_length=500)
    at: float | None = Field(None, ge=0, le=2**33, description="In Unix seconds; by default, now.")


class Drained(Struct):
    name: str
    drained: bool
    at: float | None = None  # if the drain begins only then


@router.get("/nodes", **documented(list[NodeView]))
async def list_nodes(
    request: Request, service: Anyone, offset: Count = 0, limit: PageSize = PAGE
) -> Response:
    found, total = await service.actors.core().nodes(offset, limit)
    _add_drains(service, found)
    return offset_page(request, found, offset, total)


@router.get("/nodes/{name:path}", **documented(NodeDetails))
async def get_node(service: Anyone, name: str) -> Response:
    """With the tasks that hold it."""
    found = await service.actors.core().node(name)
    _add_drains(service, [found.node])
    return reply(found)


def _add_drains(service: Service, nodes: list[NodeView]) -> None:
    drains = service.settings().drains
    for node in nodes:
        if drain := drains.get(node.name):
            node.drain_at, node.drain_reason, node.drained_by = drain.at, drain.reason, drain.user


@router.post("/nodes/{name}/{action}", **documented(Drained, DrainTerms, needs_body=False))
async def drain(
    request: Request, service: Admin, name: str, action: Literal["drain", "undrain"]
) -> Response:
    terms, now, drained = await read(request, DrainTerms, False), time.time(), action == "drain"
    if terms.at is not None and terms.at < now - CLOCK_SKEW:
        raise BadInput(f"at: {show_time(terms.at)} has passed")
    at = terms.at if drained and terms.at and terms.at > now else None
    user = request.user.user
    await service.actors.shim().drain(DrainRequest(name, drained, user, terms.reason, at))
    return reply(Drained(name, drained, at))


@router.get("/idle-gpus", **documented(list[IdleGpus]))
async def list_idle_gpus(
    service: Anyone, seconds: Annotated[float, Query(ge=0, le=LONGEST)] = 0
) -> Response:
    """The running tasks whose GPUs have been idle for at least so long, the longest first."""
    return reply(await service.read(lambda journal: idle_gpus(journal, time.time() - seconds)))
