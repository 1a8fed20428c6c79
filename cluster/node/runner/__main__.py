import ctypes
import fcntl
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

from .folder import LOCK
from .server import Server


def main(folder: Path, node: str, owner: str, raylet: int) -> None:
    if os.fork():  # Ray kills an actor's direct children, but not their orphans
        return
    os.setsid()
    lock = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each task takes two pipes
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
    # Ray makes its workers nice, and the first to be killed for memory. Undo what we may.
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, raylet))
    with suppress(OSError):
        score = Path(f"/proc/{raylet}/oom_score_adj").read_bytes()
        Path("/proc/self/oom_score_adj").write_bytes(score)
    Server(folder, node, owner, raylet).serve()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]))
