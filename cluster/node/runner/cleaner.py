"""Waits for its runner to die, and then kills all that the runner's tasks have left.

On a node that is cut off no new runner comes to do that, and `kill_switch.py` knows only the
process groups that the runner had seen.
"""

import fcntl
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

from .cgroups import remove_cgroups
from .folder import LOCK
from .leftovers import kill_all_owned


def main(folder: Path, owner_prefix: str) -> None:
    sys.stdin.read()
    if _take_lock(folder):  # or else a new runner has come, whose tasks must live
        kill_all_owned(owner_prefix)
        remove_cgroups(folder)


def _take_lock(folder: Path) -> bool:
    """It is held until this process exits. The dead runner may take a moment to let go of it."""
    try:
        lock = os.open(folder / LOCK, os.O_RDONLY)
    except FileNotFoundError:  # the folder has been deleted
        return True
    for _ in range(50):
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.02)
    return False


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
