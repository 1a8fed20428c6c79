import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray

from raykorn.actors.lifecycle import in_thread
from raykorn.cluster.backends.ray import groups
from raykorn.cluster.backends.ray.agent import Agent
from raykorn.cluster.backends.ray.connection import Emit, RayConnection
from raykorn.cluster.backends.ray.nodes import live_nodes, pinned_to
from raykorn.protocol.backend import Connection, Inventory, NodeUp
from raykorn.protocol.errors import NotFound, Unavailable

PATIENCE = 10.0

_Agent = ray.remote(Agent)


@dataclass(frozen=True)
class RayBackend:
    cluster: str
    owner: str  # marks this cluster's processes
    folder: Path  # each node works in a folder of its own below this
    keep_logs: float

    def connect(
        self, owner: str, epoch: int, emit: Emit, fail: Callable[[BaseException], None]
    ) -> Connection:
        return RayConnection(self, owner, epoch, emit, fail)

    def agent(self, node: NodeUp) -> Any:
        """The node's agent, made if there is none. This call blocks."""
        return _Agent.options(
            name=f"{self._agent_prefix}{node.name}-{node.generation[:12]}",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            scheduling_strategy=pinned_to(node.generation),
        ).remote(self.folder / node.name, node.name, self.owner, self.keep_logs)

    async def prepare(self) -> None:
        nodes = await in_thread(live_nodes)
        await asyncio.gather(*(self._running_on(node) for node in nodes.values()))

    async def inventory(self) -> Inventory:
        nodes = await in_thread(live_nodes)
        names = {node.generation: name for name, node in nodes.items()}
        found = await in_thread(partial(groups.existing, self.cluster))
        inventory = Inventory(list(nodes), {g.id: names.get(g.node_id, "") for g in found}, {})
        asks = (asyncio.wait_for(self._running_on(node), PATIENCE) for node in nodes.values())
        for name, keys in zip(
            nodes, await asyncio.gather(*asks, return_exceptions=True), strict=True
        ):
            if isinstance(keys, BaseException):
                inventory.silent.append(name)
            else:
                inventory.processes |= dict.fromkeys(keys, name)
        return inventory

    async def read_log(self, node: str, key: str, stream: str, offset: int, limit: int) -> bytes:
        if (up := (await in_thread(live_nodes)).get(node)) is None:
            raise NotFound(f"the log of {key} is on node {node}, which is gone")
        try:
            async with asyncio.timeout(PATIENCE):
                agent = await in_thread(partial(self.agent, up))
                chunk: bytes = await agent.read_log.remote(key, stream, offset, limit)
                return chunk
        except (TimeoutError, ray.exceptions.RayError):
            raise Unavailable(f"the agent of node {node} does not answer") from None

    async def dismantle(self, keep_tasks: bool) -> None:
        await in_thread(partial(self._dismantle, keep_tasks))

    @property
    def _agent_prefix(self) -> str:
        return f"raykorn-{self.cluster}-agent-"

    async def _running_on(self, node: NodeUp) -> list[str]:
        agent = await in_thread(partial(self.agent, node))
        reply = await agent.ask.remote(b"{}") or await agent.ask.remote(
            b"{}"
        )  # a runner may be new
        keys: list[str] = json.loads(reply)["running"]
        return keys

    def _dismantle(self, keep_tasks: bool) -> None:
        for name in ray.util.list_named_actors():
            if isinstance(name, str) and name.startswith(self._agent_prefix):
                ray.kill(ray.get_actor(name))
        if not keep_tasks:
            for group in groups.existing(self.cluster):
                groups.Groups(self.cluster, group.owner).remove(group.id)
