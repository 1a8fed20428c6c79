"""Timeouts that tell a process which has stalled from one that is only busy.

A plain timeout counts the wall clock, and so blames a process for three things that are not its
fault. A `Watchdog` leaves each of them out:

- **Other work.** An answer may wait behind many other calls. The count starts again whenever the
  process shows progress of any kind.
- **A loaded machine.** A second in which the process waited for a CPU or for the disk counts only
  as far as it ran. One in which it slept or was stopped counts in full. So a deadlock and an
  endless loop both use the timeout up.
- **A late watcher.** Time is counted in ticks, and a tick that comes late is still one tick.
"""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

TICK = 1.0
LEAST_SHARE = 0.1  # however loaded the machine is, a stall ends after ten times the timeout

_WAITING_FOR_THE_MACHINE = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)

T = TypeVar("T")


class Stalled(Exception):
    """There was no progress for the whole timeout."""


class Watchdog:
    def __init__(
        self, timeout: float, share: Callable[[], float], progress: Callable[[], object] = tuple
    ) -> None:
        """`share` says how much of the last tick counts. Any change of `progress` is progress."""
        self._timeout = timeout
        self._share = share
        self._progress = progress
        self._last_progress = progress()
        self._stalled = 0.0  # the seconds that have counted since the last progress

    async def wait(self, work: Awaitable[T]) -> T:
        """The result of the work. If that stalls, it is cancelled and `Stalled` is raised."""
        task = asyncio.ensure_future(work)
        try:
            while True:
                await asyncio.wait([task], timeout=TICK)
                if task.done():
                    return task.result()
                self.tick()
        finally:
            task.cancel()

    def tick(self) -> None:
        share, progress = max(self._share(), LEAST_SHARE), self._progress()
        self._stalled = self._stalled + share * TICK if progress == self._last_progress else 0.0
        self._last_progress = progress
        if self._stalled >= self._timeout:
            raise Stalled


class ProcessShare:
    """How much of the time since the last call a process was not waiting for the machine."""

    def __init__(self, process: psutil.Process) -> None:
        self._process = process
        self._clocks = self._read_clocks()

    def __call__(self) -> float:
        (wall_before, cpu_before), self._clocks = self._clocks, self._read_clocks()
        wall, cpu = self._clocks
        return min((cpu - cpu_before) / (wall - wall_before), 1.0) if self._is_runnable() else 1.0

    def _read_clocks(self) -> tuple[float, float]:
        times = self._process.cpu_times()
        return time.monotonic(), times.user + times.system

    def _is_runnable(self) -> bool:
        for thread in self._process.threads():
            with suppress(psutil.NoSuchProcess):  # the thread has ended
                if psutil.Process(thread.id).status() in _WAITING_FOR_THE_MACHINE:
                    return True
        return False


def machine_share() -> float:
    """The part of a CPU that each runnable thread gets now. For work whose process is unknown."""
    runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    others = max(runnable - 1, 1)  # the caller is one
    return min(len(os.sched_getaffinity(0)) / others, 1.0)
