"""Reading bodies and writing replies."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import TypeVar

import msgspec
from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from raykorn.protocol.errors import BadInput
from raykorn.protocol.schema import Model, dotted, problems

MAX_REPLY = 64 * 2**20  # of one that is made in memory; `spool.py` makes longer lists

M = TypeVar("M", bound=Model)
T = TypeVar("T")


async def read(request: Request, model: type[M], needs_body: bool = True) -> M:
    """Reads JSON whatever the Content-Type is, because `curl -d` sends the wrong one."""
    try:
        return model.model_validate_json(await request.body() or (b"" if needs_body else b"{}"))
    except ValidationError as error:
        lines = (f"{dotted(at) or 'body'}: {cause}" for at, cause in problems(error, model)[:20])
        raise BadInput("\n".join(lines)) from None


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """For a request with no body to read: cancel the work if its client goes away."""

    async def disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        watching.cancel()


def reply(body: object, status: int = 200) -> Response:
    encoded = msgspec.json.encode(body)
    if len(encoded) > MAX_REPLY:
        raise too_large(MAX_REPLY)
    return Response(encoded, status, media_type="application/json")


def too_large(limit: int) -> BadInput:
    return BadInput(f"the reply would be larger than {limit // 2**20:,} MiB; ask for less")


def page(request: Request, items: object, total: int | None, **next_query: int) -> Response:
    return with_paging(request, reply(items), total, **next_query)


def offset_page(request: Request, items: Sequence[object], offset: int, total: int) -> Response:
    more = items and offset + len(items) < total
    return page(request, items, total, **({"offset": offset + len(items)} if more else {}))


def with_paging(
    request: Request, response: Response, total: int | None, **next_query: int
) -> Response:
    if total is not None:
        response.headers["Total-Count"] = str(total)
    if next_query:
        following = request.url.include_query_params(**next_query)
        response.headers["Link"] = f'<?{following.query}>; rel="next"'
    return response


def failure(path: str, status: int, text: str) -> Response:
    text = text.encode(errors="replace").decode()
    if path.startswith("/api/"):  # Ray's client prints the body as it is
        return Response(text, status, {"X-Content-Type-Options": "nosniff"}, "text/plain")
    if path.startswith(("/ws/", "/debug/")):
        return reply({"status_code": status, "message": text, "description": text}, status)
    return reply({"error": text}, status)
