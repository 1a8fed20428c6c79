"""A reserved port is kept for its server, before that starts and while it restarts."""

import socket

import pytest

from raykorn.cluster.launch import ports
from tests.support import reserved_port


def assert_is_held_and_closed(address):
    with socket.socket() as other:
        with pytest.raises(OSError, match="in use"):
            other.bind(address)
        with pytest.raises(ConnectionRefusedError):
            other.connect(address)
    with pytest.raises(OSError, match="in use"):
        ports.reserve(address[1])


def test_a_server_can_listen_on_a_reserved_port_again_and_again():
    address = ("127.0.0.1", reserved_port())
    for _ in range(2):
        assert_is_held_and_closed(address)
        with socket.create_server(address), socket.create_connection(address) as client:
            assert client.getpeername() == address
