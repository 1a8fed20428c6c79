"""Becomes the node's runner daemon, unless there is one already. The agent runs this."""

import ctypes
import fcntl
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

from .folder import LOCK
from .server import Server

PR_SET_CHILD_SUBREAPER = 36


def main(folder: Path, node: str, owner: str, raylet_pid: int) -> None:
    if os.fork():  # Ray kills an actor's direct children, but not their orphans
        return
    os.setsid()
    # The agent's event loop may pass on descriptors of its own, which every task would inherit.
    os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    # A task's orphaned processes then become our children, so that we can find and kill them.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each task takes two pipes
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
    _copy_priorities_of(raylet_pid)
    Server(folder, node, owner, raylet_pid).serve()


def _copy_priorities_of(pid: int) -> None:
    """Ray lowers its workers' CPU priority, and makes them the OOM killer's first choice.

    We inherit both from the agent, and undo them as far as we have permission to.
    """
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, pid))
    with suppress(OSError):
        score = Path(f"/proc/{pid}/oom_score_adj").read_bytes()
        Path("/proc/self/oom_score_adj").write_bytes(score)


if __name__ == "__main__":
    main(Path(sys.argv[1]), node=sys.argv[2], owner=sys.argv[3], raylet_pid=int(sys.argv[4]))
