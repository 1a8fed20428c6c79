"""The shim's link to one node's runner: commands go out, and events and output come back.

Theory of operation
-------------------
Two loops share the node's `AgentClient`. Each has one request in flight, and repeats it until it is
answered. That is safe, because the runner ignores a command that it has already carried out.

The send loop takes all the queued commands as one batch, so they arrive in order. A start that
needs uploads or a Ray grant is prepared in the background, and queued when it is ready. A stop may
overtake it. The runner then records the attempt as ended, and ignores the start.

The poll loop long-polls for reports. Each poll carries the cursor of the previous report, and the
offsets of the output that has been stored since, so a lost reply is simply sent again. A report's
output is stored before its events are emitted, so an attempt's log is complete when it is seen to
exit.

The link keeps nothing that must survive it. A new shim's link begins with an empty cursor, and so
gets the latest event of every attempt that the runner has not been told to forget.
"""

import asyncio
import base64
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.ray.agents import AgentClient
from raykorn.cluster.backends.ray.runner_codec import decode_event, encode_command, encode_start
from raykorn.cluster.node.runner.folder import PROTOCOL, job_of
from raykorn.cluster.node.runner.logs import Log
from raykorn.protocol import backend as b
from raykorn.protocol import runner as wire

UPLOAD_CHUNK_BYTES = 8 * 2**20
FORGET_DELAY = 0.05  # how long a `Forget` waits to share a request with a start or a stop

Emit = Callable[[list[b.Event]], None]
T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    """Where the scheduler keeps users' files."""

    uploads: Path  # working directories and pickled calls, by digest
    logs: Path  # its copy of tasks' output
    log_size: int  # the most bytes to keep of each stream


class RunnerLink:
    def __init__(
        self,
        agent: AgentClient,
        epoch: int,
        files: Files,
        describe_grant: Callable[[b.Start], Awaitable[wire.RayGrant]],
        fail: Callable[[BaseException], None],
    ) -> None:
        self._agent = agent
        self._epoch = epoch  # the shim's, by which the runner ignores a replaced shim
        self._files = files
        self._describe_grant = describe_grant  # raises LookupError if the placement group is gone
        self._queued: list[wire.Command] = []  # the next batch
        self._should_send = asyncio.Event()  # wakes the send loop
        self._should_poll = asyncio.Event()  # clear only while polling is paused
        self._uploading = asyncio.Lock()  # so that starts that share an upload send it once
        self._background = Background(fail)  # the two loops, and the starts being prepared

    def open(self, emit: Emit, *, pause_when_idle: bool) -> None:
        """With `pause_when_idle`, an idle node is not polled, so that its agent exits."""
        self._emit = emit
        self._should_poll.set()
        self._background.spawn(self._send_loop())
        self._background.spawn(self._poll_loop(emit, pause_when_idle))

    async def close(self) -> None:
        await self._background.cancel()

    # Commands

    def send(self, command: b.NodeCommand) -> None:
        # A runner of protocol 1 would start a successor at once, so the link answers for it.
        if isinstance(command, b.Recall):
            self._answer(b.Recalled(command.slot, command.node, command.keys))
        elif isinstance(command, b.Start) and command.slot:
            self._answer(b.Recalled(command.slot, command.node, [command.key]))
        elif isinstance(command, b.Start) and (
            command.working_dir or command.call or command.confine_to
        ):
            self._background.spawn(self._prepare_and_queue(command))
        else:
            self._queue(encode_command(command))

    def _answer(self, recalled: b.Recalled) -> None:
        asyncio.get_running_loop().call_soon(lambda: self._emit([recalled]))

    def _queue(self, command: wire.Command) -> None:
        self._queued.append(command)
        if command["type"] != "Forget":
            self._should_send.set()
        elif len(self._queued) == 1:
            asyncio.get_running_loop().call_later(FORGET_DELAY, self._should_send.set)

    async def _prepare_and_queue(self, start: b.Start) -> None:
        """A start that cannot be prepared is sent too, so that its exit is recorded as usual."""
        command = encode_start(start)
        try:
            async with self._uploading:
                for digest in filter(None, (start.working_dir, start.call)):
                    await self._upload(digest)
                if start.working_dir:
                    await self._agent.unpack_working_dir(start.working_dir, job_of(start.key))
            if start.confine_to:
                command["grant"] = await self._describe_grant(start)
        except OSError as error:
            command["failure"] = {"code": 126, "error": f"cannot ship its files: {error}"}
        except LookupError as error:
            command["failure"] = {"lost": True, "error": str(error)}
        self._queue(command)

    async def _upload(self, digest: str) -> None:
        if await self._agent.has_upload(digest):
            return
        with (self._files.uploads / digest).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            for offset in range(0, size, UPLOAD_CHUNK_BYTES):
                chunk = await in_thread(partial(file.read, UPLOAD_CHUNK_BYTES))
                last = offset + UPLOAD_CHUNK_BYTES >= size
                await self._agent.write_upload(digest, offset, chunk, last=last)

    async def _send_loop(self) -> None:
        while True:
            await self._should_send.wait()
            self._should_send.clear()
            batch, self._queued = self._queued, []
            if batch:
                request = wire.CommandRequest(
                    protocol=PROTOCOL,
                    epoch=self._epoch,
                    commands=batch,
                    log_size=self._files.log_size,
                )
                await _retry(partial(self._agent.send_commands, request))
                self._should_poll.set()

    # Events and output

    async def _poll_loop(self, emit: Emit, pause_when_idle: bool) -> None:
        cursor: wire.Cursor = ("", 0)
        copied: list[wire.LogPosition] = []
        while True:
            await self._should_poll.wait()
            self._should_poll.clear()
            request = wire.PollRequest(
                protocol=PROTOCOL, epoch=self._epoch, cursor=cursor, copied=copied
            )
            report = await _retry(partial(self._agent.poll, request))
            cursor = report["cursor"]
            copied = [self._store_output(chunk) for chunk in report["logs"]]
            if report["events"]:
                emit([decode_event(event) for event in report["events"]])
            if not (pause_when_idle and report["idle"]):
                self._should_poll.set()

    def _store_output(self, chunk: wire.LogChunk) -> wire.LogPosition:
        data = base64.b64decode(chunk["data"])
        try:
            copy = Log(self._files.logs, chunk["key"], chunk["stream"])
            copy.write(chunk["at"], data, self._files.log_size)
        except OSError as error:  # a full disk leaves a gap in the log, and scheduling goes on
            log.warning("dropped output of %s: %s", chunk["key"], error)
        return chunk["key"], chunk["stream"], chunk["at"] + len(data)


async def _retry(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request for as long as the agent cannot reach or start a runner."""
    while True:
        try:
            return await call()
        except OSError as error:
            log.warning("%s", error)
            await asyncio.sleep(1)
