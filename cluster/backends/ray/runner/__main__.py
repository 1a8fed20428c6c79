import ctypes
import fcntl
import os
import sys
from pathlib import Path

from raykorn.cluster.backends.ray.runner.procfs import environment
from raykorn.cluster.backends.ray.runner.server import Server
from raykorn.cluster.backends.ray.runner.tasks import Tasks


def without_ray(env: dict[str, str]) -> dict[str, str]:
    """The node's environment as it was before Ray, and with none of our credentials."""
    env = {k: v for k, v in env.items() if not k.startswith(("RAY_", "RAYKORN_TOKEN", "SPT_NOENV"))}
    for name, rays in (("LD_PRELOAD", "/ray/core/"), ("PYTHONBREAKPOINT", "ray.util.")):
        if own := [part for part in env.pop(name, "").split(":") if part and rays not in part]:
            env[name] = ":".join(own)
    return env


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
    Server(
        folder, Tasks(folder, node, owner, without_ray(environment(raylet))), raylet, keep_logs
    ).serve()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4]), float(sys.argv[5]))
