"""Drives a real cluster through the `raykorn` command, as a user would."""

import http.client
import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from raykorn.cluster.client.api import Api
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import Unavailable

RAYKORN = str(Path(sys.executable).with_name("raykorn"))
ONE_NODE = "[{name: a, resources: {cpu: 4, memory: 8Gi}}]"
QUEUES = """\
partitions:
  - name: default
    queues:
      - name: root
        submitacl: "*"
        queues:
          - name: default
          - name: two
            resources: {max: {vcore: 2}}
            adminacl: " leads"
          - name: owner
            resources: {guaranteed: {vcore: 2}}
            properties: {preemption.delay: 1s}
"""


def eventually(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := condition():
                return result
        except Unavailable:
            if time.monotonic() > deadline:
                raise
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)


def need(program):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fetch(url):
    """The JSON there, or None if there is none yet."""
    with (
        suppress(OSError),
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply,
    ):
        return json.load(reply)


def need_module(name):
    if not importlib.util.find_spec(name):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")


def alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read(path):
    return path.read_text() if path.exists() else ""


class Cluster:
    def __init__(self, folder, state=None):
        self.folder = folder
        self.state = StateDir(state or folder / "state")
        self.program = RAYKORN
        ours = ("RAYKORN_", "OTEL_")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self.env["RAYKORN_STATE_DIR"] = str(self.state.path)
        (folder / "queues.yaml").write_text(QUEUES)
        self.configure()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        shutil.rmtree(self.state.failpoints, ignore_errors=True)
        self.run("down")
        self.assert_nothing_is_left()

    def configure(self, nodes=ONE_NODE, extra="", port=0):
        text = f"ray: {{nodes: {nodes}}}\nqueues: queues.yaml\napi: {{port: {port}}}\n{extra}"
        (self.folder / "ray-config.yaml").write_text(text)

    def spawn(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen(
            [self.program, *map(str, arguments)], env=self.env, cwd=self.folder, **pipes
        )

    def run(self, *arguments, status=0):
        process = self.spawn(*arguments)
        stdout, stderr = process.communicate(timeout=280)
        assert "Traceback" not in stderr, stderr
        assert process.returncode == status, f"{arguments}: {stdout}{stderr}"
        return subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)

    def refuses(self, *arguments, status=2):
        """The one message of a command that must fail."""
        result = self.run(*arguments, status=status)
        (message,) = [line for line in result.stderr.splitlines() if not line.endswith("...")]
        assert (result.stdout, message[:7]) == ("", "error: ")
        return message

    def json(self, command, *arguments):
        return json.loads(self.run(command, "--json", *arguments).stdout)

    def up(self, status=0):
        return self.run("up", "--config", "ray-config.yaml", status=status)

    def submit(self, script, *options):
        return self.run("submit", *options, "--", "sh", "-c", script).stdout.strip()

    def hold(self, name, *options):
        """A running task that notes its pid, and ends when the file `NAME.over` appears."""
        job = self.submit(
            f"echo $$ >>{name}; until [ -e {name}.over ]; do sleep 0.1; done", *options
        )
        return job, eventually(lambda: read(self.folder / name).split())[0]

    def finish(self, name, *jobs):
        (self.folder / f"{name}.over").touch()
        self.run("wait", "--timeout", 120, *jobs)

    def get(self, path):
        with Api.at(self.state) as api:
            return api.call("GET", path)

    def http(self, method, path, body=None, token=None, **headers):
        """The status, the headers and the body, as they are."""
        address = urlsplit(self.state.api_url.read_text()).netloc
        headers["Authorization"] = (
            f"Bearer {self.state.token.read_text() if token is None else token}"
        )
        with closing(http.client.HTTPConnection(address, timeout=90)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def actor(self, name):
        return next(actor for actor in self.get("/status")["actors"] if actor["name"] == name)

    def kill(self, name):
        """Returns once its successor runs."""
        os.kill((before := self.actor(name))["pid"], signal.SIGKILL)
        eventually(lambda: self.replaced(before))

    def replaced(self, before):
        now = self.actor(before["name"])
        return now["epoch"] > before["epoch"] and now["state"] == "running" and now

    def processes(self):
        """Found without the product's own mark: all inherit the state folder's variable."""
        found = psutil.process_iter(["environ", "cmdline"])
        folder = self.env["RAYKORN_STATE_DIR"]
        return [p for p in found if (p.info["environ"] or {}).get("RAYKORN_STATE_DIR") == folder]

    def kill_everything(self):
        while processes := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)

    def assert_nothing_is_left(self):
        assert [process.info["cmdline"] for process in self.processes()] == []
        assert not self.state.is_locked()
        assert [path for path in self.state.path.rglob("*") if path.is_socket()] == []
        assert list(Path("/tmp").glob(f"raykorn-{self.state.owner}-*")) == []


class RayObserver:
    """A second driver on a cluster's Ray, which evaluates expressions for a test."""

    def __init__(self, cluster=None, address=None, env=None):
        if cluster:
            record = json.loads(cluster.state.ray.read_text())
            address = record["address"]
            env = {
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
                "RAY_USAGE_STATS_ENABLED": "0",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN_PATH": str(cluster.state.ray_token),
                "RAY_TMPDIR": record["temp"],
            }
        namespace = f"raykorn-{cluster.state.owner}" if cluster else "tests"
        script = f"""
import json, sys, ray
ray.init({address!r}, namespace={namespace!r}, log_to_driver=False)
for line in sys.stdin:
    print("=", json.dumps(eval(line)), flush=True)
"""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", script], env=os.environ | env, text=True, **pipes
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def __call__(self, expression):
        print(expression, file=self._process.stdin, flush=True)
        return json.loads(next(line for line in self._process.stdout if line.startswith("= "))[2:])

    def groups(self):
        table = self("[[g['name'], g['state']] for g in ray.util.placement_group_table().values()]")
        return [name for name, state in table if state != "REMOVED"]

    def actors(self):
        return self("ray.util.list_named_actors(all_namespaces=True)")
