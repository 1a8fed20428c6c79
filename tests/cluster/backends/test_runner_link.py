"""The link, with the real agent, runner and log writer, and no Ray between them."""

import asyncio
import io
import zipfile
from contextlib import asynccontextmanager

import pytest

from raykorn.actors.runtime.timeouts import async_timeout
from raykorn.cluster.backends.ray import log_writer, runner_link
from raykorn.cluster.backends.ray.agents import AgentClient
from raykorn.cluster.backends.ray.runner_link import Files, RunnerLink
from raykorn.cluster.node.runner.logs import Log
from raykorn.cluster.node.shipping import PACKAGE, node_code
from raykorn.protocol import backend as b
from tests.cluster.node.local_node import KEY, Handle, local_node


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(log_writer, "_get_writer", lambda: Handle(log_writer.LogWriter()))
    with local_node(tmp_path, monkeypatch) as node:
        node.state.create()
        yield node


class Linked:
    def __init__(self, node, is_local):
        self.agent = Handle(node.new_agent())
        self.failure = asyncio.Future()
        files = Files(node.state.uploads, node.state.output, node.log_size)
        client = AgentClient("n", lambda: self.agent, is_local)
        self.link = RunnerLink(client, 1, files, None, self.failure.set_exception)
        self.reports = asyncio.Queue()

    async def exits(self, count):
        """The next exits, by key."""
        found = {}
        while len(found) < count:
            found |= {e.key: e for e in await self.reports.get() if isinstance(e, b.Exited)}
        return found


@asynccontextmanager
async def linked(node, is_local=False):
    made = Linked(node, is_local)
    made.link.open(made.reports.put_nowait, pause_when_idle=False)
    try:
        async with async_timeout(60):
            yield made
    finally:
        await made.link.close()
        if made.failure.done():
            made.failure.result()


def upload_working_dir(node, digest):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("data", "x" * 2**19)
    (node.state.uploads / digest).write_bytes(buffer.getvalue())


def test_successors_with_a_working_directory_share_the_calls_that_stage_it(node, monkeypatch):
    monkeypatch.setattr(runner_link, "MAX_BATCH", 30)  # their order must hold across requests
    upload_working_dir(node, "0f")
    keys = [f"job-1.{index}.1" for index in range(200)]

    async def run():
        async with linked(node) as it:
            for half in (keys[:100], keys[100:]):
                for key in half:
                    it.link.send(node.make_start("test -s data", key, working_dir="0f", slot=KEY))
                exits = await it.exits(len(half))
                assert [(key, e.code) for key, e in exits.items()] == [(key, 0) for key in half]
            return [name for name in it.agent.calls if name != "ask"]

    assert asyncio.run(run()) == ["has", "receive", "stage"]


def test_the_files_of_many_jobs_go_in_one_call_and_a_missing_one_fails_only_its_job(node):
    for job in range(9):
        (node.state.uploads / f"call{job}").write_text("not a call, so it exits with 1")

    async def run():
        async with linked(node, is_local=True) as it:
            for job in range(10):
                it.link.send(node.make_start("", f"job-{job}.0.1", call=f"call{job}"))
            return await it.exits(10), it.agent.calls.count("stage")

    exits, calls = asyncio.run(run())
    assert ([exits[key].code for key in sorted(exits)], calls) == ([1] * 9 + [126], 1)
    assert "cannot ship its files" in exits["job-9.0.1"].error


@pytest.mark.parametrize("is_local", [True, False])
def test_a_flood_ends_with_a_complete_log_and_little_of_it_travels(node, is_local, monkeypatch):
    node.log_size, flood, travelled = 2**23, 300_000_000, []
    store = log_writer.store

    def count_and_store(chunks, *arguments):
        travelled.extend(len(chunk["data"]) for chunk in chunks)
        return store(chunks, *arguments)

    monkeypatch.setattr(log_writer, "store", count_and_store)

    async def run():
        async with linked(node, is_local) as it:
            it.link.send(node.make_start(f"echo first; head -c {flood} /dev/zero; echo last"))
            await it.exits(1)
            log = Log(node.state.output, KEY, "stdout")
            assert (log.read(0, 6)[1], log.read(flood + 6, 9)[1]) == (b"first\n", b"last\n")

    asyncio.run(run())
    assert sum(travelled) == 0 if is_local else 0 < sum(travelled) < flood / 2


def test_a_runner_of_protocol_1_is_replaced_once_it_runs_nothing(node):
    code = dict(node_code())
    path = f"{PACKAGE}/runner/folder.py"
    code[path] = code[path].replace(b"PROTOCOL = 2", b"PROTOCOL = 1")
    assert b'"protocol": 1' in asyncio.run(node.new_agent(code).ask(b"{}"))

    async def run():
        async with linked(node) as it:
            it.link.send(node.make_start("exit 3", "job-1.1.1", slot=KEY))
            return await it.exits(1)

    assert asyncio.run(run())["job-1.1.1"].code == 3
    assert node.ask()["protocol"] == 2
