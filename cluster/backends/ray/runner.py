"""Starts and reaps the tasks of one node.

It is a daemon that needs only the standard library. It outlives its agent and the scheduler, and
dies with the raylet, taking its tasks along. Its folder holds

    attempts/KEY     a claim, then a pid, then the end; made before the fork, so a start is unique
    logs/JOB/        what each attempt wrote
    runner.sock      one JSON request and one reply for each connection
"""

import ctypes
import errno
import fcntl
import json
import os
import selectors
import shutil
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

OWNER = "RAYKORN_OWNER"
SOCKET = "runner.sock"
STREAMS = {"stdout": 1, "stderr": 2}
LONGEST_POLL = 10.0
TICK = 0.25
# A machine that is going down signals a task first, and its runner a moment later.
SIGNAL_DOUBT = 0.5

Json = dict[str, Any]


def log_path(folder: Path, key: str, stream: str) -> Path:
    job, _, attempt = key.partition(".")
    return folder / "logs" / job / f"{attempt}.{stream}"


def birth(pid: int) -> str | None:
    """What tells a live process from a later one with the same pid."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if fields and fields[0] != b"Z":
            return (
                f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}/{int(fields[19])}"
            )
    return None


def environment(pid: int) -> dict[str, str]:
    with suppress(OSError):
        pairs = (
            os.fsdecode(entry).partition("=")
            for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        )
        return {name: value for name, _, value in pairs if name}
    return {}


def recorded(folder: Path) -> Iterator[tuple[str, Json]]:
    """Each attempt on disk, with all that was noted of it."""
    for path in sorted((folder / "attempts").glob("*")):
        notes: Json = {}
        with suppress(OSError, ValueError):  # the last line may be torn
            for line in path.read_bytes().splitlines():
                notes |= json.loads(line)
        yield path.name, notes


def kill_recorded(notes: Json) -> None:
    if "pid" in notes and notes["birth"] and birth(notes["pid"]) == notes["birth"]:
        _signal_group(notes["pid"], signal.SIGKILL)


def _signal_group(group: int, number: int) -> bool:
    """Returns whether it still has a member."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True


@dataclass
class Task:
    key: str
    pid: int
    started: float
    grace: float
    kill_at: float | None = None  # set once we have signalled it
    end: Json = field(default_factory=dict)  # set once its first process is reaped
    report_at: float = 0.0


class Tasks:
    def __init__(self, folder: Path, node: str, owner: str, inherited: dict[str, str]) -> None:
        self._folder = folder
        self._node = node
        self._mark = f"{owner}/task/{node}/"
        self._inherited = inherited
        self.running: dict[str, Task] = {}
        self.version = 0
        self._news: dict[str, tuple[int, Json]] = {}  # the latest of each attempt, oldest first
        (folder / "attempts").mkdir(exist_ok=True)
        self._bury_predecessor()

    def news_since(self, version: int) -> list[Json]:
        fresh = []
        for seen, event in reversed(self._news.values()):
            if seen <= version:
                break
            fresh.append(event)
        return fresh[::-1]

    def start(self, order: Json, before_fork: Callable[[], None]) -> None:
        key = order["key"]
        if key in self._news:
            return
        try:
            log_path(self._folder, key, "stdout").parent.mkdir(parents=True, exist_ok=True)
            self._note(key, {"grace": order["grace"]}, os.O_EXCL)
            # A log outlasts the claim, so even an attempt that was forgotten cannot start again.
            for stream in STREAMS:
                log_path(self._folder, key, stream).touch(exist_ok=False)
        except OSError as error:
            self._end(key, lost=True, error=f"node {self._node} cannot record it: {error.strerror}")
            return
        before_fork()
        now = time.time()
        try:
            pid = self._spawn(order)
        except OSError as error:
            self._end(key, code=127 if error.errno == errno.ENOENT else 126, error=error.strerror)
            return
        self.running[key] = Task(key, pid, now, order["grace"])
        with suppress(OSError):
            self._note(key, {"pid": pid, "birth": birth(pid), "started": now})
        self._announce(key, {"type": "Started", "at": now})

    def stop(self, key: str) -> None:
        self.reap()  # one that has just ended by itself keeps its own result
        if (task := self.running.get(key)) is None:
            if key not in self._news:
                self._end(key, lost=True)
        elif task.kill_at is None and not task.end:
            task.kill_at = time.monotonic() + task.grace
            _signal_group(task.pid, signal.SIGTERM)
            _signal_group(task.pid, signal.SIGCONT)

    def forget(self, key: str) -> None:
        if key not in self.running and key in self._news:
            del self._news[key]
            (self._folder / "attempts" / key).unlink(missing_ok=True)

    def abandon(self) -> None:
        """The node is dead, and its tasks are about to be started elsewhere."""
        for task in self.running.values():
            if not task.end or task.kill_at:
                _signal_group(task.pid, signal.SIGKILL)
            self._end(task.key, started=task.started, lost=True)
        self.running.clear()
        self._kill_marked()

    def reap(self) -> None:
        now, reaped = time.monotonic(), False
        by_pid: dict[int, Task] = {}
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                reaped = True
                by_pid = by_pid or {
                    task.pid: task for task in self.running.values() if not task.end
                }
                if task := by_pid.get(ended[0]):
                    self._first_process_ended(task, os.waitstatus_to_exitcode(ended[1]), now)
        for task in list(self.running.values()):
            if task.kill_at is not None and task.kill_at <= now:
                _signal_group(task.pid, signal.SIGKILL)
            # Under a stop, a shell's children keep the rest of the grace after the shell has gone.
            in_grace = task.kill_at is not None and task.kill_at > now
            if task.end and task.report_at <= now and not (in_grace and _signal_group(task.pid, 0)):
                del self.running[task.key]
                self._end(task.key, started=task.started, **task.end)
                reaped = True
        if reaped:
            self._kill_strays()

    def expire_logs(self, seconds: float) -> None:
        busy = {key.partition(".")[0] for key in self._news}
        for job in (self._folder / "logs").glob("*"):
            with suppress(OSError):
                newest = max(path.stat().st_mtime for path in [job, *job.iterdir()])
                if job.name not in busy and newest < time.time() - seconds:
                    shutil.rmtree(job)

    def _first_process_ended(self, task: Task, status: int, now: float) -> None:
        stopped = task.kill_at is not None
        killer = -status if status < 0 else None
        task.end = {
            "code": 128 + killer if killer else status,
            "signal": killer,
            "stopped": stopped,
        }
        task.end["at"] = time.time()
        if not stopped:
            _signal_group(task.pid, signal.SIGKILL)
            task.report_at = now + SIGNAL_DOUBT * (killer in (signal.SIGKILL, signal.SIGTERM))

    def _spawn(self, order: Json) -> int:
        env = self._inherited | order["env"]
        visible = self._inherited.get("CUDA_VISIBLE_DEVICES", "").split(",")
        named = [
            visible[d] if visible[0] and d < len(visible) else str(d) for d in order["devices"]
        ]
        env["CUDA_VISIBLE_DEVICES"] = ",".join(named)
        env[OWNER] = self._mark + order["key"]
        usual = (
            order["fallback_cwd"] if os.access(order["fallback_cwd"], os.X_OK) else env.get("HOME")
        )
        cwd = env["PWD"] = order["cwd"] or (usual if usual and os.path.isdir(usual) else "/")
        name, what = order["command"][0], f"cannot enter {cwd!r} on node {self._node}"
        files = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        for stream, descriptor in STREAMS.items():
            path = str(log_path(self._folder, order["key"], stream))
            files.append((os.POSIX_SPAWN_OPEN, descriptor, path, os.O_WRONLY | os.O_APPEND, 0))
        try:
            os.chdir(cwd)
            what = f"cannot run {name!r} on node {self._node}"
            if not (program := name if "/" in name else shutil.which(name, path=env.get("PATH"))):
                raise OSError(errno.ENOENT, "command not found")
            return os.posix_spawn(
                program,
                order["command"],
                env,
                file_actions=files,
                setsid=True,
                setsigmask=(),  # Ray's workers block and ignore signals that a task must get
                setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
            )
        except OSError as error:
            raise OSError(error.errno, f"{what}: {error.strerror}") from None
        except ValueError as error:
            raise OSError(errno.EINVAL, f"{what}: {error}") from None
        finally:
            os.chdir("/")

    def _kill_strays(self) -> None:
        """A process that left its task's group comes to us when its parent dies."""
        with suppress(OSError):
            children = Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()
            leaders = {task.pid for task in self.running.values()}
            for pid in set(map(int, children)) - leaders:
                key = environment(pid).get(OWNER, "").removeprefix(self._mark)
                nobodys = key not in self.running if key else not self.running
                if nobodys and os.getsid(pid) not in leaders:
                    os.kill(pid, signal.SIGKILL)

    def _bury_predecessor(self) -> None:
        """We cannot reap what another runner started, so its tasks are ended, and run again."""
        attempts = list(recorded(self._folder))
        for _, notes in attempts:
            kill_recorded(notes)
        if any("end" not in notes for _, notes in attempts):
            self._kill_marked()
        for key, notes in attempts:
            if "end" in notes:
                self._announce(key, notes["end"])
            else:
                self._end(key, started=notes.get("started"), lost=True)

    def _kill_marked(self) -> None:
        for _ in range(100):  # they may fork meanwhile
            pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
            ours = [pid for pid in pids if environment(pid).get(OWNER, "").startswith(self._mark)]
            if not ours:
                return
            for pid in ours:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)

    def _end(self, key: str, **fields: Any) -> None:
        event = {"type": "Exited", "at": time.time(), **fields}
        with suppress(OSError):
            self._note(key, {"end": event})
        self._announce(key, event)

    def _announce(self, key: str, event: Json) -> None:
        self.version += 1
        self._news.pop(key, None)
        self._news[key] = (self.version, event | {"key": key, "node": self._node})

    def _note(self, key: str, notes: Json, flags: int = 0) -> None:
        file = os.open(
            self._folder / "attempts" / key, os.O_WRONLY | os.O_CREAT | os.O_APPEND | flags, 0o600
        )
        try:
            os.write(file, json.dumps(notes).encode() + b"\n")
        finally:
            os.close(file)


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
            peer = struct.unpack(
                "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            )
            with suppress(ProcessLookupError):
                os.kill(peer[0] if victim == "agent" else os.getpid(), signal.SIGKILL)


def _reply(connection: socket.socket, reply: Json) -> None:
    with connection, suppress(OSError):  # its agent may have died; the next one asks again
        connection.sendall(json.dumps(reply).encode())


def main(folder: Path, node: str, owner: str, raylet: int, keep_logs: float) -> None:
    if os.fork():  # Ray kills an actor's direct children, but not their orphans
        return
    os.setsid()
    lock = os.open(folder / "runner.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    # Tasks get the node's environment, not that of a Ray worker, and none of our credentials.
    private = ("RAY_", "RAYKORN_TOKEN", "SPT_NOENV")
    inherited = {name: v for name, v in environment(raylet).items() if not name.startswith(private)}
    Server(folder, Tasks(folder, node, owner, inherited), raylet, keep_logs).serve()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), float(sys.argv[5]))
