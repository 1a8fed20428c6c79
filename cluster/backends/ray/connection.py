"""One actor's connection to Ray: its placement groups and, for the shim, the nodes' runners."""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

import ray

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.ray.agents import Agents
from raykorn.cluster.backends.ray.fencing import Fencing
from raykorn.cluster.backends.ray.group_orders import GroupOrders
from raykorn.cluster.backends.ray.groups import PlacementGroups
from raykorn.cluster.backends.ray.node_poller import POLL_INTERVAL, NodePoller
from raykorn.cluster.backends.ray.nodes import live_nodes
from raykorn.cluster.backends.ray.runner_link import Emit, Files, NodeSettings, RunnerLink
from raykorn.cluster.node.runner.membership import fence_socket
from raykorn.protocol import backend as b
from raykorn.protocol import runner as wire
from raykorn.protocol.messages import SHIM


class RayConnection:
    def __init__(
        self,
        agents: Agents,
        files: Files,
        settings: NodeSettings,
        owner: str,
        epoch: int,
        emit: Emit,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._agents = agents
        self._files = files
        self._settings = settings
        self._owner = owner  # the actor's name
        self._epoch = epoch
        self._emit = emit
        self._fail = fail
        self._background = Background(fail)
        self._poller = NodePoller(agents.cluster)  # only the shim polls
        self._nodes: dict[str, b.NodeUp] = {}  # by name, as last read
        self._nodes_read_at = -math.inf  # when the placeholder manager last read them
        self._reading_nodes = asyncio.Lock()  # so that its orders share one reading
        self._links: dict[str, RunnerLink] = {}  # by node; only the shim has any
        self._fencing = Fencing(agents, emit)
        self._groups = PlacementGroups(agents.cluster, owner)
        self._orders = GroupOrders(
            self._groups, self._find_nodes, self._free_address, emit, self._background
        )

    async def open(self) -> list[b.NodeUp]:
        if self._owner == SHIM:
            await self._poll_nodes()
            self._background.spawn(self._keep_polling_nodes())
        return list(self._nodes.values())

    def perform(self, commands: list[b.Command]) -> None:
        for command in commands:
            if isinstance(command, b.Fence):
                self._background.spawn(self._fence(command))
            elif not isinstance(command, b.NodeCommand):
                self._orders.perform(command)
            elif link := self._links.get(command.node):  # otherwise the node is down
                link.send(command)

    async def close(self) -> None:
        await self._background.cancel()
        for link in self._links.values():
            await link.close()

    async def _keep_polling_nodes(self) -> None:
        while True:
            await asyncio.sleep(self._poller.interval)
            if events := await self._poll_nodes():
                self._emit(events)

    async def _poll_nodes(self) -> list[b.Event]:
        """Keep a link to each node, and return the changes."""
        current = await in_thread(self._poller.poll)
        for node in current.values():
            node.fence_after = self._settings.fence_after
        previous, self._nodes = self._nodes, current
        alive = {node.generation for node in current.values()}
        gone = [name for name, node in previous.items() if node.generation not in alive]
        for name in gone:
            self._fencing.note_gone(previous[name].generation)
            self._background.spawn(self._links.pop(name).close())
        for name in current.keys() - self._links.keys():
            agent = self._agents.client(current[name])
            link = RunnerLink(
                agent, self._epoch, self._files, self._describe_grant, self._fail, self._settings
            )
            link.open(self._emit, pause_when_idle=self._agents.on_joined_cluster)
            self._links[name] = link
        changed = [node for name, node in current.items() if previous.get(name) != node]
        return [*map(b.NodeDown, gone), *changed]

    async def _fence(self, fence: b.Fence) -> None:
        def is_up() -> bool:
            node = self._nodes.get(fence.node)
            return node is not None and node.generation == fence.generation

        if is_up() and await self._links[fence.node].answers() and is_up():
            self._emit([b.Fenced(fence.generation, fence.after)])
        else:
            await self._fencing.answer(fence)

    async def _find_nodes(self, names: list[str]) -> list[b.NodeUp]:
        """Raises LookupError if one of them is down."""
        if self._owner != SHIM:
            async with self._reading_nodes:
                is_stale = time.monotonic() > self._nodes_read_at + POLL_INTERVAL
                if is_stale or not self._nodes.keys() >= set(names):
                    self._nodes = await in_thread(live_nodes)
                    self._nodes_read_at = time.monotonic()
        if down := [name for name in names if name not in self._nodes]:
            raise LookupError(f"node {down[0]} is down")
        return [self._nodes[name] for name in names]

    async def _free_address(self, node: b.NodeUp) -> tuple[str, int]:
        return await self._agents.client(node).free_address()

    async def _describe_grant(self, start: b.Start) -> wire.RayGrant:
        try:
            group = await in_thread(partial(self._groups.find, start.confine_to))
        except ValueError:
            raise LookupError(f"its placement group on node {start.node} was lost") from None
        grant: wire.RayGrant = {
            "address": ray.get_runtime_context().gcs_address,
            "group": group.id.hex(),
            "counts_memory": start.memory_limit is not None,
            "ships_cwd": bool(start.working_dir),
        }
        if start.fence_after:
            grant["fence_after"] = start.fence_after
            grant["fence_socket"] = fence_socket(self._agents.owner)
        return grant
