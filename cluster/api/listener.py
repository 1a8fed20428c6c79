"""The API's port, taken first so that one in use is reported before anything has started."""

import errno
import socket
from contextlib import suppress
from pathlib import Path

from raykorn.protocol.errors import BadInput
from raykorn.protocol.launch import Listener

USUAL_PORT = 9080


def listen(config: Listener, last_port: Path) -> tuple[socket.socket, list[str]]:
    """Returns the socket and any warnings. With no port set, it tries 9080, then a free one.

    Its choice of a free one is kept in `last_port`, and tried first the next time. So the
    console's open tabs, and their tokens, go on working after a restart.
    """
    port = USUAL_PORT if config.port is None else config.port
    if port and (listener := _listen_unless_in_use(config.host, port)):
        return listener, []
    if config.port:
        raise BadInput(
            f"port {port} on {config.host} is already in use; set api.port to another, or to 0"
        )
    listener = None
    with suppress(OSError, ValueError, OverflowError, BadInput):
        listener = _listen_unless_in_use(config.host, int(last_port.read_text()))
    listener = listener or _listen_unless_in_use(config.host, 0)
    if listener is None:
        raise BadInput(f"no port is free on {config.host}")
    with suppress(OSError):  # a full disk is reported by the journal
        last_port.write_text(str(listener.getsockname()[1]))
    url = url_of(config, listener.getsockname()[1])
    return listener, [f"port {port} is in use, so the API is at {url}"] if port else []


def _listen_unless_in_use(host: str, port: int) -> socket.socket | None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return None
        raise BadInput(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # Connections inherit this. Without it, each reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(config: Listener, port: int) -> str:
    """The URL for clients on this machine, which cannot connect to a wildcard address."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.host, config.host)
    scheme = "https" if config.tls else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
