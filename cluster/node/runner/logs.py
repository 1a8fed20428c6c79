"""One stream of one attempt, within a size cap. The node and the scheduler each keep a copy.

A log is stored in segments, and output beyond the cap is dropped from the middle:

    JOB/INDEX.ATTEMPT.STREAM               the head: the beginning, up to half the cap
    JOB/INDEX.ATTEMPT.STREAM.tail/OFFSET   the four newest segments, each up to an eighth of it

Offsets count all that was ever written, so a reader can tell how much was dropped.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

# Each stream's file descriptor in the task. `result` carries the outcome of a Python call.
STREAMS = {"stdout": 1, "stderr": 2, "result": 3}
TAIL_SEGMENTS = 4


class Log:
    def __init__(self, folder: Path, key: str, stream: str) -> None:
        job, _, attempt = key.partition(".")
        self._head = folder / job / f"{attempt}.{stream}"
        self._tail = folder / job / f"{attempt}.{stream}.tail"

    def end(self) -> int:
        """The offset just after the last byte."""
        start = self._segment_starts()[-1]
        with suppress(FileNotFoundError):
            return start + self._path(start).stat().st_size
        return start

    def write(self, offset: int, data: bytes, cap: int) -> None:
        """Bytes that the log has already are skipped. Bytes after a gap begin a new segment."""
        starts, end = self._segment_starts(), self.end()
        if offset < end:
            data, offset = data[end - offset :], end
        while data:
            segment_size = cap // 2 // TAIL_SEGMENTS if starts[-1] else cap // 2
            space = starts[-1] + segment_size - offset
            if offset > end or space <= 0:
                starts.append(offset)
                end = offset
                while len(starts) > 1 + TAIL_SEGMENTS:
                    self._path(starts.pop(1)).unlink(missing_ok=True)
                continue
            path = self._path(starts[-1])
            if offset == starts[-1]:
                path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                offset += file.write(data[:space])
            end = offset
            data = data[space:]

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Up to `limit` of the first bytes kept at or after `offset`, and where they begin."""
        for start in self._segment_starts():
            with suppress(FileNotFoundError), self._path(start).open("rb") as file:
                if data := os.pread(file.fileno(), limit, max(offset - start, 0)):
                    return max(offset, start), data
        return offset, b""

    def remove(self) -> None:
        self._head.unlink(missing_ok=True)
        shutil.rmtree(self._tail, ignore_errors=True)

    def _segment_starts(self) -> list[int]:
        try:
            return [0, *sorted(map(int, os.listdir(self._tail)))]
        except FileNotFoundError:
            return [0]

    def _path(self, start: int) -> Path:
        return self._tail / str(start) if start else self._head
