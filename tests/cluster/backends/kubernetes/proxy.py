"""Passes requests on to the real API server, except for the replies that a test injects.

With a `delay`, each request and each event of a watch is also late by up to that many seconds.
"""

import http.client
import json
import queue
import random
import re
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import HANG_TIMEOUT

LOST = "lost"  # the request has its effect, and its reply never comes
SILENT = "silent"  # the reply begins, and then nothing comes until the client gives up


class Proxy(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, plane, delay=0.0):
        super().__init__(("127.0.0.1", 0), Handler)
        self.plane, self.delay = plane, delay
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.injected = []  # (pattern, reply), each used once: a status, LOST, SILENT, an Event
        self.expired = set()  # tokens that are answered with 401
        self.requests = []
        self.drops_pod_events = False  # once it is False again, the watch ends with 410 Gone
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def take(self, request):
        with self.lock:
            self.requests.append(request)
            for entry in self.injected:
                if re.search(entry[0], request):
                    self.injected.remove(entry)
                    return entry[1]
        return None


class Handler(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        injected = self.server.take(f"{self.command} {self.path}")
        if self.headers["Authorization"].split()[1] in self.server.expired:
            injected = 401
        if isinstance(injected, threading.Event):
            injected.wait(HANG_TIMEOUT)
        if isinstance(injected, int):
            self.begin(injected)
            return
        if injected == SILENT:
            self.begin(200)
            self.rfile.read()
            return
        time.sleep(random.uniform(0, self.server.delay))
        connection = self.server.plane.connect()
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request(
                self.command, self.path, body, dict(self.headers) | {"Accept-Encoding": ""}
            )
            response = connection.getresponse()
            if injected != LOST:
                self.begin(response.status)
                is_late = self.server.delay and "watch=" in self.path
                self.copy(delayed(response, self.server.delay) if is_late else response)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def begin(self, status):
        self.send_response(status)
        self.send_header("Retry-After", "1")
        self.end_headers()

    def copy(self, lines):
        has_missed = False
        for line in lines:
            if (
                self.server.drops_pod_events
                and self.path.startswith("/api/v1/pods?")
                and "watch=" in self.path
            ):
                has_missed = True
            elif has_missed:
                gone = {"type": "ERROR", "object": {"code": 410, "message": "too old"}}
                self.wfile.write(json.dumps(gone).encode() + b"\n")
                return
            else:
                self.wfile.write(line)
                if line.startswith(b'{"type":"DELETED"'):  # a repeated event must be harmless
                    self.wfile.write(line)

    def log_message(self, *_):
        pass


def delayed(response, max_delay):
    """Its lines, in order. Another thread reads them, so that their delays do not add up."""
    lines = queue.SimpleQueue()

    def read():
        try:
            with suppress(OSError, ValueError, AttributeError, http.client.HTTPException):
                for line in response:  # until it ends, or the handler closes it
                    lines.put((time.monotonic() + random.uniform(max_delay / 2, max_delay), line))
        finally:
            lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    for due, line in iter(lines.get, None):
        time.sleep(max(0, due - time.monotonic()))
        yield line
