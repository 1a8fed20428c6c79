"""One stream of one attempt, within a size cap. The node and the scheduler each keep a copy.

    JOB/INDEX.ATTEMPT.STREAM               the beginning, up to half the cap
    JOB/INDEX.ATTEMPT.STREAM.tail/OFFSET   the newest pieces, each up to an eighth

Offsets count all that was ever written, so a reader can tell how much was dropped.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

STREAMS = {"stdout": 1, "stderr": 2, "result": 3}  # the last is a pickled call's
PIECES = 4


class Log:
    def __init__(self, folder: Path, key: str, stream: str) -> None:
        job, _, attempt = key.partition(".")
        self._head = folder / job / f"{attempt}.{stream}"
        self._tail = folder / job / f"{attempt}.{stream}.tail"

    def end(self) -> int:
        start = self._starts()[-1]
        with suppress(FileNotFoundError):
            return start + self._path(start).stat().st_size
        return start

    def write(self, offset: int, data: bytes, cap: int) -> None:
        """What it has already is skipped. What comes after a gap begins a new piece."""
        starts, end = self._starts(), self.end()
        data, offset = data[max(end - offset, 0) :], max(offset, end)
        while data:
            room = starts[-1] + (cap // 2 // PIECES if starts[-1] else cap // 2) - offset
            if offset > end or room <= 0:
                starts.append(end := offset)
                while len(starts) > 1 + PIECES:
                    self._path(starts.pop(1)).unlink(missing_ok=True)
                continue
            path = self._path(starts[-1])
            if offset == starts[-1]:
                path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                end = offset = offset + file.write(data[:room])
            data = data[room:]

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """The first bytes that are kept from this offset on, and where they begin."""
        for start in self._starts():
            with suppress(FileNotFoundError), self._path(start).open("rb") as file:
                if data := os.pread(file.fileno(), limit, max(offset - start, 0)):
                    return max(offset, start), data
        return offset, b""

    def remove(self) -> None:
        self._head.unlink(missing_ok=True)
        shutil.rmtree(self._tail, ignore_errors=True)

    def _starts(self) -> list[int]:
        try:
            return [0, *sorted(map(int, os.listdir(self._tail)))]
        except FileNotFoundError:
            return [0]

    def _path(self, start: int) -> Path:
        return self._tail / str(start) if start else self._head
