"""What a runner keeps on disk."""

import json
import shutil
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

PROTOCOL = 1  # a runner outlives an upgrade, so raise this when requests or replies change
SOCKET, LOCK = "runner.sock", "runner.lock"
ATTEMPTS, FORGOTTEN, LOGS = "attempts", "forgotten", "logs"
UPLOADS, WORK, CODE = "uploads", "work", "code"
UNUSED_FOR = 3600.0

Json = dict[str, Any]


def job_of(key: str) -> str:
    return key.partition(".")[0]


def recorded(folder: Path) -> Iterator[tuple[str, Json]]:
    """Each attempt on disk, with all that was noted of it."""
    for path in sorted((folder / ATTEMPTS).glob("*")):
        notes: Json = {}
        with suppress(OSError, ValueError):  # the last line may be torn
            for line in path.read_bytes().splitlines():
                notes |= json.loads(line)
        yield path.name, notes


def expire(folder: Path, busy_jobs: Container[str]) -> None:
    for kind in (FORGOTTEN, UPLOADS, WORK, LOGS):
        for path in (folder / kind).glob("*"):
            with suppress(OSError):
                if path.name not in busy_jobs and path.stat().st_mtime < time.time() - UNUSED_FOR:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
