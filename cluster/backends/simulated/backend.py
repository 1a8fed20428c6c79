"""The simulated world in a Ray actor of its own, so that it outlives a killed shim."""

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
from raykorn.cluster.backends.simulated.world import Client, World
from raykorn.protocol import backend as b
from raykorn.protocol.resources import Resources

Nodes = list[tuple[str, Resources, dict[str, str]]]

_encode = msgspec.msgpack.encode
_decode_commands = msgspec.msgpack.Decoder(list[b.Command]).decode
_decode_events = msgspec.msgpack.Decoder(list[b.Event]).decode


class LiveWorld:
    def __init__(self, nodes: Nodes) -> None:
        self._world = World(self._tell)
        self._mail: dict[Client, list[b.Event]] = {}
        self._changed = asyncio.Event()
        for name, capacity, labels in nodes:
            self._world.boot(name, capacity, labels, prefix=uuid.uuid4().hex)

    async def attach(self, client: Client) -> list[b.NodeUp]:
        for old in [old for old in self._mail if old[0] == client[0] and old < client]:
            self._world.detach(old)
            del self._mail[old]
        self._mail[client] = []
        return self._world.attach(client)

    async def perform(self, client: Client, commands: bytes) -> None:
        now = time.time()
        for command in _decode_commands(commands):
            self._world.perform(client, command, now)
        self._changed.set()

    async def news(self, client: Client) -> bytes:
        """Waits until there is some. The world's clock runs while a client waits here."""
        while client in self._mail:
            self._world.advance(now := time.time())
            if events := self._mail[client]:
                self._mail[client] = []
                return _encode(events)
            self._changed.clear()
            deadline = self._world.timers.deadline()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), deadline and deadline - now)
        raise ConnectionError(f"the {client[0]} of epoch {client[1]} has been replaced")

    async def inventory(self) -> b.Inventory:
        return self._world.inventory()

    def _tell(self, client: Client, event: b.Event) -> None:
        if client in self._mail:
            self._mail[client].append(event)
            self._changed.set()


_LiveWorld = ray.remote(LiveWorld)


@dataclass(frozen=True)
class SimulatedBackend:
    cluster: str
    nodes: Nodes

    def connect(
        self,
        owner: str,
        epoch: int,
        emit: Callable[[list[b.Event]], None],
        fail: Callable[[BaseException], None],
    ) -> b.Connection:
        return SimulatedConnection(self, (owner, epoch), emit, Background(fail))

    async def world(self) -> Any:
        named = _LiveWorld.options(
            name=self._name, get_if_exists=True, lifetime="detached", num_cpus=0
        )
        return await in_thread(partial(named.remote, self.nodes))

    async def prepare(self) -> None:
        await self.inventory()

    async def inventory(self) -> b.Inventory:
        inventory: b.Inventory = await (await self.world()).inventory.remote()
        return inventory

    async def dismantle(self, keep_tasks: bool) -> None:
        if not keep_tasks:
            with suppress(ValueError):  # it was never made
                await in_thread(lambda: ray.kill(ray.get_actor(self._name)))

    @property
    def _name(self) -> str:
        return f"raykorn-{self.cluster}-world"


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
        world = await self._backend.world()
        nodes: list[b.NodeUp] = await world.attach.remote(self._client)
        self._background.spawn(self._send(world))
        self._background.spawn(self._follow(world))
        return nodes

    def perform(self, commands: list[b.Command]) -> None:
        self._commands += commands
        self._has_commands.set()

    async def close(self) -> None:
        await self._background.cancel()

    async def _send(self, world: Any) -> None:
        while await self._has_commands.wait():
            self._has_commands.clear()
            commands, self._commands = self._commands, []
            await world.perform.remote(self._client, _encode(commands))

    async def _follow(self, world: Any) -> None:
        while True:
            self._emit(_decode_events(await world.news.remote(self._client)))
