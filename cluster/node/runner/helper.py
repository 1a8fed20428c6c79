"""A process that works for the runner. Its standard input is a socket, which shows either's end."""

from __future__ import annotations

import logging
import os
import selectors
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from .folder import SHIPPED_CODE
from .procfs import OWNER

PACKAGE = __name__.partition(".")[0]

log = logging.getLogger(__name__)


class Helper:
    def __init__(
        self, selector: selectors.BaseSelector, mark: str, on_message: Callable[[bytes], None]
    ) -> None:
        self._selector = selector
        self._mark = mark  # its RAYKORN_OWNER
        self._on_message = on_message
        self.pid = 0  # or 0 if it is not running

    def start(self, *arguments: str) -> None:
        """They are Python's own."""
        path = ":".join(filter(None, [str(SHIPPED_CODE), os.environ.get("PYTHONPATH")]))
        env = os.environ | {OWNER: self._mark, "PYTHONPATH": path}
        try:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                files = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
                command = [sys.executable, *arguments]
                self.pid = os.posix_spawn(sys.executable, command, env, file_actions=files)
        except OSError as error:
            log.warning("cannot start %s: %s", self._mark, error)
        else:
            self._selector.register(ours, selectors.EVENT_READ, lambda: self._receive(ours))

    def kill(self) -> None:
        if self.pid:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def _receive(self, connection: socket.socket) -> None:
        if message := connection.recv(4096):
            self._on_message(message)
        else:
            self._selector.unregister(connection)
            connection.close()
            self.pid = 0
