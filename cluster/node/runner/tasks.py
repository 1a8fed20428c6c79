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
attempt of its slot runs and the fence allows it, which for most is at once. Its start record is
written before the fork. A runner that is killed in between leaves a record with no exit, and the
next runner reports that attempt as lost. A stop of an unknown or queued attempt ends it, which
blocks a start that the stop has overtaken.

A recall makes a slot's queued successors unknown again. The slot is recorded as closed before the
answer leaves, and a closed slot takes no successor. So an attempt that the answer lists has not
started through that slot, and never will.

`running.py` says how a running attempt ends. The runner is a subreaper, so a process whose parent
dies becomes our child. Every process of a task is therefore its first one, one of those orphans,
or a descendant of these.

An exit is kept, in memory and on disk, until `forget` says that the journal has it.

A start costs the same however many tasks run. A stop, an exit or a tick lists our children once.
"""

from __future__ import annotations

import math
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from . import leftovers, memory
from .cgroups import remove_cgroups
from .events import Events
from .fence import Fence
from .folder import TMP, WORK, is_ours, job_of, remove_expired, uploads_of
from .gpu_monitor import GpuMonitor
from .gpu_use import GpuUse
from .isolation import Isolator
from .measuring import Measuring
from .meter import Meter
from .output import LogSettings, Output
from .procfs import OWNER, birth_of_new_child, kill, kill_recorded, with_descendants
from .records import Records
from .running import RunningTask
from .sessions import Sessions
from .slots import Queued, Slots, slot_of
from .spawn import Spawner, exit_code_for

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

# A trivial command has usually exited this long after its start.
QUICK_EXIT_WINDOW = 0.004


class Tasks:
    def __init__(
        self,
        folder: Path,
        node: str,
        owner: str,
        spawner: Spawner,
        output: Output,
        sessions: Sessions,
        gpus: GpuMonitor,
        fence: Fence,
        isolator: Isolator,
        before_fork: Callable[[], None],
    ) -> None:
        self._folder = folder
        self._node = node
        self._owner_prefix = f"{owner}/task/{node}/"  # a task's RAYKORN_OWNER is this and its key
        self._spawner = spawner
        self._output = output
        self.sessions = sessions
        self._gpus = gpus
        self._fence = fence
        self._isolator = isolator
        self._before_fork = before_fork
        self._job_folders = {str(folder / WORK)}  # those in which jobs may have folders
        self._records = Records(folder)
        self._slots = Slots()
        self.events = Events(output.has_uncopied)
        self.closing = False  # the runner is stopping every task, and starts none
        self.running: dict[str, RunningTask] = {}  # by key, in the order of their starts
        self._unreaped: dict[int, RunningTask] = {}  # by pid: those whose first process lives
        self._may_have_orphans = False  # a process has ended since we last looked for them
        self._measuring = Measuring(self.running, gpus, self._orphans)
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
        self._fence.add_queued(start)
        if slot in self._slots.ready and self._fence.allows_starts:
            self._start_first_of(slot)

    def recall(self, slot: str, keys: list[str]) -> list[str]:
        """Returns those of `keys` that can start elsewhere, or raises if it cannot be recorded."""
        self._slots.drop_successors(slot)
        self._records.close_slot(slot)
        return [key for key in keys if key != slot and not self._records.knows(key)]

    def stop(self, key: str) -> None:
        self.reap()  # a task that has just exited by itself keeps its own result
        if task := self.running.get(key):
            self._terminate(task, {})
        elif key not in self._records.attempts:
            slot = slot_of(self._slots.remove(key).start) if self._slots.is_queued(key) else key
            self._finish(key, slot, {"lost": True})

    def set_time_limit(self, key: str, time_limit: float) -> None:
        """The next tick enforces it. An attempt that is ending already goes on ending."""
        if task := self.running.get(key):
            task.time_limit = time_limit

    def forget(self, keys: list[str]) -> None:
        keys = [key for key in keys if self.events.forget(key)]
        for key in keys:
            self._output.forget(key)
        for job in set(map(job_of, keys)):
            for folder in self._job_folders:
                with suppress(OSError):
                    os.utime(f"{folder}/{job}")  # its expiry counts from here
        if keys:
            with suppress(OSError):
                self._records.forget(keys)

    def end_session(self, name: str) -> None:
        """Its client has gone. A task whose own session it is gets stopped for good."""
        if (task := self.running.get(name)) is None:
            self.sessions.close(name)
            return
        self._terminate(task, {"disconnected": True})
        if "pty" in task.start:  # a pipe stays open, so that a part of the input never looks whole
            task.hang_up()
            self.sessions.close(name)

    # Starting

    def can_start_successor(self) -> bool:
        return bool(self._slots.ready) and not self.closing and self._fence.allows_starts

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
        key, now = start["key"], time.time()
        descriptors: dict[int, int | str] = {**pipes}
        isolation = None
        try:
            isolation = self._isolator.isolate(start)
            if "pty" in start or "input" in start:
                log = partial(self._output.append, key, "stdout")
                descriptors |= self.sessions.open_for_task(start, log)
            owner = {OWNER: self._owner_prefix + key}
            pid, env = self._spawner.start_task(start, isolation, owner, descriptors)
        except OSError as error:
            if isolation:
                self._isolator.release(isolation)
            return {"code": exit_code_for(error), "error": error.strerror or ""}
        finally:
            if session := self.sessions.by_name.get(key):
                session.close_child_ends()
        time_limit = start["time_limit"] or math.inf
        meter = Meter(GpuUse(env) if start["devices"] else None, isolation.cgroup)
        if isolation.work.parent != self._folder:
            self._job_folders |= {str(isolation.work.parent / name) for name in (WORK, TMP)}
        task = RunningTask(
            start, slot_of(start), pid, env, now, time.monotonic(), time_limit, meter, isolation
        )
        self.running[key] = self._unreaped[pid] = task
        self._fence.add_running(task)
        self._isolator.limit_cpu(start, isolation)
        with suppress(OSError):
            self._records.add(key, {"pid": pid, "birth": birth_of_new_child(), "started": now})
        self._publish_start(
            task, [*isolation.warnings, *self._spawner.environments.warnings(start, env)]
        )
        return None

    def _publish_start(self, task: RunningTask, warnings: list[str]) -> None:
        """It is published again whenever there is a new warning, which also goes in the log."""
        for warning in warnings:
            task.warnings.append(warning.encode(errors="replace").decode())
            line = f"raykorn: warning: {task.warnings[-1]}\n"
            self._output.append(task.key, "stderr", line.encode())
        at, key = task.started, task.key
        event: wire.Started = {"type": "Started", "at": at, "key": key, "node": self._node}
        self._publish({**event, "warnings": task.warnings} if warnings else event, task.slot)

    # For `drivers.py`

    def owner_of(self, pid: int) -> RunningTask | None:
        orphans = self._orphans()
        for task in self._unreaped.values():
            if pid in with_descendants([task.pid, *orphans.get(task.key, ())]):
                return task
        return None

    def warn(self, task: RunningTask, warning: str) -> None:
        if warning not in task.warnings:
            self._publish_start(task, [warning])

    def fail(self, task: RunningTask, error: str) -> None:
        task.kill(self._orphans().get(task.key, []), {"error": error})
        self._output.append(task.key, "stderr", f"raykorn: error: {error}\n".encode())

    # The runner's own end

    def stop_all(self) -> None:
        self.reap()
        self._drop_queued({"lost": True})
        for task in self.running.values():
            if task.outcome and task.report_at:  # the same shutdown has signalled it first
                task.outcome["stopped"] = True
            else:
                self._terminate(task, {})

    def kill_all(self, error: str = "") -> None:
        """Give no grace: the node is lost, and its tasks are about to be started elsewhere."""
        orphans = self._orphans()
        for task in self.running.values():
            task.signal_all(orphans.pop(task.key, []), signal.SIGKILL)
        kill(with_descendants([pid for pids in orphans.values() for pid in pids]))
        leftovers.kill_all_owned(self._owner_prefix)
        lost: wire.Outcome = {"lost": True, "error": error} if error else {"lost": True}
        self._drop_queued(lost)
        for task in list(self.running.values()):
            if task.outcome and not task.report_at:  # it had ended by itself, or been stopped
                self._end(task, task.outcome, task.exited_at)
            else:
                self._end(task, {"started": task.started, **lost})
        self._unreaped.clear()

    def _drop_queued(self, lost: wire.Outcome) -> None:
        """Successors become unknown, for the shim to recall."""
        for start, _ in self._slots.queued():
            self._slots.remove(key := start["key"])
            if key == slot_of(start):
                self._finish(key, key, lost)

    # Exits

    def _terminate(self, task: RunningTask, cause: wire.Outcome) -> None:
        if not task.is_ending:
            task.terminate(self._orphans().get(task.key, []), cause)

    def reap(self) -> None:
        """Collect exited children, and end the attempts that are over."""
        now = time.monotonic()
        to_check, was_orphan = [], False
        for pid, status, session, usage in _exited_children():
            if task := self._unreaped.pop(pid, None):
                task.meter.add_reaped(usage)
                task.note_exit(os.waitstatus_to_exitcode(status), now)
                self.sessions.end_execs_of(task)
                to_check.append(task)
            else:
                self._measuring.add_reaped_orphan(pid, session, usage)
                self.sessions.note_exit(pid, status, now)
                was_orphan = self._may_have_orphans = True
        if was_orphan and len(self.running) > len(self._unreaped) + len(to_check):
            # It may have been the last process of a task whose first has exited.
            to_check = [task for task in self.running.values() if task.outcome]
        self._end_those_over(to_check, now)

    def _end_those_over(self, tasks: list[RunningTask], now: float) -> None:
        orphans = self._orphans() if tasks else {}
        for task in tasks:
            others, is_overdue = orphans.get(task.key, []), task.kill_at <= now
            if others and task.outcome:
                self._measuring.note_orphans(task, others)
            if is_overdue:
                task.signal_all(others, signal.SIGKILL)
            if task.outcome and task.report_at <= now and (is_overdue or not others):
                self._end(task, task.outcome, task.exited_at)

    def _end(self, task: RunningTask, outcome: wire.Outcome, at: float | None = None) -> None:
        del self.running[task.key]
        self._fence.remove(task.key)
        self._may_have_orphans = True
        outcome["used"] = task.meter.used()
        self._isolator.release(task.isolation)
        if task.warnings:
            outcome["warnings"] = task.warnings
        self._finish(task.key, task.slot, outcome, at)
        self._slots.vacate(task.slot)

    def _finish(self, key: str, slot: str, outcome: wire.Outcome, at: float | None = None) -> None:
        """Record an attempt's exit, and publish it."""
        self.sessions.task_ended(key, outcome.get("code"))
        self._spawner.environments.devices.release(key)
        self._output.close(key)
        record: wire.ExitRecord = {"type": "Exited", "at": at or time.time(), **outcome}
        with suppress(OSError):
            self._records.add(key, {"end": record})
        self._publish({**record, "key": key, "node": self._node}, slot)

    def _publish(self, event: wire.Event, slot: str) -> None:
        self.events.publish(event, slot, urgent=not self._slots.has_queue(slot))

    # Periodic work

    def enforce_fence(self) -> None:
        if self._fence.tick(self.running.values(), [start for start, _ in self._slots.queued()]):
            self.reap()
            self.kill_all(
                f"node {self._node} had no word of its cluster for {self._fence.after:g}s"
            )
            self._fence.finish()

    def enforce_limits(self) -> None:
        """Enforce time limits, memory limits and graces."""
        self.reap()
        now = time.monotonic()
        for task in self.running.values():
            if task.started_monotonic + task.time_limit <= now:
                self._terminate(task, {"timed_out": True})
        self._end_those_over([task for task in self.running.values() if task.is_ending], now)
        self._isolator.cgroups.tick()
        limited = [task for task in self._unreaped.values() if task.needs_memory_checks]
        orphans = self._orphans() if limited else {}
        for task in limited:
            others, limit = orphans.get(task.key, []), task.start["memory_limit"] or 0
            if used := memory.usage_if_over_limit([task.pid, *others], limit):
                task.meter.sampled_peak = max(task.meter.sampled_peak, used)
                task.kill(others, {"excess_memory": used})

    def measure(self) -> None:
        for task in self._measuring.tick(time.monotonic()):
            event: wire.Measured = {
                "type": "Measured",
                "key": task.key,
                "node": self._node,
                "at": time.time(),
                "used": task.meter.used(),
                "gpus_idle_since": task.meter.gpus.idle_since if task.meter.gpus else None,
            }
            with suppress(OSError):  # for the next runner, should it report the attempt as lost
                self._records.add(task.key, {"used": event["used"]})
            self.events.publish(event, task.slot, urgent=False)

    def kill_orphans_of_ended_tasks(self) -> None:
        if not self._may_have_orphans:
            return
        self._may_have_orphans = False
        for key, pids in self._orphans().items():
            # One with no key could be any task's, so it lives for as long as any task runs.
            may_be_in_use = key in self.running if key else bool(self.running)
            if not may_be_in_use:
                kill(pids)

    def remove_expired_files(self) -> None:
        in_use = set(map(job_of, self._records.attempts))
        queued = (start for start, _ in self._slots.queued())
        for start in (*queued, *(task.start for task in self.running.values())):
            in_use |= {job_of(start["key"]), *uploads_of(start)}
        remove_expired(self._folder, in_use)
        if is_ours(self._isolator.users.path):
            remove_expired(self._isolator.users.path, in_use)

    def _orphans(self) -> dict[str, list[int]]:
        helpers = (self._gpus.pid, *self._fence.helpers)
        return leftovers.find_orphans(
            self._owner_prefix, self.running.values(), helpers, self._isolator.cgroups
        )

    def _recover(self) -> None:
        """Take over the folder of an earlier runner.

        We cannot reap the processes that it started, so we kill them and report them as lost.
        """
        remove_cgroups(self._folder)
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
                lost: wire.Outcome = {"started": record.get("started"), "lost": True}
                if "started" in record:
                    lost["used"] = record.get("used") or Meter(None).used()
                self._finish(key, key, lost)


def _exited_children() -> Iterator[tuple[int, int, int, resource.struct_rusage]]:
    """Reap every child that has exited, without blocking.

    Yields its pid, its wait status, its session, and what it and its reaped descendants have used.
    """
    with suppress(ChildProcessError):
        while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            session = 0
            with suppress(OSError):
                session = os.getsid(exited.si_pid)  # it can be asked only before the reaping
            pid, status, usage = os.wait4(exited.si_pid, 0)
            yield pid, status, session, usage
