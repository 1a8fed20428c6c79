"""A node's attempts: each is started at most once, stopped with its grace, and reaped.

Theory of operation
-------------------
An attempt is in one of five states:

    state       in `Slots`   in `running`   in `Records`
    unknown     no           no             no
    queued      yes          no             no
    running     no           yes            `attempts`
    ended       no           no             `attempts`, with its end
    forgotten   no           no             `forgotten`

Commands may be repeated or late, so only an unknown attempt can be queued. It starts when no other
attempt of its slot runs, which for most is at once. Its start record is written before the fork.
A runner that is killed in between leaves a record with no exit, and the next runner reports that
attempt as lost. A stop of an unknown or queued attempt ends it, which blocks a start that the stop
has overtaken.

A recall makes a slot's queued successors unknown again. The slot is recorded as closed before the
answer leaves, and a closed slot takes no successor. So an attempt that the answer lists has not
started through that slot, and never will.

An attempt's first process leads a new session and process group, and its exit status is the
attempt's. If it exits by itself, the rest of the group is killed at once. If we stop it, the whole
group gets SIGTERM, and the attempt ends when the group is empty or the grace is over. Processes
that left the group become our children when their parents die, because the runner is a subreaper.
They are killed once their attempt has ended.

An exit is kept, in memory and on disk, until `forget` says that the journal has it.

A command or an ordinary exit costs the same however many tasks run. Reports and ticks look at all.
"""

from __future__ import annotations

import errno
import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from . import leftovers, memory
from .events import Events
from .folder import WORK, job_of, remove_expired
from .output import LogSettings, Output
from .procfs import OWNER, birth_of_new_child, kill_recorded, signal_group
from .records import Records
from .slots import Queued, Slots, slot_of
from .spawn import Spawner

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

# A machine that shuts down signals a task first, and its runner a moment later. So an exit by
# someone else's SIGTERM or SIGKILL is held back this long, in case it is not the task's failure.
SHUTDOWN_WINDOW = 0.5
# A trivial command has usually exited this long after its start.
QUICK_EXIT_WINDOW = 0.004


@dataclass(slots=True)
class RunningTask:
    key: str  # its attempt's
    slot: str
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
        self,
        folder: Path,
        node: str,
        owner: str,
        spawner: Spawner,
        output: Output,
        before_fork: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._node = node
        self._owner_prefix = f"{owner}/task/{node}/"  # a task's RAYKORN_OWNER is this and its key
        self._spawner = spawner
        self._output = output
        self._before_fork = before_fork
        self._records = Records(folder)
        self._slots = Slots()
        self.events = Events(output.has_uncopied)
        self.closing = False  # the runner is stopping every task, and starts none
        self.running: dict[str, RunningTask] = {}  # by key, in the order of their starts
        self._unreaped: dict[int, RunningTask] = {}  # by pid: those whose first process lives
        self._may_have_orphans = False  # a process has ended since we last looked for them
        self._recover()

    def is_idle(self) -> bool:
        """Whether only a command can cause another event."""
        return not self._records.attempts and not self._slots.ready

    def has_just_started_one(self) -> bool:
        newest = next(reversed(self.running.values()), None)
        return newest is not None and 0 <= time.time() - newest.started < QUICK_EXIT_WINDOW

    # Commands

    def start(self, start: wire.Start, logs: LogSettings) -> None:
        key, slot = start["key"], slot_of(start)
        if key in self._records.attempts or self._slots.is_queued(key):
            return
        if key != slot and (self.closing or slot in self._records.closed):
            return
        if self.closing or key in self._records.forgotten:
            self._finish(key, slot, {"lost": True})
            return
        self._slots.add(Queued(start, logs))
        if slot in self._slots.ready:
            self._start_first_of(slot)

    def recall(self, slot: str, keys: list[str]) -> list[str]:
        """Returns those of `keys` that can start elsewhere, or raises if it cannot be recorded."""
        self._slots.drop_successors(slot)
        self._records.close_slot(slot)
        return [key for key in keys if key != slot and not self._records.knows(key)]

    def stop(self, key: str) -> None:
        self.reap()  # a task that has just exited by itself keeps its own result
        if task := self.running.get(key):
            task.terminate()
        elif key not in self._records.attempts:
            slot = slot_of(self._slots.remove(key).start) if self._slots.is_queued(key) else key
            self._finish(key, slot, {"lost": True})

    def forget(self, keys: list[str]) -> None:
        keys = [key for key in keys if self.events.forget(key)]
        for key in keys:
            self._output.forget(key)
        for job in set(map(job_of, keys)):
            with suppress(OSError):
                os.utime(f"{self._folder}/{WORK}/{job}")  # its expiry counts from here
        if keys:
            with suppress(OSError):
                self._records.forget(keys)

    # Starting

    def can_start_successor(self) -> bool:
        return bool(self._slots.ready) and not self.closing

    def start_successor(self) -> None:
        """Start the next attempt of the slot that has been free for longest."""
        self._start_first_of(next(iter(self._slots.ready)))

    def _start_first_of(self, slot: str) -> None:
        start, logs = self._slots.occupy(slot)
        pipes: dict[int, int] = {}
        failure = start.get("failure") or self._prepare(start, logs, pipes)
        failure = failure or self._fork(start, pipes)
        for pipe in pipes.values():
            os.close(pipe)
        if failure:
            self._finish(start["key"], slot, failure)
            self._slots.vacate(slot)

    def _prepare(
        self, start: wire.Start, logs: LogSettings, pipes: dict[int, int]
    ) -> wire.Outcome | None:
        """Write the start record, and fill `pipes`. Returns the outcome if that fails."""
        streams = ["stdout", "stderr", "result"] if start["call"] else ["stdout", "stderr"]
        try:
            self._records.add(start["key"], {"grace": start["grace"]})
            self._output.open(start["key"], streams, logs, pipes)
        except OSError as error:
            return {"lost": True, "error": f"node {self._node} cannot record it: {error.strerror}"}
        return None

    def _fork(self, start: wire.Start, pipes: dict[int, int]) -> wire.Outcome | None:
        """Returns the outcome if no process could be made."""
        self._before_fork()
        key, slot, now = start["key"], slot_of(start), time.time()
        try:
            pid = self._spawner.spawn(start, {OWNER: self._owner_prefix + key}, pipes)
        except OSError as error:
            code = 127 if error.errno == errno.ENOENT else 126  # as a shell would give
            return {"code": code, "error": error.strerror or ""}
        self.running[key] = self._unreaped[pid] = RunningTask(
            key,
            slot,
            pid,
            started=now,
            grace=start["grace"],
            deadline=time.monotonic() + (start["time_limit"] or math.inf),
            memory_limit=start["memory_limit"],
        )
        with suppress(OSError):
            self._records.add(key, {"pid": pid, "birth": birth_of_new_child(), "started": now})
        self._publish({"type": "Started", "at": now, "key": key, "node": self._node}, slot)
        return None

    # The runner's own end

    def stop_all(self) -> None:
        """Queued successors stay unknown, for the shim to recall."""
        self.reap()
        for start, _ in self._slots.queued():
            self._slots.remove(key := start["key"])
            if key == slot_of(start):
                self._finish(key, key, {"lost": True})
        for task in self.running.values():
            if task.outcome and task.report_at:  # the same shutdown has signalled it first
                task.outcome["stopped"] = True
            else:
                task.terminate()

    def kill_all(self) -> None:
        """Give no grace: the node is dead, and its tasks are about to be started elsewhere."""
        for task in list(self.running.values()):
            if not task.outcome or task.kill_at:  # otherwise its group has had SIGKILL already
                signal_group(task.pid, signal.SIGKILL)
            self._end(task, {"started": task.started, "lost": True})
        self._unreaped.clear()
        leftovers.kill_all_owned(self._owner_prefix)

    # Exits

    def reap(self) -> None:
        """Collect exited children, and end the attempts that are over."""
        now = time.monotonic()
        to_check, was_orphan = [], False
        for pid, status in _exited_children():
            if task := self._unreaped.pop(pid, None):
                task.note_exit(os.waitstatus_to_exitcode(status), now)
                to_check.append(task)
            else:
                was_orphan = self._may_have_orphans = True
        if was_orphan and len(self.running) > len(self._unreaped) + len(to_check):
            # It may have been the last process of a task that is using its grace.
            to_check = [task for task in self.running.values() if task.outcome]
        for task in to_check:
            self._end_if_over(task, now)

    def _end_if_over(self, task: RunningTask, now: float) -> None:
        if task.kill_at is not None and task.kill_at <= now:
            signal_group(task.pid, signal.SIGKILL)
        if task.outcome and task.report_at <= now and not task.is_using_its_grace(now):
            self._end(task, task.outcome, task.exited_at)

    def _end(self, task: RunningTask, outcome: wire.Outcome, at: float | None = None) -> None:
        del self.running[task.key]
        self._may_have_orphans = True
        self._finish(task.key, task.slot, outcome, at)
        self._slots.vacate(task.slot)

    def _finish(self, key: str, slot: str, outcome: wire.Outcome, at: float | None = None) -> None:
        """Record an attempt's exit, and publish it."""
        self._output.close(key)
        record: wire.ExitRecord = {"type": "Exited", "at": at or time.time(), **outcome}
        with suppress(OSError):
            self._records.add(key, {"end": record})
        self._publish({**record, "key": key, "node": self._node}, slot)

    def _publish(self, event: wire.Event, slot: str) -> None:
        self.events.publish(event, slot, urgent=not self._slots.has_queue(slot))

    # Periodic work

    def enforce_limits(self) -> None:
        """Enforce time limits, memory limits and graces."""
        self.reap()
        now = time.monotonic()
        for task in list(self.running.values()):
            if task.deadline <= now and task.terminate():
                task.timed_out = True
            self._end_if_over(task, now)
        limited = [task for task in self._unreaped.values() if task.memory_limit]
        orphans = self._orphans() if limited else {}
        for task in limited:
            roots = [task.pid, *orphans.get(task.key, ())]
            if used := memory.usage_if_over_limit(roots, task.memory_limit or 0):
                task.excess_memory = used
                task.kill_at = 0.0  # no grace
                signal_group(task.pid, signal.SIGKILL)

    def kill_orphans_of_ended_tasks(self) -> None:
        if not self._may_have_orphans:
            return
        self._may_have_orphans = False
        for key, pids in self._orphans().items():
            # One with no key could be any task's, so it lives for as long as any task runs.
            may_be_in_use = key in self.running if key else bool(self.running)
            if not may_be_in_use:
                leftovers.kill(pids)

    def remove_expired_files(self) -> None:
        in_use = set(map(job_of, self._records.attempts))
        for start, _ in self._slots.queued():
            in_use |= {job_of(start["key"]), start["call"]}
        remove_expired(self._folder, in_use)

    def _orphans(self) -> dict[str, list[int]]:
        key_by_pid = {task.pid: key for key, task in self.running.items()}
        return leftovers.find_orphans(self._owner_prefix, key_by_pid)

    def _recover(self) -> None:
        """Take over the folder of an earlier runner.

        We cannot reap the processes that it started, so we kill them and report them as lost.
        """
        attempts = dict(self._records.attempts)
        for record in attempts.values():
            kill_recorded(record)
        if any("end" not in record for record in attempts.values()):
            leftovers.kill_all_owned(self._owner_prefix)
        for key, record in attempts.items():
            self._output.adopt(key)
            if "end" in record:
                self._publish({**record["end"], "key": key, "node": self._node}, key)
            else:
                self._finish(key, key, {"started": record.get("started"), "lost": True})


def _exited_children() -> Iterator[tuple[int, int]]:
    """Reap every child that has exited, without blocking. Yields its pid and its wait status."""
    with suppress(ChildProcessError):
        while (exited := os.waitpid(-1, os.WNOHANG))[0]:
            yield exited
