"""The Ray backend as the supervisor uses it: to prepare the nodes, audit them, and clean up."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import ray

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.backends.ray import groups
from raykorn.cluster.backends.ray.agents import STARTUP_TIMEOUT, AgentClient, Agents
from raykorn.cluster.backends.ray.autoscaler import withdraw_request
from raykorn.cluster.backends.ray.connection import RayConnection
from raykorn.cluster.backends.ray.nodes import live_nodes
from raykorn.cluster.backends.ray.runner_link import Emit, Files, NodeSettings
from raykorn.cluster.node.runner.folder import ADOPTED_PROTOCOLS, PROTOCOL
from raykorn.protocol import runner as wire
from raykorn.protocol.backend import Connection, Inventory, NodeUp
from raykorn.protocol.errors import BadInput, RaykornError, describe, first_few

INVENTORY_TIMEOUT = 10.0
CLEANUP_TIMEOUT = 30.0
TOO_OLD = "nothing is isolated until the tasks from before the upgrade have ended"

T = TypeVar("T")


@dataclass(frozen=True)
class RayBackend:
    agents: Agents
    files: Files
    settings: NodeSettings

    def connect(
        self, owner: str, epoch: int, emit: Emit, fail: Callable[[BaseException], None]
    ) -> Connection:
        return RayConnection(self.agents, self.files, self.settings, owner, epoch, emit, fail)

    async def prepare(self) -> list[str]:
        """Start each node's agent and runner, or check the version of a runner that is there."""
        ask = partial(_status, isolation=self.settings.isolation)
        answers = await _on_each_node(self.agents, ask, STARTUP_TIMEOUT)
        nodes_by_shortfall: dict[str, list[str]] = {}
        for name, answer in answers.items():
            if isinstance(answer, RaykornError):
                raise answer
            if isinstance(answer, asyncio.TimeoutError):
                raise RaykornError(f"no agent started on node {name} within {STARTUP_TIMEOUT:.0f}s")
            if isinstance(answer, BaseException):
                raise RaykornError(f"cannot start an agent on node {name}: {describe(answer)}")
            for shortfall in answer.get("shortfalls", [TOO_OLD] if self.settings.isolation else []):
                nodes_by_shortfall.setdefault(shortfall, []).append(name)
        return [f"on {_some(nodes)}, {text}" for text, nodes in nodes_by_shortfall.items()]

    async def inventory(self) -> Inventory:
        return await take_inventory(self.agents)

    async def tear_down(self, keep_tasks: bool) -> None:
        await tear_down(self.agents, keep_tasks)


async def take_inventory(agents: Agents) -> Inventory:
    nodes = await in_thread(live_nodes)
    name_by_id = {node.generation: name for name, node in nodes.items()}
    listed = await in_thread(partial(groups.list_groups, agents.cluster))
    inventory = Inventory(
        nodes=list(nodes),
        placement_groups={group.id: name_by_id.get(group.node_ids[0], "") for group in listed},
        processes={},
    )
    for name, status in (await _on_each_node(agents, _status, INVENTORY_TIMEOUT)).items():
        if isinstance(status, BaseException):
            inventory.silent.append(name)
        else:
            inventory.processes |= dict.fromkeys(status["running"], name)
    return inventory


async def tear_down(agents: Agents, keep_tasks: bool, grace: float = 0.0) -> None:
    """Remove our agents and our demand and, unless tasks are kept, our placement groups.

    A local cluster's runners are ended by the launcher. A joined cluster's must be ended here.
    """
    errors = {}
    if agents.on_joined_cluster and not keep_tasks:
        errors = await _on_each_node(agents, AgentClient.shut_down_runner, grace + CLEANUP_TIMEOUT)
    removal = in_thread(partial(_remove_from_ray, agents, keep_tasks))
    await asyncio.wait_for(removal, CLEANUP_TIMEOUT)
    if failed := [name for name, error in errors.items() if error]:
        raise RaykornError(f"these nodes did not answer: {', '.join(failed)}")


def _remove_from_ray(agents: Agents, keep_tasks: bool) -> None:
    agents.remove_all()
    withdraw_request(agents.cluster)
    if not keep_tasks:
        for group in groups.list_groups(agents.cluster):
            ray.util.remove_placement_group(group.handle)


def _some(nodes: list[str]) -> str:
    return f"{'node' if len(nodes) == 1 else 'nodes'} {first_few(nodes)}"


async def _status(
    agent: AgentClient, isolation: wire.IsolationSettings | None = None
) -> wire.Status:
    status = await agent.runner_status(isolation)
    if status["protocol"] not in ADOPTED_PROTOCOLS:
        raise BadInput(
            f"node {agent.node} has a runner of version {status['protocol']}, and this release"
            f" needs version {PROTOCOL}; run `raykorn down`, which ends its tasks, then `up`"
        )
    return status


async def _on_each_node(
    agents: Agents, call: Callable[[AgentClient], Awaitable[T]], timeout: float
) -> dict[str, T | BaseException]:
    """Each node's answer or error, by its name. A node that is or goes out of reach is left out."""
    reachable = partial(_reachable_nodes, agents)
    nodes = await in_thread(reachable)
    calls = {
        name: asyncio.ensure_future(asyncio.wait_for(call(agents.client(node)), timeout))
        for name, node in nodes.items()
    }
    try:
        while calls:
            _, pending = await asyncio.wait(calls.values(), timeout=1)
            if not pending:
                break
            for name in calls.keys() - (await in_thread(reachable)).keys():
                calls.pop(name).cancel()
        return {name: task.exception() or task.result() for name, task in calls.items()}
    finally:
        for task in calls.values():
            task.cancel()


def _reachable_nodes(agents: Agents) -> dict[str, NodeUp]:
    """Ray starts no agent on a node that it is draining. This call blocks."""
    nodes = live_nodes()
    existing = agents.existing() if any(node.draining for node in nodes.values()) else set()
    return {
        name: node
        for name, node in nodes.items()
        if not node.draining or agents.name_of(node) in existing
    }
