"""The `simulated` backend. Its cluster is a Ray actor of its own, which outlives a killed shim."""

import asyncio
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
import ray

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.cluster.backends.simulated.cluster import Client, SimulatedCluster
from raykorn.cluster.backends.simulated.costs import LIKE_RAY
from raykorn.protocol import backend as b
from raykorn.protocol.resources import Resources

Nodes = list[tuple[str, Resources, dict[str, str]]]  # name, capacity, labels

_encode = msgspec.msgpack.encode
_decode_commands = msgspec.msgpack.Decoder(list[b.Command]).decode
_decode_events = msgspec.msgpack.Decoder(list[b.Event]).decode


class SimulatedClusterActor:
    """It survives `down --keep-tasks` and an upgrade, so its methods' signatures must not change.

    Call them with keyword arguments. When Ray cannot unpickle an older release's class, it gives
    the handle methods that take no others.
    """

    def __init__(self, nodes: Nodes) -> None:
        self._cluster = SimulatedCluster(self._emit, LIKE_RAY)
        self._undelivered: dict[Client, list[b.Event]] = {}  # for each attached client
        self._changed = asyncio.Event()  # there may be a new event, or a new timer
        for name, capacity, labels in nodes:
            self._cluster.boot(name, capacity, labels, prefix=uuid.uuid4().hex)

    async def attach(self, client: Client) -> list[b.NodeUp]:
        for old in [old for old in self._undelivered if old[0] == client[0] and old < client]:
            self._cluster.detach(old)
            del self._undelivered[old]
        self._undelivered[client] = []
        return self._cluster.attach(client)

    async def perform(self, client: Client, commands: bytes) -> None:
        now = time.time()
        for command in _decode_commands(commands):
            self._cluster.perform(client, command, now)
        self._changed.set()

    async def news(self, client: Client) -> bytes:
        """Wait for the client's next events. The cluster's timers fire only during such a wait."""
        while client in self._undelivered:
            self._cluster.advance(now := time.time())
            if events := self._undelivered[client]:
                self._undelivered[client] = []
                return _encode(events)
            self._changed.clear()
            deadline = self._cluster.timers.deadline()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), deadline and deadline - now)
        raise ConnectionError(f"the {client[0]} of epoch {client[1]} has been replaced")

    async def inventory(self) -> b.Inventory:
        return self._cluster.inventory()

    def _emit(self, client: Client, event: b.Event) -> None:
        if client in self._undelivered:
            self._undelivered[client].append(event)
            self._changed.set()


_RemoteActor = ray.remote(SimulatedClusterActor)


@dataclass(frozen=True)
class SimulatedBackend:
    cluster: str  # the cluster's id
    nodes: Nodes

    def connect(
        self,
        owner: str,
        epoch: int,
        emit: Callable[[list[b.Event]], None],
        fail: Callable[[BaseException], None],
    ) -> b.Connection:
        return SimulatedConnection(self, (owner, epoch), emit, Background(fail))

    async def actor(self) -> Any:
        """The Ray handle of the cluster's actor, which is created if it does not exist."""
        named = _RemoteActor.options(
            name=self._name, get_if_exists=True, lifetime="detached", num_cpus=0
        )
        return await in_thread(partial(named.remote, self.nodes))

    async def prepare(self) -> list[str]:
        await self.inventory()
        return []

    async def inventory(self) -> b.Inventory:
        inventory: b.Inventory = await (await self.actor()).inventory.remote()
        return inventory

    async def tear_down(self, keep_tasks: bool) -> None:
        if not keep_tasks:
            with suppress(ValueError):  # it was never made
                await in_thread(lambda: ray.kill(ray.get_actor(self._name)))

    @property
    def _name(self) -> str:
        return f"raykorn-{self.cluster}-world"  # as it was released, so that an upgrade finds it


class SimulatedConnection:
    def __init__(
        self,
        backend: SimulatedBackend,
        client: Client,
        emit: Callable[[list[b.Event]], None],
        background: Background,
    ) -> None:
        self._backend = backend
        self._client = client
        self._emit = emit
        self._background = background
        self._commands: list[b.Command] = []
        self._has_commands = asyncio.Event()

    async def open(self) -> list[b.NodeUp]:
        actor = await self._backend.actor()
        nodes: list[b.NodeUp] = await actor.attach.remote(client=self._client)
        self._background.spawn(self._send(actor))
        self._background.spawn(self._follow(actor))
        return nodes

    def perform(self, commands: list[b.Command]) -> None:
        for command in commands:
            if isinstance(command, b.Fence):  # an older release's actor would not understand it
                fenced: list[b.Event] = [b.Fenced(command.generation, command.after)]
                asyncio.get_running_loop().call_soon(self._emit, fenced)
            else:
                self._commands.append(command)
        self._has_commands.set()

    async def close(self) -> None:
        await self._background.cancel()

    async def _send(self, actor: Any) -> None:
        while await self._has_commands.wait():
            self._has_commands.clear()
            commands, self._commands = self._commands, []
            await actor.perform.remote(client=self._client, commands=_encode(commands))

    async def _follow(self, actor: Any) -> None:
        while True:
            self._emit(_decode_events(await actor.news.remote(client=self._client)))
