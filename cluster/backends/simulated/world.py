"""Nodes, reservations and pretend processes, as a plain state machine that behaves as Ray does.

`sleep N` takes N seconds and every other command none. A command fails if `false` is among its
words, and outlasts SIGTERM if `stubborn` is.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from msgspec.structs import replace

from raykorn.actors.runtime.timers import Timers
from raykorn.protocol import backend as b
from raykorn.protocol.messages import SHIM, Devices
from raykorn.protocol.resources import GPU, MILLI, Resources

Client = tuple[str, int]  # an actor's name and epoch


@dataclass(eq=False)
class Reservation:
    order: b.CreatePlacementGroup
    owner: str
    nodes: list["Node"]  # one for each bundle
    waiters: list[Client] = field(default_factory=list)
    held: list[tuple["Node", Devices]] = field(default_factory=list)

    @property
    def devices(self) -> Devices | None:
        """The first bundle's. None unless every bundle holds its room."""
        return self.held[0][1] if self.held and all(node.alive for node in self.nodes) else None


@dataclass(eq=False)
class Process:
    order: b.Start
    started: float
    code: int
    signal: int | None = None
    stopped: bool = False
    timed_out: bool = False


@dataclass(eq=False)
class Node:
    up: b.NodeUp
    alive: bool = True
    epoch: int = 0  # commands from an older shim are refused
    free: Resources = field(default_factory=dict)
    gpus: list[int] = field(default_factory=list)
    pending: dict[int, Reservation] = field(default_factory=dict)
    processes: dict[str, Process] = field(default_factory=dict)
    disk: dict[str, b.Started | b.Exited] = field(default_factory=dict)  # outlives the node


class World:
    def __init__(self, tell: Callable[[Client, b.Event], None]) -> None:
        self._tell = tell
        self._boots = count(1)
        self._watchers: dict[Client, None] = {}
        self.nodes: dict[str, Node] = {}
        self.placement_groups: dict[int, Reservation] = {}
        self.timers: Timers[Process] = Timers()

    # Nodes

    def boot(
        self, name: str, capacity: Resources, labels: dict[str, str], prefix: str = ""
    ) -> None:
        up = b.NodeUp(name, f"{prefix}{next(self._boots)}", capacity, labels)
        disk = self.nodes[name].disk if name in self.nodes else {}
        gpus = [MILLI] * (capacity.get(GPU, 0) // MILLI)
        self.nodes[name] = Node(up, free=dict(capacity), gpus=gpus, disk=disk)
        for event in (up, *disk.values()):
            self._broadcast(event)

    def crash(self, name: str, now: float) -> None:
        node = self.nodes[name]
        node.alive = False
        for key, process in node.processes.items():
            self.timers.cancel(process)
            node.disk[key] = b.Exited(key, name, now, process.started, lost=True)
        node.processes.clear()
        self._broadcast(b.NodeDown(name))

    def occupy(self, name: str, foreign: Resources) -> None:
        """Others' work on a node becomes this much, as far as there is room for it."""
        node = self.nodes[name]
        if node.alive:
            for resource, amount in node.up.foreign.items():
                node.free[resource] += amount
            node.up = replace(
                node.up, foreign={n: min(a, node.free[n]) for n, a in foreign.items()}
            )
            for resource, amount in node.up.foreign.items():
                node.free[resource] -= amount
            self._broadcast(node.up)
            self._retry(node)

    # Clients

    def attach(self, client: Client) -> list[b.NodeUp]:
        nodes = [node for node in self.nodes.values() if node.alive]
        if client[0] == SHIM:
            self._watchers[client] = None
            for node in nodes:
                node.epoch = max(node.epoch, client[1])
                for event in node.disk.values():
                    self._tell(client, event)
        return [node.up for node in nodes]

    def detach(self, client: Client) -> None:
        self._watchers.pop(client, None)

    def perform(self, client: Client, command: b.Command, now: float) -> None:
        match command:
            case b.CreatePlacementGroup():
                self._reserve(client, command)
            case b.RemovePlacementGroup():
                self.unreserve(command.id)
            case b.ListPlacementGroups():
                own = {id: r for id, r in self.placement_groups.items() if r.owner == client[0]}
                self._tell(
                    client,
                    b.PlacementGroupsListed({id: r.devices is not None for id, r in own.items()}),
                )
            case _:
                node = self.nodes.get(command.node)
                if node and node.alive and client[1] >= node.epoch:
                    node.epoch = client[1]
                    self._on_node(node, command, now)

    def advance(self, now: float) -> None:
        for process in self.timers.due(now):
            if process.timed_out and not process.stopped:
                self._terminate(process, now)
                continue
            key, node = process.order.key, self.nodes[process.order.node]
            del node.processes[key]
            ending = (process.code, process.signal, process.stopped, process.timed_out)
            self._record(node, b.Exited(key, node.up.name, now, process.started, *ending))

    def inventory(self) -> b.Inventory:
        return b.Inventory(
            [name for name, node in self.nodes.items() if node.alive],
            {id: reservation.order.node for id, reservation in self.placement_groups.items()},
            {key: name for name, node in self.nodes.items() for key in node.processes},
        )

    # Reservations

    def _reserve(self, client: Client, order: b.CreatePlacementGroup) -> None:
        if (reservation := self.placement_groups.get(order.id)) is None:
            names = [order.node, *order.more_nodes]
            if not all(name in self.nodes and self.nodes[name].alive for name in names):
                return
            reservation = Reservation(order, client[0], [self.nodes[name] for name in names])
            self.placement_groups[order.id] = reservation
            for node in reservation.nodes:
                node.pending[order.id] = reservation
        reservation.waiters.append(client)
        self._try(reservation)

    def unreserve(self, id: int) -> None:
        if reservation := self.placement_groups.pop(id, None):
            _let_go(reservation)
            for node in reservation.nodes:
                node.pending.pop(id, None)
            for node in reservation.nodes:
                self._retry(node)

    def _retry(self, node: Node) -> None:
        for waiting in list(node.pending.values()):
            self._try(waiting)

    def _try(self, reservation: Reservation) -> None:
        order = reservation.order
        if not all(node.alive for node in reservation.nodes):
            return
        for node in reservation.nodes[len(reservation.held) :]:
            if (devices := _find_room(node, order.resources)) is None:
                _let_go(reservation)
                return
            reservation.held.append((node, devices))
            _book(node, order.resources, devices, +1)
        for node in reservation.nodes:
            node.pending.pop(order.id, None)
        first, *more = (devices for _, devices in reservation.held)
        for client in reservation.waiters:
            self._tell(client, b.PlacementGroupReady(order.id, first, ("127.0.0.1", 29500), more))
        reservation.waiters.clear()

    # Processes

    def _on_node(self, node: Node, command: b.Start | b.Stop | b.Forget, now: float) -> None:
        key = command.key
        if isinstance(command, b.Start):
            if key not in node.disk:
                self.spawn(node, command, now)
        elif isinstance(command, b.Forget):
            if key not in node.processes:
                node.disk.pop(key, None)
        elif key in node.processes:
            self.signal(node.processes[key], now)
        elif key not in node.disk:
            self._record(node, b.Exited(key, command.node, now, lost=True))

    def spawn(self, node: Node, order: b.Start, now: float) -> None:
        words, seconds = order.command, 0.0
        with suppress(ValueError, IndexError):
            seconds = max(0.0, float(words[1])) if words[0] == "sleep" else 0.0
        process = node.processes[order.key] = Process(order, now, int("false" in words))
        if order.time_limit and order.time_limit < seconds:
            process.timed_out, seconds = True, order.time_limit
        self.timers.set(process, now + seconds)
        self._record(node, b.Started(order.key, order.node, now))

    def signal(self, process: Process, now: float) -> None:
        if not process.stopped:
            process.timed_out = False
            self._terminate(process, now)

    def _terminate(self, process: Process, now: float) -> None:
        stubborn = "stubborn" in process.order.command
        process.stopped, process.signal = True, 9 if stubborn else 15
        process.code = 128 + process.signal
        self.timers.set(process, now + process.order.grace * stubborn)

    def _record(self, node: Node, event: b.Started | b.Exited) -> None:
        node.disk[event.key] = event
        self._broadcast(event)

    def _broadcast(self, event: b.Event) -> None:
        for client in self._watchers:
            self._tell(client, event)


def _find_room(node: Node, resources: Resources) -> Devices | None:
    gpu = resources.get(GPU, 0)
    needed = -(-gpu // MILLI)
    # From the far end, so that the core's own guess is often corrected, as on Ray.
    roomy = [d for d, free in reversed(list(enumerate(node.gpus))) if free >= min(gpu, MILLI)]
    roomy.sort(key=lambda device: node.gpus[device])
    if len(roomy) < needed or any(node.free.get(n, 0) < a for n, a in resources.items()):
        return None
    return tuple(sorted(roomy[:needed]))


def _let_go(reservation: Reservation) -> None:
    while reservation.held:
        node, devices = reservation.held.pop()
        _book(node, reservation.order.resources, devices, -1)


def _book(node: Node, resources: Resources, devices: Devices, sign: int) -> None:
    for name, amount in resources.items():
        node.free[name] -= sign * amount
    for device in devices:
        node.gpus[device] -= sign * min(resources[GPU], MILLI)
