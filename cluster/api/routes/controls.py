"""Routes that change jobs."""

import uuid
from typing import Annotated

from fastapi import APIRouter, Header, Request, Response
from msgspec import Struct
from pydantic import Field, model_validator
from typing_extensions import Self

from raykorn.cluster.api.openapi import documented
from raykorn.cluster.api.replies import read, reply
from raykorn.cluster.api.routes.context import PAGE, CallersControls, QueryText
from raykorn.cluster.api.routes.jobs import Submitted
from raykorn.protocol.controls import Action
from raykorn.protocol.options import MAX_TASKS
from raykorn.protocol.schema import Model, Seconds, Text
from raykorn.protocol.views import ControlView

router = APIRouter(prefix="/v1")

IdempotencyKey = Annotated[str, Header(max_length=200)]


class JobUpdate(Model):
    priority: int | None = Field(None, ge=-(2**31), lt=2**31)
    time_limit: Annotated[Seconds, Field(gt=0)] | None = None
    queue: Annotated[Text, Field(min_length=1, max_length=4096)] | None = None
    max_running: int | None = Field(None, ge=0, le=MAX_TASKS, description="0 lifts the limit.")

    @model_validator(mode="after")
    def _has_a_change(self) -> Self:
        if not self.model_fields_set:
            raise ValueError("give at least one of priority, time_limit, queue and max_running")
        return self


class Rerun(Model):
    failed: bool = Field(False, description="Only the tasks that did not succeed.")
    environment: Text = Field("", description="An upload to use if the job's export has expired.")


class ManyJobs(Model):
    action: Action
    ids: list[Text] = Field(max_length=PAGE)
    node: Text = Field("", description="A requeue stops only the tasks on this node.")


class Updated(Struct):
    changes: list[str]


@router.post("/jobs/{id}/cancel", **documented(dict[str, bool]))
async def cancel(controls: CallersControls, id: str) -> Response:
    return reply({"cancelled": await controls.apply("cancel", id)})


@router.post("/jobs/{id}/hold", **documented(dict[str, bool]))
async def hold(controls: CallersControls, id: str) -> Response:
    return reply({"changed": await controls.apply("hold", id)})


@router.post("/jobs/{id}/release", **documented(dict[str, bool]))
async def release(controls: CallersControls, id: str) -> Response:
    return reply({"changed": await controls.apply("release", id)})


@router.post("/jobs/{id}/requeue", **documented(dict[str, bool]))
async def requeue(
    controls: CallersControls, id: str, node: QueryText = "", idempotency_key: IdempotencyKey = ""
) -> Response:
    return reply({"changed": await controls.apply("requeue", id, idempotency_key, node)})


@router.post("/controls", **documented(list[ControlView], ManyJobs))
async def control_many(
    request: Request, controls: CallersControls, idempotency_key: IdempotencyKey = ""
) -> Response:
    """Hold, release, requeue or cancel many jobs. A refusal of one does not stop the others."""
    body = await read(request, ManyJobs)
    return reply(await controls.apply_to_all(body.action, body.ids, idempotency_key, body.node))


@router.post("/jobs/{id}/update", **documented(Updated, JobUpdate))
async def update(request: Request, controls: CallersControls, id: str) -> Response:
    return reply(Updated(await controls.update(id, **dict(await read(request, JobUpdate)))))


@router.post("/jobs/{id}/rerun", **documented(Submitted, Rerun, 201, needs_body=False))
async def rerun(
    request: Request, controls: CallersControls, id: str, idempotency_key: IdempotencyKey = ""
) -> Response:
    body, key = await read(request, Rerun, needs_body=False), idempotency_key or uuid.uuid4().hex
    return reply(Submitted(*await controls.rerun(id, key, body.failed, body.environment)), 201)
