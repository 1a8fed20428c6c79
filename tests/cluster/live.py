"""Drives a real cluster, in a state folder of its own.

`run`, `json`, `refuses` and `spawn` call the `raykorn` command. Each call starts a Python, so they
are for tests of the command. The other methods use the HTTP API, which is far cheaper.
"""

import copy
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from raykorn.cluster.client.api import Api
from raykorn.cluster.statedir import StateDir
from tests.cluster.ray_observer import RayObserver
from tests.support import HANG_TIMEOUT, alive, eventually, need, read

__all__ = ["QUEUES", "UP", "Cluster", "RayObserver", "alive", "eventually", "need", "read"]

RAYKORN = str(Path(sys.executable).with_name("raykorn"))
UP = ("up", "--config", "ray-config.yaml")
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


class Cluster:
    def __init__(self, folder, state=None):
        self.folder = folder  # has the configuration, and is where commands and tasks run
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

    def in_folder(self, folder):
        """The same cluster, with a folder and an environment that the caller may change."""
        other = copy.copy(self)
        other.folder, other.env = folder, dict(self.env)
        for name in ("ray-config.yaml", "queues.yaml"):
            shutil.copy(self.folder / name, folder)
        return other

    # Through the command

    def spawn(self, *arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        pipes |= {"stdin": subprocess.DEVNULL} | options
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
        return self.run(*UP, status=status)

    # Through the API

    def call(self, method, path, body=None):
        with Api.at(self.state) as api:
            return api.call(method, path, body)

    def get(self, path):
        return self.call("GET", path)

    def http(self, method, path, body=None, token=None, **headers):
        """The status, the headers and the body, as they are."""
        address = urlsplit(self.state.api_url.read_text()).netloc
        token = self.state.token.read_text() if token is None else token
        headers["Authorization"] = f"Bearer {token}"
        with closing(http.client.HTTPConnection(address, timeout=HANG_TIMEOUT)) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def submit(self, script, *flags, **options):
        """Submit a shell script with a job file's keys or, through the command, with its flags."""
        if flags:
            assert not options, "give flags or keys, but not both"
            return self.run("submit", *flags, "--", "sh", "-c", script).stdout.strip()
        return self.submit_command(["sh", "-c", script], **options)

    def submit_command(self, command, **options):
        job = {"command": [str(word) for word in command], **options}
        return self.call("POST", "/jobs", {"job": job, "submitted_from": str(self.folder)})["id"]

    def job(self, id):
        return self.get(f"/jobs/{id}")

    def output(self, task):
        """What a task's latest attempt has written to its standard output."""
        status, _, body = self.http("GET", f"/v1/jobs/{task}/log")
        assert status == 200, body
        return body.decode()

    def wait(self, *jobs, state="succeeded"):
        """Wait until the jobs end, which they must do in that state. Returns the last one."""
        for id in jobs:
            eventually(lambda id=id: self.get(f"/jobs/{id}?wait=10&limit=0")["finished"])
            job = self.job(id)
            assert job["state"] == state, f"{id}: {job['reason']}"
        return job

    def cancel(self, id):
        self.call("POST", f"/jobs/{id}/cancel")

    def hold(self, name, *flags, **options):
        """Start a job whose tasks add their pids to the file NAME, and run until `finish`.

        Returns the job's id and the first pid.
        """
        script = f"echo $$ >>{name}; until [ -e {name}.over ]; do sleep 0.1; done"
        job = self.submit(script, *flags, **options)
        return job, eventually(lambda: self.words(name))[0]

    def finish(self, name, *jobs):
        """Let the tasks of `hold` exit, and wait until these jobs have succeeded."""
        (self.folder / f"{name}.over").touch()
        self.wait(*jobs)

    def words(self, name):
        """The words that tasks have written to a file in the folder."""
        return read(self.folder / name).split()

    def create_token(self, user, **fields):
        return self.call("POST", "/tokens", {"user": user, **fields})["token"]

    def apply_queues(self, text):
        self.call("PUT", "/config", {"text": text})

    def audit(self):
        assert self.get("/audit")["differences"] == []

    def cancel_all(self):
        for job in self.get("/jobs"):
            self.cancel(job["id"])
        eventually(lambda: self.get("/jobs") == [])

    # Its processes

    def actor(self, name):
        return next(actor for actor in self.get("/status")["actors"] if actor["name"] == name)

    def kill(self, name):
        """Kill an actor, and wait until its successor runs."""
        before = self.actor(name)
        os.kill(before["pid"], signal.SIGKILL)
        eventually(lambda: self.replaced(before))

    def replaced(self, before):
        """The actor's successor if it runs, or else False."""
        now = self.actor(before["name"])
        return now["epoch"] > before["epoch"] and now["state"] == "running" and now

    def processes(self):
        """Found by the variable that they all inherit, so as not to trust Raykorn's own marker."""
        folder, found = self.env["RAYKORN_STATE_DIR"], []
        for process in psutil.process_iter(["environ"]):
            if (process.info["environ"] or {}).get("RAYKORN_STATE_DIR") == folder:
                found.append(process)
        return found

    def command_lines(self):
        lines = []
        for process in self.processes():
            with suppress(psutil.Error):
                lines.append(" ".join(process.cmdline()))
        return lines

    def kill_everything(self):
        """All are stopped before any is killed, so that none can react, as in a power cut."""
        while processes := self.processes():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(number)

    def assert_nothing_is_left(self):
        assert self.processes() == [], self.command_lines()
        assert not self.state.is_locked()
        assert [path for path in self.state.path.rglob("*") if path.is_socket()] == []
        assert list(Path("/tmp").glob(f"raykorn-{self.state.owner}-*")) == []
