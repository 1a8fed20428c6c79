"""Identifies processes through /proc, so that we signal only our own."""

from __future__ import annotations

import os
import signal
import socket
import struct
import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

OWNER = "RAYKORN_OWNER"  # in the environment of every process that a cluster starts
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


def identity(pid: int) -> str | None:
    """The boot id and the process's start time, which differ when a pid is reused.

    None if the process has exited.
    """
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split(None, 20)  # after the name
    return f"{_boot_id()}/{int(fields[19])}" if fields and fields[0] != b"Z" else None


def birth_of_new_child() -> str:
    """Like `identity`, with the present time. That is cheaper, and enough for `kill_recorded`."""
    ticks = time.clock_gettime_ns(time.CLOCK_BOOTTIME) * TICKS_PER_SECOND // 10**9
    return f"{_boot_id()}/{ticks}"


def read(path: str) -> bytes:
    """A whole file, or nothing if its process has gone. `open` takes several times as long."""
    try:
        file = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(file, 2**14), b""))
        finally:
            os.close(file)
    except OSError:
        return b""


@cache
def _boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def environment(pid: int) -> dict[str, str]:
    return parse_environment(read(f"/proc/{pid}/environ"))


def parse_environment(data: bytes) -> dict[str, str]:
    """Read variables in the form that `env -0` prints."""
    pairs = (os.fsdecode(entry).partition("=") for entry in data.split(b"\0"))
    return {name: value for name, _, value in pairs if name}


def cgroup_of(pid: int) -> str:
    """Its path in the cgroup v2 hierarchy."""
    return os.fsdecode(read(f"/proc/{pid}/cgroup")).rpartition("0::")[2].rstrip("\n")


def real_uid(pid: int) -> int | None:
    fields = read(f"/proc/{pid}/status").partition(b"\nUid:")[2].split(None, 1)
    return int(fields[0]) if fields else None


def children(pid: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            found += map(int, read(f"/proc/{pid}/task/{thread}/children").split())
    return found


def own_children() -> list[int]:
    """The runner's main thread starts every process, and the kernel gives it the orphans."""
    return [*map(int, read(f"/proc/self/task/{os.getpid()}/children").split())]


def with_descendants(roots: list[int]) -> list[int]:
    pids = list(roots)
    for pid in pids:  # the list grows as we walk it
        pids += children(pid)
    return pids


def kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)


class Peer(NamedTuple):
    """The process at the other end of a Unix socket."""

    pid: int
    uid: int
    gid: int


def peer_of(connection: socket.socket) -> Peer:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return Peer(*struct.unpack("3i", credentials))


def kill_peer(connection: socket.socket) -> None:
    kill([peer_of(connection).pid])


def kill_recorded(record: wire.AttemptRecord) -> None:
    """Kill an attempt's process group, if the recorded pid is still its first process."""
    recorded, found = record.get("birth"), "pid" in record and identity(record["pid"])
    if recorded and found:
        (boot, ticks), (found_boot, found_ticks) = recorded.split("/"), found.split("/")
        # A process that has reused the pid was started after the record was made.
        if found_boot == boot and int(found_ticks) <= int(ticks):
            signal_group(record["pid"], signal.SIGKILL)


def signal_group(group: int, number: int) -> bool:
    """Signal a process group. Returns whether it still has a member."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True
