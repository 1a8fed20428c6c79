"""Runs the `raykorn` command at a terminal, as a person would."""

import fcntl
import os
import struct
import termios
import threading
from contextlib import contextmanager, suppress

from tests.support import eventually


class Terminal:
    """What a person has: the command's controlling terminal, and all that it has shown."""

    def __init__(self, cluster, arguments):
        self.master, self.slave = os.openpty()
        self.settings = termios.tcgetattr(self.slave)
        self.resize(30, 100)
        self.process = cluster.spawn(
            *arguments,
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        self.shown = b""
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def _read(self):
        with suppress(OSError):
            while data := os.read(self.master, 2**16):
                self.shown += data

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys, until=""):
        os.write(self.master, keys.encode())
        eventually(lambda: until.encode() in self.shown)


@contextmanager
def terminal(cluster, *arguments):
    opened = Terminal(cluster, arguments)
    with opened.process:
        try:
            yield opened
        finally:
            opened.process.kill()
            os.close(opened.slave)
    opened.reader.join()
    os.close(opened.master)
