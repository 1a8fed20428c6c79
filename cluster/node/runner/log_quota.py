"""Holds all writers of the scheduler's logs to one total size, and records what that has cost.

The writers are a local cluster's runners, or a joined cluster's log writer. They share two things
in the folder of logs with the supervisor's `LogRetention`:

    quota            the space that the logs take, which everyone adds to, and the limit on that
    lost/JOB.CAUSE   an empty file, made before any of the job's output is dropped or removed

The supervisor sets the limit, and removes logs so that it is seldom reached. The writers drop
what would pass it, so it holds however fast they write, and while the supervisor is down.
"""

from __future__ import annotations

import fcntl
import os
import struct
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .folder import job_of
from .logs import BLOCK, RESULT, Log

QUOTA, LOST = "quota", "lost"
# Why output was lost: to `retention.total_log_size`, to a nearly full disk, or to `retention.logs`.
TOTAL_CAP, FULL_DISK, AGE = CAUSES = "total-cap", "full-disk", "age"
# The last bytes below the limit are only for writes of up to a block, so that a flood does not
# cost the quiet tasks their lines.
KEPT_FOR_SMALL_WRITES = 4 * 2**20

_USED, _LIMIT = struct.Struct("q"), struct.Struct("q?")  # the file has one, and then the other


class Balance(NamedTuple):
    used: int  # bytes, as `logs.space_for` counts them
    limit: int
    is_set_by_disk: bool  # the disk's free space gives a lower limit than the cap does


class LogQuota:
    def __init__(self, folder: Path | str) -> None:
        self._folder = folder
        self._file = f"{folder}/{QUOTA}"  # opened for each use, since someone may delete it
        self._unrecorded = 0  # what `add` could not put in the file yet

    def write(self, key: str, stream: str, offset: int, data: bytes | memoryview, cap: int) -> None:
        """As `Log.write`, unless there is no room. A call's result is written even then."""
        if stream != RESULT and (balance := self.balance()):
            kept = KEPT_FOR_SMALL_WRITES if len(data) > BLOCK else 0
            if balance.used + len(data) + kept > balance.limit:
                self.note_loss(job_of(key), FULL_DISK if balance.is_set_by_disk else TOTAL_CAP)
                return
        self.add(Log(self._folder, key, stream).write(offset, data, cap))

    def balance(self) -> Balance | None:
        """None until the supervisor has set a limit."""
        with suppress(OSError, struct.error):
            file = os.open(self._file, os.O_RDONLY)
            try:
                data = os.read(file, _USED.size + _LIMIT.size)
            finally:
                os.close(file)
            used = _USED.unpack_from(data)[0] + self._unrecorded
            return Balance(used, *_LIMIT.unpack_from(data, _USED.size))
        return None

    def add(self, space: int) -> None:
        """It never waits for the lock, whose holder may have been suspended."""
        self._unrecorded += space
        if not self._unrecorded:
            return
        try:
            file = os.open(self._file, os.O_RDWR)
        except OSError:
            self._unrecorded = 0  # the supervisor counts everything when it makes the file
            return
        with suppress(OSError, struct.error):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (used,) = _USED.unpack(os.pread(file, _USED.size, 0))
            os.pwrite(file, _USED.pack(used + self._unrecorded), 0)
            self._unrecorded = 0
        os.close(file)

    def set_limit(self, limit: int, is_set_by_disk: bool) -> None:
        file = os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            os.pwrite(file, _LIMIT.pack(limit, is_set_by_disk), _USED.size)
        finally:
            os.close(file)

    def note_loss(self, job: str, cause: str) -> None:
        with suppress(OSError):  # the disk may be too full even for this
            os.close(os.open(self._marker(job, cause), os.O_WRONLY | os.O_CREAT, 0o666))

    def causes_of_loss(self, job: str) -> list[str]:
        return [cause for cause in CAUSES if os.access(self._marker(job, cause), os.F_OK)]

    def _marker(self, job: str, cause: str) -> str:
        return f"{self._folder}/{LOST}/{job}.{cause}"


@cache
def quota_of(folder: Path | str) -> LogQuota:
    """The one that all of this process's writes to that folder go through."""
    return LogQuota(folder)
