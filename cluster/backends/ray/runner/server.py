"""The runner's loop: requests from its agent, its children's signals, its raylet's life."""

import json
import os
import selectors
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

from raykorn.cluster.backends.ray.runner.folder import SOCKET, Json
from raykorn.cluster.backends.ray.runner.procfs import birth, kill_peer
from raykorn.cluster.backends.ray.runner.tasks import Tasks

LONGEST_POLL = 10.0
TICK = 0.25


class Server:
    def __init__(self, folder: Path, tasks: Tasks, raylet: int, keep_logs: float) -> None:
        self._folder = folder
        self._tasks = tasks
        self._raylet = (raylet, birth(raylet))
        self._keep_logs = keep_logs
        self._id = f"{os.getpid()}/{time.time()}"
        self._epoch = 0
        self._closing = False
        self._polls: dict[socket.socket, tuple[int, float]] = {}  # the version seen, and a deadline
        self._selector = selectors.DefaultSelector()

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
        check_at = expire_at = 0.0
        while self._tasks.running or not self._closing:
            for ready, _ in self._selector.select(TICK):
                ready.data()
            if (now := time.monotonic()) >= check_at:
                check_at = now + TICK
                if birth(self._raylet[0]) is None or birth(self._raylet[0]) != self._raylet[1]:
                    self._closing = True
                    self._tasks.abandon()
            if self._closing:
                self._stop_all()
            self._tasks.reap()
            self._answer_polls(now)
            if now >= expire_at:
                expire_at = now + 3600
                self._tasks.expire_logs(self._keep_logs)
        (self._folder / SOCKET).unlink(missing_ok=True)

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
        self._epoch = max(self._epoch, request.get("epoch", 0))
        if "cursor" in request:
            id, version = request["cursor"]
            self._polls[connection] = (
                version if id == self._id else 0,
                time.monotonic() + LONGEST_POLL,
            )
            return
        if request.get("epoch") == self._epoch:  # a shim that has been replaced is not obeyed
            for order in request["commands"]:
                if order["type"] == "Forget":
                    self._tasks.forget(order["key"])
                elif order["type"] == "Stop" or self._closing:
                    self._tasks.stop(order["key"])
                else:
                    self._tasks.start(order, lambda: self._spring_trap(connection))
        _reply(connection, {"running": [] if "commands" in request else list(self._tasks.running)})

    def _answer_polls(self, now: float) -> None:
        for connection, (seen, deadline) in list(self._polls.items()):
            if (events := self._tasks.news_since(seen)) or deadline <= now:
                del self._polls[connection]
                _reply(connection, {"cursor": [self._id, self._tasks.version], "events": events})

    def _spring_trap(self, connection: socket.socket) -> None:
        """For chaos tests: a file named `trap` says whom to kill between a claim and its fork."""
        with suppress(FileNotFoundError):
            victim = (trap := self._folder / "trap").read_text().strip()
            trap.unlink()
            kill_peer(connection) if victim == "agent" else os.kill(os.getpid(), signal.SIGKILL)


def _reply(connection: socket.socket, reply: Json) -> None:
    with connection, suppress(OSError):  # its agent may have died; the next one asks again
        connection.sendall(json.dumps(reply).encode())
