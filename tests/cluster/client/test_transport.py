"""A client that is given a leader and its standbys."""

import json
import socket
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from raykorn.cluster.client import transport
from raykorn.cluster.client.api import Api
from raykorn.protocol.errors import Unauthorized, Unavailable
from raykorn.protocol.failover import ROLE_HEADER, Role
from tests.support import reserved_port

LEADER = (200, None)
STARTING = "its port is open, and its API is not"
STANDBY, BLOCKED, CUT_OFF = ((503, role) for role in Role)


@pytest.fixture
def serve(monkeypatch):
    """A server that gives these answers in turn, and then keeps giving the last."""
    monkeypatch.setattr(transport, "TAKEOVER_POLL", 0)

    def serve(*answers):
        left = list(answers)

        class Handler(BaseHTTPRequestHandler):
            def do_HEAD(self):
                if left[0] is STARTING:
                    left.pop(0)
                    self.rfile.read()  # until the client gives up
                    return
                self.send_response(503)
                self.end_headers()

            def do_GET(self):
                status, role = left.pop(0) if left[1:] else left[0]
                self.send_response(status)
                if role:
                    self.send_header(ROLE_HEADER, role)
                self.end_headers()
                self.wfile.write(json.dumps({"error": f"{status} {role}"}).encode())

        server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with ExitStack() as stack:
        yield serve


def answered_by(*urls):
    with Api(" , ".join(urls), "token") as api:
        api.status()
        assert api.clone().url == api.url
        return api.url


@pytest.mark.parametrize("old", [None, CUT_OFF], ids=["dead", "cut off from its database"])
def test_it_waits_for_a_standby_to_take_over(serve, old):
    standby = serve(STANDBY, STANDBY, LEADER)
    assert answered_by(serve(old) if old else f"127.0.0.1:{reserved_port()}", standby) == standby


def test_it_waits_for_a_new_leader_that_is_still_starting(serve, monkeypatch):
    monkeypatch.setattr(transport, "CONNECT_TIMEOUT", 0.2)
    standby = serve(STANDBY, STARTING, STARTING, LEADER)
    assert answered_by(f"127.0.0.1:{reserved_port()}", standby) == standby


def test_it_passes_a_leader_that_is_frozen_or_does_not_know_the_newest_tokens(serve, monkeypatch):
    monkeypatch.setattr(transport, "CONNECT_TIMEOUT", 1)
    monkeypatch.setattr(transport, "TIMEOUT", 3600)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        urls = ["{}:{}".format(*frozen.getsockname()), serve((401, None)), serve(STANDBY, LEADER)]
        assert answered_by(urls[1], leader := serve(LEADER)) == leader
        assert answered_by(urls[0], urls[2]) == urls[2]


@pytest.mark.parametrize(
    ("leader", "standby", "error"),
    [
        (CUT_OFF, BLOCKED, Unavailable),
        ((503, None), STANDBY, Unavailable),
        ((401, None), STANDBY, Unauthorized),
    ],
)
def test_with_no_takeover_to_come_it_gives_the_leaders_refusal(serve, leader, standby, error):
    with pytest.raises(error, match=f"^{leader[0]} {leader[1]}$"):
        answered_by(serve(standby, LEADER), serve(leader))
