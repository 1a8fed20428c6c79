"""One stream of one attempt, within a size cap. The node and the scheduler each keep a copy.

A log is stored in segments, and output beyond the cap is dropped from the middle:

    JOB/INDEX.ATTEMPT.STREAM               the head: the beginning, up to half the cap
    JOB/INDEX.ATTEMPT.STREAM.tail/OFFSET   the four newest segments, each up to an eighth of it

Offsets count all that was ever written, so a reader can tell how much was dropped. The supervisor
may remove any segment at any time, which leaves such a gap too.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

# Each stream's file descriptor in the task. `result` carries the outcome of a Python call.
RESULT = "result"
STREAMS = {"stdout": 1, "stderr": 2, RESULT: 3}
TAIL_SEGMENTS = 4
BLOCK = 4096  # a file takes whole blocks of the disk, and a folder takes one


def space_for(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


class Log:
    def __init__(self, folder: Path | str, key: str, stream: str) -> None:
        job, _, attempt = key.partition(".")
        self._head = f"{folder}/{job}/{attempt}.{stream}"  # a Path costs as much as a write
        self._tail = f"{self._head}.tail"

    def end(self) -> int:
        """The offset just after the last byte."""
        return self._end_of(self._segment_starts()[-1])

    def write(self, offset: int, data: bytes | memoryview, cap: int) -> int:
        """Bytes that the log has already are skipped. Bytes after a gap begin a new segment.

        Returns by how much the log's space on the disk has grown.
        """
        try:
            return self._write(offset, data, cap)
        except FileNotFoundError:  # the segment, or its folder, has just been removed
            return self._write(offset, data, cap)

    def _write(self, offset: int, data: bytes | memoryview, cap: int) -> int:
        starts, growth = self._segment_starts(), 0
        end, rest = self._end_of(starts[-1]), memoryview(data)
        if offset < end:
            rest, offset = rest[end - offset :], end
        while rest:
            segment_size = cap // 2 // TAIL_SEGMENTS if starts[-1] else cap // 2
            space = starts[-1] + segment_size - offset
            if offset > end or space <= 0:
                starts.append(offset)
                end = offset
                while len(starts) > 1 + TAIL_SEGMENTS:
                    growth -= _remove(self._path(starts.pop(1)))
                continue
            path, position = self._path(starts[-1]), offset - starts[-1]
            if not position:
                growth += _make_folders(os.path.dirname(path))
            written = _write_at(path, position, rest[:space])
            growth += space_for(position + written) - space_for(position)
            offset = end = offset + written
            rest = rest[written:]
        return growth

    def read(self, offset: int, limit: int) -> tuple[int, bytes]:
        """Up to `limit` of the first bytes kept at or after `offset`, and where they begin."""
        for start in self._segment_starts():
            with suppress(FileNotFoundError), open(self._path(start), "rb") as file:
                if data := os.pread(file.fileno(), limit, max(offset - start, 0)):
                    return max(offset, start), data
        return offset, b""

    def remove(self) -> None:
        Path(self._head).unlink(missing_ok=True)
        shutil.rmtree(self._tail, ignore_errors=True)

    def _segment_starts(self) -> list[int]:
        try:
            return [0, *sorted(map(int, os.listdir(self._tail)))]
        except FileNotFoundError:
            return [0]

    def _end_of(self, start: int) -> int:
        with suppress(FileNotFoundError):
            return start + os.stat(self._path(start)).st_size
        return start

    def _path(self, start: int) -> str:
        return f"{self._tail}/{start}" if start else self._head


def _make_folders(path: str) -> int:
    """Returns the space that the new ones take."""
    try:
        os.mkdir(path)
    except FileExistsError:
        return 0
    except FileNotFoundError:
        space = _make_folders(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        return space + BLOCK
    return BLOCK


def _remove(path: str) -> int:
    """Returns the space that it took."""
    with suppress(FileNotFoundError):
        size = os.stat(path).st_size
        os.unlink(path)
        return space_for(size)
    return 0


def _write_at(path: str, position: int, data: memoryview) -> int:
    """It does not append, so a replaced writer that repeats a write does no harm."""
    # A segment that has been removed must not come back with zeros in place of its bytes.
    file = os.open(path, os.O_WRONLY if position else os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        return os.pwrite(file, data, position)
    finally:
        os.close(file)
