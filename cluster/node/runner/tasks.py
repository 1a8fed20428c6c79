"""A node's processes: each started at most once, stopped with its grace, and reaped."""

import errno
import json
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

from . import memory
from .folder import ATTEMPTS, FORGOTTEN, WORK, Json, expire, job_of, recorded
from .output import Output
from .procfs import OWNER, birth, children, environment, kill_recorded, signal_group
from .spawn import Spawner

# A machine that is going down signals a task first, and its runner a moment later.
SIGNAL_DOUBT = 0.5
SETTLING = 0.004


@dataclass
class Task:
    key: str
    pid: int
    started: float
    grace: float
    deadline: float
    memory_limit: int | None
    excess_memory: int = 0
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
    def __init__(
        self, folder: Path, node: str, owner: str, spawner: Spawner, output: Output
    ) -> None:
        self._folder = folder
        self._node = node
        self._mark = f"{owner}/task/{node}/"
        self._spawner = spawner
        self._output = output
        self.running: dict[str, Task] = {}
        self.version = 0
        self.news: dict[str, tuple[int, Json]] = {}  # the latest of each attempt, oldest first
        for name in (ATTEMPTS, FORGOTTEN):
            (folder / name).mkdir(exist_ok=True)
        self._bury_predecessor()

    def news_since(self, version: int) -> list[tuple[int, Json]]:
        return list(takewhile(lambda news: news[0] > version, reversed(self.news.values())))[::-1]

    def are_brand_new(self) -> bool:
        """Whether a task runs that was started only moments ago."""
        newest = next(reversed(self.running.values()), None)
        return newest is not None and 0 <= time.time() - newest.started < SETTLING

    def start(self, order: Json, before_fork: Callable[[], None]) -> None:
        key = order["key"]
        if key in self.news:
            return
        if os.access(f"{self._folder}/{FORGOTTEN}/{key}", os.F_OK):
            self._end(key, lost=True)
            return
        if "failure" in order:  # what it needs could not be brought here
            self._end(key, **order["failure"])
            return
        pipes: dict[int, int] = {}
        try:
            self._note(key, {"grace": order["grace"]}, os.O_EXCL)
            streams = ["stdout", "stderr", *["result"] * bool(order["call"])]
            self._output.open(key, streams, order["log_size"], pipes)
        except OSError as error:
            self._end(key, lost=True, error=f"node {self._node} cannot record it: {error.strerror}")
        else:
            before_fork()
            self._fork(order, pipes)
        for pipe in pipes.values():
            os.close(pipe)

    def _fork(self, order: Json, pipes: dict[int, int]) -> None:
        key, now = order["key"], time.time()
        try:
            pid = self._spawner.spawn(order, {OWNER: self._mark + key}, pipes)
        except OSError as error:
            self._end(key, code=127 if error.errno == errno.ENOENT else 126, error=error.strerror)
            return
        deadline = time.monotonic() + (order["time_limit"] or math.inf)
        self.running[key] = Task(key, pid, now, order["grace"], deadline, order["memory_limit"])
        with suppress(OSError):
            self._note(key, {"pid": pid, "birth": birth(pid), "started": now})
        self._announce(key, {"type": "Started", "at": now})

    def stop(self, key: str) -> None:
        self.reap()  # one that has just ended by itself keeps its own result
        if (task := self.running.get(key)) is None:
            if key not in self.news:
                self._end(key, lost=True)
        else:
            task.terminate()

    def forget(self, key: str) -> None:
        if key not in self.running and key in self.news:
            del self.news[key]
            self._output.forget(key)
            with suppress(OSError):
                os.replace(f"{self._folder}/{ATTEMPTS}/{key}", f"{self._folder}/{FORGOTTEN}/{key}")
                os.utime(f"{self._folder}/{WORK}/{job_of(key)}")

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

    def enforce_memory(self) -> None:
        limited = [task for task in self.running.values() if task.memory_limit and not task.end]
        orphans = self._orphans() if limited else {}
        for task in limited:
            roots = [task.pid, *(pid for pid, key in orphans.items() if key == task.key)]
            if used := memory.excess(roots, task.memory_limit or 0):
                task.excess_memory, task.kill_at = used, 0.0
                signal_group(task.pid, signal.SIGKILL)

    def tidy(self) -> None:
        expire(self._folder, set(map(job_of, self.news)))

    def _first_process_ended(self, task: Task, status: int, now: float) -> None:
        stopped = task.kill_at is not None
        killer = -status if status < 0 else None
        task.end = {
            "code": 128 + killer if killer else status,
            "signal": killer,
            "stopped": stopped,
        }
        task.end |= {
            "at": time.time(),
            "timed_out": task.timed_out,
            "excess_memory": task.excess_memory,
        }
        if not stopped:
            signal_group(task.pid, signal.SIGKILL)
            task.report_at = now + SIGNAL_DOUBT * (killer in (signal.SIGKILL, signal.SIGTERM))

    def _orphans(self) -> dict[int, str]:
        """The processes that came to us when their parents died, each with its attempt's key."""
        leaders = {task.pid: task.key for task in self.running.values()}
        found = {}
        for pid in set(children(os.getpid())) - leaders.keys():
            with suppress(OSError):
                marked = environment(pid).get(OWNER, "").removeprefix(self._mark)
                found[pid] = leaders.get(os.getsid(pid)) or marked
        return found

    def _kill_strays(self) -> None:
        for pid, key in self._orphans().items():
            if key not in self.running if key else not self.running:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    def _bury_predecessor(self) -> None:
        """We cannot reap what another runner started, so its tasks are ended, and run again."""
        attempts = list(recorded(self._folder))
        for _, notes in attempts:
            kill_recorded(notes)
        if any("end" not in notes for _, notes in attempts):
            self._kill_marked()
        for key, notes in attempts:
            self._output.adopt(key)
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
        self._output.close(key)
        event = {"type": "Exited", "at": time.time(), **fields}
        with suppress(OSError):
            self._note(key, {"end": event})
        self._announce(key, event)

    def _announce(self, key: str, event: Json) -> None:
        self.version += 1
        self.news.pop(key, None)
        self.news[key] = (self.version, event | {"key": key, "node": self._node})

    def _note(self, key: str, notes: Json, flags: int = 0) -> None:
        path = f"{self._folder}/{ATTEMPTS}/{key}"  # a Path costs as much as the write
        file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | flags, 0o600)
        try:
            os.write(file, json.dumps(notes).encode() + b"\n")
        finally:
            os.close(file)
