"""A simulated Ray cluster as a plain state machine: nodes, placement groups and processes.

Nothing is really run. `sleep N` takes N seconds, and every other command takes none. A command
fails if `false` is among its arguments, and ignores SIGTERM if `stubborn` is.
"""

import math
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
class PlacementGroup:
    request: b.CreatePlacementGroup
    owner: str  # the actor that created it
    nodes: list["Node"]  # one for each bundle
    waiters: list[Client] = field(default_factory=list)  # to be told when it is ready
    # The node and GPUs of every bundle. It is empty while the group is pending.
    held: list[tuple["Node", Devices]] = field(default_factory=list)

    @property
    def devices(self) -> Devices | None:
        """The first bundle's GPUs, or None if the group is pending or has lost a node."""
        return self.held[0][1] if self.held and all(node.alive for node in self.nodes) else None


@dataclass(eq=False)
class Process:
    request: b.Start
    started: float
    code: int  # the exit code that it will end with
    signal: int | None = None  # the signal that will end it
    stopped: bool = False  # it has been sent SIGTERM
    timed_out: bool = False  # it will reach, or has reached, its time limit


@dataclass(eq=False)
class Node:
    up: b.NodeUp  # as it was last announced
    alive: bool = True
    epoch: int = 0  # of the newest shim that it has seen; it refuses commands from older ones
    free: Resources = field(default_factory=dict)  # held by no group and no foreign work
    gpus: list[int] = field(default_factory=list)  # the free thousandths of each GPU
    pending: dict[int, PlacementGroup] = field(default_factory=dict)  # those waiting for it, by id
    processes: dict[str, Process] = field(default_factory=dict)  # the running ones, by key
    # The runner's files: the last report of each attempt, by key. They survive a node's restart.
    disk: dict[str, b.Started | b.Exited] = field(default_factory=dict)


class SimulatedCluster:
    def __init__(self, emit: Callable[[Client, b.Event], None]) -> None:
        self._emit = emit  # delivers an event to one client
        self._generations = count(1)
        self._watchers: dict[Client, None] = {}  # the shims, which get node and process events
        self.nodes: dict[str, Node] = {}  # by name, dead ones included
        self.placement_groups: dict[int, PlacementGroup] = {}  # by id, pending ones included
        self.timers: Timers[Process] = Timers()  # when each exits, or reaches its time limit

    # Nodes

    def boot(
        self, name: str, capacity: Resources, labels: dict[str, str], prefix: str = ""
    ) -> None:
        """Start or restart a node. `prefix` sets its generation apart from another cluster's."""
        up = b.NodeUp(name, f"{prefix}{next(self._generations)}", capacity, labels)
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

    def set_foreign_work(self, name: str, foreign: Resources) -> None:
        """Let work that Raykorn did not schedule hold this much, or all that is free if less."""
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
            self._place_pending(node)

    # Clients

    def attach(self, client: Client) -> list[b.NodeUp]:
        """Returns the live nodes. A shim is also sent every report that the nodes still keep."""
        nodes = [node for node in self.nodes.values() if node.alive]
        if client[0] == SHIM:
            self._watchers[client] = None
            for node in nodes:
                node.epoch = max(node.epoch, client[1])
                for event in node.disk.values():
                    self._emit(client, event)
        return [node.up for node in nodes]

    def detach(self, client: Client) -> None:
        self._watchers.pop(client, None)

    def perform(self, client: Client, command: b.Command, now: float) -> None:
        match command:
            case b.CreatePlacementGroup():
                self._create_group(client, command)
            case b.RemovePlacementGroup():
                self.remove_group(command.id)
            case b.ListPlacementGroups():
                listed = {
                    id: group.devices is not None
                    for id, group in self.placement_groups.items()
                    if group.owner == client[0]
                }
                self._emit(client, b.PlacementGroupsListed(listed))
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
            key, node = process.request.key, self.nodes[process.request.node]
            del node.processes[key]
            exited = b.Exited(
                key=key,
                node=node.up.name,
                at=now,
                started=process.started,
                code=process.code,
                signal=process.signal,
                stopped=process.stopped,
                timed_out=process.timed_out,
            )
            self._record(node, exited)

    def inventory(self) -> b.Inventory:
        return b.Inventory(
            [name for name, node in self.nodes.items() if node.alive],
            {id: group.request.node for id, group in self.placement_groups.items()},
            {key: name for name, node in self.nodes.items() for key in node.processes},
        )

    # Placement groups

    def _create_group(self, client: Client, request: b.CreatePlacementGroup) -> None:
        if (group := self.placement_groups.get(request.id)) is None:
            names = [request.node, *request.more_nodes]
            if not all(name in self.nodes and self.nodes[name].alive for name in names):
                return
            group = PlacementGroup(request, client[0], [self.nodes[name] for name in names])
            self.placement_groups[request.id] = group
            for node in group.nodes:
                node.pending[request.id] = group
        group.waiters.append(client)
        self.try_to_place(group)

    def remove_group(self, id: int) -> None:
        if group := self.placement_groups.pop(id, None):
            _release_bundles(group)
            for node in group.nodes:
                node.pending.pop(id, None)
            for node in group.nodes:
                self._place_pending(node)

    def _place_pending(self, node: Node) -> None:
        for waiting in list(node.pending.values()):
            self.try_to_place(waiting)

    def try_to_place(self, group: PlacementGroup) -> None:
        """Reserve all the group's bundles or none."""
        request = group.request
        if not all(node.alive for node in group.nodes):
            return
        for node in group.nodes[len(group.held) :]:
            if (devices := _find_devices(node, request.resources)) is None:
                _release_bundles(group)
                return
            group.held.append((node, devices))
            _charge(node, request.resources, devices, +1)
        for node in group.nodes:
            node.pending.pop(request.id, None)
        first, *more = (devices for _, devices in group.held)
        for client in group.waiters:
            self._emit(client, b.PlacementGroupReady(request.id, first, ("127.0.0.1", 29500), more))
        group.waiters.clear()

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

    def spawn(self, node: Node, request: b.Start, now: float) -> None:
        arguments, seconds = request.command, 0.0
        with suppress(ValueError, IndexError):
            seconds = max(0.0, float(arguments[1])) if arguments[0] == "sleep" else 0.0
        process = node.processes[request.key] = Process(request, now, int("false" in arguments))
        if request.time_limit and request.time_limit < seconds:
            process.timed_out, seconds = True, request.time_limit
        self.timers.set(process, now + seconds)
        self._record(node, b.Started(request.key, request.node, now))

    def signal(self, process: Process, now: float) -> None:
        if not process.stopped:
            process.timed_out = False
            self._terminate(process, now)

    def _terminate(self, process: Process, now: float) -> None:
        stubborn = "stubborn" in process.request.command
        process.stopped, process.signal = True, 9 if stubborn else 15
        process.code = 128 + process.signal
        self.timers.set(process, now + process.request.grace if stubborn else now)

    def _record(self, node: Node, event: b.Started | b.Exited) -> None:
        node.disk[event.key] = event
        self._broadcast(event)

    def _broadcast(self, event: b.Event) -> None:
        for client in self._watchers:
            self._emit(client, event)


def _find_devices(node: Node, resources: Resources) -> Devices | None:
    """The GPUs that a bundle would get on the node, or None if the bundle does not fit."""
    gpu = resources.get(GPU, 0)
    needed = math.ceil(gpu / MILLI)
    # Highest index first. That often differs from the core's choice, as Ray's does.
    fitting = [d for d, free in reversed(list(enumerate(node.gpus))) if free >= min(gpu, MILLI)]
    fitting.sort(key=lambda device: node.gpus[device])
    if len(fitting) < needed or any(node.free.get(n, 0) < a for n, a in resources.items()):
        return None
    return tuple(sorted(fitting[:needed]))


def _release_bundles(group: PlacementGroup) -> None:
    while group.held:
        node, devices = group.held.pop()
        _charge(node, group.request.resources, devices, -1)


def _charge(node: Node, resources: Resources, devices: Devices, sign: int) -> None:
    for name, amount in resources.items():
        node.free[name] -= sign * amount
    for device in devices:
        node.gpus[device] -= sign * min(resources[GPU], MILLI)
