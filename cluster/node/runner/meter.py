"""What one attempt has used, from its samples, its reaped processes and its GPUs' readings."""

from __future__ import annotations

import resource
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from .cgroups import Cgroup
from .gpu_use import GpuUse
from .sampler import Sample

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

FIRST_REPORT_AFTER = 2.0
INHERITED_MARGIN = 1.25  # the kernel's counts of resident pages are approximate


@dataclass(slots=True)
class Meter:
    gpus: GpuUse | None  # None if it has none
    cgroup: Cgroup | None = None  # its counts miss nothing
    # CPU time, in seconds.
    reaped_cpu: float = 0.0  # of the processes that the runner has reaped
    reaped_before_sample: float = 0.0  # what that was when the latest sample was asked for
    cpu: float | None = None  # the most that it is known to have used
    # Memory, in bytes. See `Sample`.
    sampled_peak: int = 0
    largest_resident: int = 0
    most_mapped: int = 0
    # Those of its processes. An orphan that has exited shows nothing else of whose it was.
    sessions: set[int] = field(default_factory=set)
    groups: set[int] = field(default_factory=set)  # its process groups, for the fence
    # Its `Measured` events.
    report_interval: float = FIRST_REPORT_AFTER
    report_at_age: float = FIRST_REPORT_AFTER  # in seconds since its start

    def add_sample(self, sample: Sample) -> None:
        self.note_cpu(self.reaped_before_sample + sample.cpu_seconds)
        self.sampled_peak = max(self.sampled_peak, sample.memory)
        self.largest_resident = max(self.largest_resident, sample.largest_resident)
        self.most_mapped = max(self.most_mapped, sample.most_mapped)
        self.sessions, self.groups = sample.sessions, sample.groups

    def add_reaped(self, usage: resource.struct_rusage) -> None:
        self.reaped_cpu += usage.ru_utime + usage.ru_stime
        self.note_cpu(self.reaped_cpu)
        # A new process begins with the runner's own peak, so only a higher one says anything.
        if usage.ru_maxrss > INHERITED_MARGIN * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
            self.largest_resident = max(self.largest_resident, usage.ru_maxrss * 1024)

    def note_cpu(self, seconds: float) -> None:
        """Any count may miss a process that was being reaped, so the highest is kept."""
        self.cpu = max(self.cpu or 0.0, seconds)

    def used(self) -> wire.Used:
        # One process's peak shows what the samples missed, but it includes mapped files.
        peak = max(self.sampled_peak, self.largest_resident - self.most_mapped)
        if self.cgroup:
            self.cpu, peak = self.cgroup.cpu_seconds(), max(peak, self.cgroup.peak_memory())
        return {
            "cpu_seconds": None if self.cpu is None else round(self.cpu, 4),
            "peak_memory": peak or None,
            "gpu_utilization": self.gpus.utilization() if self.gpus else None,
        }
