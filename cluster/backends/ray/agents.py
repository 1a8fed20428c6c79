"""Reaches a node's agent, making one whenever there is none."""

import asyncio
import logging
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
import ray.cloudpickle

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.backends.ray.nodes import pinned_to
from raykorn.cluster.node import agent, private
from raykorn.cluster.node.runner import procfs
from raykorn.cluster.node.shipping import node_code
from raykorn.protocol.backend import NodeUp

PATIENCE = agent.RUNNER_PATIENCE + 10
LOADING = 120.0  # more for a first answer, or a busy node would lose each agent as it starts

for _module in (agent, private, procfs):
    ray.cloudpickle.register_pickle_by_value(_module)

_Agent = ray.remote(agent.Agent)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agents:
    cluster: str
    owner: str  # marks this cluster's processes
    folder: Path | None  # each node works in a folder below this, or else in a temporary one

    def of(self, node: NodeUp) -> "Door":
        return Door(self, node)

    def find(self, node: NodeUp) -> Any:
        """This call blocks."""
        temporary = Path(f"raykorn-node-{self.cluster}-{node.name}")
        folder = self.folder / node.name if self.folder else temporary
        return _Agent.options(
            name=f"{self._prefix}{node.name}-{node.generation[:12]}",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            enable_task_events=False,
            scheduling_strategy=pinned_to(node.generation),
        ).remote(folder, node.name, self.owner, node_code())

    def remove_all(self) -> None:
        """This call blocks."""
        for name in ray.util.list_named_actors():
            if isinstance(name, str) and name.startswith(self._prefix):
                try:
                    ray.kill(ray.get_actor(name))
                except ValueError:
                    log.debug("%s has left by itself", name)

    @property
    def _prefix(self) -> str:
        return f"raykorn-{self.cluster}-agent-"


class Door:
    def __init__(self, agents: Agents, node: NodeUp) -> None:
        self.node = node
        self._find = partial(agents.find, node)
        self._agent: Any = None  # the one that last answered

    async def call(self, method: str, *arguments: object, timeout: float | None = PATIENCE) -> Any:
        """Repeats the call until an agent answers. What the agent itself raises is passed on."""
        while True:
            loading = 0.0 if self._agent else LOADING
            try:
                handle = self._agent or await in_thread(self._find)
                async with asyncio.timeout(None if timeout is None else timeout + loading):
                    answer = await getattr(handle, method).remote(*arguments)
                self._agent = handle
                return answer
            except ray.exceptions.RayTaskError as error:
                raise OSError(f"node {self.node.name}: {error.cause}") from None
            except TimeoutError:
                log.warning("the agent of node %s hangs, and is replaced", self.node.name)
                await in_thread(partial(ray.kill, handle))
            except (ray.exceptions.RayError, ValueError) as error:
                log.info("the agent of node %s did not answer: %s", self.node.name, error)
            self._agent = None
            await asyncio.sleep(0.1)

    async def ask_runner(self, request: bytes) -> bytes:
        while True:
            reply: bytes = await self.call("ask", request)
            if reply.endswith(b"\n"):  # else the runner died while it answered
                return reply
