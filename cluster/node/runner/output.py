"""Copies tasks' output from their pipes to logs, and offers it until the scheduler has a copy."""

from __future__ import annotations

import base64
import os
import selectors
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .folder import LOGS
from .logs import STREAMS, Log

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

CHUNK_BYTES = 2**20
MAX_REPORT_BYTES = 4 * CHUNK_BYTES


@dataclass(eq=False)
class Stream:
    key: str  # its attempt's
    name: str  # one of STREAMS
    log: Log  # the node's copy
    pipe: int | None = None  # the end that we read, until it is closed
    end: int = 0  # how many bytes the task has written
    copied: int = 0  # the offset that the scheduler has acknowledged


class Output:
    def __init__(self, folder: Path, selector: selectors.BaseSelector) -> None:
        self._folder = folder / LOGS
        self._selector = selector
        self._streams: dict[str, dict[str, Stream]] = {}  # by attempt's key, then by name
        # An ordered set of the streams with output that the scheduler has not acknowledged.
        self.uncopied: dict[Stream, None] = {}

    def open(self, key: str, names: list[str], cap: int, write_ends: dict[int, int]) -> None:
        """Make a pipe for each stream, and put its write end under the task's descriptor.

        The caller passes `write_ends` in, so that it can close them even if this fails midway.
        """
        for name in names:
            stream = self._add(key, name)
            stream.pipe, write_ends[STREAMS[name]] = os.pipe()
            os.set_blocking(stream.pipe, False)
            self._selector.register(
                stream.pipe, selectors.EVENT_READ, partial(self._read, stream, cap)
            )

    def adopt(self, key: str) -> None:
        """Offer the logs that an earlier runner left for this attempt."""
        for name in STREAMS:
            stream = self._add(key, name)
            stream.end = stream.log.end()
            if stream.end:
                self.uncopied[stream] = None

    def close(self, key: str) -> None:
        """Read what is left in an attempt's pipes, and close them."""
        for stream in self._streams.get(key, {}).values():
            if stream.pipe is not None:
                read = self._selector.get_key(stream.pipe).data
                read()  # a chunk is at least as large as a pipe, so once is enough
                self._close(stream)

    def forget(self, key: str) -> None:
        for stream in self._streams.pop(key, {}).values():
            self.uncopied.pop(stream, None)
            if stream.end:
                stream.log.remove()

    def acknowledge(self, positions: list[wire.LogPosition]) -> None:
        for key, name, offset in positions:
            if stream := self._streams.get(key, {}).get(name):
                stream.copied = max(stream.copied, offset)
                self.uncopied.pop(stream, None)
                if stream.copied < stream.end:  # it goes to the back, so that no stream starves
                    self.uncopied[stream] = None

    def next_chunks(self) -> tuple[list[wire.LogChunk], set[str]]:
        """The output for one report, and the keys of the attempts that have more than fitted.

        Closed streams go first, because an exit is not reported before its output.
        """
        chunks: list[wire.LogChunk] = []
        incomplete = set()
        space = MAX_REPORT_BYTES
        for stream in sorted(self.uncopied, key=lambda stream: stream.pipe is not None):
            offset = stream.copied
            while offset < stream.end and space > 0:
                offset, data = stream.log.read(offset, min(space, CHUNK_BYTES))
                if not data:  # the disk was full, so skip what was lost
                    offset = stream.end
                text = base64.b64encode(data).decode()
                chunks.append(
                    {"key": stream.key, "stream": stream.name, "at": offset, "data": text}
                )
                offset += len(data)
                space -= len(data)
            if offset < stream.end:
                incomplete.add(stream.key)
        return chunks, incomplete

    def _add(self, key: str, name: str) -> Stream:
        stream = Stream(key, name, Log(self._folder, key, name))
        self._streams.setdefault(key, {})[name] = stream
        return stream

    def _read(self, stream: Stream, cap: int) -> None:
        if stream.pipe is None:  # it was closed after the selector had found it ready
            return
        with suppress(BlockingIOError):
            data = os.read(stream.pipe, CHUNK_BYTES)
            if not data:
                self._close(stream)
                return
            with suppress(OSError):  # a full disk must not stop the task
                stream.log.write(stream.end, data, cap)
            stream.end += len(data)
            self.uncopied[stream] = None

    def _close(self, stream: Stream) -> None:
        if stream.pipe is not None:
            self._selector.unregister(stream.pipe)
            os.close(stream.pipe)
            stream.pipe = None
