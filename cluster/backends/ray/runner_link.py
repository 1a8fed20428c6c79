"""The shim's link to one node's runner: commands go out, and events come back.

Theory of operation
-------------------
The send loop and the poll loop share the node's `AgentClient`. Each has one request in flight, and
repeats it until it is answered. That is safe, because the runner ignores a command that it has
already carried out.

The send loop takes the queued commands in batches, so they arrive in order. A start that
needs uploads or a Ray grant is prepared in the background, and queued when it is ready. A stop or
a recall may overtake it. The runner then ignores the start.

The poll loop long-polls for reports. Each poll carries the cursor of the previous report, so a
lost reply is simply sent again.

Tasks' output does not pass through here. A runner that shares our disk writes the logs itself. Any
other says when it has output, and the link then has the `LogWriter` fetch it. Either way, the
runner reports an exit only when the attempt's log is complete.

Every request goes out in today's protocol first. An adopted runner of protocol 1 refuses that, and
only then gets what it can understand. So it never sees a successor, which it would start at once.

The link keeps nothing that must survive it. A new shim's link begins with an empty cursor, and so
gets the latest events of every attempt that the runner has not been told to forget.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.ray import log_writer, protocol_1
from raykorn.cluster.backends.ray.agents import AgentClient
from raykorn.cluster.backends.ray.runner_codec import decode_event, encode_command, encode_start
from raykorn.cluster.backends.ray.staging import Restore, Stager
from raykorn.cluster.node.runner.folder import PROTOCOL
from raykorn.protocol import backend as b
from raykorn.protocol import runner as wire

FORGET_DELAY = 0.05  # how long a `Forget` waits to share a request with another command
MAX_BATCH = 500  # a runner that took too long over one request would be killed as hung
RETRY_DELAY = 1.0  # after the agent has failed to reach or start a runner

Emit = Callable[[list[b.Event]], None]
T = TypeVar("T")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Files:
    """Where the scheduler keeps users' files."""

    uploads: Path  # working directories and pickled calls, by digest
    logs: Path  # its copy of tasks' output
    log_size: int  # the most bytes to keep of each stream
    log_store: str = ""  # tells that copy from another state folder's
    restore: Restore | None = None  # if the uploads are only a cache of the journal's


@dataclass(frozen=True)
class NodeSettings:
    """What the configuration asks of every node."""

    refuses_unconfined: bool = False  # `ray.unconfined` is `refuse`
    fence_after: float = 0.0  # 0 on a cluster whose nodes cannot be cut off
    withheld: tuple[str, ...] = ()  # the variables that tasks do not inherit
    isolation: wire.IsolationSettings | None = None  # None if it is all off


DEFAULT_SETTINGS = NodeSettings()


class RunnerLink:
    def __init__(
        self,
        agent: AgentClient,
        epoch: int,
        files: Files,
        describe_grant: Callable[[b.Start], Awaitable[wire.RayGrant]],
        fail: Callable[[BaseException], None],
        settings: NodeSettings = DEFAULT_SETTINGS,
    ) -> None:
        self._agent = agent
        self._epoch = epoch  # the shim's, by which the runner ignores a replaced shim
        self._files = files
        self._describe_grant = describe_grant  # raises LookupError if the placement group is gone
        self._settings = settings
        self._queued: list[wire.Command] = []  # the next batch
        self._should_send = asyncio.Event()  # wakes the send loop
        self._should_poll = asyncio.Event()  # clear only while polling is paused
        self._should_copy = asyncio.Event()  # the runner has output that nobody fetches
        for_users = bool(settings.isolation and settings.isolation["run_as_submitter"])
        self._stager = Stager(agent, files.uploads, files.restore, for_users, ready=self._queue)
        self._background = Background(fail)  # the loops, and the starts that wait for a Ray grant

    def open(self, emit: Emit, *, pause_when_idle: bool) -> None:
        """With `pause_when_idle`, an idle node is not polled, so that its agent exits."""
        self._should_poll.set()
        self._background.spawn(self._stager.run())
        self._background.spawn(self._send_loop(emit))
        self._background.spawn(self._poll_loop(emit, pause_when_idle))
        self._background.spawn(self._copy_loop())

    async def close(self) -> None:
        await self._background.cancel()

    async def answers(self) -> bool:
        """Waits until the runner has answered a new request, or else until the link is closed."""

        async def ask() -> None:
            await _retry(self._agent.runner_status)

        await asyncio.wait([asking := self._background.spawn(ask())])
        return not asking.cancelled()

    # Commands

    def send(self, command: b.NodeCommand) -> None:
        if not isinstance(command, b.Start):
            self._queue(encode_command(command))
        elif command.confine_to:
            self._background.spawn(self._add_grant(command))
        else:
            self._stager.add(self._encode_start(command))

    def _encode_start(self, start: b.Start) -> wire.Start:
        encoded, settings = encode_start(start), self._settings
        if settings.refuses_unconfined and not start.confine_to:
            encoded["refuses_unconfined"] = True
        if settings.withheld:
            encoded["withheld"] = list(settings.withheld)
        if settings.isolation:
            encoded["isolation"] = settings.isolation
        return encoded

    async def _add_grant(self, start: b.Start) -> None:
        """A start that cannot be prepared is sent too, so that its exit is recorded as usual."""
        command = self._encode_start(start)
        try:
            command["grant"] = await self._describe_grant(start)
        except LookupError as error:
            command["failure"] = {"lost": True, "error": str(error)}
        self._stager.add(command)

    def _queue(self, command: wire.Command) -> None:
        self._queued.append(command)
        if command["type"] != "Forget":
            self._should_send.set()
        elif len(self._queued) == 1:
            asyncio.get_running_loop().call_later(FORGET_DELAY, self._should_send.set)

    async def _send_loop(self, emit: Emit) -> None:
        while True:
            await self._should_send.wait()
            batch, self._queued = self._queued[:MAX_BATCH], self._queued[MAX_BATCH:]
            if not self._queued:
                self._should_send.clear()
            if batch:
                if recalled := await _retry(partial(self._send, batch)):
                    emit([decode_event(answer) for answer in recalled])
                self._should_poll.set()

    async def _send(self, batch: list[wire.Command]) -> list[wire.Recalled]:
        request = self._command_request(PROTOCOL, batch)
        if self._agent.is_local:
            request["log_folder"] = str(self._files.logs)
        while "protocol" in (reply := await self._agent.send_commands(request)):
            self._check_is_protocol_1(reply)
            if not reply["running"]:  # only this loop starts tasks, so none is ended by this
                await self._agent.close_runner()
                continue
            understood, recalled = await in_thread(
                partial(protocol_1.downgrade, batch, self._files.uploads)
            )
            reply = await self._agent.send_commands(self._command_request(1, understood))
            if "protocol" not in reply:  # otherwise the runner has been replaced meanwhile
                return recalled
        return reply["recalled"]

    def _command_request(self, protocol: int, batch: list[wire.Command]) -> wire.CommandRequest:
        return wire.CommandRequest(
            protocol=protocol, epoch=self._epoch, commands=batch, log_size=self._files.log_size
        )

    def _check_is_protocol_1(self, status: wire.Status) -> None:
        if status["protocol"] != 1:
            raise OSError(f"node {self._agent.node} has a runner of version {status['protocol']}")

    # Events and output

    async def _poll_loop(self, emit: Emit, pause_when_idle: bool) -> None:
        cursor: wire.Cursor = ("", 0)
        copied: list[wire.LogPosition] = []
        while True:
            await self._should_poll.wait()
            self._should_poll.clear()
            report = await _retry(partial(self._poll, cursor, copied))
            cursor, copied = report["cursor"], []
            if chunks := report.get("logs"):  # only in protocol 1
                folder, cap = self._files.logs, self._files.log_size
                copied = await in_thread(partial(log_writer.store, chunks, folder, cap))
            if report.get("has_output"):
                self._should_copy.set()
            if report["events"]:
                emit([decode_event(event) for event in report["events"]])
            if not (pause_when_idle and report["idle"]):
                self._should_poll.set()

    async def _poll(self, cursor: wire.Cursor, copied: list[wire.LogPosition]) -> wire.Report:
        request = wire.PollRequest(protocol=PROTOCOL, epoch=self._epoch, cursor=cursor)
        with_settings = request.copy()
        with_settings["fence_after"] = self._settings.fence_after
        with_settings["log_store"] = self._files.log_store
        while "protocol" in (reply := await self._agent.poll(with_settings)):
            self._check_is_protocol_1(reply)
            reply = await self._agent.poll({**request, "protocol": 1, "copied": copied})
            if "protocol" not in reply:
                break
        return reply

    async def _copy_loop(self) -> None:
        files = self._files
        while True:
            await self._should_copy.wait()
            self._should_copy.clear()
            try:
                await log_writer.copy_output(
                    self._agent, files.logs, files.log_size, files.log_store
                )
            except OSError as error:  # the runner will say again that it has output
                log.warning("%s", error)


async def _retry(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request for as long as the agent cannot reach or start a runner."""
    while True:
        try:
            return await call()
        except OSError as error:
            log.warning("%s", error)
            await asyncio.sleep(RETRY_DELAY)
