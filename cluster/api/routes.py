"""The routes that docs/api.md lists. Every error is `{"error": text}`."""

import time
import uuid
from typing import Annotated, Literal, TypeVar

import msgspec
from fastapi import FastAPI, Header, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field, ValidationError
from starlette.exceptions import HTTPException

from raykorn.cluster.api.service import Service
from raykorn.protocol.errors import BadInput, NotFound, RaykornError
from raykorn.protocol.jobfile import JobFile
from raykorn.protocol.messages import CORE, SHIM
from raykorn.protocol.schema import Model, Text, dotted, problems

PAGE = 1000

Count = Annotated[int, Query(ge=0, le=2**60)]
PageSize = Annotated[int, Query(ge=0, le=PAGE)]
Moment = Annotated[float, Field(ge=0, le=2**40)]
M = TypeVar("M", bound=Model)


class Submission(Model):
    job: JobFile
    submitted_from: Text = ""
    call: Text = ""


class Ids(Model):
    ids: list[Text] = Field(max_length=PAGE)


class QueuesUpload(Model):
    text: Text
    source: Text = "queues.yaml"


def create_app(service: Service) -> FastAPI:
    app = FastAPI(title="Raykorn", openapi_url=None)
    _add_errors(app)

    @app.get("/healthz")
    async def health() -> Response:
        healthy = all(actor.state == "running" for actor in service.status().actors)
        return _json({"healthy": healthy}, 200 if healthy else 503)

    @app.get("/v1/status")
    async def status() -> Response:
        return _json(service.status())

    @app.post("/v1/jobs")
    async def submit(
        request: Request, idempotency_key: Annotated[str, Header(max_length=200)] = ""
    ) -> Response:
        body = await _read(request, Submission)
        receipt = await service.submit(
            idempotency_key or uuid.uuid4().hex, body.job, body.submitted_from, body.call
        )
        return _json(receipt._asdict(), 201)

    @app.get("/v1/jobs")
    async def jobs(
        all: bool = False, after: Count = 0, limit: PageSize = PAGE, tasks: PageSize = 0
    ) -> Response:
        return _json(await service.jobs(all, after, limit, tasks))

    @app.get("/v1/jobs/{id}")
    async def job(
        id: str,
        offset: Count = 0,
        limit: PageSize = PAGE,
        wait: Annotated[float, Query(ge=0, le=60)] = 0,
    ) -> Response:
        return _json(await service.job(id, offset, limit, wait))

    @app.post("/v1/jobs/{id}/cancel")
    async def cancel(id: str) -> Response:
        return _json({"cancelled": await service.cancel(id)})

    @app.get("/v1/jobs/{id}/log")
    async def log(
        id: str,
        stream: Literal["stdout", "stderr", "result"] = "stdout",
        attempt: Annotated[int | None, Query(ge=1)] = None,
        offset: Count = 0,
    ) -> Response:
        start, chunk = service.log(id, attempt, stream, offset)
        return Response(chunk, 200, {"Log-Offset": str(start)}, "application/octet-stream")

    @app.get("/v1/jobs/{id}/trace")
    async def trace(id: str) -> Response:
        return _json(await service.trace(id))

    @app.post("/v1/states")
    async def states(request: Request) -> Response:
        return _json(service.states((await _read(request, Ids)).ids))

    @app.get("/v1/uploads/{digest}")
    async def has_upload(digest: str) -> Response:
        return _json({"present": service.uploads.has(digest)})

    @app.put("/v1/uploads/{digest}")
    async def upload(digest: str, request: Request) -> Response:
        await service.uploads.store(digest, request.stream())
        return _json({"present": True})

    @app.get("/v1/usage")
    async def usage(
        since: Moment = 0, until: Moment | None = None, by: Literal["queue", "user"] | None = None
    ) -> Response:
        end = time.time() if until is None else until
        if end < since:
            raise BadInput("the period ends before it begins")
        return _json(service.usage(since, end, [by] if by else ["queue", "user"]))

    @app.get("/v1/queues")
    async def queues() -> Response:
        return _json(await service.crew.call(CORE, "queues"))

    @app.get("/v1/nodes")
    async def nodes() -> Response:
        return _json(await service.crew.call(CORE, "nodes"))

    @app.post("/v1/nodes/{name}/{action}")
    async def drain(name: str, action: Literal["drain", "undrain"]) -> Response:
        await service.crew.call(SHIM, "drain", name, action == "drain")
        return _json({"name": name, "drained": action == "drain"})

    @app.get("/v1/config")
    async def config() -> Response:
        return _json({"text": service.queues_text()})

    @app.put("/v1/config")
    async def apply(request: Request) -> Response:
        body = await _read(request, QueuesUpload)
        changes, warnings = await service.apply_queues(body.text, body.source)
        return _json({"changes": changes, "warnings": warnings})

    @app.get("/v1/audit")
    async def audit() -> Response:
        found = await service.audit()
        return _json({"clean": not found, "differences": found})

    return app


def _add_errors(app: FastAPI) -> None:
    @app.exception_handler(RaykornError)
    async def ours(_: Request, error: RaykornError) -> Response:
        status = 404 if isinstance(error, NotFound) else 400 if isinstance(error, BadInput) else 503
        return _json({"error": str(error)}, status)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        return _json(
            {"error": "\n".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors())}, 400
        )

    @app.exception_handler(HTTPException)
    async def no_such_route(_: Request, error: HTTPException) -> Response:
        return _json({"error": error.detail}, error.status_code)


async def _read(request: Request, model: type[M]) -> M:
    try:
        return model.model_validate_json(await request.body())
    except ValidationError as failure:
        found = problems(failure, model)[:20]
        raise BadInput(
            "\n".join(f"{dotted(at) or 'body'}: {cause}" for at, cause in found)
        ) from None


def _json(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")
