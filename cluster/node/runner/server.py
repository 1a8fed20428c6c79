"""The runner's event loop. On one thread, it serves requests, reads output and reaps children."""

from __future__ import annotations

import json
import os
import selectors
import signal
import socket
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .folder import FAILPOINT, PROTOCOL, SOCKET
from .output import Output
from .procfs import environment, identity, kill_peer
from .spawn import Spawner
from .tasks import QUICK_EXIT_WINDOW, Tasks

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

POLL_TIMEOUT = 10.0  # a poll is answered after this long, even with nothing to report
TICK = 0.2  # between checks of the raylet, time limits and memory limits
MAX_BATCH_DELAY = 0.05  # the longest that a report is held back for tasks that may exit at once
CLEANUP_INTERVAL = 600.0


class PendingPoll(NamedTuple):
    seen: int  # the sequence number of the last event that its sender has
    deadline: float  # monotonic time at which to answer it anyway


class Server:
    def __init__(self, folder: Path, node: str, owner: str, raylet_pid: int) -> None:
        self._folder = folder
        self._raylet_pid = raylet_pid
        self._raylet_identity = identity(raylet_pid)
        self._selector = selectors.DefaultSelector()  # each key's data is its callback
        self._output = Output(folder, self._selector)
        spawner = Spawner(folder, node, environment(raylet_pid))
        self._tasks = Tasks(folder, node, owner, spawner, self._output)
        self._id = f"{os.getpid()}/{time.time()}"  # tells our cursors from an earlier runner's
        self._epoch = 0  # the highest that any shim has sent
        self._closing = False  # we are stopping every task, and will then exit
        self._polls: dict[socket.socket, PendingPoll] = {}
        self._batching = False  # a task has just started, and a poll is waiting
        self._last_report_at = 0.0  # monotonic time
        self._next_output_report_at = 0.0  # output alone causes a report at most once a tick

    def serve(self) -> None:
        self._listen()
        signals = self._watch_signals()
        next_tick = next_cleanup = 0.0
        while self._tasks.running or not self._closing:
            longest_wait = QUICK_EXIT_WINDOW if self._batching else TICK
            ready = self._selector.select(max(min(next_tick - time.monotonic(), longest_wait), 0))
            for key, _ in ready:
                key.data()
            now = time.monotonic()
            ticked = now >= next_tick
            if ticked:
                next_tick = now + TICK
                self._check_raylet()
                self._tasks.enforce_memory_limits()
            if self._closing:
                self._tasks.stop_all()
            if ticked or any(key.fileobj is signals for key, _ in ready):
                self._tasks.reap()
            self._answer_polls(now)
            if now >= next_cleanup:
                next_cleanup = now + CLEANUP_INTERVAL
                self._tasks.remove_expired_files()
        (self._folder / SOCKET).unlink(missing_ok=True)

    def _listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        os.chdir(self._folder)  # the whole path may be too long for a socket
        Path(SOCKET).unlink(missing_ok=True)
        listener.bind(SOCKET)
        listener.listen(128)
        self._selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))

    def _watch_signals(self) -> socket.socket:
        """Returns a socket that becomes readable on SIGCHLD or SIGTERM."""
        signals, wakeup = socket.socketpair()
        wakeup.setblocking(False)
        signal.set_wakeup_fd(wakeup.detach(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._close())
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block some
        self._selector.register(signals, selectors.EVENT_READ, lambda: signals.recv(4096))
        return signals

    def _close(self) -> None:
        self._closing = True

    def _check_raylet(self) -> None:
        if self._raylet_identity is None or identity(self._raylet_pid) != self._raylet_identity:
            self._close()
            self._tasks.kill_all()

    # Requests

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        try:
            connection.settimeout(5)
            with connection.makefile("rb") as stream:
                request: wire.Request = json.loads(stream.readline())
        except (OSError, ValueError):
            connection.close()
        else:
            self._handle(request, connection)

    def _handle(self, request: wire.Request, connection: socket.socket) -> None:
        if request.get("close"):  # whatever its protocol, so that any release can end any runner
            self._close()
        if "protocol" not in request or request["protocol"] != PROTOCOL:
            status: wire.Status = {"protocol": PROTOCOL, "running": list(self._tasks.running)}
            _reply(connection, status)
            return
        self._epoch = max(self._epoch, request["epoch"])
        if "cursor" in request:
            self._add_poll(request, connection)
        else:
            self._run_commands(request, connection)

    def _run_commands(self, request: wire.CommandRequest, connection: socket.socket) -> None:
        if request["epoch"] == self._epoch:  # ignore a shim that has been replaced
            for command in request["commands"]:
                if command["type"] == "Forget":
                    self._tasks.forget(command["key"])
                elif command["type"] == "Stop" or self._closing:  # a closing runner starts nothing
                    self._tasks.stop(command["key"])
                else:
                    self._tasks.start(
                        command,
                        request["log_size"],
                        before_fork=lambda: self._trigger_failpoint(connection),
                    )
        acknowledgement: wire.Acknowledgement = {}
        _reply(connection, acknowledgement)

    def _trigger_failpoint(self, connection: socket.socket) -> None:
        """For `raykorn chaos`: kill the agent or ourselves between a start record and its fork."""
        failpoint = self._folder / FAILPOINT
        with suppress(FileNotFoundError):
            victim = failpoint.read_text().strip()
            failpoint.unlink()
            if victim == "agent":
                kill_peer(connection)
            else:
                os.kill(os.getpid(), signal.SIGKILL)

    # Polls

    def _add_poll(self, request: wire.PollRequest, connection: socket.socket) -> None:
        runner_id, sequence = request["cursor"]
        self._output.acknowledge(request["copied"])
        self._polls[connection] = PendingPoll(
            seen=sequence if runner_id == self._id else 0,
            deadline=time.monotonic() + POLL_TIMEOUT,
        )

    def _answer_polls(self, now: float) -> None:
        # Wait a moment after a start, so that tasks that exit at once share one report.
        self._batching = bool(self._polls) and self._tasks.has_just_started_one()
        if self._batching and now < self._last_report_at + MAX_BATCH_DELAY:
            return
        output_is_due = bool(self._output.uncopied) and self._next_output_report_at <= now
        for connection, poll in list(self._polls.items()):
            events = self._tasks.events_since(poll.seen)
            if events or output_is_due or poll.deadline <= now:
                del self._polls[connection]
                self._last_report_at = now
                _reply(connection, self._report(events, poll.seen))
                self._next_output_report_at = now + TICK if self._output.uncopied else now

    def _report(self, events: list[tuple[int, wire.Event]], seen: int) -> wire.Report:
        """An exit waits for the last of its output, so that an ended task's log is complete.

        The events after it wait too, because the cursor is a single number.
        """
        chunks, incomplete = self._output.next_chunks()
        held_back = incomplete - self._tasks.running.keys()
        reported = list(takewhile(lambda entry: entry[1]["key"] not in held_back, events))
        return {
            "cursor": (self._id, reported[-1][0] if reported else seen),
            "events": [event for _, event in reported],
            "logs": chunks,
            "idle": not self._tasks.events,
        }


def _reply(connection: socket.socket, reply: wire.Reply) -> None:
    with connection, suppress(OSError):  # if the agent has died, the request will be sent again
        connection.sendall(json.dumps(reply).encode() + b"\n")
