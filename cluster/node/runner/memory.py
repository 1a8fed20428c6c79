"""How much memory a task's processes use."""

import os
from contextlib import suppress

from .procfs import read, with_descendants

PAGE_SIZE = os.sysconf("SC_PAGE_SIZE")


def usage_if_over_limit(roots: list[int], limit: int) -> int:
    """The bytes that these processes and their descendants use, or 0 if within the limit."""
    pids = with_descendants(roots)
    # The resident size is cheap to read, and is never less than the proportional size.
    if sum(map(_resident_size, pids)) <= limit:
        return 0
    used = sum(map(proportional_size, pids))
    return used if used > limit else 0


def _resident_size(pid: int) -> int:
    with suppress(IndexError):
        return int(read(f"/proc/{pid}/statm").split()[1]) * PAGE_SIZE
    return 0


def proportional_size(pid: int) -> int:
    """Mapped files do not count, and a page that forked processes share counts once in all."""
    lines = read(f"/proc/{pid}/smaps_rollup").splitlines()
    counted = (b"Pss_Anon:", b"Pss_Shmem:")
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(counted))
