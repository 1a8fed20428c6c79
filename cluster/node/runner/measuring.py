"""Keeps the running attempts' meters up to date, and decides when each is reported.

A start costs nothing here, and an exit only the resource usage that comes with its status. So a
task that ends before its first sample is not slowed.
"""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from .gpu_monitor import GpuMonitor
from .procfs import with_descendants
from .running import RunningTask
from .sampler import Sampler, Subject, cpu_seconds

SAMPLE_INTERVAL = 0.3  # and so every second tick
FIRST_SAMPLE_AGE = 0.1  # a younger task may well be gone before its sample is taken
MAX_REPORT_INTERVAL = 300.0  # each report costs the shim a write to its journal


class Measuring:
    def __init__(
        self,
        running: dict[str, RunningTask],
        gpus: GpuMonitor,
        find_orphans: Callable[[], dict[str, list[int]]],
    ) -> None:
        self._running = running  # by key; `Tasks` keeps it
        self._gpus = gpus
        self._find_orphans = find_orphans
        self._sampler = Sampler()
        self._next_sample_at = 0.0

    def tick(self, now: float) -> Iterator[RunningTask]:
        """Yields the attempts that are to be reported now."""
        self._sample(now)
        tasks, wall_time = self._running.values(), time.time()
        readings = self._gpus.take_readings(now, any(task.meter.gpus for task in tasks))
        for task in tasks:
            meter, age = task.meter, now - task.started_monotonic
            if is_due := meter.report_at_age <= age:
                meter.report_interval = min(2 * meter.report_interval, MAX_REPORT_INTERVAL)
                meter.report_at_age = age + meter.report_interval
            if meter.gpus:
                before = meter.gpus.idle_since
                meter.gpus.add(readings, self._gpus.models, wall_time)
                is_due |= meter.gpus.idle_since != before
            if is_due:
                yield task

    def add_reaped_orphan(self, pid: int, session: int, usage: resource.struct_rusage) -> None:
        for task in self._running.values():
            if session == task.pid or session in task.meter.sessions or pid in task.known_pids:
                task.meter.add_reaped(usage)
                return

    def note_orphans(self, task: RunningTask, orphans: list[int]) -> None:
        """The attempt is ending, and may be reported before these have been reaped."""
        for pid in orphans:
            with suppress(OSError):
                task.meter.sessions.add(os.getsid(pid))
        task.meter.note_cpu(task.meter.reaped_cpu + cpu_seconds(with_descendants(orphans)))

    def _sample(self, now: float) -> None:
        is_free = self._sampler.is_free  # if so, the samples that we now take are all there are
        for key, sample in self._sampler.take_samples():
            if task := self._running.get(key):
                task.meter.add_sample(sample)
        if not is_free or now < self._next_sample_at:
            return
        due = [t for t in self._running.values() if t.started_monotonic + FIRST_SAMPLE_AGE <= now]
        if not due:
            return
        orphans, batch = self._find_orphans(), {}
        for task in due:
            first = [] if task.outcome else [task.pid]
            batch[task.key] = Subject(first + orphans.get(task.key, []), task.meter.sampled_peak)
            task.meter.reaped_before_sample = task.meter.reaped_cpu
        self._sampler.submit(batch)
        self._next_sample_at = now + SAMPLE_INTERVAL
