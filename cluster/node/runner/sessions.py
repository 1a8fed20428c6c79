"""A node's interactive sessions: those of `run --pty`, of piped input, and of `exec`.

A task's own session has its attempt's key as its name, and is made when the attempt starts. An
`exec` has a name that its client chose, and a process that belongs to the task: it counts toward
the task's memory, is stopped with it, and does not outlive it.

A session ends when its client closes it, or has not renewed its lease. If its process still runs,
a task is then stopped, and an `exec` is killed.
"""

from __future__ import annotations

import os
import selectors
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import leftovers
from .forking import Descriptors
from .procfs import signal_group
from .running import FLUSH_TIME, RunningTask
from .session import Session
from .spawn import Spawner, exit_code_for

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

SESSION = "RAYKORN_SESSION"  # in the environment of every process of an `exec`: its session's name
MAX_EXECS = 128  # on one node; each can keep a few of the agent's calls waiting


class Sessions:
    def __init__(self, selector: selectors.BaseSelector, spawner: Spawner) -> None:
        self._selector = selector
        self._spawner = spawner
        self.by_name: dict[str, Session] = {}
        self._execs: dict[int, tuple[Session, RunningTask]] = {}  # by pid: those not yet reaped
        # The exit code of each `exec` whose helpers may still write, and when to stop waiting.
        self._flushing: dict[Session, tuple[int, float]] = {}

    def open_for_task(self, start: wire.Start, log: Callable[[bytes], None]) -> Descriptors:
        """The descriptors that a task with a terminal, or with piped input, has of its session."""
        session = self.by_name[start["key"]] = Session(start["key"], self._selector)
        session.on_output = log
        return session.open_terminal(start["pty"]) if "pty" in start else session.open_input()

    def start_exec(self, name: str, task: RunningTask, command: wire.Exec) -> None:
        """A command that cannot be started ends as it would in a shell."""
        session = self.by_name[name] = Session(task.key, self._selector)
        try:
            if len(self._execs) >= MAX_EXECS:
                raise OSError(0, f"the task's node has {MAX_EXECS} sessions of exec already")
            if window := command.get("pty"):
                descriptors = session.open_terminal(window)
            else:
                descriptors = session.open_input() | session.open_output()
            env = task.env | command["env"] | {SESSION: name}
            session.pid = self._spawner.spawn(
                task.start, task.isolation, command["command"], env, descriptors
            )
        except OSError as error:
            session.add_output("stderr", f"raykorn: {error.strerror}\n".encode(errors="replace"))
            session.finish(exit_code_for(error))
        else:
            session.close_child_ends()
            task.known_pids.add(session.pid)
            self._execs[session.pid] = session, task

    def note_exit(self, pid: int, status: int, now: float) -> None:
        """A child of the runner has been reaped, which may be an `exec`."""
        if found := self._execs.pop(pid, None):
            session, task = found
            task.known_pids.discard(pid)
            session.pid = 0
            code = os.waitstatus_to_exitcode(status)
            self._flushing[session] = code if code >= 0 else 128 - code, now + FLUSH_TIME

    def finish_flushed(self, now: float) -> None:
        for session, (code, deadline) in list(self._flushing.items()):
            if not session.has_writers or deadline <= now:
                del self._flushing[session]
                session.finish(code)

    def end_execs_of(self, task: RunningTask) -> None:
        """Its first process has exited. An interactive shell ignores SIGTERM, but not a hang-up."""
        for pid, (session, owner) in self._execs.items():
            if owner is task and session.has_terminal:
                signal_group(pid, signal.SIGHUP)
            elif owner is task and task.cause is None:  # a stop has sent SIGTERM already
                signal_group(pid, signal.SIGTERM)

    def task_ended(self, key: str, code: int | None) -> None:
        if session := self.by_name.get(key):
            session.finish(128 + signal.SIGKILL if code is None else code)

    def close(self, name: str) -> None:
        """Forget a session that has ended, or end an `exec`."""
        session = self.by_name.pop(name)
        if session.pid:
            leftovers.kill_session(session.pid, SESSION, name)
        session.close()

    def expire(self, seconds: float) -> list[str]:
        """Let time pass. Returns the names of those whose leases are over."""
        for session in self.by_name.values():
            session.lease -= seconds
        return [name for name, session in self.by_name.items() if session.lease <= 0]
