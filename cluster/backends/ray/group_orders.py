"""Carries out one actor's commands for placement groups, several at a time.

Theory of operation
-------------------
Each command is an asyncio task, and at most `MAX_CALLS` of them are in a call to Ray.

A creation is sent after the removals that came before it, which may be what frees its capacity: if
Ray finds none, it may not try again for a second. It then waits until the group is ready, learns
its GPUs and reports. A removal cancels all that. So a creation that is still queued is never sent,
and the removal waits only for one that is on its way to Ray.

A creation is remembered until its group is removed or lost, or until it fails. While it is, a
repeat of the command only repeats the report, if there has been one.

A listing waits until the earlier commands have been sent, and nothing waits for a listing. So
a group may be reported ready while it is made, and it is corrected for those at its end.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakValueDictionary

import ray
from ray.util.placement_group import PlacementGroup

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.ray.groups import PlacementGroups, probe_devices
from raykorn.protocol import backend as b
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import GPU

MAX_CALLS = 8  # each has a thread
# The owner repeats a creation that fails, and a listing finds a group whose removal failed.
FAILURES = (ray.exceptions.RayError, OSError, LookupError, ValueError)

log = logging.getLogger(__name__)


@dataclass
class Creation:
    command: b.CreatePlacementGroup
    task: asyncio.Task[None] = field(init=False)  # sends it, and reports when it is ready
    is_sending: bool = False  # the call to Ray has begun, and can no longer be withdrawn
    sent: asyncio.Event = field(default_factory=asyncio.Event)  # it has returned, or will not begin
    report: b.PlacementGroupReady | None = None  # once the group is ready


class GroupOrders:
    def __init__(
        self,
        groups: PlacementGroups,
        find_nodes: Callable[[list[str]], Awaitable[list[b.NodeUp]]],
        free_address: Callable[[b.NodeUp], Awaitable[tuple[str, int]]],
        emit: Callable[[list[b.Event]], None],
        background: Background,
    ) -> None:
        self._groups = groups
        self._find_nodes = find_nodes  # by name; raises LookupError if one is down
        self._free_address = free_address
        self._emit = emit
        self._background = background
        self._calls = asyncio.Semaphore(MAX_CALLS)
        self._creations: dict[int, Creation] = {}  # by group id
        # The latest of each. It ends only after all the earlier ones.
        self._last_removal: asyncio.Task[None] | None = None
        self._last_listing: asyncio.Task[None] | None = None
        # By node. GPU probes take turns, so that they share a Ray worker and do not each start one.
        self._probe_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def perform(self, command: b.GroupCommand) -> None:
        spawn, removals = self._background.spawn, self._last_removal
        match command:
            case b.CreatePlacementGroup() if command.id in self._creations:
                if report := self._creations[command.id].report:
                    spawn(self._report_again(report))
            case b.CreatePlacementGroup():
                creation = self._creations[command.id] = Creation(command)
                creation.task = spawn(self._create(creation, removals))
            case b.RemovePlacementGroup():
                withdrawn = self._withdraw(command.id)
                self._last_removal = spawn(self._remove(command.id, withdrawn, removals))
            case b.ListPlacementGroups():
                unsent = [each.sent for each in self._creations.values() if not each.sent.is_set()]
                self._last_listing = spawn(self._list(unsent, removals, self._last_listing))

    # Creation

    async def _create(self, creation: Creation, removals: asyncio.Task[None] | None) -> None:
        command = creation.command
        try:
            await _ended(removals)
            nodes = await self._find_nodes([command.node, *command.more_nodes])
            group = await self._send(creation, [node.generation for node in nodes])
            if self._creations.get(command.id) is creation:  # or it was withdrawn on its way
                creation.is_sending = False
                creation.report = await self._when_ready(group, command, nodes)
                self._emit([creation.report])
        except FAILURES as error:
            log.warning("placement group %d on node %s failed: %s", command.id, command.node, error)
            if self._creations.get(command.id) is creation:
                del self._creations[command.id]
        finally:
            creation.sent.set()

    async def _send(self, creation: Creation, node_ids: list[str]) -> PlacementGroup:
        async with self._calls:
            creation.is_sending = True
            group = await in_thread(partial(self._groups.create, creation.command, node_ids))
        creation.sent.set()
        return group

    async def _when_ready(
        self, group: PlacementGroup, command: b.CreatePlacementGroup, nodes: list[b.NodeUp]
    ) -> b.PlacementGroupReady:
        async def probe(bundle: int) -> Devices:
            async with self._probe_locks.setdefault(nodes[bundle].name, asyncio.Lock()):
                return await probe_devices(group, bundle, command)

        await group.ready()
        ready = b.PlacementGroupReady(command.id)
        if GPU in command.resources:
            ready.devices, *ready.more_devices = await asyncio.gather(
                *map(probe, range(len(nodes)))
            )
        if command.rendezvous:
            ready.address = await self._free_address(nodes[0])
        return ready

    async def _report_again(self, report: b.PlacementGroupReady) -> None:
        """This is a task because `perform` is called within a turn, which must end first."""
        self._emit([report])

    # Removal

    def _withdraw(self, id: int) -> Creation | None:
        creation = self._creations.pop(id, None)
        if creation and not creation.is_sending:
            creation.task.cancel()
            creation.sent.set()
        return creation

    async def _remove(
        self, id: int, creation: Creation | None, earlier: asyncio.Task[None] | None
    ) -> None:
        """Ray is asked even if we sent no creation, because an earlier incarnation may have."""
        if creation:
            await creation.sent.wait()
        try:
            async with self._calls:
                await in_thread(partial(self._groups.remove, id))
        except FAILURES as error:
            log.warning("placement group %d was not removed: %s", id, error)
        await _ended(earlier)

    # Listing

    async def _list(
        self,
        unsent: list[asyncio.Event],
        removals: asyncio.Task[None] | None,
        earlier: asyncio.Task[None] | None,
    ) -> None:
        await _ended(earlier)
        await _ended(removals)
        for sent in unsent:
            await sent.wait()
        were_ready = {id for id, creation in self._creations.items() if creation.report}
        is_ready = await in_thread(self._groups.listing)
        for id in [id for id, creation in self._creations.items() if creation.report]:
            if id not in were_ready:  # its owner would take it for lost
                is_ready[id] = True
            elif not is_ready.get(id):
                del self._creations[id]
        self._emit([b.PlacementGroupsListed(is_ready)])


async def _ended(task: asyncio.Task[None] | None) -> None:
    """Unlike `await task`, this does not cancel the task when the caller is cancelled."""
    if task and not task.done():
        await asyncio.wait([task])
