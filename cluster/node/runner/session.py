"""One client's connection to one process: its input, and the output that the client has not read.

Both directions count bytes from the start, and every request names its offset. So a request may
be repeated, and a client may come back after a restart of the scheduler. Each direction holds about
`MAX_BUFFERED` bytes, beyond which the writer waits.
"""

from __future__ import annotations

import base64
import os
import selectors
import struct
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from fcntl import ioctl
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raykorn.protocol import runner as wire

LEASE = 60.0  # how long a session lasts with no word from its client
MAX_BUFFERED = 2**18
PIPE_BYTES = 2**16
MAX_LEFT_AT_EXIT = 16  # reads; a process that was left behind could otherwise write for ever
END_OF_FILE = b"\x04"  # Ctrl-D, since a terminal's input cannot be closed


class Session:
    def __init__(self, key: str, selector: selectors.BaseSelector) -> None:
        self.key = key  # its attempt's
        self.pid = 0  # of the process that `exec` started, until that is reaped
        self.lease = LEASE  # the seconds that are left
        self.code: int | None = None  # the exit code, once the process's output is complete
        self.on_output: Callable[[bytes], None] = lambda data: None  # for a task's log
        self._selector = selector
        self._terminal: int | None = None  # the master, which stays open as closing it hangs up
        self._child_ends: list[int] = []  # open only until the process has been started
        self._input: int | None = None
        self._unwritten = bytearray()
        self._received = 0
        self._has_reader = False
        self._at_end_of_input = False
        self._at_line_start = True
        self._outputs: dict[int, str] = {}  # each stream's name, by the descriptor that we read
        self._unread: deque[tuple[str, bytes]] = deque()  # each with its stream's name
        self._read_up_to = 0  # the offset of the first of those
        self._produced = 0  # the offset just after the last

    # Setting up. Each of these returns descriptors for the new process.

    def open_terminal(self, window: wire.Window) -> dict[int, int | str]:
        self._terminal, slave = os.openpty()
        self._child_ends.append(slave)
        os.set_blocking(self._terminal, False)
        self.resize(window)
        self._input = os.dup(self._terminal)
        self._outputs[os.dup(self._terminal)] = "stdout"
        self._update_watches()
        return {0: os.ttyname(slave), 1: slave, 2: slave}

    def open_input(self) -> dict[int, int | str]:
        child_end, self._input = os.pipe()
        self._child_ends.append(child_end)
        os.set_blocking(self._input, False)
        return {0: child_end}

    def open_output(self) -> dict[int, int | str]:
        for stream in ("stdout", "stderr"):
            ours, child_end = os.pipe()
            self._child_ends.append(child_end)
            os.set_blocking(ours, False)
            self._outputs[ours] = stream
        self._update_watches()
        return {1: self._child_ends[-2], 2: self._child_ends[-1]}

    def close_child_ends(self) -> None:
        while self._child_ends:
            os.close(self._child_ends.pop())

    # The client's side

    def resize(self, window: wire.Window) -> None:
        if self._terminal is not None:
            ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", *window, 0, 0))

    @property
    def is_input_closed(self) -> bool:
        return self._input is None or self._at_end_of_input

    @property
    def takes_input(self) -> bool:
        return len(self._unwritten) < MAX_BUFFERED

    def write(self, offset: int, data: bytes, last: bool) -> None:
        """Bytes that have been received already are skipped, and those after a gap are ignored."""
        if self.is_input_closed or offset > self._received:
            return
        new = data[self._received - offset :]
        self._received += len(new)
        self._unwritten += new
        self._at_line_start = new.endswith((b"\n", b"\r")) if new else self._at_line_start
        self._at_end_of_input = last
        if last and self._terminal is not None:  # within a line, the first one only ends the line
            self._unwritten += END_OF_FILE * (1 if self._at_line_start else 2)
        self._write_to_process()

    def has_reader(self) -> bool:
        """Whether the process has taken anything from the pipe."""
        if self._input is not None and self._terminal is None and not self._has_reader:
            (in_pipe,) = struct.unpack("i", ioctl(self._input, termios.FIONREAD, bytes(4)))
            self._has_reader = in_pipe < self._received - len(self._unwritten)
        return self._has_reader

    def acknowledge(self, offset: int) -> None:
        while self._unread and self._read_up_to + len(self._unread[0][1]) <= offset:
            self._read_up_to += len(self._unread.popleft()[1])
        self._update_watches()

    @property
    def has_news(self) -> bool:
        return bool(self._unread) or self.code is not None

    def state(self, with_output: bool) -> wire.SessionState:
        output = self._unread if with_output else ()
        return {
            "received": self._received,
            "input_closed": self.is_input_closed,
            "has_reader": self.has_reader(),
            "output": [(stream, base64.b64encode(data).decode()) for stream, data in output],
            "offset": self._produced if with_output else self._read_up_to,
            "code": self.code if with_output else None,
        }

    def add_output(self, stream: str, data: bytes) -> None:
        self._unread.append((stream, data))
        self._produced += len(data)
        self.on_output(data)

    # The process's side

    @property
    def has_terminal(self) -> bool:
        return self._terminal is not None

    @property
    def has_writers(self) -> bool:
        """Whether any process still has the output open."""
        return bool(self._outputs)

    def finish(self, code: int) -> None:
        """The process has ended. What it wrote is kept until the client has read it."""
        self.code = code
        self.has_reader()  # this is the last chance to look into the pipe
        for descriptor in list(self._outputs):
            for _ in range(MAX_LEFT_AT_EXIT):
                if not self._read_from_process(descriptor):
                    break
        self.close()

    def close(self) -> None:
        self.close_child_ends()
        for descriptor in (self._input, *self._outputs, self._terminal):
            self._close(descriptor)
        self._input, self._outputs, self._terminal = None, {}, None
        self._unwritten.clear()

    def _write_to_process(self) -> None:
        if self._input is None:  # it was closed after the selector had found it ready
            return
        is_done = False
        try:
            del self._unwritten[: os.write(self._input, self._unwritten)]
            is_done = self._at_end_of_input and not self._unwritten
        except BlockingIOError:
            pass
        except OSError:  # the process has closed its input
            is_done = True
        if is_done:
            self.has_reader()
            self._close(self._input)
            self._input = None
            self._unwritten.clear()
        self._update_watches()

    def _read_from_process(self, descriptor: int) -> bool:
        """Returns whether there may be more."""
        if descriptor not in self._outputs:
            return False
        try:
            data = os.read(descriptor, PIPE_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # this is how a terminal says that no process has it open
            data = b""
        if data:
            self.add_output(self._outputs[descriptor], data)
        else:
            del self._outputs[descriptor]
            self._close(descriptor)
        self._update_watches()
        return bool(data)

    def _update_watches(self) -> None:
        has_space = self._produced - self._read_up_to < MAX_BUFFERED
        for descriptor in self._outputs:
            read = partial(self._read_from_process, descriptor)
            self._watch(descriptor, selectors.EVENT_READ, read, has_space)
        if self._input is not None:
            has_input = bool(self._unwritten)
            self._watch(self._input, selectors.EVENT_WRITE, self._write_to_process, has_input)

    def _watch(self, descriptor: int, event: int, callback: object, wanted: bool) -> None:
        is_watched = descriptor in self._selector.get_map()
        if wanted and not is_watched:
            self._selector.register(descriptor, event, callback)
        elif is_watched and not wanted:
            self._selector.unregister(descriptor)

    def _close(self, descriptor: int | None) -> None:
        if descriptor is not None:
            with suppress(KeyError):
                self._selector.unregister(descriptor)
            os.close(descriptor)
