"""One actor's connection to Ray: its placement groups and, for the shim, the nodes' runners."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import ray
from ray.util.placement_group import PlacementGroup

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.ray import groups
from raykorn.cluster.backends.ray.agents import Agents
from raykorn.cluster.backends.ray.nodes import NodePoller, live_nodes
from raykorn.cluster.backends.ray.runner_link import Emit, Files, RunnerLink
from raykorn.protocol import backend as b
from raykorn.protocol import runner as wire
from raykorn.protocol.messages import SHIM, Devices
from raykorn.protocol.resources import GPU

NODE_POLL_INTERVAL = 1.0

GroupCommand = b.CreatePlacementGroup | b.RemovePlacementGroup | b.ListPlacementGroups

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
        self._owner = owner  # the actor's name
        self._epoch = epoch
        self._emit = emit
        self._fail = fail
        self._background = Background(fail)
        # Only the shim needs to know of foreign work and drains.
        poller = NodePoller(groups.name_prefix(agents.cluster))
        self._read_nodes = poller.poll if owner == SHIM else live_nodes
        self._nodes: dict[str, b.NodeUp] = {}  # by name, as of the last poll
        self._links: dict[str, RunnerLink] = {}  # by node; only the shim has any
        self._groups = groups.PlacementGroups(agents.cluster, owner)
        self._group_commands: asyncio.Queue[GroupCommand] = asyncio.Queue()
        # By placement group id: the task that reports it ready. It is kept until the removal.
        self._ready_waits: dict[int, asyncio.Task[None]] = {}
        # By node. GPU probes take turns, so that they share a Ray worker and do not each start one.
        self._probe_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def open(self) -> list[b.NodeUp]:
        await self._refresh_nodes()
        self._background.spawn(self._run_group_commands())
        self._background.spawn(self._poll_nodes())
        return list(self._nodes.values())

    def perform(self, commands: list[b.Command]) -> None:
        for command in commands:
            if not isinstance(command, b.Start | b.Stop | b.Forget):
                self._group_commands.put_nowait(command)
            elif link := self._links.get(command.node):  # otherwise the node is down
                link.send(command)

    async def close(self) -> None:
        await self._background.cancel()
        for link in self._links.values():
            await link.close()

    # Nodes

    async def _poll_nodes(self) -> None:
        while True:
            await asyncio.sleep(NODE_POLL_INTERVAL)
            if events := await self._refresh_nodes():
                self._emit(events)

    async def _refresh_nodes(self) -> list[b.Event]:
        """For the shim, also keep a link to each node, and return the changes."""
        current = await in_thread(self._read_nodes)
        previous, self._nodes = self._nodes, current
        if self._owner != SHIM:
            return []
        alive = {node.generation for node in current.values()}
        gone = [name for name, node in previous.items() if node.generation not in alive]
        for name in gone:
            self._background.spawn(self._links.pop(name).close())
        for name in current.keys() - self._links.keys():
            agent = self._agents.client(current[name])
            link = RunnerLink(agent, self._epoch, self._files, self._describe_grant, self._fail)
            link.open(self._emit, pause_when_idle=self._agents.on_joined_cluster)
            self._links[name] = link
        changed = [node for name, node in current.items() if previous.get(name) != node]
        return [*map(b.NodeDown, gone), *changed]

    # Placement groups

    async def _run_group_commands(self) -> None:
        """One at a time, so that a listing reflects every earlier command and no later one."""
        while True:
            match command := await self._group_commands.get():
                case b.CreatePlacementGroup():
                    await self._create_group(command)
                case b.RemovePlacementGroup():
                    self._cancel_ready_wait(command.id)
                    await in_thread(partial(self._groups.remove, command.id))
                case b.ListPlacementGroups():
                    await self._list_groups()

    async def _create_group(self, command: b.CreatePlacementGroup) -> None:
        names = [command.node, *command.more_nodes]
        if command.node not in self._nodes and self._owner != SHIM:
            await self._refresh_nodes()  # the shim may have seen a new node before we did
        if all(name in self._nodes for name in names):
            nodes = [self._nodes[name] for name in names]
            node_ids = [node.generation for node in nodes]
            group = await in_thread(partial(self._groups.create, command, node_ids))
            self._cancel_ready_wait(command.id)  # the command may be a repeat
            wait = self._background.spawn(self._report_when_ready(group, command, nodes))
            self._ready_waits[command.id] = wait

    async def _list_groups(self) -> None:
        were_pending = [id for id, wait in self._ready_waits.items() if not wait.done()]
        listed = await in_thread(partial(groups.list_groups, self._agents.cluster))
        is_ready = {group.id: group.ready for group in listed if group.owner == self._owner}
        # A group may have been reported ready during the listing. If the listing then called it
        # not ready, its owner would take it for lost.
        for id in were_pending:
            if id in is_ready and self._ready_waits[id].done():
                is_ready[id] = True
        self._emit([b.PlacementGroupsListed(is_ready)])

    def _cancel_ready_wait(self, id: int) -> None:
        if wait := self._ready_waits.pop(id, None):
            wait.cancel()

    async def _report_when_ready(
        self, group: PlacementGroup, command: b.CreatePlacementGroup, nodes: list[b.NodeUp]
    ) -> None:
        async def probe(bundle: int) -> Devices:
            async with self._probe_locks[nodes[bundle].name]:
                return await groups.probe_devices(group, bundle, command)

        try:
            await group.ready()
            ready = b.PlacementGroupReady(command.id)
            if GPU in command.resources:
                devices_by_bundle = await asyncio.gather(*map(probe, range(len(nodes))))
                ready.devices, *ready.more_devices = devices_by_bundle
            if command.rendezvous:
                ready.address = await self._agents.client(nodes[0]).free_address()
        except (ray.exceptions.RayError, OSError) as error:  # its owner gives up at its deadline
            log.warning("placement group %d on node %s failed: %s", command.id, command.node, error)
        else:
            self._emit([ready])

    async def _describe_grant(self, start: b.Start) -> wire.RayGrant:
        try:
            group = await in_thread(partial(self._groups.find, start.confine_to))
        except ValueError:
            raise LookupError(f"its placement group on node {start.node} was lost") from None
        return {
            "address": ray.get_runtime_context().gcs_address,
            "group": group.id.hex(),
            "counts_memory": start.memory_limit is not None,
            "ships_cwd": bool(start.working_dir),
        }
