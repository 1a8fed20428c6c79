"""Tells our processes from strangers, by /proc."""

import os
import signal
import socket
import struct
from contextlib import suppress
from functools import cache
from pathlib import Path

from .folder import Json

OWNER = "RAYKORN_OWNER"  # in the environment of every process that a cluster starts


def birth(pid: int) -> str | None:
    """What tells a live process from a later one with the same pid."""
    with suppress(OSError), open(f"/proc/{pid}/stat", "rb", 0) as stat:
        fields = stat.read(4096).rpartition(b")")[2].split()
        if fields and fields[0] != b"Z":
            return f"{_boot()}/{int(fields[19])}"
    return None


@cache
def _boot() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def environment(pid: int) -> dict[str, str]:
    with suppress(OSError):
        pairs = (
            os.fsdecode(entry).partition("=")
            for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        )
        return {name: value for name, _, value in pairs if name}
    return {}


def children(pid: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(OSError):
                found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split())
    return found


def kill_peer(connection: socket.socket) -> None:
    """Kill the process at the other end of a Unix socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    with suppress(ProcessLookupError):
        os.kill(struct.unpack("3i", credentials)[0], signal.SIGKILL)


def kill_recorded(notes: Json) -> None:
    if "pid" in notes and notes["birth"] and birth(notes["pid"]) == notes["birth"]:
        signal_group(notes["pid"], signal.SIGKILL)


def signal_group(group: int, number: int) -> bool:
    """Returns whether it still has a member."""
    try:
        os.killpg(group, number)
    except OSError:
        return False
    return True
