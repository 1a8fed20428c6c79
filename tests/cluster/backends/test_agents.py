"""`AgentClient`: its calls reach the agent's methods, and it replaces an agent that hangs."""

import asyncio
import io
import zipfile
from types import SimpleNamespace

import pytest
import ray

from raykorn.cluster.backends.ray import agents
from raykorn.cluster.backends.ray.agents import AgentClient
from raykorn.cluster.node.agent import Agent
from raykorn.protocol.backend import NodeUp
from tests.cluster.node.local_node import Handle, local_node
from tests.cluster.ray_observer import RayObserver


class SlowAgent:
    """Takes longer than the timeout over its first answer, and never gives a second."""

    def __init__(self, port):
        self.port, self.has_answered = port, False

    async def free_address(self):
        if self.has_answered:
            await asyncio.Future()
        await asyncio.sleep(2 * agents.CALL_TIMEOUT)
        self.has_answered = True
        return "host", self.port


def test_an_agent_may_be_slow_to_start_but_is_replaced_if_it_hangs_later(monkeypatch):
    handles, killed = [Handle(SlowAgent(port)) for port in (1, 2)], []
    monkeypatch.setattr(agents, "CALL_TIMEOUT", 0.01)
    monkeypatch.setattr(ray, "kill", killed.append)
    client = AgentClient("n", lambda: handles[len(killed)])
    assert (asyncio.run(client.free_address()), killed) == (("host", 1), [])
    assert (asyncio.run(client.free_address()), killed) == (("host", 2), handles[:1])


def test_an_upload_becomes_a_working_directory_and_goes_with_the_runner(tmp_path, monkeypatch):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("src/train.py", "pass")
    upload = buffer.getvalue()

    async def use(node):
        client = AgentClient("n", lambda: Handle(node.new_agent()))
        await client.write_upload("0f", 0, upload[:10], last=False)
        assert not await client.has_upload("0f")
        await client.write_upload("0f", 10, upload[10:], last=True)
        assert await client.has_upload("0f")
        errors = await client.stage({"1f": b"no zip"}, {"job-2": "1f", "job-1": "0f"})
        assert errors == {"job-2": "node n: File is not a zip file"}
        assert (node.folder / "work/job-1/src/train.py").read_text() == "pass"
        assert (await client.runner_status())["running"] == []
        await client.shut_down_runner()
        assert not node.folder.exists()

    with local_node(tmp_path, monkeypatch) as node:
        asyncio.run(use(node))


def test_an_agents_methods_change_only_with_the_protocol_in_its_name():
    """After a crash and an upgrade, the client may find an earlier agent under the same name."""
    public = {name for name in vars(Agent) if not name.startswith("_")}
    assert agents.Agents("c", "o", None).name_of(NodeUp("n", "id", {})).endswith("-v2")
    assert public == {"ask", "free_address", "has", "receive", "stage", "leave"}


def test_an_agent_that_ray_will_not_place_is_tried_less_and_less_often(monkeypatch):
    delays = []

    async def sleep(delay):
        delays.append(delay)

    def get_or_create():
        if sum(delays) < 60:
            raise ray.exceptions.ActorUnschedulableError("the node is draining")
        return Handle(SimpleNamespace(has=sleep))

    monkeypatch.setattr(asyncio, "sleep", sleep)
    asyncio.run(AgentClient("n", get_or_create).has_upload(0))
    assert 10 < len(delays) < 20


FIRST_CALL = """
import asyncio
from raykorn.cluster.backends.ray import agents
from raykorn.cluster.backends.ray.nodes import live_nodes
agents.CALL_TIMEOUT = 0.001
client = agents.Agents("slow", "slow", None).client(live_nodes()["a"])
address = asyncio.run(asyncio.wait_for(client.free_address(), 90))
"""


@pytest.mark.ray
@pytest.mark.long
def test_a_real_agent_that_is_still_loading_is_not_taken_for_hung(cluster):
    """No agent loads within that timeout, so each would be killed in turn."""
    cluster.up()
    with RayObserver(cluster) as observer:
        host = observer(f"exec({FIRST_CALL!r}, names := {{}}) or names['address'][0]")
    assert host == "127.0.0.1"
