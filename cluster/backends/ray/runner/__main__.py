import ctypes
import fcntl
import os
import sys
from pathlib import Path

from raykorn.cluster.backends.ray.runner.procfs import environment
from raykorn.cluster.backends.ray.runner.server import Server
from raykorn.cluster.backends.ray.runner.tasks import Tasks


def main(folder: Path, node: str, owner: str, raylet: int, keep_logs: float) -> None:
    if os.fork():  # Ray kills an actor's direct children, but not their orphans
        return
    os.setsid()
    lock = os.open(folder / "runner.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER
    # Tasks get the node's environment, not that of a Ray worker, and none of our credentials.
    private = ("RAY_", "RAYKORN_TOKEN", "SPT_NOENV")
    inherited = {name: v for name, v in environment(raylet).items() if not name.startswith(private)}
    Server(folder, Tasks(folder, node, owner, inherited), raylet, keep_logs).serve()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), float(sys.argv[5]))
