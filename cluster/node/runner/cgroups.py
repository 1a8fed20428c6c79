"""`isolation.cgroups`: a cgroup v2 for each attempt.

The runner makes one cgroup beneath the one that it is in, and the attempts' beneath that. It writes
to no other. So it has only the controllers that its own cgroup already passes on. Without any, a
cgroup still holds every process of the attempt, counts their CPU time, and kills them all.
"""

from __future__ import annotations

import errno
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from .folder import CGROUP
from .procfs import cgroup_of, kill, read

CONTROLLERS = ("cpu", "memory")
CPU_PERIOD = 100_000  # microseconds
LEAST_CPU_QUOTA = 1000  # the kernel's own limit
REMOVAL_TIMEOUT = 5.0


class Cgroup:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.limits_memory = False

    def join(self) -> None:
        """Move the calling process in."""
        self._write("cgroup.procs", "0")

    def limit_cpu(self, cpus: float) -> None:
        self._write("cpu.max", f"{max(round(cpus * CPU_PERIOD), LEAST_CPU_QUOTA)} {CPU_PERIOD}")

    def limit_memory(self, limit: int) -> None:
        """Beyond it, the kernel kills all its processes together."""
        self._write("memory.max", str(limit))
        self._write("memory.oom.group", "1")
        with suppress(FileNotFoundError):  # the kernel may not account for swap
            self._write("memory.swap.max", "0")
        self.limits_memory = True

    def cpu_seconds(self) -> float:
        return self._counts("cpu.stat").get("usage_usec", 0) / 1e6

    def peak_memory(self) -> int:
        """The kernel's peak includes cached files, so those that are there now are taken off."""
        now, peak = self._counts("memory.stat"), int(read(f"{self.path}/memory.peak") or 0)
        return max(peak - now.get("file", 0) + now.get("shmem", 0) - now.get("kernel", 0), 0)

    def ran_out_of_memory(self) -> bool:
        """For its own limit, and not because the whole machine did."""
        events = self._counts("memory.events") if self.limits_memory else {}
        return bool(events.get("oom") and events.get("oom_kill"))

    def kill(self) -> None:
        try:
            self._write("cgroup.kill", "1")
        except OSError:  # Linux has it from 5.14 on
            for procs in self.path.rglob("cgroup.procs"):
                kill([*map(int, read(str(procs)).split())])

    def remove(self) -> bool:
        """Kill what is in it. Returns False if that has yet to die, so that it is still there."""
        with suppress(OSError):
            self.path.rmdir()
            return True
        self.kill()
        for folder, _, _ in os.walk(self.path, topdown=False):
            with suppress(OSError):
                os.rmdir(folder)
        return not self.path.exists()

    def _write(self, name: str, text: str) -> None:
        file = os.open(self.path / name, os.O_WRONLY)
        try:
            os.write(file, text.encode())
        finally:
            os.close(file)

    def _counts(self, name: str) -> dict[str, int]:
        words = read(f"{self.path}/{name}").decode().split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))


class Cgroups:
    """The runner's own cgroup, which it makes when it first needs it."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._name = name
        self._path: Path | None = None
        self.controllers: list[str] = []  # those of `CONTROLLERS` that it has
        self._dying: list[Cgroup] = []

    def open(self) -> Path:
        """Raises OSError."""
        if self._path is None:
            path = _own_cgroup() / self._name
            (self._folder / CGROUP).write_bytes(os.fsencode(path))  # for whoever has to clean up
            path.mkdir(exist_ok=True)
            offered = (path / "cgroup.controllers").read_text().split()
            for name in (name for name in CONTROLLERS if name in offered):
                with suppress(OSError):
                    (path / "cgroup.subtree_control").write_text(f"+{name}")
            self._path = path
            self.controllers = (path / "cgroup.subtree_control").read_text().split()
        return self._path

    def create(self, key: str, memory_limit: int | None) -> Cgroup:
        """Raises OSError."""
        cgroup = Cgroup(self.open() / key)
        cgroup.path.mkdir()
        try:
            if memory_limit and "memory" in self.controllers:
                cgroup.limit_memory(memory_limit)
        except OSError:
            cgroup.remove()
            raise
        return cgroup

    def key_of(self, pid: int) -> str:
        """The key of the attempt whose cgroup has the process, or nothing."""
        below = cgroup_of(pid).partition(f"/{self._name}/")[2] if self._path else ""
        return below.partition("/")[0]

    def remove(self, cgroup: Cgroup) -> None:
        if not cgroup.remove():
            self._dying.append(cgroup)

    def tick(self) -> None:
        self._dying = [cgroup for cgroup in self._dying if not cgroup.remove()]


def remove_cgroups(folder: Path) -> None:
    """Kill and remove all that a runner with this folder has made. This call blocks."""
    if path := read(str(folder / CGROUP)):
        cgroup, deadline = Cgroup(Path(os.fsdecode(path))), time.monotonic() + REMOVAL_TIMEOUT
        while not cgroup.remove():
            if time.monotonic() > deadline:
                return
            time.sleep(0.01)
        (folder / CGROUP).unlink(missing_ok=True)


def _own_cgroup() -> Path:
    own = Path(cgroup_of(os.getpid()))
    for line in os.fsdecode(read("/proc/self/mountinfo")).splitlines():
        fields, _, kind = line.partition(" - ")
        root, mount = (_unescape(field) for field in fields.split()[3:5])
        if kind.startswith("cgroup2 ") and own.is_relative_to(root):
            return mount / own.relative_to(root)
    raise OSError(errno.ENOENT, "cgroup v2 is not mounted")


def _unescape(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))
