"""Drives the Raykorn that is installed beside the running Python, through its command and its API.

The recorder uses this with a release's Python, so it names no module of Raykorn's.
"""

import http.client
import io
import json
import os
import runpy
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest import mock
from urllib.parse import urlsplit

PROGRAM = Path(sys.executable).with_name("raykorn")
TIMEOUT = 120


@contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def wait_for(condition, what):
    deadline = time.monotonic() + TIMEOUT
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def run_in_process(*arguments):
    """Runs the `raykorn` script in this process, since a new Python is most of its cost."""
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    argv, status = ["raykorn", *map(str, arguments)], 0
    # Typer installs an exception hook, which must not outlast the call.
    patches = {"argv": argv, "stdout": stdout, "stderr": stderr, "excepthook": sys.excepthook}
    try:
        with mock.patch.multiple(sys, **patches):
            runpy.run_path(str(PROGRAM), run_name="__main__")
    except SystemExit as exit:
        status = exit.code or 0
    outputs = (stream.buffer.getvalue() for stream in (stdout, stderr))
    return subprocess.CompletedProcess(argv, status, *outputs)


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes


class Driver:
    def __init__(self, folder, env, program=PROGRAM):
        """Commands run in `folder`. `env` names the state folder."""
        self.folder = folder
        self.env = env
        self._program = program
        self._url = self._token = None

    def run(self, *arguments, status=0):
        """Any exit status will do if `status` is None."""
        command = [self._program, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=self.folder, env=self.env, capture_output=True, timeout=2 * TIMEOUT
        )
        assert status in (None, done.returncode), f"raykorn {arguments}: {done.stderr.decode()}"
        return done

    def run_in_process(self, *arguments):
        """For commands that start no process. They may exit with any status."""
        with inside(self.folder), mock.patch.dict(os.environ, self.env, clear=True):
            return run_in_process(*arguments)

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").stdout)

    def up(self):
        """Returns what `up --json` prints, once the core knows all nodes and jobs."""
        status = self.json("up", "--config", "ray-config.yaml")
        self._url = status["api_url"]
        wait_for(lambda: len(self.call("GET", "/v1/nodes")) == 2, "both nodes")
        wait_for(lambda: self.call("GET", "/v1/audit")["clean"], "a clean audit")
        return status

    @property
    def url(self):
        self._url = (
            self._url or json.loads(self.run_in_process("status", "--json").stdout)["api_url"]
        )
        return self._url

    @property
    def token(self):
        """The owner's."""
        self._token = self._token or self.run_in_process("token").stdout.decode().strip()
        return self._token

    @contextmanager
    def open(self, method, path, body=None, token=None, headers=None):
        """Yields the response before its body is read."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {token or self.token}", **(headers or {})}
        address = urlsplit(self.url).netloc
        with closing(http.client.HTTPConnection(address, timeout=TIMEOUT)) as connection:
            connection.request(method, path, data, headers)
            with connection.getresponse() as response:
                yield response

    def request(self, *arguments, **options):
        with self.open(*arguments, **options) as response:
            return Reply(response.status, response.headers, response.read())

    def call(self, method, path, *arguments, **options):
        """The JSON of a request that must succeed."""
        reply = self.request(method, path, *arguments, **options)
        assert reply.status < 300, f"{method} {path}: {reply.status} {reply.body.decode()}"
        return json.loads(reply.body)

    def submit(self, job, token=None, headers=None):
        return self.call("POST", "/v1/jobs", {"job": job}, token, headers)["id"]

    def job(self, id):
        return self.call("GET", f"/v1/jobs/{id}")

    def wait(self, id):
        """Returns the job once it has ended."""
        path = f"/v1/jobs/{id}?wait=30"
        wait_for(lambda: self.call("GET", path)["finished"], f"the end of {id}")
        return self.job(id)

    def stdout(self, task):
        return self.request("GET", f"/v1/jobs/{task}/log").body.decode()
