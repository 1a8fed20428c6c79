"""A node's processes: each started at most once, stopped with its grace, and reaped."""

import errno
import json
import math
import os
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raykorn.cluster.backends.ray.runner.folder import STREAMS, Json, log_path, recorded
from raykorn.cluster.backends.ray.runner.procfs import (
    OWNER,
    birth,
    environment,
    kill_recorded,
    signal_group,
)

# A machine that is going down signals a task first, and its runner a moment later.
SIGNAL_DOUBT = 0.5


@dataclass
class Task:
    key: str
    pid: int
    started: float
    grace: float
    deadline: float
    timed_out: bool = False
    kill_at: float | None = None  # set once we have signalled it
    end: Json = field(default_factory=dict)  # set once its first process is reaped
    report_at: float = 0.0

    def terminate(self) -> bool:
        """Returns whether this is what ends it."""
        if self.kill_at is not None or self.end:
            return False
        self.kill_at = time.monotonic() + self.grace
        signal_group(self.pid, signal.SIGTERM)
        signal_group(self.pid, signal.SIGCONT)
        return True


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
        deadline = time.monotonic() + (order["time_limit"] or math.inf)
        self.running[key] = Task(key, pid, now, order["grace"], deadline)
        with suppress(OSError):
            self._note(key, {"pid": pid, "birth": birth(pid), "started": now})
        self._announce(key, {"type": "Started", "at": now})

    def stop(self, key: str) -> None:
        self.reap()  # one that has just ended by itself keeps its own result
        if (task := self.running.get(key)) is None:
            if key not in self._news:
                self._end(key, lost=True)
        else:
            task.terminate()

    def forget(self, key: str) -> None:
        if key not in self.running and key in self._news:
            del self._news[key]
            (self._folder / "attempts" / key).unlink(missing_ok=True)

    def abandon(self) -> None:
        """The node is dead, and its tasks are about to be started elsewhere."""
        for task in self.running.values():
            if not task.end or task.kill_at:
                signal_group(task.pid, signal.SIGKILL)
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
            if task.deadline <= now and task.terminate():
                task.timed_out = True
            if task.kill_at is not None and task.kill_at <= now:
                signal_group(task.pid, signal.SIGKILL)
            # Under a stop, a shell's children keep the rest of the grace after the shell has gone.
            in_grace = task.kill_at is not None and task.kill_at > now
            if task.end and task.report_at <= now and not (in_grace and signal_group(task.pid, 0)):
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
        task.end |= {"at": time.time(), "timed_out": task.timed_out}
        if not stopped:
            signal_group(task.pid, signal.SIGKILL)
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
        program = None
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
            number, cause = error.errno, error.strerror
            if number == errno.ENOEXEC:
                cause = "a script needs a first line such as #!/bin/sh"
            elif number == errno.ENOENT and what.startswith("cannot enter"):
                number = errno.ENOTDIR  # 127 is for a command that does not exist
            elif number == errno.ENOENT and program and os.path.exists(program):
                cause = "the interpreter in its first line is missing, or that line ends in CRLF"
            raise OSError(number, f"{what}: {cause}") from None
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
