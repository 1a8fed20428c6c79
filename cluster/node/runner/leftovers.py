"""Finds and kills the processes of tasks that their process groups do not reach."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Mapping
from contextlib import suppress

from .procfs import OWNER, children, environment


def find_orphans(owner_prefix: str, key_by_pid: Mapping[int, str]) -> dict[str, list[int]]:
    """The processes that became our children when their parents died, by their attempts' keys.

    `key_by_pid` has the first process of each running attempt. An orphan's attempt is found by its
    session, or else by its environment. The key is empty for one that has changed both.
    """
    orphans: dict[str, list[int]] = {}
    for pid in children(os.getpid()):
        if pid not in key_by_pid:
            with suppress(OSError):
                key = key_by_pid.get(os.getsid(pid))
                key = key or environment(pid).get(OWNER, "").removeprefix(owner_prefix)
                orphans.setdefault(key, []).append(pid)
    return orphans


def kill_all_owned(owner_prefix: str) -> None:
    """Kill every process whose environment says that it is a task of this node."""
    for _ in range(100):  # they may fork meanwhile
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        ours = [pid for pid in pids if environment(pid).get(OWNER, "").startswith(owner_prefix)]
        if not ours:
            return
        kill(ours)
        time.sleep(0.01)


def kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, signal.SIGKILL)
