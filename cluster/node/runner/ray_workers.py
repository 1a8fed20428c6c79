"""The workers of Ray programs on this node. Ray starts them, but the fence must end them too.

Each holds a connection, whose closing kills it: see `confine/fence.py`.
"""

from __future__ import annotations

import logging
import selectors
import socket
from contextlib import suppress
from os import geteuid

from .procfs import peer_of

log = logging.getLogger(__name__)


class RayWorkers:
    def __init__(self, selector: selectors.BaseSelector, name: str) -> None:
        """The socket has no file, because a worker does not know the runner's folder."""
        self._selector = selector
        self.fence_after: dict[socket.socket, float] = {}  # by each worker's connection
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(f"\0{name}")
        except OSError as error:
            log.warning("the workers of Ray programs are not fenced: %s", error)
        else:
            listener.listen(socket.SOMAXCONN)
            selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))

    def kill_all(self) -> None:
        for connection in list(self.fence_after):
            self._close(connection)

    def _accept(self, listener: socket.socket) -> None:
        connection, _ = listener.accept()
        if peer_of(connection).uid == geteuid():
            self._selector.register(
                connection, selectors.EVENT_READ, lambda: self._read(connection)
            )
        else:
            connection.close()

    def _read(self, connection: socket.socket) -> None:
        with suppress(OSError, ValueError):  # at its exit, there is no number to read
            self.fence_after[connection] = float(connection.recv(64))
            connection.send(b"+")
            return
        self._close(connection)

    def _close(self, connection: socket.socket) -> None:
        self.fence_after.pop(connection, None)
        self._selector.unregister(connection)
        connection.close()
