"""A released runner, of protocol 1, is adopted with its tasks, and its folder can be taken over.

`runner-protocol-1.json` was recorded between the link and the runner of release 3d630ef. It has
each request with its reply and the attempts that were running when it was sent, and the runner's
files at the end. Do not record it again.
"""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from raykorn.cluster.backends.ray.agents import AgentClient
from raykorn.cluster.backends.ray.runner_link import Files, RunnerLink
from raykorn.cluster.node.runner.logs import Log
from raykorn.protocol import backend as b
from tests.cluster.node.local_node import local_node

RECORDING = json.loads(Path(__file__).with_name("runner-protocol-1.json").read_bytes())
EXCHANGES = RECORDING["exchanges"]
POLLS = [exchange for exchange in EXCHANGES if '"cursor"' in exchange["request"]]
COMMAND_REQUESTS = [one["request"] for one in EXCHANGES if '"commands"' in one["request"]]


@pytest.fixture
def node(tmp_path, monkeypatch):
    with local_node(tmp_path, monkeypatch) as node:
        yield node


def write_released_folder(node):
    for name, text in RECORDING["files"].items():
        (node.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (node.folder / name).write_text(text)


def test_our_runner_reports_the_exits_in_a_released_runners_folder(node):
    write_released_folder(node)
    latest = {
        event["key"]: event for poll in POLLS for event in json.loads(poll["reply"])["events"]
    }
    assert {event["key"]: event for event in node.poll()} == latest
    assert not (node.folder / "attempts").exists()


def test_our_runner_sends_a_released_runners_logs_and_repeats_none_of_its_starts(node):
    write_released_folder(node)
    (node.folder / "forgotten/job-9.0.1").touch()
    Log(node.folder / "logs", "job-2.0.1", "stdout").write(0, b"words", 2**20)
    node.start("touch ran", key="job-9.0.1")
    assert (node.wait_for_exit("job-9.0.1")["lost"], (node.cwd / "ran").exists()) == (True, False)
    node.wait_for_exit("job-2.0.1")
    assert Log(node.state.output, "job-2.0.1", "stdout").read(0, 9) == (0, b"words")


class RecordedAgent:
    """Stands in for Ray's handle of an agent whose runner gives the recorded replies."""

    def __init__(self):
        self.command_requests = asyncio.Queue()
        self.poll_requests = []
        self.out_of_replies = asyncio.Event()
        self.ask = SimpleNamespace(remote=self._ask)
        self.has = SimpleNamespace(remote=lambda digest: asyncio.sleep(0, result=False))

    async def _ask(self, request):
        if json.loads(request)["protocol"] != 1:
            return b'{"protocol": 1, "running": ["job-2.0.1"]}\n'
        if b'"commands"' in request:
            self.command_requests.put_nowait(request.decode())
            return b"{}\n"
        if len(self.poll_requests) == len(POLLS):
            self.out_of_replies.set()
            await asyncio.Future()
        self.poll_requests.append(request.decode())
        return POLLS[len(self.poll_requests) - 1]["reply"].encode()


async def describe_grant(start):
    if start.confine_to == 8:
        raise LookupError("it was lost")
    return {"address": "127.0.0.1:1", "group": "ab12", "counts_memory": False, "ships_cwd": False}


def test_our_link_sends_the_released_requests_and_understands_the_replies(tmp_path):
    events = []

    async def replay():
        agent, this_task = RecordedAgent(), asyncio.current_task()
        files = Files(Path("/no/such/uploads"), tmp_path, log_size=2**20)
        client = AgentClient("n", lambda: agent)
        link = RunnerLink(client, 2, files, describe_grant, fail=this_task.cancel)
        link.open(events.extend, pause_when_idle=False)
        for request in COMMAND_REQUESTS:
            for command in json.loads(request)["commands"]:
                link.send(msgspec.convert(command, b.Start | b.Stop | b.Forget))
            assert await agent.command_requests.get() == request
        await agent.out_of_replies.wait()
        await link.close()
        assert agent.poll_requests == [poll["request"] for poll in POLLS]

    asyncio.run(replay())
    recorded = [event for poll in POLLS for event in json.loads(poll["reply"])["events"]]
    assert events == msgspec.convert(recorded, list[b.Started | b.Exited])
    assert Log(tmp_path, "job-1.0.1", "stdout").read(0, 99) == (0, "état 7 /usr\n".encode())


def test_a_released_runner_gets_no_successor_and_no_new_time_limit(node):
    successor = node.make_start("true", "job-1.1.1", slot="job-1.0.1")

    async def send():
        agent, events = RecordedAgent(), asyncio.Queue()
        files = Files(node.cwd, node.cwd, log_size=2**20)
        link = RunnerLink(AgentClient("n", lambda: agent), 2, files, describe_grant, fail=print)
        link.open(events.put_nowait, pause_when_idle=False)
        link.send(node.make_start("true", "job-1.0.1"))
        link.send(b.SetTimeLimit("job-1.0.1", "n", 60))
        link.send(successor)
        link.send(b.Recall("job-1.0.1", "n", ["job-1.2.1"]))
        while not isinstance((batch := await events.get())[0], b.Recalled):
            pass
        await link.close()
        return json.loads(await agent.command_requests.get())["commands"], batch

    commands, answers = asyncio.run(send())
    assert [command["key"] for command in commands] == ["job-1.0.1"]
    assert answers == [b.Recalled("job-1.0.1", "n", [key]) for key in ("job-1.1.1", "job-1.2.1")]
