"""Replies that are too long to hold in memory, for routes whose clients cannot page.

Such a reply is written to a temporary file a slice at a time, and then sent. Unlike a stream, it
can still fail with a proper status, and its headers can depend on all of it.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

import msgspec
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from raykorn.cluster.api.replies import too_large, while_connected
from raykorn.protocol.errors import Unavailable

MAX_SPOOLED = 2**30
IN_MEMORY = 4 * 2**20  # a shorter reply never touches the disk
CHUNK = 2**20


class _FileResponse(StreamingResponse):
    """Closes its file, however the sending ends."""

    def __init__(self, file: IO[bytes]) -> None:
        headers = {"Content-Length": str(file.tell())}
        super().__init__(self._chunks(), headers=headers, media_type="application/json")
        self._file = file

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._file:
            await super().__call__(scope, receive, send)

    def _chunks(self) -> Iterator[bytes]:
        self._file.seek(0)
        while chunk := self._file.read(CHUNK):
            yield chunk


async def spooled_reply(request: Request, folder: Path, body: object) -> Response:
    """The JSON of the body, in which an async iterator of lists stands for all their items."""
    with ExitStack() as on_error:
        file = on_error.enter_context(SpooledTemporaryFile(IN_MEMORY, dir=str(folder)))
        try:
            await while_connected(request, _write(file, body))
        except OSError as error:
            raise Unavailable(f"cannot write a long reply to {folder}: {error.strerror}") from None
        on_error.pop_all()
    return _FileResponse(file)


async def _write(file: IO[bytes], body: object) -> None:
    async for piece in _pieces(body):
        if file.tell() + len(piece) > MAX_SPOOLED:
            raise too_large(MAX_SPOOLED)
        file.write(piece)


async def _pieces(value: object) -> AsyncIterator[bytes]:
    separator = b""
    if isinstance(value, AsyncIterator):
        yield b"["
        async for items in value:
            if items:
                yield separator + msgspec.json.encode(items)[1:-1]
                separator = b","
        yield b"]"
    elif isinstance(value, dict | list) and _has_iterator(value):
        is_dict = isinstance(value, dict)
        yield b"{" if is_dict else b"["
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield separator + (msgspec.json.encode(key) + b":" if is_dict else b"")
            async for piece in _pieces(member):
                yield piece
            separator = b","
        yield b"}" if is_dict else b"]"
    else:
        yield msgspec.json.encode(value)


def _has_iterator(value: object) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_iterator, value.values() if isinstance(value, dict) else value))
    return isinstance(value, AsyncIterator)
