"""The Ray actor that copies tasks' output from the nodes to the scheduler's disk.

It keeps that work out of the shim's process. The shim starts it, beside itself, when a node first
has output to copy, and it ends with the shim. It keeps no state: a runner offers its output until
it has been acknowledged, and a log skips the bytes that it has already.
"""

import base64
import logging
import threading
from functools import cache
from pathlib import Path
from typing import cast

import msgspec
import ray
from ray.actor import ActorHandle

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.runtime.timeouts import async_timeout
from raykorn.cluster.backends.ray.agents import CALL_TIMEOUT, AgentClient
from raykorn.cluster.backends.ray.nodes import pinned_to
from raykorn.cluster.node.agent import Agent
from raykorn.cluster.node.runner.folder import PROTOCOL
from raykorn.cluster.node.runner.log_quota import quota_of
from raykorn.protocol import runner as wire

MAX_NODES = 100_000  # each node that has output keeps one call open

_starting = threading.Lock()

log = logging.getLogger(__name__)


class LogWriter:
    async def follow(
        self, agent: "ActorHandle[Agent]", folder: Path, cap: int, log_store: str
    ) -> None:
        """Copy a node's output until it has had none for a while, or its runner has died."""
        stored: list[wire.LogPosition] = []
        while True:
            request = wire.OutputRequest(protocol=PROTOCOL, stored=stored, log_store=log_store)
            async with async_timeout(CALL_TIMEOUT):
                line: bytes = await agent.ask.remote(msgspec.json.encode(request))
            if not line.endswith(b"\n"):
                return
            reply: wire.OutputReply = msgspec.json.decode(line)
            if not (stored := store(reply["logs"], folder, cap)):
                return


def store(chunks: list[wire.LogChunk], folder: Path, cap: int) -> list[wire.LogPosition]:
    """Add output to the scheduler's logs, and return the offsets to acknowledge."""
    stored = []
    for chunk in chunks:
        data = base64.b64decode(chunk["data"])
        try:
            quota_of(folder).write(chunk["key"], chunk["stream"], chunk["at"], data, cap)
        except OSError as error:  # a full disk leaves a gap in the log, and scheduling goes on
            log.warning("dropped output of %s: %s", chunk["key"], error)
        stored.append((chunk["key"], chunk["stream"], chunk["at"] + len(data)))
    return stored


async def copy_output(agent: AgentClient, folder: Path, cap: int, log_store: str) -> None:
    """Have this process's log writer follow a node. Raises an OSError if either one fails."""
    try:
        writer = await in_thread(_get_writer)
        await writer.follow.remote(await agent.handle(), folder, cap, log_store)
    except (ray.exceptions.RayError, ValueError) as error:
        raise OSError(f"cannot copy the output of node {agent.node}: {error}") from None


def _get_writer() -> "ActorHandle[LogWriter]":
    with _starting:
        return _start_writer()


@cache
def _start_writer() -> "ActorHandle[LogWriter]":
    actor = ray.remote(LogWriter).options(
        num_cpus=0,
        max_restarts=-1,
        max_concurrency=MAX_NODES,
        enable_task_events=False,
        scheduling_strategy=pinned_to(ray.get_runtime_context().get_node_id()),
    )
    return cast("ActorHandle[LogWriter]", actor.remote())
