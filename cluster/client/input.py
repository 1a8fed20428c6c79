"""The input that a client sends to a process, read on a thread as fast as the process takes it.

The latest `MAX_KEPT` bytes are kept, so that a task that starts again gets its input again.

A shell loop such as `while read x; do raykorn run ...; done` shares its input with the command. So
a pipe or a file is at first only peeked at, and none of it is consumed unless the process reads.
"""

import ctypes
import io
import os
import select
import socket
import stat
import threading
from collections.abc import Callable
from functools import partial

from raykorn.protocol.errors import RaykornError

MAX_KEPT = 64 * 2**20
MAX_PIECE = 2**20  # also how far we read ahead
PEEK_BYTES = 2**16

Read = Callable[[int], bytes]  # up to so many bytes, or none at the end


class Input:
    def __init__(self, read: Read, peek: Read | None = None) -> None:
        self._read = read
        self._peek = peek
        self.is_peeking = peek is not None
        self._changed = threading.Condition()
        self._kept = bytearray()
        self._kept_from = 0  # the offset of its first byte
        self._wanted = 0  # the offset that was last asked for
        self._has_ended = False
        self._error: OSError | None = None
        self._reader = threading.Thread(target=self._keep_reading, daemon=True)

    @classmethod
    def of_bytes(cls, data: bytes) -> "Input":
        return cls(io.BytesIO(data).read)

    @classmethod
    def of_descriptor(cls, descriptor: int) -> "Input":
        return cls(partial(_read, descriptor))

    @classmethod
    def if_piped(cls, descriptor: int) -> "Input | None":
        """None for a terminal, for /dev/null, and for input that is known to be empty."""
        try:
            status = os.fstat(descriptor)
        except OSError:
            return None
        if stat.S_ISREG(status.st_mode):
            position = os.lseek(descriptor, 0, os.SEEK_CUR)
            peek: Read = lambda size: os.pread(descriptor, size, position)  # noqa: E731
        elif stat.S_ISFIFO(status.st_mode):
            peek = partial(_peek_pipe, descriptor)
        elif stat.S_ISSOCK(status.st_mode):
            peek = partial(_peek_socket, descriptor)
        else:
            return None
        try:
            is_empty = select.select([descriptor], [], [], 0)[0] and not peek(1)
        except OSError:  # such as the unreadable descriptor that nohup leaves
            return None
        return None if is_empty else cls(partial(_read, descriptor), peek)

    def consume(self) -> None:
        """The process has read something, so the input is its own."""
        with self._changed:
            left, self.is_peeking = self._end if self.is_peeking else 0, False
            while left and (skipped := self._read(left)):  # these were peeked at, so none blocks
                left -= len(skipped)
            self._changed.notify_all()

    def piece_at(self, offset: int, timeout: float) -> tuple[bytes, bool]:
        """Some bytes from this offset on, or none after the timeout; and whether they are last."""
        with self._changed:
            if self._reader.ident is None:
                self._reader.start()
            if offset < self._kept_from:
                size = MAX_KEPT // 2**20
                raise RaykornError(f"it started again, and input beyond {size} MiB is not kept")
            self._wanted = offset
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._end > offset or self._has_ended, timeout)
            if self._error:
                raise RaykornError(f"cannot read the input: {self._error.strerror}")
            start = offset - self._kept_from
            piece = bytes(self._kept[start : start + MAX_PIECE])
            return piece, self._has_ended and offset + len(piece) == self._end

    @property
    def _end(self) -> int:
        return self._kept_from + len(self._kept)

    def _keep_reading(self) -> None:
        try:
            if self._peek and (peeked := self._peek(PEEK_BYTES)):
                self._add(peeked, until=lambda: not self.is_peeking)
            while data := self._read(MAX_PIECE):
                self._add(data, until=lambda: self._end < self._wanted + MAX_PIECE)
        except OSError as error:
            self._error = error
        with self._changed:
            self._has_ended = True
            self._changed.notify_all()

    def _add(self, data: bytes, until: Callable[[], bool]) -> None:
        with self._changed:
            self._kept += data
            if (excess := min(len(self._kept) - MAX_KEPT, self._wanted - self._kept_from)) > 0:
                del self._kept[:excess]
                self._kept_from += excess
            self._changed.notify_all()
            self._changed.wait_for(until)


def _read(descriptor: int, size: int) -> bytes:
    select.select([descriptor], [], [])  # whoever shares it may have made it non-blocking
    return os.read(descriptor, size)


def _peek_pipe(descriptor: int, size: int) -> bytes:
    select.select([descriptor], [], [])
    reading, writing = os.pipe()
    with open(reading, "rb") as copy:
        copied = ctypes.CDLL(None, use_errno=True).tee(descriptor, writing, size, 0)
        number = ctypes.get_errno()
        os.close(writing)
        if copied < 0:
            raise OSError(number, os.strerror(number))
        return copy.read()


def _peek_socket(descriptor: int, size: int) -> bytes:
    select.select([descriptor], [], [])
    with socket.socket(fileno=os.dup(descriptor)) as connection:
        return connection.recv(size, socket.MSG_PEEK)
