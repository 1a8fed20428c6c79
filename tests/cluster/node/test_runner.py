"""The real runner and real processes, with a `sleep` standing in for the raylet."""

import asyncio
import base64
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from msgspec.structs import asdict

from raykorn.cluster.launch import processes
from raykorn.cluster.node import agent
from raykorn.cluster.node.runner.folder import PROTOCOL
from raykorn.cluster.node.runner.logs import Log
from raykorn.cluster.node.shipping import node_code
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.backend import Start
from tests.cluster.live import alive, eventually, read


class Node:
    def __init__(self, folder, raylet):
        self.state, self.raylet, self.cwd = StateDir(folder), raylet, folder
        self.folder = self.state.nodes / "cluster" / "n"
        self.log_size = 2**20
        self._copied = []

    def ask(self, **request):
        door = agent.Agent(self.folder, "n", self.state.owner, node_code())
        request = {"protocol": PROTOCOL, "epoch": 1, **request} if request else {}
        return json.loads(asyncio.run(door.ask(json.dumps(request).encode())) or "{}")

    def order(self, kind, key="job-1.0.1", epoch=1, **fields):
        commands = [{"type": kind, "key": key, **fields}]
        self.ask(epoch=epoch, commands=commands, log_size=self.log_size)

    def start(self, script, epoch=1, key="job-1.0.1", **fields):
        usual = Start(key, "n", ["sh", "-c", script], {}, (), str(self.cwd), "", 30, None)
        self.order("Start", epoch=epoch, **asdict(usual) | fields)

    def poll(self):
        """Copies the logs as the scheduler does, and returns the events."""
        news = self.ask(cursor=["", 0], copied=self._copied)
        self._copied = []
        for chunk in news.get("logs", []):
            data = base64.b64decode(chunk["data"])
            Log(self.state.output, chunk["key"], chunk["stream"]).write(chunk["at"], data, 2**30)
            self._copied.append((chunk["key"], chunk["stream"], chunk["at"] + len(data)))
        return news.get("events", [])

    def exit(self, key="job-1.0.1"):
        return eventually(
            lambda: [e for e in self.poll() if (e["type"], e["key"]) == ("Exited", key)]
        )[0]

    def output(self):
        return Log(self.state.output, "job-1.0.1", "stdout")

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


def test_a_working_directory_that_no_job_has_used_for_an_hour_goes(node):
    for job, age in (("job-8", 7200), ("job-9", 60)):
        (copy := node.folder / "work" / job).mkdir(parents=True)
        os.utime(copy, (0, time.time() - age))
    node.ask()
    eventually(lambda: os.listdir(node.folder / "work") == ["job-9"])


def test_an_end_is_told_only_with_the_last_of_the_output(node):
    node.log_size = 2**25
    node.start("head -c 10000000 /dev/zero; touch over")
    eventually((node.cwd / "over").exists)
    node.exit()
    assert node.output().end() == 10_000_000
    node.order("Forget")
    assert [path for path in (node.folder / "logs").rglob("*") if path.is_file()] == []


def test_a_flood_of_output_keeps_its_beginning_and_its_end_within_the_cap(node):
    node.start("echo first; head -c 50000000 /dev/zero; echo last; touch over")
    eventually((node.cwd / "over").exists)
    files = [path for path in (node.folder / "logs").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= node.log_size
    node.exit()
    log = node.output()
    assert (log.read(0, 6)[1], log.read(log.end() - 5, 9)[1]) == (b"first\n", b"last\n")


def test_what_a_killed_runner_had_not_handed_on_is_not_lost(node):
    node.start("echo words; sleep 600")
    eventually(lambda: Log(node.folder / "logs", "job-1.0.1", "stdout").end())
    (runner := node.runner()).send_signal(signal.SIGKILL)
    eventually(lambda: not alive(runner.pid))
    assert (node.exit()["lost"], node.output().read(0, 99)) == (True, (0, b"words\n"))


HOG = f"{sys.executable} -c 'import time; x = b\"x\" * 60_000_000; time.sleep(600)'"


@pytest.mark.parametrize("script", [f"{HOG} & {HOG}", f"(setsid {HOG} &); {HOG}"])
def test_a_task_is_killed_when_all_its_processes_together_exceed_its_memory(node, script):
    node.start(script, memory_limit=100_000_000)
    assert node.exit()["excess_memory"] > 100_000_000


def test_memory_that_forks_share_counts_once(node):
    forks = "import os, time; x = b'x' * 60_000_000; os.fork(); os.fork(); time.sleep(1)"
    node.start(f'{sys.executable} -c "{forks}"', memory_limit=100_000_000)
    assert node.exit()["code"] == 0


def test_a_runner_of_another_version_obeys_nothing_but_can_be_closed(node):
    node.start("sleep 600")
    runner, stop = node.runner(), [{"type": "Stop", "key": "job-1.0.1"}]
    answer = node.ask(protocol=PROTOCOL + 1, commands=stop)
    assert answer == {"protocol": PROTOCOL, "running": ["job-1.0.1"]}
    node.ask(protocol=PROTOCOL + 1, close=True)
    eventually(lambda: not alive(runner.pid))
