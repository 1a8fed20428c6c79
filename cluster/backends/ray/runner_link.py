"""Commands to one node's runner, in order and until they arrive; its news and logs back."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.ray.agents import Door
from raykorn.cluster.node.runner.folder import PROTOCOL, Json, job_of
from raykorn.cluster.node.runner.logs import Log
from raykorn.protocol import backend as b

UPLOAD_CHUNK = 8 * 2**20
FORGET_AFTER = 0.05

Emit = Callable[[list[b.Event]], None]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    """What the scheduler keeps of users' files."""

    uploads: Path
    logs: Path
    log_size: int


class Chunk(msgspec.Struct):
    key: str
    stream: str
    at: int
    data: bytes


class News(msgspec.Struct):
    cursor: tuple[str, int]
    events: list[b.Started | b.Exited]
    logs: list[Chunk]
    idle: bool


class RunnerLink:
    def __init__(
        self,
        door: Door,
        epoch: int,
        files: Files,
        describe_grant: Callable[[b.Start], Awaitable[Json]],
        fail: Callable[[BaseException], None],
    ) -> None:
        self._door = door
        self._epoch = epoch
        self._files = files
        self._describe_grant = describe_grant
        self._commands: list[b.Command | Json] = []
        self._has_commands = asyncio.Event()
        self._may_have_news = asyncio.Event()
        self._shipping = asyncio.Lock()
        self.background = Background(fail)

    def open(self, emit: Emit, rests: bool) -> None:
        """A link that `rests` leaves an idle node alone, so that its agent leaves too."""
        self._may_have_news.set()
        self.background.spawn(self._send_commands())
        self.background.spawn(self._follow(emit, rests))

    def send(self, command: b.Command) -> None:
        if isinstance(command, b.Start) and (
            command.working_dir or command.call or command.confine_to
        ):
            self.background.spawn(self._prepare(command))  # a stop may overtake it, and then wins
        else:
            self._queue(command)

    def _queue(self, command: b.Command | Json) -> None:
        self._commands.append(command)
        if not isinstance(command, b.Forget):
            self._has_commands.set()
        elif len(self._commands) == 1:  # it rides with the next start, if one comes soon
            asyncio.get_running_loop().call_later(FORGET_AFTER, self._has_commands.set)

    async def _prepare(self, start: b.Start) -> None:
        order: Json = msgspec.to_builtins(start)
        try:
            async with self._shipping:
                for digest in filter(None, (start.working_dir, start.call)):
                    await self._ship(digest)
                if start.working_dir:
                    job = job_of(start.key)
                    await self._door.call("unpack", start.working_dir, job, timeout=600)
            if start.confine_to:
                order["grant"] = await self._describe_grant(start)
        except OSError as error:
            order["failure"] = {"code": 126, "error": f"cannot ship its files: {error}"}
        except LookupError as error:
            order["failure"] = {"lost": True, "error": str(error)}
        self._queue(order)

    async def _ship(self, digest: str) -> None:
        if not await self._door.call("has", digest):
            with (self._files.uploads / digest).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                for offset in range(0, size, UPLOAD_CHUNK):
                    chunk = await in_thread(partial(file.read, UPLOAD_CHUNK))
                    last = offset + UPLOAD_CHUNK >= size
                    await self._door.call("receive", digest, offset, chunk, last)

    async def _send_commands(self) -> None:
        while await self._has_commands.wait():
            self._has_commands.clear()
            commands, self._commands = self._commands, []
            if commands:
                await self._ask({"commands": commands, "log_size": self._files.log_size})
                self._may_have_news.set()

    async def _follow(self, emit: Emit, rests: bool) -> None:
        cursor, copied = ("", 0), list[tuple[str, str, int]]()
        while await self._may_have_news.wait():
            self._may_have_news.clear()
            reply = await self._ask({"cursor": cursor, "copied": copied})
            news = msgspec.json.decode(reply, type=News)
            cursor, copied = news.cursor, [self._store(chunk) for chunk in news.logs]
            if news.events:
                emit([*news.events])
            if not (rests and news.idle):
                self._may_have_news.set()

    def _store(self, chunk: Chunk) -> tuple[str, str, int]:
        try:
            copy = Log(self._files.logs, chunk.key, chunk.stream)
            copy.write(chunk.at, chunk.data, self._files.log_size)
        except OSError as error:  # readers see the gap; scheduling does not wait for room
            log.warning("dropped output of %s: %s", chunk.key, error)
        return chunk.key, chunk.stream, chunk.at + len(chunk.data)

    async def _ask(self, fields: dict[str, object]) -> bytes:
        request = msgspec.json.encode({"protocol": PROTOCOL, "epoch": self._epoch, **fields})
        while True:
            try:
                return await self._door.ask_runner(request)
            except OSError as error:
                log.warning("%s", error)
                await asyncio.sleep(1)
