"""The runner's event loop. On one thread, it serves requests, reads output and reaps children."""

from __future__ import annotations

import json
import math
import os
import selectors
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from . import drivers
from .cgroups import remove_cgroups
from .environment import Environments
from .fence import Fence
from .folder import FAILPOINT, PROTOCOL, SOCKET, Runner, add_runner
from .gpu_monitor import GpuMonitor
from .isolation import Isolator
from .output import LogSettings, Output
from .procfs import identity, kill_peer
from .raylet import Raylet
from .session_requests import SessionRequests
from .sessions import Sessions
from .spawn import Spawner
from .tasks import QUICK_EXIT_WINDOW, Tasks

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

POLL_TIMEOUT = 10.0  # a poll is answered after this long, even with nothing to report
TICK = 0.2  # between checks of the raylet, time limits and memory limits
# A report makes work for every actor, so it is held back where more events are likely to join it.
MAX_BATCH_DELAY = 0.03  # while tasks keep starting that may exit at once
MAX_SUCCESSOR_DELAY = 0.07  # while the slots that it tells of all have successors to run
OUTPUT_INTERVAL = 0.2  # between replies with the output of tasks that still run
LOG_WRITER_TIMEOUT = 1.0  # if the log writer has not asked again by then, the link is told
CLEANUP_INTERVAL = 600.0


class PendingPoll(NamedTuple):
    seen: int  # the sequence number of the last event that its sender has
    deadline: float  # monotonic time at which to answer it anyway


class Server:
    def __init__(self, folder: Path, node: str, owner: str, raylet_pid: int) -> None:
        self._folder = folder
        self._failpoint = str(folder / FAILPOINT)
        self._raylet_pid = raylet_pid
        self._raylet_identity = identity(raylet_pid)
        self._selector = selectors.DefaultSelector()  # each key's data is its callback
        self._output = Output(folder, self._selector)
        raylet = Raylet.of(raylet_pid)
        spawner = Spawner(folder, node, Environments(folder, node, raylet))
        sessions = Sessions(self._selector, spawner)
        gpus = GpuMonitor(self._selector, f"{owner}/nvml/{node}")
        self._fence = Fence(self._selector, folder, raylet, owner, node)
        self._isolator = Isolator(folder, node, owner, raylet)
        parts = (spawner, self._output, sessions, gpus, self._fence, self._isolator)
        self._tasks = Tasks(folder, node, owner, *parts, self._trigger_failpoint)
        add_runner(folder, Runner(raylet.node_id, os.getpid(), identity(os.getpid())))
        self._session_requests = SessionRequests(self._tasks, _reply)
        drivers.watch(raylet.log_folder, self._selector, self._tasks)
        self._id = f"{os.getpid()}/{time.time()}"  # tells our cursors from an earlier runner's
        self._epoch = 0  # the highest that any shim has sent
        self._commander: socket.socket | None = None  # the connection whose commands are running
        self._polls: dict[socket.socket, PendingPoll] = {}
        self._output_polls: dict[socket.socket, float] = {}  # the deadline of each
        # These are monotonic times.
        self._last_report_at = 0.0
        self._next_output_at = 0.0  # when running tasks' output may next be sent
        self._log_writer_due_at = 0.0  # when the log writer should have asked again

    def serve(self) -> None:
        self._listen()
        self._watch_signals()
        tasks = self._tasks
        wake_at = next_tick = next_cleanup = 0.0
        while tasks.running or not tasks.closing:
            timeout = 0 if tasks.can_start_successor() else max(wake_at - time.monotonic(), 0)
            for key, _ in self._selector.select(timeout):
                key.data()
            if tasks.can_start_successor():  # one at a time, so that requests and output go on
                tasks.start_successor()
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + TICK
                self._tick()
            if now >= next_cleanup:
                next_cleanup = now + CLEANUP_INTERVAL
                tasks.remove_expired_files()
            self._session_requests.answer(now)
            wake_at = min(next_tick, self._answer_output_polls(now), self._answer_polls(now))
        tasks.stop_all()  # an attempt may still be queued
        tasks.kill_orphans_of_ended_tasks()
        self._fence.close()
        remove_cgroups(self._folder)
        (self._folder / SOCKET).unlink(missing_ok=True)

    def _tick(self) -> None:
        if self._raylet_identity is None or identity(self._raylet_pid) != self._raylet_identity:
            self._tasks.closing = True
            self._tasks.kill_all()
        self._tasks.enforce_fence()
        if self._polls:  # while the scheduler is down, no client can renew a lease
            for name in self._tasks.sessions.expire(TICK):
                self._tasks.end_session(name)
        self._tasks.enforce_limits()
        self._tasks.measure()
        self._tasks.kill_orphans_of_ended_tasks()

    def _listen(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        os.chdir(self._folder)  # the whole path may be too long for a socket
        Path(SOCKET).unlink(missing_ok=True)
        listener.bind(SOCKET)
        listener.listen(128)
        self._selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))

    def _watch_signals(self) -> None:
        signals, wakeup = socket.socketpair()  # becomes readable on each signal

        def note_sigterm(*_: object) -> None:
            self._tasks.closing = True  # at once, so that nothing more starts

        def handle() -> None:
            signals.recv(4096)
            if self._tasks.closing:
                self._tasks.stop_all()
            else:
                self._tasks.reap()

        wakeup.setblocking(False)
        signal.set_wakeup_fd(wakeup.detach(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, note_sigterm)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Ray's workers block some
        self._selector.register(signals, selectors.EVENT_READ, handle)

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
            self._tasks.closing = True
            self._tasks.stop_all()
        if "protocol" not in request or request["protocol"] != PROTOCOL:
            status: wire.Status = {"protocol": PROTOCOL, "running": list(self._tasks.running)}
            if wanted := cast("wire.StatusRequest", request).get("isolation"):
                status["shortfalls"] = self._isolator.shortfalls(wanted)
            _reply(connection, status)
        elif "session" in request:
            self._session_requests.add(request, connection, time.monotonic())
        elif "stored" in request:
            self._add_output_poll(request, connection)
        else:
            self._epoch = max(self._epoch, request["epoch"])
            if "cursor" in request:
                self._add_poll(request, connection)
            elif request["epoch"] == self._epoch:
                self._commander = connection
                _reply(connection, self._run_commands(request))
                self._commander = None
            else:  # its shim has been replaced
                _reply(connection, {"recalled": []})

    def _run_commands(self, request: wire.CommandRequest) -> wire.CommandReply:
        logs = LogSettings(request["log_size"], request.get("log_folder", ""))
        recalled: list[wire.Recalled] = []
        forgotten: list[str] = []
        for command in request["commands"]:
            if command["type"] == "Start":
                self._tasks.start(command, logs)
            elif command["type"] == "Stop":
                self._tasks.stop(command["key"])
            elif command["type"] == "SetTimeLimit":
                self._tasks.set_time_limit(command["key"], command["time_limit"])
            elif command["type"] == "Forget":
                forgotten.append(command["key"])
            else:
                slot, node = command["slot"], command["node"]
                with suppress(OSError):  # the disk is full, and the shim will ask again
                    keys = self._tasks.recall(slot, command["keys"])
                    recalled.append({"type": "Recalled", "slot": slot, "node": node, "keys": keys})
        self._tasks.forget(forgotten)  # together, so that they share one line of the records
        return {"recalled": recalled}

    def _trigger_failpoint(self) -> None:
        """For `raykorn chaos`: kill the agent or ourselves between a start record and its fork."""
        if not os.access(self._failpoint, os.F_OK):
            return
        with suppress(FileNotFoundError):
            victim = Path(self._failpoint).read_text().strip()
            if victim != "agent":
                os.unlink(self._failpoint)
                os.kill(os.getpid(), signal.SIGKILL)
            elif agent := self._commander or next(reversed(self._polls), None):
                os.unlink(self._failpoint)
                kill_peer(agent)

    # Polls for events

    def _add_poll(self, request: wire.PollRequest, connection: socket.socket) -> None:
        if request["epoch"] == self._epoch:
            self._fence.expect(request.get("fence_after", 0))
            self._output.set_destination(request.get("log_store", ""))
        runner_id, sequence = request["cursor"]
        self._polls[connection] = PendingPoll(
            seen=sequence if runner_id == self._id else 0,
            deadline=time.monotonic() + POLL_TIMEOUT,
        )

    def _answer_polls(self, now: float) -> float:
        """Returns the time at which to try again."""
        events, wake_at = self._tasks.events, math.inf
        has_output = self._needs_log_writer(now)
        for connection, poll in list(self._polls.items()):
            due_at = now if has_output else self._report_due_at(poll, now)
            if due_at > now:
                wake_at = min(wake_at, due_at)
                continue
            del self._polls[connection]
            self._tasks.kill_orphans_of_ended_tasks()
            self._last_report_at = now
            if has_output:
                self._log_writer_due_at = now + LOG_WRITER_TIMEOUT
            report: wire.Report = {
                "cursor": (self._id, events.sequence),
                "events": events.since(poll.seen),
                "idle": self._tasks.is_idle(),
                "has_output": has_output,
            }
            _reply(connection, report)
        return wake_at

    def _report_due_at(self, poll: PendingPoll, now: float) -> float:
        if not self._tasks.events.has_any_since(poll.seen):
            return poll.deadline
        if self._tasks.events.latest_urgent <= poll.seen:
            return self._last_report_at + MAX_SUCCESSOR_DELAY
        if self._tasks.has_just_started_one():
            return min(self._last_report_at + MAX_BATCH_DELAY, now + QUICK_EXIT_WINDOW)
        return now

    # Polls for output

    def _add_output_poll(self, request: wire.OutputRequest, connection: socket.socket) -> None:
        if self._output.destination not in ("", request.get("log_store", "")):
            _reply(connection, {"logs": []})
            return
        self._output.acknowledge(request["stored"])
        self._tasks.events.release_held()
        self._output_polls[connection] = time.monotonic() + POLL_TIMEOUT

    def _answer_output_polls(self, now: float) -> float:
        """Returns the time at which to try again."""
        output = self._output
        if not self._output_polls:
            return math.inf
        with_open = bool(output.uncopied_open) and self._next_output_at <= now
        for connection, deadline in list(self._output_polls.items()):
            if with_open or output.uncopied_closed or deadline <= now:
                del self._output_polls[connection]
                chunks = output.next_chunks(closed_only=not with_open)
                self._log_writer_due_at = now + LOG_WRITER_TIMEOUT if chunks else now
                if with_open:
                    self._next_output_at = now + OUTPUT_INTERVAL
                _reply(connection, {"logs": chunks})
        return self._next_output_at if output.uncopied_open else math.inf

    def _needs_log_writer(self, now: float) -> bool:
        has_output = bool(self._output.uncopied_open or self._output.uncopied_closed)
        return has_output and not self._output_polls and self._log_writer_due_at <= now


def _reply(connection: socket.socket, reply: wire.Reply) -> None:
    with connection, suppress(OSError):  # if the agent has died, the request will be sent again
        connection.sendall(json.dumps(reply).encode() + b"\n")
