"""One running attempt, from its fork until none of its processes is worth waiting for.

Its first process leads a new session, and that process's exit status is the attempt's. Any others
are given time to finish:

    the attempt is stopped       all its processes get SIGTERM, and then have the grace
    its first process exits      the rest, such as a `tee`, have `FLUSH_TIME` to end by themselves

The attempt ends as soon as no process is left, or when that time is over and they are killed.
"""

from __future__ import annotations

import math
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .isolation import Isolation
from .meter import Meter
from .procfs import children, signal_group, with_descendants

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

FLUSH_TIME = 3.0  # or the grace, if that is shorter
# A machine that shuts down signals a task first, and its runner a moment later. So an exit by
# someone else's SIGTERM or SIGKILL is held back this long, in case it is not the task's failure.
SHUTDOWN_WINDOW = 0.5


@dataclass(slots=True)
class RunningTask:
    start: wire.Start
    slot: str
    pid: int  # of its first process, and so also the id of its process group and session
    env: dict[str, str]  # of that process, for `exec`
    started: float  # wall-clock time
    started_monotonic: float
    time_limit: float  # counted from its start; infinite if it has none
    meter: Meter
    isolation: Isolation
    # The pids of its other processes, when it was stopped or `exec` added one. Should one become
    # an orphan, this still shows whose it is.
    known_pids: set[int] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)  # for its user
    cause: wire.Outcome | None = None  # once we have signalled it: what its outcome says of why
    kill_at: float = math.inf  # monotonic time at which what is left of it gets SIGKILL
    outcome: wire.Outcome | None = None  # set once its first process has been reaped
    exited_at: float = 0.0  # wall-clock time at which that process was reaped
    report_at: float = 0.0  # if a shutdown may have killed it: monotonic time to wait for

    @property
    def key(self) -> str:
        return self.start["key"]

    @property
    def is_ending(self) -> bool:
        return self.cause is not None or self.outcome is not None

    @property
    def needs_memory_checks(self) -> bool:
        cgroup = self.isolation.cgroup
        return bool(self.start["memory_limit"]) and not (cgroup and cgroup.limits_memory)

    def terminate(self, orphans: list[int], cause: wire.Outcome) -> None:
        """Send SIGTERM and begin the grace, unless it is ending already."""
        if not self.is_ending:
            self.cause, self.kill_at = cause, time.monotonic() + self.start["grace"]
            # A suspended process cannot handle SIGTERM until it has had SIGCONT.
            self.signal_all(orphans, signal.SIGTERM, signal.SIGCONT)

    def hang_up(self) -> None:
        """Send SIGHUP to a command that has a terminal, before that is closed.

        The session's leader would pass the kernel's SIGHUP on, but by then a script that ignores
        SIGTERM could have taken the terminal's end for the end of its input, and gone on.
        """
        if not self.outcome:
            for command in children(self.pid):
                signal_group(command, signal.SIGHUP)

    def kill(self, orphans: list[int], cause: wire.Outcome) -> None:
        """With no grace."""
        self.cause, self.kill_at = {**(self.cause or {}), **cause}, 0.0
        self.signal_all(orphans, signal.SIGKILL)

    def signal_all(self, orphans: list[int], *numbers: int) -> None:
        """Each process gets each signal once: with its group, or by itself if it has left that."""
        pids = with_descendants(orphans if self.outcome else [self.pid, *orphans])
        self.known_pids.update(pids)
        if signal.SIGKILL in numbers and self.isolation.cgroup:
            self.isolation.cgroup.kill()
        for number in numbers:
            signal_group(self.pid, number)
            for pid in pids:
                with suppress(OSError):
                    if os.getpgid(pid) != self.pid:
                        os.kill(pid, number)

    def note_exit(self, status: int, now: float) -> None:
        """Its first process has been reaped. A negative status is the signal that killed it."""
        killed_by = -status if status < 0 else None
        self.exited_at = time.time()
        self.outcome = {
            "started": self.started,
            "code": 128 + killed_by if killed_by else status,
            "signal": killed_by,
            "stopped": self.cause is not None,
            **(self.cause or {}),
        }
        if (cgroup := self.isolation.cgroup) and cgroup.ran_out_of_memory():
            self.outcome["excess_memory"] = self.start["memory_limit"] or 0
            self.kill_at = now
        elif self.cause is None:
            self.kill_at = now + min(FLUSH_TIME, self.start["grace"])
            if killed_by in (signal.SIGKILL, signal.SIGTERM):
                self.report_at = now + SHUTDOWN_WINDOW
