"""Samples the CPU time and the memory of tasks' processes, on a thread of its own.

To count shared pages once, the kernel must walk a process's page tables. That can take a second
for a large process, and waits for any driver that holds them. So the event loop does not do it.
"""

from __future__ import annotations

import os
import re
import threading
import time
from queue import SimpleQueue
from typing import NamedTuple

from .memory import proportional_size
from .procfs import TICKS_PER_SECOND, children, read

CPU_SHARE = 0.02  # the most of one CPU that the thread takes; with more processes, it rests longer

_SIZES = re.compile(rb"^(VmSize|VmHWM|VmRSS|RssFile):\s*(\d+) kB", re.MULTILINE)


class Sample(NamedTuple):
    """What some processes and their descendants have used. Sizes are in bytes."""

    cpu_seconds: float  # with that of the children that they have reaped
    memory: int  # anonymous and shared, now; 0 if it is known to be no new peak
    largest_resident: int  # the highest resident size that any one of them has had
    most_mapped: int  # the most of mapped files that any one of them has resident now
    sessions: set[int]
    groups: set[int]  # their process groups


class Subject(NamedTuple):
    roots: list[int]  # a task's first process and its orphans
    peak_memory: int  # so far


class Sampler:
    """It works on one batch at a time. A batch has the subjects by attempt's key."""

    def __init__(self) -> None:
        self._batches: SimpleQueue[dict[str, Subject]] = SimpleQueue()
        self._samples: SimpleQueue[tuple[str, Sample]] = SimpleQueue()
        self.is_free = True  # the last batch, and the rest after it, are over
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, batch: dict[str, Subject]) -> None:
        self.is_free = False
        self._batches.put(batch)

    def take_samples(self) -> list[tuple[str, Sample]]:
        return [self._samples.get() for _ in range(self._samples.qsize())]

    def _work(self) -> None:
        while True:
            batch, began = self._batches.get(), time.thread_time()
            for key, subject in batch.items():
                self._samples.put((key, sample(subject)))
            time.sleep((time.thread_time() - began) * (1 / CPU_SHARE - 1))
            self.is_free = True


def sample(subject: Subject) -> Sample:
    """A parent is read before its children, so one that is reaped meanwhile never counts twice."""
    ticks = largest = mapped = 0
    sessions: set[int] = set()
    groups: set[int] = set()
    resident: dict[int, int] = {}  # by pid: its anonymous and shared memory
    found: list[tuple[int, dict[bytes, int]]] = [(pid, {}) for pid in subject.roots]
    for pid, parents_sizes in found:  # the list grows as we walk it
        if not (stat := _stat(pid)):
            continue
        ticks += _ticks(stat)
        groups.add(int(stat[2]))
        sessions.add(int(stat[3]))
        sizes = {name: int(kb) * 1024 for name, kb in _SIZES.findall(read(f"/proc/{pid}/status"))}
        # A zombie has no sizes. Between `vfork` and `exec`, a child shows its parent's memory.
        if b"RssFile" in sizes and sizes != parents_sizes:
            resident[pid] = sizes[b"VmRSS"] - sizes[b"RssFile"]
            largest, mapped = max(largest, sizes[b"VmHWM"]), max(mapped, sizes[b"RssFile"])
        found += ((child, sizes) for child in children(pid))
    memory = sum(resident.values())
    if len(resident) > 1:
        memory = _memory_together(list(resident)) if memory > subject.peak_memory else 0
    return Sample(ticks / TICKS_PER_SECOND, memory, largest, mapped, sessions, groups)


def cpu_seconds(pids: list[int]) -> float:
    """Of these processes and the children that they have reaped. This never waits."""
    return sum(_ticks(_stat(pid)) for pid in pids) / TICKS_PER_SECOND


def _memory_together(pids: list[int]) -> int:
    sizes = {pid: proportional_size(pid) for pid in pids}
    # One that has exited meanwhile has left its share of the pages to those that were read later.
    return sum(size for pid, size in sizes.items() if os.access(f"/proc/{pid}/exe", os.F_OK))


def _stat(pid: int) -> list[bytes]:
    """The fields after the process's name, or none if it has gone."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 15)


def _ticks(stat: list[bytes]) -> int:
    return sum(map(int, stat[11:15]))  # utime, stime, cutime and cstime
