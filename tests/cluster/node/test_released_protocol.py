"""Runner protocol 1 is a released format, since runners outlive an upgrade of the scheduler.

`runner-protocol-1.json` was recorded between the link and the runner of release 3d630ef. It has
each request with its reply and the attempts that were running when it was sent, and the runner's
files at the end. Do not record it again: a change that fails here needs a new protocol number.
"""

import asyncio
import json
import re
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from raykorn.cluster.backends.ray.agents import AgentClient
from raykorn.cluster.backends.ray.runner_link import Files, RunnerLink
from raykorn.cluster.node.runner.logs import Log
from raykorn.protocol import backend as b
from tests.cluster.node.local_node import local_node
from tests.support import eventually

RECORDING = json.loads(Path(__file__).with_name("runner-protocol-1.json").read_bytes())
EXCHANGES = RECORDING["exchanges"]
POLLS = [exchange for exchange in EXCHANGES if '"cursor"' in exchange["request"]]
COMMAND_REQUESTS = [one["request"] for one in EXCHANGES if '"commands"' in one["request"]]
RUNNER_ID = json.loads(POLLS[0]["reply"])["cursor"][0]


@pytest.fixture
def node(tmp_path, monkeypatch):
    with local_node(tmp_path, monkeypatch) as node:
        yield node


def without_times_and_pids(text):
    text = re.sub(r'("at"|"started"): \d+\.\d+', r"\1: TIME", text)
    return re.sub(r'"pid": \d+, "birth": ("[^"]+"|null)', '"pid": PID, "birth": BIRTH', text)


def test_our_runner_gives_the_released_replies_and_writes_the_released_files(node):
    our_id = RUNNER_ID
    for exchange in EXCHANGES:
        eventually(lambda running=exchange["running"]: node.ask()["running"] == running)
        reply = node.exchange(exchange["request"].replace(RUNNER_ID, our_id))
        our_id, _ = json.loads(reply).get("cursor", (our_id, 0))
        expected = exchange["reply"].replace(RUNNER_ID, our_id)
        assert without_times_and_pids(reply) == without_times_and_pids(expected)
    paths = [*node.folder.glob("attempts/*"), *node.folder.glob("forgotten/*")]
    ours = {str(p.relative_to(node.folder)): without_times_and_pids(p.read_text()) for p in paths}
    assert ours == {name: without_times_and_pids(text) for name, text in RECORDING["files"].items()}


def test_our_runner_reports_the_exits_in_a_released_runners_folder(node):
    for name, text in RECORDING["files"].items():
        (node.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (node.folder / name).write_text(text)
    latest = {
        event["key"]: event for poll in POLLS for event in json.loads(poll["reply"])["events"]
    }
    assert {event["key"]: event for event in node.poll()} == latest


class RecordedAgent:
    """Stands in for Ray's handle of an agent whose runner gives the recorded replies."""

    def __init__(self):
        self.command_requests = asyncio.Queue()
        self.poll_requests = []
        self.out_of_replies = asyncio.Event()
        self.ask = SimpleNamespace(remote=self._ask)
        self.has = SimpleNamespace(remote=lambda digest: asyncio.sleep(0, result=False))

    async def _ask(self, request):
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
