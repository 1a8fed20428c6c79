"""A node without Ray: the real agent's code and the real runner, with a `sleep` as the raylet."""

import asyncio
import json
import os
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

from raykorn.cluster.backends.ray import log_writer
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


class Handle:
    """Stands in for Ray's handle of an actor, by calling an object in this process."""

    def __init__(self, actor):
        self.actor = actor
        self.calls = []  # the name of each method that was called

    def __getattr__(self, name):
        self.calls.append(name)
        return SimpleNamespace(remote=getattr(self.actor, name))


class LocalNode:
    def __init__(self, folder, raylet):
        self.state = StateDir(folder)
        self.raylet = raylet
        self.cwd = folder  # where tasks run
        self.folder = self.state.nodes / "cluster" / "n"  # the runner's
        self.log_size = 2**20
        self.log_folder = ""  # set this for a node that shares the scheduler's disk

    def new_agent(self, code=None):
        return agent.Agent(self.folder, "n", self.state.owner, code or node_code())

    def exchange(self, request):
        """The runner's reply to one request, both as text."""
        return asyncio.run(self.new_agent().ask(request.encode())).decode()

    def ask(self, **fields):
        """With no fields, this is a status request."""
        request = {"protocol": PROTOCOL, "epoch": 1, **fields} if fields else {}
        return json.loads(self.exchange(json.dumps(request)) or "{}")

    def command(self, *commands, epoch=1):
        settings = {"log_size": self.log_size, "log_folder": self.log_folder}
        return self.ask(epoch=epoch, commands=commands, **settings)

    def send(self, kind, key=KEY, epoch=1):
        self.command({"type": kind, "key": key, "node": "n"}, epoch=epoch)

    def make_start(self, script, key=KEY, **fields):
        command = ["sh", "-c", script]
        return Start(key, "n", command, {}, (), str(self.cwd), "", 120, None, **fields)

    def start(self, script, key=KEY, epoch=1, **fields):
        self.command(encode_start(self.make_start(script, key)) | fields, epoch=epoch)

    def recall(self, slot, keys):
        """The keys that the runner gives back."""
        reply = self.command({"type": "Recall", "slot": slot, "node": "n", "keys": keys})
        (answer,) = reply["recalled"]
        return answer["keys"]

    def report(self):
        return self.ask(cursor=["", 0])

    def poll(self):
        """Copy any output as the log writer does, and return each attempt's latest events."""
        report = self.report()
        if report.get("has_output"):
            self.copy_output()
        return report.get("events", [])

    def copy_output(self):
        """Returns the bytes of base64 that it took. There must be some output to copy."""

        async def copy():
            stored, size = [], 0
            while True:
                request = json.dumps({"protocol": PROTOCOL, "stored": stored}).encode()
                try:
                    reply = await asyncio.wait_for(self.new_agent().ask(request), 0.3)
                except asyncio.TimeoutError:  # the runner holds the request, as it has no more
                    return size
                chunks = json.loads(reply)["logs"]
                size += sum(len(chunk["data"]) for chunk in chunks)
                stored = log_writer.store(chunks, self.state.output, 2**30)

        return asyncio.run(copy())

    def wait_for_exit(self, key=KEY):
        def exits():
            return [e for e in self.poll() if (e["type"], e["key"]) == ("Exited", key)]

        return eventually(exits)[0]

    def wait_for_measured(self, condition, key=KEY):
        def measured():
            events = (e for e in self.poll() if (e["type"], e["key"]) == ("Measured", key))
            return list(filter(condition, events))

        return eventually(measured)[0]

    def wait_for_words(self, name):
        """The words of a file that a task writes, once there are some."""
        return eventually(lambda: read(self.cwd / name).split())

    def copied_stdout(self):
        return Log(self.state.output, KEY, "stdout")

    def runner(self):
        return processes.owned(self.state, processes.RUNNER)[0].process


def edit_code(monkeypatch, file, old, new):
    """Change the shipped file whose path ends so, for the runners that start from now on.

    With no `old`, all of it is replaced.
    """
    code = dict(node_code())
    (path,) = (path for path in code if path.endswith(file))
    old = old or code[path]
    assert old in code[path]
    code[path] = code[path].replace(old, new)
    monkeypatch.setitem(globals(), "node_code", lambda: code)


@contextmanager
def local_node(folder, monkeypatch, visible_gpus="5,7"):
    """When the raylet is killed at the end, the runner must leave no process behind."""
    monkeypatch.setattr(agent, "_end_this_actor", lambda: None)  # it is not a Ray actor here
    env = os.environ | {"CUDA_VISIBLE_DEVICES": visible_gpus}
    with subprocess.Popen(["sleep", "600"], env=env) as raylet:
        monkeypatch.setenv("RAY_RAYLET_PID", str(raylet.pid))
        node = LocalNode(folder, raylet)
        try:
            yield node
        finally:
            raylet.kill()
    eventually(lambda: not processes.owned(node.state))
