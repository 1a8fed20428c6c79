"""The real runner and real processes, with a `sleep` standing in for the raylet."""

import asyncio
import json
import os
import signal
import subprocess

import pytest

from raykorn.cluster.backends.ray import agent
from raykorn.cluster.launch import processes
from raykorn.cluster.statedir import StateDir
from tests.cluster.live import alive, eventually, read


class Node:
    def __init__(self, folder, raylet):
        self.state, self.raylet, self.cwd = StateDir(folder), raylet, folder
        self.folder = self.state.nodes / "cluster" / "n"

    def ask(self, **request):
        door = agent.Agent(self.folder, "n", self.state.owner, 3600)
        return json.loads(asyncio.run(door.ask(json.dumps(request).encode())) or "{}")

    def order(self, kind, key="job-1.0.1", epoch=1, **fields):
        self.ask(epoch=epoch, commands=[{"type": kind, "key": key, **fields}])

    def start(self, script, grace=30, **fields):
        usual = {
            "env": {},
            "devices": [],
            "cwd": str(self.cwd),
            "fallback_cwd": "",
            "time_limit": None,
        }
        self.order("Start", command=["sh", "-c", script], grace=grace, **usual | fields)

    def exit(self, key="job-1.0.1"):
        def ends():
            events = self.ask(cursor=["", 0]).get("events", [])
            return [event for event in events if (event["type"], event["key"]) == ("Exited", key)]

        return eventually(ends)[0]

    def noted(self, name):
        return eventually(lambda: read(self.cwd / name).split())

    def runner(self):
        return processes.owned(self.state, processes.RUNNER)[0].process


@pytest.fixture
def node(tmp_path, monkeypatch):
    with subprocess.Popen(
        ["sleep", "600"], env=os.environ | {"CUDA_VISIBLE_DEVICES": "5,7"}
    ) as raylet:
        monkeypatch.setenv("RAY_RAYLET_PID", str(raylet.pid))
        yield (node := Node(tmp_path, raylet))
        raylet.kill()
    eventually(lambda: not processes.owned(node.state))


def test_an_attempt_starts_at_most_once_even_after_it_is_forgotten(node):
    for _ in range(2):
        node.start("echo ran >>runs; exit 3")
    assert node.exit()["code"] == 3
    node.order("Forget")
    node.start("echo ran >>runs")
    assert (node.exit()["lost"], node.noted("runs")) == (True, ["ran"])


def test_a_stop_that_comes_first_prevents_the_start(node):
    node.order("Stop")
    node.start("touch ran")
    assert (node.exit()["lost"], node.ask()["running"]) == (True, [])


def test_a_replaced_shim_is_not_obeyed(node):
    node.start("sleep 600", epoch=2)
    node.order("Stop", epoch=1)
    node.start("true", key="job-2.0.1", epoch=2)
    node.exit("job-2.0.1")
    assert node.ask()["running"] == ["job-1.0.1"]


def test_a_device_is_named_as_the_node_names_it(node):
    node.start("echo $CUDA_VISIBLE_DEVICES >gpus", devices=[1])
    assert node.noted("gpus") == ["7"]


def test_a_shells_child_keeps_its_grace_after_the_shell_has_gone(node):
    child = 'trap "sleep 0.3; echo saved >checkpoint; exit" TERM; echo 1 >ready'
    node.start(f"sh -c '{child}; while :; do sleep 0.05; done'; true")
    node.noted("ready")
    node.order("Stop")
    assert node.exit()["stopped"]
    assert read(node.cwd / "checkpoint") == "saved\n"


def test_no_process_outlives_its_task_even_one_that_left_its_group(node):
    node.start("sleep 600", key="job-2.0.1")
    node.start("sleep 600 & echo $! >pids; setsid sleep 600 & echo $! >>pids; sleep 0.2")
    assert node.exit()["code"] == 0
    eventually(lambda: not any(map(alive, node.noted("pids"))))
    assert node.ask()["running"] == ["job-2.0.1"]


def test_a_task_does_not_outlive_its_node(node):
    node.start("echo $$ >pid; sleep 600")
    (pid,) = node.noted("pid")
    node.raylet.kill()
    eventually(lambda: not alive(pid))


def test_a_killed_runners_task_is_ended_and_reported_lost(node):
    node.start("echo $$ >pid; exec env -i sleep 600")
    (pid,) = node.noted("pid")
    (runner := node.runner()).send_signal(signal.SIGKILL)
    eventually(lambda: not alive(runner.pid))
    assert node.exit()["lost"]
    eventually(lambda: not alive(pid))


def test_a_runner_killed_between_claim_and_fork_never_starts_that_attempt(node):
    node.ask()
    runner = node.runner()
    (node.folder / "trap").write_text("runner")
    node.start("touch ran")
    eventually(lambda: not alive(runner.pid))
    node.start("touch ran")
    assert (node.exit()["lost"], (node.cwd / "ran").exists()) == (True, False)


def test_a_time_limit_holds_with_no_scheduler_there(node):
    node.start("echo $$ >pid; sleep 600", time_limit=0.5)
    assert (node.exit()["timed_out"], node.exit()["signal"]) == (True, 15)


def test_a_runner_that_hangs_is_replaced(node, monkeypatch):
    node.start("sleep 600")
    (hung := node.runner()).suspend()
    with monkeypatch.context() as patch:
        patch.setattr(agent, "RUNNER_PATIENCE", 0.2)
        assert node.ask() == {}
    eventually(lambda: not alive(hung.pid))
    assert node.exit()["lost"]


def test_a_folder_that_is_missing_is_named(node):
    node.start("true", cwd="/no/such/folder")
    assert "cannot enter '/no/such/folder' on node n" in node.exit()["error"]


def test_old_logs_expire(node):
    for job, age in (("job-8", 7200), ("job-9", 60)):
        (log := node.folder / "logs" / job / "0.1.stdout").parent.mkdir(parents=True)
        log.touch()
        for path in (log, log.parent):
            os.utime(path, (0, path.stat().st_mtime - age))
    node.ask()
    eventually(lambda: [job.name for job in (node.folder / "logs").iterdir()] == ["job-9"])
