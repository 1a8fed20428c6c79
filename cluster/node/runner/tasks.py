"""A node's attempts: each is started at most once, stopped with its grace, and reaped.

Theory of operation
-------------------
An attempt is in one of four states, which the runner's two tables and its folder show:

    state       in `running`   in `events`   file
    unknown     no             no            none
    running     yes            Started       attempts/KEY
    ended       no             Exited        attempts/KEY
    forgotten   no             no            forgotten/KEY

Commands may be repeated or late, so only an unknown attempt can start. Its start record is written
before the fork. A runner that is killed in between leaves a record with no exit, and the next
runner reports that attempt as lost. A stop of an unknown attempt ends it, which blocks a start that
the stop has overtaken.

An attempt's first process leads a new session and process group, and its exit status is the
attempt's. If it exits by itself, the rest of the group is killed at once. If we stop it, the whole
group gets SIGTERM, and the attempt ends when the group is empty or the grace is over. Processes
that left the group become our children when their parents die, because the runner is a subreaper.
They are killed once their attempt has ended.

Each change gets the next sequence number, and only an attempt's latest event is kept. The scheduler
polls for the events after the last number that it saw. An exit is kept, in memory and on disk,
until `forget` says that the journal has it.
"""

from __future__ import annotations

import errno
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from . import memory
from .folder import ATTEMPTS, FORGOTTEN, WORK, append_record, job_of, read_records, remove_expired
from .output import Output
from .procfs import OWNER, children, environment, identity, kill_recorded, signal_group
from .spawn import Spawner

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

# A machine that shuts down signals a task first, and its runner a moment later. So an exit by
# someone else's SIGTERM or SIGKILL is held back this long, in case it is not the task's failure.
SHUTDOWN_WINDOW = 0.5
# A trivial command has usually exited this long after its start.
QUICK_EXIT_WINDOW = 0.004


@dataclass
class RunningTask:
    key: str  # its attempt's
    pid: int  # of its first process, and so also the id of its process group and session
    started: float  # wall-clock time
    grace: float  # seconds from SIGTERM to SIGKILL
    deadline: float  # monotonic time at which its time limit is over
    memory_limit: int | None  # bytes
    excess_memory: int = 0  # the bytes that it used when we killed it for that limit
    timed_out: bool = False  # we stopped it because of its deadline
    kill_at: float | None = None  # monotonic time for SIGKILL; set once we have signalled it
    outcome: wire.Outcome | None = None  # set once its first process has been reaped
    exited_at: float = 0.0  # wall-clock time at which that process was reaped
    report_at: float = 0.0  # if it exited unasked: monotonic time from which to report that

    def terminate(self) -> bool:
        """Send SIGTERM and begin the grace. Returns False if it was already ending."""
        if self.kill_at is not None or self.outcome:
            return False
        self.kill_at = time.monotonic() + self.grace
        signal_group(self.pid, signal.SIGTERM)
        signal_group(self.pid, signal.SIGCONT)  # a suspended process cannot handle SIGTERM
        return True

    def note_exit(self, status: int, now: float) -> None:
        """Its first process has been reaped. A negative status is the signal that killed it."""
        stopped = self.kill_at is not None
        killed_by = -status if status < 0 else None
        self.exited_at = time.time()
        self.outcome = {
            "started": self.started,
            "code": 128 + killed_by if killed_by else status,
            "signal": killed_by,
            "stopped": stopped,
            "timed_out": self.timed_out,
            "excess_memory": self.excess_memory,
        }
        if not stopped:
            signal_group(self.pid, signal.SIGKILL)
            may_be_shutdown = killed_by in (signal.SIGKILL, signal.SIGTERM)
            self.report_at = now + SHUTDOWN_WINDOW if may_be_shutdown else now

    def is_using_its_grace(self, now: float) -> bool:
        """After a stop, a shell's children keep the rest of the grace once the shell has gone."""
        return self.kill_at is not None and self.kill_at > now and signal_group(self.pid, 0)


class Tasks:
    def __init__(
        self, folder: Path, node: str, owner: str, spawner: Spawner, output: Output
    ) -> None:
        self._folder = folder
        self._node = node
        self._owner_prefix = f"{owner}/task/{node}/"  # a task's RAYKORN_OWNER is this and its key
        self._spawner = spawner
        self._output = output
        self._sequence = 0  # the number of the latest event
        # By key, in the order of their starts.
        self.running: dict[str, RunningTask] = {}
        # The latest event of each attempt that is not forgotten, with its number, oldest first.
        self.events: dict[str, tuple[int, wire.Event]] = {}
        for name in (ATTEMPTS, FORGOTTEN):
            (folder / name).mkdir(exist_ok=True)
        self._recover()

    def events_since(self, sequence: int) -> list[tuple[int, wire.Event]]:
        """The events with a higher number, oldest first."""
        newest_first = reversed(self.events.values())
        return list(takewhile(lambda entry: entry[0] > sequence, newest_first))[::-1]

    def has_just_started_one(self) -> bool:
        newest = next(reversed(self.running.values()), None)
        return newest is not None and 0 <= time.time() - newest.started < QUICK_EXIT_WINDOW

    # Commands

    def start(self, start: wire.Start, log_size: int, before_fork: Callable[[], None]) -> None:
        key = start["key"]
        if key in self.events:
            return
        if os.access(f"{self._folder}/{FORGOTTEN}/{key}", os.F_OK):
            self._finish(key, {"lost": True})
            return
        if "failure" in start:
            self._finish(key, start["failure"])
            return
        streams = ["stdout", "stderr", "result"] if start["call"] else ["stdout", "stderr"]
        pipes: dict[int, int] = {}
        try:
            append_record(self._folder, key, {"grace": start["grace"]}, exclusive=True)
            self._output.open(key, streams, log_size, pipes)
        except OSError as error:
            cause = f"node {self._node} cannot record it: {error.strerror}"
            self._finish(key, {"lost": True, "error": cause})
        else:
            before_fork()
            self._fork(start, pipes)
        for pipe in pipes.values():
            os.close(pipe)

    def _fork(self, start: wire.Start, pipes: dict[int, int]) -> None:
        key, now = start["key"], time.time()
        try:
            pid = self._spawner.spawn(start, {OWNER: self._owner_prefix + key}, pipes)
        except OSError as error:
            code = 127 if error.errno == errno.ENOENT else 126  # as a shell would give
            self._finish(key, {"code": code, "error": error.strerror or ""})
            return
        self.running[key] = RunningTask(
            key,
            pid,
            started=now,
            grace=start["grace"],
            deadline=time.monotonic() + (start["time_limit"] or math.inf),
            memory_limit=start["memory_limit"],
        )
        with suppress(OSError):
            append_record(self._folder, key, {"pid": pid, "birth": identity(pid), "started": now})
        self._publish({"type": "Started", "at": now, "key": key, "node": self._node})

    def stop(self, key: str) -> None:
        self.reap()  # a task that has just exited by itself keeps its own result
        if task := self.running.get(key):
            task.terminate()
        elif key not in self.events:
            self._finish(key, {"lost": True})

    def forget(self, key: str) -> None:
        if key not in self.running and key in self.events:
            del self.events[key]
            self._output.forget(key)
            with suppress(OSError):
                os.replace(f"{self._folder}/{ATTEMPTS}/{key}", f"{self._folder}/{FORGOTTEN}/{key}")
                os.utime(f"{self._folder}/{WORK}/{job_of(key)}")  # its expiry counts from here

    # The runner's own end

    def stop_all(self) -> None:
        for task in list(self.running.values()):
            if task.outcome and task.report_at:  # the same shutdown has signalled it first
                task.outcome["stopped"] = True
            elif task.kill_at is None:
                self.stop(task.key)

    def kill_all(self) -> None:
        """Give no grace: the node is dead, and its tasks are about to be started elsewhere."""
        for task in self.running.values():
            if not task.outcome or task.kill_at:  # otherwise its group has had SIGKILL already
                signal_group(task.pid, signal.SIGKILL)
            self._finish(task.key, {"started": task.started, "lost": True})
        self.running.clear()
        self._kill_all_task_processes()

    # Periodic work

    def reap(self) -> None:
        """Collect exited children, enforce time limits and graces, and finish what is over."""
        now = time.monotonic()
        something_ended = self._wait_for_children(now)
        for task in list(self.running.values()):
            if task.deadline <= now and task.terminate():
                task.timed_out = True
            if task.kill_at is not None and task.kill_at <= now:
                signal_group(task.pid, signal.SIGKILL)
            if task.outcome and task.report_at <= now and not task.is_using_its_grace(now):
                del self.running[task.key]
                self._finish(task.key, task.outcome, task.exited_at)
                something_ended = True
        if something_ended:
            self._kill_orphans_of_ended_tasks()

    def enforce_memory_limits(self) -> None:
        limited = [task for task in self.running.values() if task.memory_limit and not task.outcome]
        orphans = self._orphans() if limited else {}
        for task in limited:
            roots = [task.pid, *(pid for pid, key in orphans.items() if key == task.key)]
            if used := memory.usage_if_over_limit(roots, task.memory_limit or 0):
                task.excess_memory = used
                task.kill_at = 0.0  # no grace
                signal_group(task.pid, signal.SIGKILL)

    def remove_expired_files(self) -> None:
        remove_expired(self._folder, active_jobs=set(map(job_of, self.events)))

    def _wait_for_children(self, now: float) -> bool:
        """Reap every child that has exited, without blocking. Returns whether there was one."""
        statuses = {}
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                statuses[pid] = status
        if statuses:
            for task in self.running.values():
                if task.pid in statuses and not task.outcome:
                    task.note_exit(os.waitstatus_to_exitcode(statuses[task.pid]), now)
        return bool(statuses)

    # Leftover processes

    def _orphans(self) -> dict[int, str]:
        """The processes that became our children when their parents died.

        Each has its attempt's key, found by its session or else by its environment. The key is
        empty for one that has changed both.
        """
        key_by_session = {task.pid: task.key for task in self.running.values()}
        orphans = {}
        for pid in set(children(os.getpid())) - key_by_session.keys():
            with suppress(OSError):
                key_in_env = environment(pid).get(OWNER, "").removeprefix(self._owner_prefix)
                orphans[pid] = key_by_session.get(os.getsid(pid)) or key_in_env
        return orphans

    def _kill_orphans_of_ended_tasks(self) -> None:
        for pid, key in self._orphans().items():
            # One with no key could be any task's, so it lives for as long as any task runs.
            may_be_in_use = key in self.running if key else bool(self.running)
            if not may_be_in_use:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    def _recover(self) -> None:
        """Take over the folder of an earlier runner.

        We cannot reap the processes that it started, so we kill them and report them as lost.
        """
        attempts = list(read_records(self._folder))
        for _, record in attempts:
            kill_recorded(record)
        if any("end" not in record for _, record in attempts):
            self._kill_all_task_processes()
        for key, record in attempts:
            self._output.adopt(key)
            if "end" in record:
                self._publish({**record["end"], "key": key, "node": self._node})
            else:
                self._finish(key, {"started": record.get("started"), "lost": True})

    def _kill_all_task_processes(self) -> None:
        """Kill every process whose environment says that it is a task of this node."""
        for _ in range(100):  # they may fork meanwhile
            pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
            ours = [p for p in pids if environment(p).get(OWNER, "").startswith(self._owner_prefix)]
            if not ours:
                return
            for pid in ours:
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            time.sleep(0.01)

    # Events

    def _finish(self, key: str, outcome: wire.Outcome, at: float | None = None) -> None:
        """Record an attempt's exit, and publish it."""
        self._output.close(key)
        record: wire.ExitRecord = {"type": "Exited", "at": at or time.time(), **outcome}
        with suppress(OSError):
            append_record(self._folder, key, {"end": record})
        self._publish({**record, "key": key, "node": self._node})

    def _publish(self, event: wire.Event) -> None:
        self._sequence += 1
        self.events.pop(event["key"], None)  # so that it moves to the end
        self.events[event["key"]] = (self._sequence, event)
