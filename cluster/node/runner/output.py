"""Reads what tasks write into their logs, and hands that on until the scheduler has it."""

import base64
import os
import selectors
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .folder import LOGS, Json
from .logs import STREAMS, Log

CHUNK = 2**20
REPLY = 4 * CHUNK


@dataclass(eq=False)
class Stream:
    key: str
    name: str
    log: Log
    pipe: int | None = None
    end: int = 0
    copied: int = 0


class Output:
    def __init__(self, folder: Path, selector: selectors.BaseSelector) -> None:
        self._folder = folder / LOGS
        self._selector = selector
        self._streams: dict[str, dict[str, Stream]] = {}
        self.uncopied: dict[Stream, None] = {}

    def open(self, key: str, names: list[str], cap: int, write_ends: dict[int, int]) -> None:
        """Fills `write_ends`, by the task's descriptor, for the caller to close."""
        for name in names:
            stream = self._add(key, name)
            stream.pipe, write_ends[STREAMS[name]] = os.pipe()
            os.set_blocking(stream.pipe, False)
            self._selector.register(
                stream.pipe, selectors.EVENT_READ, partial(self._read, stream, cap)
            )

    def adopt(self, key: str) -> None:
        """The logs that an earlier runner left."""
        for name in STREAMS:
            stream = self._add(key, name)
            stream.end = stream.log.end()
            if stream.end:
                self.uncopied[stream] = None

    def close(self, key: str) -> None:
        for stream in self._streams.get(key, {}).values():
            if stream.pipe is not None:
                self._selector.get_key(stream.pipe).data()  # one read empties a pipe
                self._close(stream)

    def forget(self, key: str) -> None:
        for stream in self._streams.pop(key, {}).values():
            self.uncopied.pop(stream, None)
            if stream.end:
                stream.log.remove()

    def acknowledge(self, copies: list[tuple[str, str, int]]) -> None:
        for key, name, offset in copies:
            if stream := self._streams.get(key, {}).get(name):
                stream.copied = max(stream.copied, offset)
                self.uncopied.pop(stream, None)
                if stream.copied < stream.end:  # to the back, so that all get their turn
                    self.uncopied[stream] = None

    def take(self) -> tuple[list[Json], set[str]]:
        """One reply's worth, ended attempts first; and the attempts that have more."""
        chunks, behind, room = [], set(), REPLY
        for stream in sorted(self.uncopied, key=lambda stream: stream.pipe is not None):
            offset = stream.copied
            while offset < stream.end and room > 0:
                offset, data = stream.log.read(offset, min(room, CHUNK))
                if not data:  # a full disk lost it
                    offset = stream.end
                text = base64.b64encode(data).decode()
                chunks.append(
                    {"key": stream.key, "stream": stream.name, "at": offset, "data": text}
                )
                offset, room = offset + len(data), room - len(data)
            if offset < stream.end:
                behind.add(stream.key)
        return chunks, behind

    def _add(self, key: str, name: str) -> Stream:
        stream = Stream(key, name, Log(self._folder, key, name))
        self._streams.setdefault(key, {})[name] = stream
        return stream

    def _read(self, stream: Stream, cap: int) -> None:
        if stream.pipe is None:  # closed earlier in this round
            return
        with suppress(BlockingIOError):
            if not (data := os.read(stream.pipe, CHUNK)):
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
