"""A sign of progress that does not wait in any queue: the modification time of an empty file.

Ray sends no reply until the actor's event loop has run every call that was ready. So behind a long
queue of calls, a healthy actor cannot be heard through Ray.
"""

import time
from contextlib import suppress
from pathlib import Path

INTERVAL = 0.1


class Heartbeat:
    def __init__(self, folder: Path, actor: str) -> None:
        self._path = folder / f".{actor}.heartbeat"
        self._next_beat = 0.0

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + INTERVAL
            with suppress(OSError):  # its answers to health checks still count
                self._path.touch()

    def last(self) -> int | None:
        """A value that changes with each beat."""
        try:
            return self._path.stat().st_mtime_ns
        except OSError:
            return None
