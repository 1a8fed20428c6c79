"""How much memory a task's processes use."""

import os
from contextlib import suppress
from pathlib import Path

from .procfs import children

PAGE = os.sysconf("SC_PAGE_SIZE")


def excess(roots: list[int], limit: int) -> int:
    """What these processes and all below them use, if that is above the limit. Else zero."""
    pids = list(roots)
    for pid in pids:
        pids += children(pid)
    if sum(map(_resident, pids)) <= limit:  # cheap, and never too low
        return 0
    used = sum(map(_own, pids))
    return used if used > limit else 0


def _resident(pid: int) -> int:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/statm").read_bytes().split()[1]) * PAGE
    return 0


def _own(pid: int) -> int:
    """Mapped files do not count, and pages that forks share count once."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_bytes().splitlines()
        kinds = (b"Pss_Anon:", b"Pss_Shmem:")
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(kinds))
    return 0
