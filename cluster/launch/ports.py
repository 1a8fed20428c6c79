"""Reserves a port for a server that must be told its port before it starts."""

import socket


def reserve(port: int = 0) -> socket.socket:
    """A socket that holds this loopback port, or any free one, until it is closed.

    A port that is only probed can go to the next program that asks for any port, as each of Ray's
    processes does. The kernel gives a reserved one to none of them. The socket does not listen, so
    a server that sets SO_REUSEADDR can listen there. Go's, asyncio's and PostgreSQL's all set it.
    """
    holder = socket.socket()
    try:
        holder.bind(("127.0.0.1", port))
    except OSError:
        holder.close()
        raise
    # The option is set after the bind, so that a second reservation of this port fails.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder
