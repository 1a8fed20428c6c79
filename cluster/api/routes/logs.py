"""Routes that read and search a task's log."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response

from raykorn.cluster.api.openapi import documented
from raykorn.cluster.api.replies import reply
from raykorn.cluster.api.routes.context import CallersLogs, Count
from raykorn.cluster.api.task_logs import LOG_CHUNK
from raykorn.protocol.views import LogMatches

router = APIRouter(prefix="/v1")

Attempt = Annotated[int | None, Query(ge=1)]
LONGEST_CHARACTER = 4  # in bytes; a shorter read might give nothing


@router.get("/jobs/{id}/log", **documented(bytes))
async def log(
    logs: CallersLogs,
    id: str,
    stream: Literal["stdout", "stderr", "result"] = "stdout",
    attempt: Attempt = None,
    offset: Count = 0,
    tail: Count = 0,
    limit: Annotated[int, Query(ge=2 * LONGEST_CHARACTER, le=LOG_CHUNK)] = LOG_CHUNK,
) -> Response:
    """Up to 1 MiB from `offset`, or from the last `tail` bytes. `Log-Offset` says from where."""
    start, chunk = await logs.read(id, attempt, stream, offset, tail, limit)
    headers = {"Log-Offset": str(start), "X-Content-Type-Options": "nosniff"}
    if loss := await logs.loss(id):
        headers["Log-Loss"] = loss
    return Response(chunk, 200, headers, "application/octet-stream")


@router.get("/jobs/{id}/log/matches", **documented(LogMatches))
async def search_log(
    logs: CallersLogs,
    id: str,
    text: Annotated[str, Query(min_length=1, max_length=1000)],
    stream: Literal["stdout", "stderr"] = "stdout",
    attempt: Attempt = None,
    offset: Count = 0,
) -> Response:
    """The first 500 lines from `offset` that have this text, ignoring case and colours."""
    return reply(await logs.search(id, attempt, stream, text, offset))
