"""The runner's loop: its agent's requests, its children's output and signals, its raylet's life."""

import json
import os
import selectors
import signal
import socket
import time
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from .folder import PROTOCOL, SOCKET, Json
from .output import Output
from .procfs import birth, environment, kill_peer
from .spawn import Spawner
from .tasks import SETTLING, Tasks

LONGEST_POLL = 10.0
TICK = 0.2
LONGEST_GATHERING = 0.05
TIDY_EVERY = 600.0


class Server:
    def __init__(self, folder: Path, node: str, owner: str, raylet: int) -> None:
        self._folder = folder
        self._raylet = (raylet, birth(raylet))
        self._selector = selectors.DefaultSelector()
        self._output = Output(folder, self._selector)
        spawner = Spawner(folder, node, environment(raylet))
        self._tasks = Tasks(folder, node, owner, spawner, self._output)
        self._id = f"{os.getpid()}/{time.time()}"
        self._epoch = 0
        self._closing = False
        self._polls: dict[socket.socket, tuple[int, float]] = {}  # the version seen, and a deadline
        self._logs_at = 0.0  # output alone makes a reply at most once a tick
        self._gathering = False
        self._answered_at = 0.0

    def serve(self) -> None:
        listener = socket.socket(socket.AF_UNIX)
        os.chdir(self._folder)  # the whole path may be too long for a socket
        Path(SOCKET).unlink(missing_ok=True)
        listener.bind(SOCKET)
        listener.listen(128)
        signals, wakeup = socket.socketpair()
        wakeup.setblocking(False)
        signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_closing", True))
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        self._selector.register(
            listener, selectors.EVENT_READ, lambda: self._answer(listener.accept()[0])
        )
        self._selector.register(signals, selectors.EVENT_READ, lambda: signals.recv(4096))
        check_at = tidy_at = 0.0
        while self._tasks.running or not self._closing:
            pause = min(check_at - time.monotonic(), SETTLING if self._gathering else TICK)
            events = self._selector.select(max(pause, 0))
            for ready, _ in events:
                ready.data()
            if ticked := (now := time.monotonic()) >= check_at:
                check_at = now + TICK
                self._check_raylet()
                self._tasks.enforce_memory()
            if self._closing:
                self._stop_all()
            if ticked or any(ready.fileobj is signals for ready, _ in events):
                self._tasks.reap()
            self._answer_polls(now)
            if now >= tidy_at:
                tidy_at = now + TIDY_EVERY
                self._tasks.tidy()
        (self._folder / SOCKET).unlink(missing_ok=True)

    def _check_raylet(self) -> None:
        pid, born = self._raylet
        if born is None or birth(pid) != born:
            self._closing = True
            self._tasks.abandon()

    def _stop_all(self) -> None:
        for task in list(self._tasks.running.values()):
            if task.end and task.report_at:
                task.end["stopped"] = True
            elif task.kill_at is None:
                self._tasks.stop(task.key)

    def _answer(self, connection: socket.socket) -> None:
        try:
            connection.settimeout(5)
            with connection.makefile("rb") as stream:
                request = json.loads(stream.readline())
        except (OSError, ValueError):
            connection.close()
            return
        # Every version understands these two, so that any release can see and end any runner.
        self._closing |= request.get("close", False)
        if request.get("protocol") != PROTOCOL:
            _reply(connection, {"protocol": PROTOCOL, "running": list(self._tasks.running)})
            return
        self._epoch = max(self._epoch, request["epoch"])
        if "cursor" in request:
            id, version = request["cursor"]
            self._output.acknowledge(request["copied"])
            deadline = time.monotonic() + LONGEST_POLL
            self._polls[connection] = (version if id == self._id else 0, deadline)
            return
        if request["epoch"] == self._epoch:  # a shim that has been replaced is not obeyed
            for order in request["commands"]:
                if order["type"] == "Forget":
                    self._tasks.forget(order["key"])
                elif order["type"] == "Stop" or self._closing:
                    self._tasks.stop(order["key"])
                else:
                    order["log_size"] = request["log_size"]
                    self._tasks.start(order, lambda: self._spring_trap(connection))
        _reply(connection, {})

    def _answer_polls(self, now: float) -> None:
        # Tasks that end at once then go round as one batch, and not each with calls of its own.
        self._gathering = bool(self._polls) and self._tasks.are_brand_new()
        if self._gathering and now < self._answered_at + LONGEST_GATHERING:
            return
        wrote = bool(self._output.uncopied) and self._logs_at <= now
        for connection, (seen, deadline) in list(self._polls.items()):
            if (news := self._tasks.news_since(seen)) or wrote or deadline <= now:
                del self._polls[connection]
                self._answered_at = now
                _reply(connection, self._report(news, seen))
                self._logs_at = now + TICK * bool(self._output.uncopied)

    def _report(self, news: list[tuple[int, Json]], seen: int) -> Json:
        """An end is told only with the last of its output, so an ended task's log is whole."""
        chunks, behind = self._output.take()
        ended = behind - self._tasks.running.keys()
        told = list(takewhile(lambda item: item[1]["key"] not in ended, news))
        return {
            "cursor": [self._id, told[-1][0] if told else seen],
            "events": [event for _, event in told],
            "logs": chunks,
            "idle": not self._tasks.news,
        }

    def _spring_trap(self, connection: socket.socket) -> None:
        """For chaos tests: a file named `trap` says whom to kill between a claim and its fork."""
        with suppress(FileNotFoundError):
            victim = (trap := self._folder / "trap").read_text().strip()
            trap.unlink()
            kill_peer(connection) if victim == "agent" else os.kill(os.getpid(), signal.SIGKILL)


def _reply(connection: socket.socket, reply: Json) -> None:
    with connection, suppress(OSError):  # its agent may have died; the next one asks again
        connection.sendall(json.dumps(reply).encode() + b"\n")
