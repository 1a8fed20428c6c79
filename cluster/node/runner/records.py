"""What the runner must remember across its own death, in one append-only file.

Each change is a line of JSON, written before the runner acts on it. Nothing is synced: the file
has to outlive only the runner, because a machine's crash ends its Ray node too. When the file has
grown to several times its useful size, it is replaced by one line that says the same.

A forgotten attempt and a closed slot are kept only to block a late start. They are dropped after
an hour, or sooner if there are more than `MAX_REMEMBERED` newer ones.
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import time
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from .folder import ATTEMPTS, EXPIRE_AFTER, FORGOTTEN, RECORDS, read_merged

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

MAX_REMEMBERED = 200_000
MIN_COMPACTED_BYTES = 4 * 2**20  # a smaller file is left alone
GROWTH_BEFORE_COMPACTION = 4

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND


class Records:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        merged = read_merged(folder)
        self.attempts = merged["attempts"]  # by key: those started or ended, and not forgotten
        self.forgotten = merged["forgotten"]  # by key, oldest first: when it was forgotten
        self.closed = merged["closed"]  # by slot, oldest first: when it was recalled
        self._file = os.open(folder / RECORDS, _APPEND, 0o600)
        self._bytes_until_compaction = 0
        self._compact()

    def knows(self, key: str) -> bool:
        """Whether this attempt has started or ended here."""
        return key in self.attempts or key in self.forgotten

    # Each of these holds in memory even if it raises an OSError because the disk is full.

    def add(self, key: str, record: wire.AttemptRecord) -> None:
        self.attempts.setdefault(key, {}).update(record)
        self._append({"attempts": {key: record}})

    def forget(self, keys: list[str]) -> None:
        forgotten = dict.fromkeys(keys, int(time.time()))
        for key in keys:
            del self.attempts[key]
        self.forgotten.update(forgotten)
        self._append({"forgotten": forgotten})

    def close_slot(self, slot: str) -> None:
        self.closed[slot] = now = int(time.time())
        self._append({"closed": {slot: now}})

    def _append(self, line: wire.RecordLine) -> None:
        self._bytes_until_compaction -= _write_line(self._file, line)
        if self._bytes_until_compaction < 0:
            self._compact()

    def _compact(self) -> None:
        """If the disk is full, the old file stays in use."""
        self.forgotten, self.closed = _recent(self.forgotten), _recent(self.closed)
        self._bytes_until_compaction = MIN_COMPACTED_BYTES
        draft = self._folder / f"{RECORDS}.new"
        with suppress(OSError):
            file = os.open(draft, _APPEND | os.O_TRUNC, 0o600)
            try:
                size = _write_line(
                    file,
                    {"attempts": self.attempts, "forgotten": self.forgotten, "closed": self.closed},
                )
                draft.replace(self._folder / RECORDS)
                file, self._file = self._file, file
            finally:
                os.close(file)
            self._bytes_until_compaction = max(GROWTH_BEFORE_COMPACTION * size, MIN_COMPACTED_BYTES)
            for of_protocol_1 in (ATTEMPTS, FORGOTTEN):
                shutil.rmtree(self._folder / of_protocol_1, ignore_errors=True)


def _write_line(file: int, line: wire.RecordLine) -> int:
    """The newline comes first, so that a line that was cut short cannot spoil the next."""
    data = f"\n{json.dumps(line)}".encode()
    if os.write(file, data) < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return len(data)


def _recent(times: dict[str, int]) -> dict[str, int]:
    oldest_kept = time.time() - EXPIRE_AFTER
    newest = islice(times.items(), max(len(times) - MAX_REMEMBERED, 0), None)
    return {name: at for name, at in newest if at >= oldest_kept}
