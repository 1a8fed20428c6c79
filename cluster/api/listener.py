"""The API's port, taken first so that one in use is reported before anything has started."""

import errno
import socket

from raykorn.protocol.errors import BadInput
from raykorn.protocol.launch import Listener

USUAL_PORT = 9080


def listen(config: Listener) -> tuple[socket.socket, list[str]]:
    """Returns the socket and any warnings. With no port set, it tries 9080, then a free one."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    port = USUAL_PORT if config.port is None else config.port
    try:
        listener = socket.create_server((config.host, port), family=family, backlog=1024)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise BadInput(
                f"cannot listen on {config.host} port {port}: {error.strerror}"
            ) from None
        if config.port is not None:
            raise BadInput(
                f"port {port} on {config.host} is already in use; set api.port to another, or to 0"
            ) from None
        free, _ = listen(config.model_copy(update={"port": 0}))
        url = url_of(config, free.getsockname()[1])
        return free, [f"port {port} is in use, so the API is at {url}"]
    # Connections inherit this. Without it, each reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, []


def url_of(config: Listener, port: int) -> str:
    """The URL for clients on this machine, which cannot connect to a wildcard address."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    scheme = "https" if config.tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
