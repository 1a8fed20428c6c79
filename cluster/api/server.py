"""Serves HTTP on the event loop of the API's process."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from raykorn.actors.runtime.lifecycle import Background
from raykorn.cluster.api.guard import Guard
from raykorn.cluster.api.routes import create_app
from raykorn.cluster.api.service import Service


class _Embedded(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the process stops when its supervisor says so


class Server:
    def __init__(self, service: Service, fail: Callable[[BaseException], None]) -> None:
        tls = service.config.api.tls
        config = uvicorn.Config(
            Guard(create_app(service), service.tokens),
            lifespan="off",
            ws="websockets-sansio",
            ws_max_size=2**10,  # only logs use a WebSocket, and their readers send nothing
            ws_ping_interval=None,  # Ray's client answers pings only while it is reading
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=60,
            timeout_graceful_shutdown=1,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        config.load()  # reads the certificate now, as the copy for local commands is made
        self._server = _Embedded(config)
        self._background = Background(fail)
        self._serving: asyncio.Task[None] | None = None

    async def open(self, listener: socket.socket) -> None:
        """The socket listens already, so a client that comes early simply waits its turn."""
        self._serving = self._background.spawn(self._server.serve([listener]))

    async def close(self) -> None:
        for connection in list(self._server.server_state.connections):
            if isinstance(connection, WebSocketsSansIOProtocol):
                # Ray's client would take an orderly close for the end of its job.
                connection.transport.abort()
        self._server.should_exit = True
        if self._serving:
            await asyncio.wait([self._serving])
