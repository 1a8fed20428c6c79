import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.backends.ray import groups
from raykorn.cluster.backends.ray.agents import LOADING, Agents, Door
from raykorn.cluster.backends.ray.autoscaler import show_demand
from raykorn.cluster.backends.ray.connection import RayConnection
from raykorn.cluster.backends.ray.nodes import live_nodes
from raykorn.cluster.backends.ray.runner_link import Emit, Files
from raykorn.cluster.node.runner.folder import PROTOCOL
from raykorn.protocol.backend import Connection, Inventory
from raykorn.protocol.errors import BadInput, RaykornError, describe

PATIENCE = 10.0

T = TypeVar("T")


@dataclass(frozen=True)
class RayBackend:
    agents: Agents
    files: Files

    def connect(
        self, owner: str, epoch: int, emit: Emit, fail: Callable[[BaseException], None]
    ) -> Connection:
        return RayConnection(self.agents, self.files, owner, epoch, emit, fail)

    async def prepare(self) -> None:
        for name, answer in (await _on_each_node(self.agents, _running, LOADING)).items():
            if isinstance(answer, RaykornError):
                raise answer
            if isinstance(answer, TimeoutError):
                raise RaykornError(f"no agent started on node {name} within {LOADING:.0f}s")
            if isinstance(answer, BaseException):
                raise RaykornError(f"no agent starts on node {name}: {describe(answer)}")

    async def inventory(self) -> Inventory:
        return await take_inventory(self.agents)

    async def dismantle(self, keep_tasks: bool) -> None:
        await dismantle(self.agents, keep_tasks)


async def take_inventory(agents: Agents) -> Inventory:
    nodes = await in_thread(live_nodes)
    names = {node.generation: name for name, node in nodes.items()}
    found = await in_thread(partial(groups.existing, agents.cluster))
    inventory = Inventory(list(nodes), {g.id: names.get(g.node_id, "") for g in found}, {})
    for name, keys in (await _on_each_node(agents, _running, PATIENCE)).items():
        if isinstance(keys, BaseException):
            inventory.silent.append(name)
        else:
            inventory.processes |= dict.fromkeys(keys, name)
    return inventory


async def dismantle(agents: Agents, keep_tasks: bool, grace: float = 0.0) -> None:
    """On nodes that are not ours, nothing else will end the runners."""
    answers = {}
    if agents.folder is None and not keep_tasks:
        answers = await _on_each_node(
            agents, lambda door: door.call("leave", timeout=None), grace + 3 * PATIENCE
        )
    await asyncio.wait_for(in_thread(partial(_remove_from_ray, agents, keep_tasks)), 3 * PATIENCE)
    if silent := [name for name, answer in answers.items() if answer]:
        raise RaykornError(f"these nodes did not answer: {', '.join(silent)}")


def _remove_from_ray(agents: Agents, keep_tasks: bool) -> None:
    agents.remove_all()
    show_demand(agents.cluster, [])
    for group in [] if keep_tasks else groups.existing(agents.cluster):
        groups.Groups(agents.cluster, group.owner).remove(group.id)


async def _running(door: Door) -> list[str]:
    reply = json.loads(await door.ask_runner(b"{}"))
    if reply["protocol"] != PROTOCOL:
        raise BadInput(
            f"node {door.node.name} has a runner of version {reply['protocol']}, and this release"
            f" needs version {PROTOCOL}; run `raykorn down`, which ends its tasks, then `up`"
        )
    return list(reply["running"])


async def _on_each_node(
    agents: Agents, ask: Callable[[Door], Awaitable[T]], timeout: float
) -> dict[str, T | BaseException]:
    """A node that goes away meanwhile is left out."""
    nodes = await in_thread(live_nodes)
    asks = {
        name: asyncio.ensure_future(asyncio.wait_for(ask(agents.of(node)), timeout))
        for name, node in nodes.items()
    }
    try:
        while asks and (await asyncio.wait(asks.values(), timeout=1))[1]:
            for name in asks.keys() - (await in_thread(live_nodes)).keys():
                asks.pop(name).cancel()
        return {name: task.exception() or task.result() for name, task in asks.items()}
    finally:
        for task in asks.values():
            task.cancel()
