"""The files in a runner's folder: their names, the attempts' records, and their expiry."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

PROTOCOL = 1  # the version of the requests, replies and records in `protocol/runner.py`
ADOPTED_PROTOCOLS = (PROTOCOL,)  # those of the runners that this release can work with
SOCKET, LOCK = "runner.sock", "runner.lock"
ATTEMPTS, FORGOTTEN, LOGS = "attempts", "forgotten", "logs"
UPLOADS, WORK, CODE = "uploads", "work", "code"
FAILPOINT = "failpoint"  # written by `raykorn chaos`; see `Server._trigger_failpoint`
EXPIRE_AFTER = 3600.0


def job_of(key: str) -> str:
    return key.partition(".")[0]


def append_record(
    folder: Path, key: str, record: wire.AttemptRecord, *, exclusive: bool = False
) -> None:
    """Add a line to an attempt's file. With `exclusive`, fail if the file exists."""
    path = f"{folder}/{ATTEMPTS}/{key}"  # building a Path would cost as much as the write
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | (os.O_EXCL if exclusive else 0)
    file = os.open(path, flags, 0o600)
    try:
        os.write(file, json.dumps(record).encode() + b"\n")
    finally:
        os.close(file)


def read_records(folder: Path) -> Iterator[tuple[str, wire.AttemptRecord]]:
    """The key of each attempt on disk, with the lines of its file merged."""
    for path in sorted((folder / ATTEMPTS).glob("*")):
        record: wire.AttemptRecord = {}
        with suppress(OSError, ValueError):  # a kill may have cut the last line short
            for line in path.read_bytes().splitlines():
                record.update(json.loads(line))
        yield path.name, record


def remove_expired(folder: Path, active_jobs: Container[str]) -> None:
    """Remove what has not been used for an hour, unless it belongs to an active job."""
    oldest_kept = time.time() - EXPIRE_AFTER
    for subfolder in (FORGOTTEN, UPLOADS, WORK, LOGS):
        for path in (folder / subfolder).glob("*"):
            with suppress(OSError):
                if path.name in active_jobs or path.stat().st_mtime >= oldest_kept:
                    continue
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
