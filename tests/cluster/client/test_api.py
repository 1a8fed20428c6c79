"""The client's connection, against a server that only echoes."""

import json
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from raykorn.cluster.client.api import Api


class Echo(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.dumps(self.requestline).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class InterruptingHeader(str):
    """Stands for a Ctrl-C that arrives while the request's headers are being put together."""

    def encode(self, *_):
        raise KeyboardInterrupt


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        Thread(target=server.serve_forever).start()
        with Api(f"http://127.0.0.1:{server.server_port}", "token") as api:
            yield api
        server.shutdown()


def test_the_request_after_a_ctrl_c_has_nothing_of_the_interrupted_one(api):
    with pytest.raises(KeyboardInterrupt):
        api.call("POST", "/interrupted", headers={"Late": InterruptingHeader("value")})
    assert api.call("POST", "/cancel") == "POST /v1/cancel HTTP/1.1"


def test_a_ctrl_c_while_the_response_is_being_closed_is_not_lost(api, monkeypatch):
    def interrupted_close(response):
        monkeypatch.undo()
        raise KeyboardInterrupt

    monkeypatch.setattr(HTTPResponse, "close", interrupted_close)
    with pytest.raises(KeyboardInterrupt):
        api.call("POST", "/interrupted")
    assert api.call("POST", "/cancel") == "POST /v1/cancel HTTP/1.1"
