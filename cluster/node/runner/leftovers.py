"""Finds and kills the processes of tasks that their process groups do not reach."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from .cgroups import Cgroups
from .procfs import OWNER, environment, kill, own_children, real_uid, with_descendants
from .running import RunningTask


def find_orphans(
    owner_prefix: str, tasks: Collection[RunningTask], helpers: Collection[int], cgroups: Cgroups
) -> dict[str, list[int]]:
    """Our children other than tasks' first processes and our `helpers`, by their attempts' keys.

    They are what `exec` started, and the processes whose parents have died. One's attempt is found
    by its session, its cgroup, its pid or its environment. The key is empty if none of these tells.
    """
    key_by_session = {task.pid: task.key for task in tasks}
    orphans: dict[str, list[int]] = {}
    for pid in own_children():
        if pid not in key_by_session and pid not in helpers:
            with suppress(OSError):
                key = key_by_session.get(os.getsid(pid)) or cgroups.key_of(pid)
                key = key or next((task.key for task in tasks if pid in task.known_pids), "")
                key = key or _marked_key(pid, owner_prefix, tasks)
                orphans.setdefault(key, []).append(pid)
    return orphans


def _marked_key(pid: int, owner_prefix: str, tasks: Collection[RunningTask]) -> str:
    """A user must not be able to charge a process to another's task by copying its mark."""
    key = environment(pid).get(OWNER, "").removeprefix(owner_prefix)
    if task := next((task for task in tasks if task.key == key), None):
        account = task.isolation.account
        return key if real_uid(pid) == (account.uid if account else os.getuid()) else ""
    return key


def kill_session(leader: int, variable: str, value: str) -> None:
    """Kill a child of ours and its descendants, with the orphans that have its session or mark."""
    roots = []
    for pid in own_children():
        with suppress(OSError):
            if os.getsid(pid) == leader or environment(pid).get(variable) == value:
                roots.append(pid)
    kill(with_descendants(roots))


def kill_all_owned(owner_prefix: str) -> None:
    """Kill every process whose environment says that it is a task of this node."""
    kill_all_marked(lambda mark: mark.startswith(owner_prefix))


def kill_all_marked(matches: Callable[[str], bool]) -> None:
    """Kill every process whose RAYKORN_OWNER this accepts."""
    for _ in range(100):  # they may fork meanwhile
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        ours = [pid for pid in pids if matches(environment(pid).get(OWNER, ""))]
        if not ours:
            return
        kill(ours)
        time.sleep(0.01)
