"""The spans that an actor has recorded and not yet passed on, in files that outlive a kill.

A span's parent is often another actor's. If a killed actor lost its last spans, the children that
other actors had exported would have no parent. So an actor appends its spans to a file before it
sends the messages that follow from them. That is one write to the page cache, and no sync.

The tracer takes the file many times a second, and deletes it once its spans are stored and
exported. The actor's next incarnation passes on any that are left. A kill just before the deletion
therefore repeats some spans, and no kill loses any.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

import msgspec

from raykorn.tracing.spans import Span, SpanRecord

LENGTH_BYTES = 4  # each entry of a file begins with its length

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[list[SpanRecord], list[Span]]).decode


@dataclass
class Segment:
    """One file of the spool, and what it holds."""

    path: Path
    records: list[SpanRecord] = field(default_factory=list)  # of tasks and jobs
    spans: list[Span] = field(default_factory=list)  # of starts and stops

    def delete(self) -> None:
        with suppress(OSError):
            self.path.unlink()


class Spool:
    """One thread appends, and another takes."""

    def __init__(self, folder: Path, cluster: str, actor: str) -> None:
        self._prefix = folder / f"{actor}.{cluster}"
        self._left_over = _files(folder, cluster, actor)  # by earlier incarnations
        self._lock = threading.Lock()
        self._segment: Segment | None = None  # the one that is being filled
        self._file: FileIO | None = None  # its file, unless the disk has refused that

    def append(self, records: Sequence[SpanRecord], spans: Sequence[Span]) -> None:
        entry = _encode((records, spans))
        with self._lock, suppress(OSError):  # with a full disk, the spans are only in memory
            is_new = self._segment is None
            self._segment = self._segment or Segment(Path(f"{self._prefix}.{time.time_ns()}.spool"))
            self._segment.records += records
            self._segment.spans += spans
            if is_new:
                self._file = FileIO(self._segment.path, "a")
            if self._file:
                self._file.write(len(entry).to_bytes(LENGTH_BYTES, "big") + entry)

    def take(self) -> Iterator[Segment]:
        """All that has not been taken before, oldest first."""
        while self._left_over:
            yield _read(self._left_over.pop(0))
        with self._lock:
            segment, file, self._segment, self._file = self._segment, self._file, None, None
        if file:
            with suppress(OSError):
                file.close()
        if segment:
            yield segment


def spooled(folder: Path, cluster: str, actor: str = "*") -> list[Segment]:
    """For a reader, which should read the store next, so as to miss nothing that moves there."""
    return [_read(path) for path in _files(folder, cluster, actor)]


def _files(folder: Path, cluster: str, actor: str) -> list[Path]:
    return sorted(folder.glob(f"{actor}.{cluster}.*.spool"))


def _read(path: Path) -> Segment:
    """Its last entry may have been cut short, and the file may have been deleted just now."""
    segment = Segment(path)
    with suppress(OSError, msgspec.DecodeError):
        rest = memoryview(path.read_bytes())
        while rest:
            end = LENGTH_BYTES + int.from_bytes(rest[:LENGTH_BYTES], "big")
            records, spans = _decode(rest[LENGTH_BYTES:end])
            segment.records += records
            segment.spans += spans
            rest = rest[end:]
    return segment
