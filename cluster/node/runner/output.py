"""Copies tasks' output from their pipes to logs.

A node that shares the scheduler's disk writes each log in its final place. Any other node writes
its own copy, and offers that to the scheduler's log writer until it has been stored.

A running task's stream is offered at most one chunk at a time, and at a limited rate. The copy of
a task that writes faster than that skips what the cap has dropped meanwhile, so most of a flood
never travels. What is left when the task ends is offered at once.
"""

from __future__ import annotations

import base64
import fcntl
import os
import selectors
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from .folder import LOGS
from .log_quota import LogQuota, quota_of
from .logs import STREAMS, Log

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

CHUNK_BYTES = 2**20
MAX_REPLY_BYTES = 4 * CHUNK_BYTES
# The pipe of a stream that has had a chunk is enlarged to hold one, so that it takes fewer reads.
# Linux limits the total size of a user's pipes, so only a few are.
MAX_LARGE_PIPES = 16

_BUFFER = memoryview(bytearray(CHUNK_BYTES))  # `os.read` would allocate this much for each read


class LogSettings(NamedTuple):
    cap: int  # the most bytes to keep of each stream
    shared_folder: str  # the scheduler's folder of logs, if this node can write to it


@dataclass(eq=False, slots=True)
class Stream:
    key: str  # its attempt's
    name: str  # one of STREAMS
    log: Log
    quota: LogQuota | None = None  # if the log is the scheduler's own, and so needs no copying
    cap: int = 0
    pipe: int | None = None  # the end that we read, until it is closed
    is_open: bool = True  # its attempt has not ended
    end: int = 0  # how many bytes the task has written
    copied: int = 0  # the offset that the scheduler has acknowledged


class Output:
    def __init__(self, folder: Path, selector: selectors.BaseSelector) -> None:
        self._folder = str(folder / LOGS)
        self._selector = selector
        self._streams: dict[str, dict[str, Stream]] = {}  # by attempt's key, then by name
        self._large_pipes: set[int] = set()
        self.destination = ""  # the id of the scheduler's state folder
        # Ordered sets of the streams with output that the scheduler has not acknowledged.
        self.uncopied_open: dict[Stream, None] = {}
        self.uncopied_closed: dict[Stream, None] = {}

    def open(
        self, key: str, names: list[str], settings: LogSettings, write_ends: dict[int, int]
    ) -> None:
        """Make a pipe for each stream, and put its write end under the task's descriptor.

        The caller passes `write_ends` in, so that it can close them even if this fails midway.
        """
        streams = self._streams[key] = {}
        quota = quota_of(settings.shared_folder) if settings.shared_folder else None
        for name in names:
            log = Log(settings.shared_folder or self._folder, key, name)
            pipe, write_ends[STREAMS[name]] = os.pipe()
            streams[name] = Stream(key, name, log, quota, settings.cap, pipe)
            os.set_blocking(pipe, False)
            self._selector.register(pipe, selectors.EVENT_READ, partial(self._read, streams[name]))

    def append(self, key: str, name: str, data: bytes | memoryview) -> None:
        """Add to a stream of an attempt that has not ended, as if its process had written it."""
        stream = self._streams[key][name]
        with suppress(OSError):  # a full disk must not stop the task
            if stream.quota:
                stream.quota.write(key, name, stream.end, data, stream.cap)
            else:
                stream.log.write(stream.end, data, stream.cap)
        stream.end += len(data)
        self._note_if_uncopied(stream)

    def adopt(self, key: str) -> None:
        """Offer the logs that an earlier runner left for this attempt."""
        streams = self._streams[key] = {}
        for name in STREAMS:
            log = Log(self._folder, key, name)
            streams[name] = Stream(key, name, log, is_open=False, end=log.end())
            self._note_if_uncopied(streams[name])

    def close(self, key: str) -> None:
        """Read what is left in an attempt's pipes, and close them."""
        for stream in self._streams.get(key, {}).values():
            self._read(stream)  # a chunk is at least as large as a pipe, so once is enough
            self._close_pipe(stream)
            stream.is_open = False
            self.uncopied_open.pop(stream, None)
            self._note_if_uncopied(stream)

    def forget(self, key: str) -> None:
        for stream in self._streams.pop(key, {}).values():
            if stream.end and not stream.quota:
                stream.log.remove()

    # Copying to the scheduler

    def has_uncopied(self, key: str) -> bool:
        """Whether the scheduler lacks some output of an attempt that has ended."""
        streams = self._streams.get(key, {}).values()
        return bool(self.uncopied_closed) and any(s in self.uncopied_closed for s in streams)

    def set_destination(self, destination: str) -> None:
        """A standby that has taken over lacks what its leader had copied of the running tasks."""
        if destination != self.destination:
            self.destination = destination
            for stream in chain.from_iterable(map(dict.values, self._streams.values())):
                if stream.is_open or stream in self.uncopied_closed:
                    stream.copied = 0
                    self._note_if_uncopied(stream)

    def acknowledge(self, positions: list[wire.LogPosition]) -> None:
        for key, name, offset in positions:
            if stream := self._streams.get(key, {}).get(name):
                stream.copied = max(stream.copied, offset)
                self.uncopied_open.pop(stream, None)
                self.uncopied_closed.pop(stream, None)
                self._note_if_uncopied(stream)  # it goes to the back, so that no stream starves

    def next_chunks(self, *, closed_only: bool) -> list[wire.LogChunk]:
        """The output for one reply. Closed streams go first, because exits wait for them."""
        chunks: list[wire.LogChunk] = []
        space = MAX_REPLY_BYTES
        for stream in chain(self.uncopied_closed, () if closed_only else self.uncopied_open):
            offset, data = stream.log.read(stream.copied, CHUNK_BYTES)
            if not data:  # the disk was full, so skip what was lost
                offset = stream.end
            text = base64.b64encode(data).decode()
            chunks.append({"key": stream.key, "stream": stream.name, "at": offset, "data": text})
            space -= len(data)
            if space <= 0:
                break
        return chunks

    def _note_if_uncopied(self, stream: Stream) -> None:
        if stream.copied < stream.end and not stream.quota:
            (self.uncopied_open if stream.is_open else self.uncopied_closed)[stream] = None

    # Pipes

    def _read(self, stream: Stream) -> None:
        if stream.pipe is None:  # it was closed after the selector had found it ready
            return
        try:
            size = os.readv(stream.pipe, [_BUFFER])
        except BlockingIOError:
            return
        if not size:
            self._close_pipe(stream)
            return
        self.append(stream.key, stream.name, _BUFFER[:size])
        if stream.end >= CHUNK_BYTES:
            self._enlarge(stream.pipe)

    def _enlarge(self, pipe: int) -> None:
        if pipe not in self._large_pipes and len(self._large_pipes) < MAX_LARGE_PIPES:
            self._large_pipes.add(pipe)
            with suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)

    def _close_pipe(self, stream: Stream) -> None:
        if stream.pipe is not None:
            self._selector.unregister(stream.pipe)
            self._large_pipes.discard(stream.pipe)
            os.close(stream.pipe)
            stream.pipe = None
