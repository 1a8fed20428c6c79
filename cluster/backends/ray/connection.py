"""One actor's connection to Ray: its placement groups and, for the shim, the nodes' runners."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol

import msgspec
import ray
from ray.util.placement_group import PlacementGroup

from raykorn.actors.lifecycle import Background, in_thread
from raykorn.cluster.backends.ray import groups
from raykorn.cluster.backends.ray.agent import RUNNER_PATIENCE
from raykorn.cluster.backends.ray.nodes import live_nodes
from raykorn.protocol import backend as b
from raykorn.protocol.messages import SHIM
from raykorn.protocol.resources import GPU

NODE_POLL = 1.0
AGENT_PATIENCE = RUNNER_PATIENCE + 10

Emit = Callable[[list[b.Event]], None]

log = logging.getLogger(__name__)


class Agents(Protocol):
    @property
    def cluster(self) -> str: ...

    def agent(self, node: b.NodeUp) -> Any: ...


class News(msgspec.Struct):
    cursor: tuple[str, int]
    events: list[b.Started | b.Exited]


class RayConnection:
    def __init__(
        self,
        agents: Agents,
        owner: str,
        epoch: int,
        emit: Emit,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._agents = agents
        self._owner = owner
        self._epoch = epoch
        self._emit = emit
        self._fail = fail
        self._background = Background(fail)
        self._groups = groups.Groups(agents.cluster, owner)
        self._orders: asyncio.Queue[b.Reserve | b.Unreserve | b.ListReservations] = asyncio.Queue()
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
        now = await in_thread(live_nodes)
        before, self._nodes = self._nodes, now
        gone = [name for name, node in before.items() if now.get(name) != node]
        come = [node for name, node in now.items() if before.get(name) != node]
        if self._owner != SHIM:
            return []
        for name in gone:
            self._background.spawn(self._runners.pop(name).background.cancel())
        for node in come:
            agent = partial(self._agents.agent, node)
            self._runners[node.name] = RunnerLink(agent, self._epoch, self._emit, self._fail)
        return [*map(b.NodeDown, gone), *come]

    # Placement groups

    async def _keep_groups(self) -> None:
        """One order at a time, so a listing shows all that came before it and nothing after."""
        while True:
            match order := await self._orders.get():
                case b.Reserve():
                    if order.node not in self._nodes and self._owner != SHIM:
                        await self._look_at_nodes()  # the shim has seen it first
                    if node := self._nodes.get(order.node):
                        group = await in_thread(
                            partial(self._groups.create, order, node.generation)
                        )
                        self._wait_for(order.id, self._report_when_ready(group, order, node))
                case b.Unreserve():
                    self._wait_for(order.id, None)
                    await in_thread(partial(self._groups.remove, order.id))
                case b.ListReservations():
                    await self._list()

    async def _list(self) -> None:
        waiting = [id for id, wait in self._waits.items() if not wait.done()]
        found = await in_thread(partial(groups.existing, self._agents.cluster))
        own = {group.id: group.ready for group in found if group.owner == self._owner}
        # One that came ready while we were listing has been reported, and is not to look lost.
        own |= {id: True for id in waiting if id in own and self._waits[id].done()}
        self._emit([b.Listed(own)])

    def _wait_for(self, id: int, report: Coroutine[Any, Any, None] | None) -> None:
        if earlier := self._waits.pop(id, None):
            earlier.cancel()
        if report:
            self._waits[id] = self._background.spawn(report)

    async def _report_when_ready(
        self, group: PlacementGroup, order: b.Reserve, node: b.NodeUp
    ) -> None:
        try:
            await group.ready()
            reserved = b.Reserved(order.id)
            if GPU in order.resources:
                async with self._probing[node.name]:
                    reserved.devices = await groups.devices_of(group, order)
            if order.rendezvous:
                agent = await in_thread(partial(self._agents.agent, node))
                reserved.address = await agent.free_address.remote()
        except ray.exceptions.RayError as error:  # its owner gives up on it at its deadline
            log.warning("reservation %d on node %s failed: %s", order.id, node.name, error)
        else:
            self._emit([reserved])


class RunnerLink:
    """Commands to one node's runner, in order and until they arrive, and its news back."""

    def __init__(
        self,
        find_agent: Callable[[], Any],
        epoch: int,
        emit: Emit,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._find_agent = find_agent
        self._epoch = epoch
        self._agent: Any = None
        self._commands: list[b.Command] = []
        self._has_commands = asyncio.Event()
        self.background = Background(fail)
        self.background.spawn(self._send_commands())
        self.background.spawn(self._follow(emit))

    def send(self, command: b.Command) -> None:
        self._commands.append(command)
        self._has_commands.set()

    async def _send_commands(self) -> None:
        while await self._has_commands.wait():
            self._has_commands.clear()
            commands, self._commands = self._commands, []
            await self._ask({"commands": commands})

    async def _follow(self, emit: Emit) -> None:
        cursor = ("", 0)
        while True:
            news = msgspec.json.decode(await self._ask({"cursor": cursor}), type=News)
            cursor = news.cursor
            if news.events:
                emit([*news.events])

    async def _ask(self, fields: dict[str, object]) -> bytes:
        request = msgspec.json.encode({"epoch": self._epoch, **fields})
        while True:
            try:
                agent = self._agent = self._agent or await in_thread(self._find_agent)
                async with asyncio.timeout(AGENT_PATIENCE):
                    reply: bytes = await agent.ask.remote(request)
                if reply.endswith(b"}"):  # else the runner died while it answered
                    return reply
            except TimeoutError:
                log.warning("an agent hangs, and is replaced")
                await in_thread(partial(ray.kill, agent))
            except (ray.exceptions.RayError, ValueError) as error:
                log.info("an agent did not answer: %s", error)
            self._agent = None
            await asyncio.sleep(0.1)
