"""One actor's connection to Ray: its placement groups and, for the shim, the nodes' runners."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.ray import groups
from raykorn.cluster.backends.ray.agents import Agents
from raykorn.cluster.backends.ray.nodes import Census, live_nodes
from raykorn.cluster.backends.ray.runner_link import Emit, Files, RunnerLink
from raykorn.cluster.node.runner.folder import Json
from raykorn.protocol import backend as b
from raykorn.protocol.messages import SHIM, Devices
from raykorn.protocol.resources import GPU

NODE_POLL = 1.0

log = logging.getLogger(__name__)


class RayConnection:
    def __init__(
        self,
        agents: Agents,
        files: Files,
        owner: str,
        epoch: int,
        emit: Emit,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._agents = agents
        self._files = files
        self._look = Census(groups.prefix(agents.cluster)).take if owner == SHIM else live_nodes
        self._owner = owner
        self._epoch = epoch
        self._emit = emit
        self._fail = fail
        self._background = Background(fail)
        self._groups = groups.Groups(agents.cluster, owner)
        self._orders: asyncio.Queue[
            b.CreatePlacementGroup | b.RemovePlacementGroup | b.ListPlacementGroups
        ] = asyncio.Queue()
        self._waits: dict[int, asyncio.Task[None]] = {}
        # Probes for GPUs take turns, so that they share a worker and do not each start one.
        self._probing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._nodes: dict[str, b.NodeUp] = {}
        self._runners: dict[str, RunnerLink] = {}

    async def open(self) -> list[b.NodeUp]:
        await self._look_at_nodes()
        self._background.spawn(self._keep_groups())
        self._background.spawn(self._follow_nodes())
        return list(self._nodes.values())

    def perform(self, commands: list[b.Command]) -> None:
        for command in commands:
            if not isinstance(command, b.Start | b.Stop | b.Forget):
                self._orders.put_nowait(command)
            elif link := self._runners.get(command.node):
                link.send(command)

    async def close(self) -> None:
        await self._background.cancel()
        for link in self._runners.values():
            await link.background.cancel()

    # Nodes

    async def _follow_nodes(self) -> None:
        while True:
            await asyncio.sleep(NODE_POLL)
            if news := await self._look_at_nodes():
                self._emit(news)

    async def _look_at_nodes(self) -> list[b.Event]:
        now = await in_thread(self._look)
        before, self._nodes = self._nodes, now
        if self._owner != SHIM:
            return []
        alive = {node.generation for node in now.values()}
        gone = [name for name, node in before.items() if node.generation not in alive]
        for name in gone:
            self._background.spawn(self._runners.pop(name).background.cancel())
        for name in now.keys() - self._runners.keys():
            door = self._agents.of(now[name])
            link = RunnerLink(door, self._epoch, self._files, self._describe_grant, self._fail)
            link.open(self._emit, rests=self._agents.folder is None)
            self._runners[name] = link
        return [*map(b.NodeDown, gone), *(n for n in now.values() if before.get(n.name) != n)]

    # Placement groups

    async def _keep_groups(self) -> None:
        """One order at a time, so a listing shows all that came before it and nothing after."""
        while True:
            match order := await self._orders.get():
                case b.CreatePlacementGroup():
                    await self._reserve(order)
                case b.RemovePlacementGroup():
                    self._wait_for(order.id, None)
                    await in_thread(partial(self._groups.remove, order.id))
                case b.ListPlacementGroups():
                    await self._list()

    async def _reserve(self, order: b.CreatePlacementGroup) -> None:
        names = [order.node, *order.more_nodes]
        if order.node not in self._nodes and self._owner != SHIM:
            await self._look_at_nodes()  # the shim has seen it first
        if all(name in self._nodes for name in names):
            nodes = [self._nodes[name] for name in names]
            ids = [node.generation for node in nodes]
            group = await in_thread(partial(self._groups.create, order, ids))
            self._wait_for(order.id, self._report_when_ready(group, order, nodes))

    async def _list(self) -> None:
        waiting = [id for id, wait in self._waits.items() if not wait.done()]
        found = await in_thread(partial(groups.existing, self._agents.cluster))
        own = {group.id: group.ready for group in found if group.owner == self._owner}
        # One that came ready while we were listing has been reported, and is not to look lost.
        own |= {id: True for id in waiting if id in own and self._waits[id].done()}
        self._emit([b.PlacementGroupsListed(own)])

    def _wait_for(self, id: int, report: Coroutine[Any, Any, None] | None) -> None:
        if earlier := self._waits.pop(id, None):
            earlier.cancel()
        if report:
            self._waits[id] = self._background.spawn(report)

    async def _report_when_ready(
        self, group: PlacementGroup, order: b.CreatePlacementGroup, nodes: list[b.NodeUp]
    ) -> None:
        async def probe(bundle: int) -> Devices:
            async with self._probing[nodes[bundle].name]:
                return await groups.devices_of(group, bundle, order)

        try:
            await group.ready()
            reserved = b.PlacementGroupReady(order.id)
            if GPU in order.resources:
                found = await asyncio.gather(*map(probe, range(len(nodes))))
                reserved.devices, *reserved.more_devices = found
            if order.rendezvous:
                reserved.address = await self._agents.of(nodes[0]).call("free_address")
        except (ray.exceptions.RayError, OSError) as error:  # its owner gives up at its deadline
            log.warning("reservation %d on node %s failed: %s", order.id, order.node, error)
        else:
            self._emit([reserved])

    async def _describe_grant(self, start: b.Start) -> Json:
        """What `confine` needs to know within a Ray program."""
        try:
            group = await in_thread(partial(self._groups.find, start.confine_to))
        except ValueError:
            raise LookupError(f"its reservation on node {start.node} was lost") from None
        return {
            "address": ray.get_runtime_context().gcs_address,
            "group": group.id.hex(),
            "counts_memory": start.memory_limit is not None,
            "ships_cwd": bool(start.working_dir),
        }
