"""Routes for `exec`, terminals and piped input. All of them change something, so none is a GET."""

import base64
import uuid
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from pydantic import Field
from starlette.requests import ClientDisconnect

from raykorn.cluster.api.openapi import documented
from raykorn.cluster.api.replies import read, reply, while_connected
from raykorn.cluster.api.routes.context import Anyone, CallersJobs, Count
from raykorn.cluster.api.sessions import Sessions
from raykorn.protocol import runner as wire
from raykorn.protocol.errors import BadInput
from raykorn.protocol.schema import Model, Text
from raykorn.protocol.views import SessionStarted, SessionView

MAX_INPUT = 2**20  # in one request

router = APIRouter(prefix="/v1/jobs/{id}")


async def _sessions(service: Anyone, jobs: CallersJobs) -> Sessions:
    return Sessions(service, jobs)


CallersSessions = Annotated[Sessions, Depends(_sessions)]
Name = Annotated[str, Path(pattern=r"^[0-9]{1,9}(-[0-9a-f]{16})?$")]
Wait = Annotated[float, Query(ge=0, le=30)]


class Window(Model):
    rows: int = Field(ge=0, lt=2**16)
    columns: int = Field(ge=0, lt=2**16)


class Exec(Model):
    command: list[Text] = Field(min_length=1)
    pty: Window | None = None
    term: Text = Field("", max_length=256, description="The terminal's TERM.")


@router.post("/exec", **documented(SessionStarted, Exec, 201))
async def start_exec(
    request: Request,
    sessions: CallersSessions,
    id: str,
    idempotency_key: Annotated[str, Header(max_length=200)] = "",
) -> Response:
    """Run a command beside a task, or beside a job's first running task."""
    body = await read(request, Exec)
    command = wire.Exec(command=body.command, env={"TERM": body.term} if body.term else {})
    if body.pty:
        command["pty"] = (body.pty.rows, body.pty.columns)
    key = f"{request.user.user}/{idempotency_key or uuid.uuid4().hex}"
    return reply(SessionStarted(*await sessions.start_exec(id, key, command)), 201)


@router.post("/sessions/{name}/read", **documented(SessionView))
async def read_session(
    request: Request, sessions: CallersSessions, id: str, name: Name, offset: Count = 0
) -> Response:
    """Waits up to 10 s for output after `offset`. What came before that is dropped."""
    return reply(await while_connected(request, sessions.ask(id, name, "read", offset=offset)))


@router.post("/sessions/{name}/write", **documented(SessionView))
async def write_session(
    request: Request,
    sessions: CallersSessions,
    id: str,
    name: Name,
    offset: Count = 0,
    last: bool = False,
) -> Response:
    """The body is the input from `offset` on. `received` says how much the process has had."""
    if len(body := await request.body()) > MAX_INPUT:
        raise BadInput(f"one write has at most {MAX_INPUT // 2**20} MiB")
    data = base64.b64encode(body).decode()
    return reply(await sessions.ask(id, name, "write", offset=offset, data=data, last=last))


@router.post("/sessions/{name}/await-reader", **documented(SessionView))
async def await_reader(
    request: Request, sessions: CallersSessions, id: str, name: Name
) -> Response:
    """Waits up to 10 s for the process to read some of its piped input."""
    return reply(await while_connected(request, sessions.ask(id, name, "await-reader")))


@router.post("/sessions/{name}/resize", **documented(SessionView, Window))
async def resize_session(
    request: Request, sessions: CallersSessions, id: str, name: Name
) -> Response:
    window = await read(request, Window)
    return reply(await sessions.ask(id, name, "resize", window=(window.rows, window.columns)))


@router.post("/sessions/{name}/keep-alive", **documented(dict[str, bool]))
async def keep_session(
    request: Request, sessions: CallersSessions, id: str, name: Name, wait: Wait = 0
) -> Response:
    """Renews the lease, and answers after `wait`. If the client goes meanwhile, it is closed."""
    try:
        await while_connected(request, sessions.keep_exec(id, name, wait))
    except ClientDisconnect:
        await sessions.ask(id, name, "close")
        raise
    return reply({"alive": True})


@router.delete("/sessions/{name}", **documented(SessionView))
async def close_session(sessions: CallersSessions, id: str, name: Name) -> Response:
    """A process that still runs is ended."""
    return reply(await sessions.ask(id, name, "close"))


@router.post("/keep-alive", **documented(dict[str, bool]))
async def keep_job(
    request: Request, sessions: CallersSessions, id: str, wait: Wait = 0
) -> Response:
    """The same for a job with a terminal or piped input. If the client goes, it is cancelled."""
    job = await sessions.interactive_job(id)
    try:
        return reply({"alive": await while_connected(request, sessions.keep_job(job, wait))})
    except ClientDisconnect:
        await sessions.end_job(job)
        raise
