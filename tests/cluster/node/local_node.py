"""A node without Ray: the real agent's code and the real runner, with a `sleep` as the raylet."""

import asyncio
import base64
import json
import os
import subprocess
from contextlib import contextmanager

from raykorn.cluster.backends.ray.runner_codec import encode_start
from raykorn.cluster.launch import processes
from raykorn.cluster.node import agent
from raykorn.cluster.node.runner.folder import PROTOCOL
from raykorn.cluster.node.runner.logs import Log
from raykorn.cluster.node.shipping import node_code
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.backend import Start
from tests.support import eventually, read

KEY = "job-1.0.1"


class LocalNode:
    def __init__(self, folder, raylet):
        self.state = StateDir(folder)
        self.raylet = raylet
        self.cwd = folder  # where tasks run
        self.folder = self.state.nodes / "cluster" / "n"  # the runner's
        self.log_size = 2**20
        self._copied = []  # the output to acknowledge in the next poll

    def new_agent(self):
        return agent.Agent(self.folder, "n", self.state.owner, node_code())

    def exchange(self, request):
        """The runner's reply to one request, both as text."""
        return asyncio.run(self.new_agent().ask(request.encode())).decode()

    def ask(self, **fields):
        """With no fields, this is a status request."""
        request = {"protocol": PROTOCOL, "epoch": 1, **fields} if fields else {}
        return json.loads(self.exchange(json.dumps(request)) or "{}")

    def send(self, kind, key=KEY, epoch=1, **fields):
        command = {"type": kind, "key": key, "node": "n", **fields}
        self.ask(epoch=epoch, commands=[command], log_size=self.log_size)

    def start(self, script, key=KEY, epoch=1, **fields):
        start = Start(
            key,
            "n",
            command=["sh", "-c", script],
            env={},
            devices=(),
            cwd=str(self.cwd),
            fallback_cwd="",
            grace=120,
            time_limit=None,
        )
        self.send("Start", epoch=epoch, **encode_start(start) | fields)

    def poll(self):
        """Copy the output as the scheduler does, and return each attempt's latest event."""
        report = self.ask(cursor=["", 0], copied=self._copied)
        self._copied = []
        for chunk in report.get("logs", []):
            data = base64.b64decode(chunk["data"])
            Log(self.state.output, chunk["key"], chunk["stream"]).write(chunk["at"], data, 2**30)
            self._copied.append((chunk["key"], chunk["stream"], chunk["at"] + len(data)))
        return report.get("events", [])

    def wait_for_exit(self, key=KEY):
        def exits():
            return [e for e in self.poll() if (e["type"], e["key"]) == ("Exited", key)]

        return eventually(exits)[0]

    def wait_for_words(self, name):
        """The words of a file that a task writes, once there are some."""
        return eventually(lambda: read(self.cwd / name).split())

    def copied_stdout(self):
        return Log(self.state.output, KEY, "stdout")

    def runner(self):
        return processes.owned(self.state, processes.RUNNER)[0].process


@contextmanager
def local_node(folder, monkeypatch):
    """When the raylet is killed at the end, the runner must leave no process behind."""
    monkeypatch.setattr(agent, "_end_this_actor", lambda: None)  # it is not a Ray actor here
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "5,7"}
    with subprocess.Popen(["sleep", "600"], env=env) as raylet:
        monkeypatch.setenv("RAY_RAYLET_PID", str(raylet.pid))
        node = LocalNode(folder, raylet)
        try:
            yield node
        finally:
            raylet.kill()
    eventually(lambda: not processes.owned(node.state))
