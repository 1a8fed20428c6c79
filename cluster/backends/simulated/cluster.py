"""A simulated Ray cluster as a plain state machine: nodes, placement groups and processes.

Nothing is really run. `sleep N` takes N seconds, and every other command takes none. A command
fails if `false` is among its arguments, and ignores SIGTERM if `stubborn` is. `costs.py` says how
long the control plane takes.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from msgspec.structs import replace

from raykorn.actors.runtime.timers import Timers
from raykorn.cluster.backends.simulated.costs import INSTANT, Costs
from raykorn.protocol import backend as b
from raykorn.protocol.messages import SHIM, Devices
from raykorn.protocol.resources import GPU, MILLI, Resources

Client = tuple[str, int]  # an actor's name and epoch
Action = Callable[[], None]
CLOSED_SLOTS_KEPT = 1000  # on each node


@dataclass(eq=False)
class PlacementGroup:
    request: b.CreatePlacementGroup
    owner: str  # the actor that created it
    nodes: list["Node"]  # one for each bundle
    waiters: list[Client] = field(default_factory=list)  # to be told when it is ready
    # The node and GPUs of every bundle. It is empty while the group is pending.
    held: list[tuple["Node", Devices]] = field(default_factory=list)
    probed_at: float | None = None  # when its GPUs are known; set once it has been placed

    @property
    def devices(self) -> Devices | None:
        """The first bundle's GPUs, or None if the group is pending or has lost a node."""
        return self.held[0][1] if self.held and all(node.alive for node in self.nodes) else None


@dataclass(eq=False)
class Process:
    request: b.Start
    started: float
    seconds: float  # how long it would run with no time limit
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
    closed_slots: dict[str, None] = field(default_factory=dict)  # the latest; also on its disk
    # For each slot in which a process runs, the starts that are queued behind it, by key.
    slots: dict[str, dict[str, b.Start]] = field(default_factory=dict)
    probing_until: float = 0.0
    is_broken: bool = False  # every command fails there at once


class SimulatedCluster:
    def __init__(self, emit: Callable[[Client, b.Event], None], costs: Costs = INSTANT) -> None:
        self._emit = emit  # delivers an event to one client
        self.costs = costs
        self._now = 0.0  # the latest time that it was given
        self._busy_until = 0.0  # when the control plane will have done all that it was sent
        self._has_listed: set[Client] = set()
        self.groups_created = 0
        self.fence_after = 0.0  # of the nodes that boot from now on
        self._generations = count(1)
        self._watchers: dict[Client, None] = {}  # the shims, which get node and process events
        self.nodes: dict[str, Node] = {}  # by name, dead ones included
        self.placement_groups: dict[int, PlacementGroup] = {}  # by id, pending ones included
        # When each process exits or reaches its time limit, and when each slow action is done.
        self.timers: Timers[Process | Action] = Timers()

    # Nodes

    def boot(
        self, name: str, capacity: Resources, labels: dict[str, str], prefix: str = ""
    ) -> None:
        """Start or restart a node. `prefix` sets its generation apart from another cluster's."""
        up = b.NodeUp(name, f"{prefix}{next(self._generations)}", capacity, labels)
        up.fence_after = self.fence_after
        old = self.nodes.get(name) or Node(up)
        gpus = [MILLI] * (capacity.get(GPU, 0) // MILLI)
        self.nodes[name] = Node(
            up, free=dict(capacity), gpus=gpus, disk=old.disk, closed_slots=old.closed_slots
        )
        for event in (up, *old.disk.values()):
            self._broadcast(event)

    def crash(self, name: str, now: float) -> None:
        self.nodes[name].alive = False
        self.kill_processes(self.nodes[name], now)
        self._broadcast(b.NodeDown(name))

    def kill_processes(self, node: Node, now: float) -> None:
        for key, process in node.processes.items():
            self.timers.cancel(process)
            node.disk[key] = b.Exited(key, node.up.name, now, process.started, lost=True)
        node.processes.clear()
        node.slots.clear()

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
            self._announce_at_next_poll(node)
            self._place_pending(node)

    def drain(self, name: str, deadline: float) -> None:
        """Announce that the node will be removed. The caller crashes it when the time comes."""
        node = self.nodes[name]
        node.up = replace(node.up, draining=True, drain_deadline=deadline)
        self._announce_at_next_poll(node)

    def _announce_at_next_poll(self, node: Node) -> None:
        def announce() -> None:
            if node.alive:
                self._broadcast(node.up)

        self._do_at(self._now + self.costs.node_poll, announce)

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
        self._now, costs = now, self.costs
        match command:
            case b.CreatePlacementGroup():
                self._do_in_turn(costs.create, partial(self._create_group, client, command))
            case b.RemovePlacementGroup():
                self._do_in_turn(costs.remove, partial(self.remove_group, command.id))
            case b.ListPlacementGroups():
                is_first = client not in self._has_listed
                self._has_listed.add(client)
                read = self.groups_created if is_first else len(self.placement_groups)
                self._do_in_turn(read * costs.list_each, partial(self._list_groups, client))
            case b.Fence():  # a crash has ended its processes
                self._emit(client, b.Fenced(command.generation, command.after))
            case _:
                node = self.nodes.get(command.node)
                if node and node.alive and client[1] >= node.epoch:
                    node.epoch = client[1]
                    self._on_node(node, command, now)

    def advance(self, now: float) -> None:
        self._now = now
        for due in self.timers.due(now):
            if not isinstance(due, Process):
                due()
            elif due.timed_out and not due.stopped:
                self._terminate(due, now)
            else:
                self._exit(due, now)

    def inventory(self) -> b.Inventory:
        return b.Inventory(
            [name for name, node in self.nodes.items() if node.alive],
            {id: group.request.node for id, group in self.placement_groups.items()},
            {key: name for name, node in self.nodes.items() for key in node.processes},
        )

    # Slow actions

    def _do_in_turn(self, seconds: float, action: Action) -> None:
        self._busy_until = max(self._busy_until, self._now) + seconds
        self._do_at(self._busy_until, action)

    def _do_at(self, when: float, action: Action) -> None:
        if self.costs == INSTANT:
            action()
        else:
            self.timers.set(action, when)

    # Placement groups

    def _list_groups(self, client: Client) -> None:
        own = (group for group in self.placement_groups.values() if group.owner == client[0])
        listed = {group.request.id: group.devices is not None for group in own}
        self._emit(client, b.PlacementGroupsListed(listed))

    def _create_group(self, client: Client, request: b.CreatePlacementGroup) -> None:
        if (group := self.placement_groups.get(request.id)) is None:
            names = [request.node, *request.more_nodes]
            if not all(name in self.nodes and self.nodes[name].alive for name in names):
                return
            group = PlacementGroup(request, client[0], [self.nodes[name] for name in names])
            self.placement_groups[request.id] = group
            self.groups_created += 1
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
        if group.probed_at is None:
            group.probed_at = self._now
            for node in group.nodes if GPU in request.resources else ():
                node.probing_until = max(node.probing_until, self._now) + self.costs.probe
                group.probed_at = max(group.probed_at, node.probing_until)
        self._do_at(group.probed_at, partial(self._report_ready, group))

    def _report_ready(self, group: PlacementGroup) -> None:
        if group.held:  # or it has been removed meanwhile
            first, *more = (devices for _, devices in group.held)
            ready = b.PlacementGroupReady(group.request.id, first, ("127.0.0.1", 29500), more)
            for client in group.waiters:
                self._emit(client, ready)
            group.waiters.clear()

    # Processes

    def _on_node(self, node: Node, command: b.NodeCommand, now: float) -> None:
        match command:
            case b.Start() if (
                command.key not in node.disk and command.slot not in node.closed_slots
            ):
                slot = command.slot or command.key
                if slot in node.slots:
                    node.slots[slot][command.key] = command
                else:
                    node.slots[slot] = {}
                    self.spawn(node, command, now)
            case b.Recall():
                self._recall(node, command)
            case b.Stop() if command.key in node.processes:
                self.signal(node.processes[command.key], now)
            case b.Stop() if command.key not in node.disk:
                for queued in node.slots.values():
                    queued.pop(command.key, None)
                self._record(node, b.Exited(command.key, command.node, now, lost=True))
            case b.SetTimeLimit() if command.key in node.processes:
                self._set_time_limit(node.processes[command.key], command.time_limit, now)
            case b.Forget() if command.key not in node.processes:
                node.disk.pop(command.key, None)

    def _recall(self, node: Node, recall: b.Recall) -> None:
        node.closed_slots[recall.slot] = None
        if len(node.closed_slots) > CLOSED_SLOTS_KEPT:
            del node.closed_slots[next(iter(node.closed_slots))]
        if queued := node.slots.get(recall.slot):
            node.slots[recall.slot] = {key: s for key, s in queued.items() if not s.slot}
        dropped = [key for key in recall.keys if key not in node.disk]
        self._broadcast(b.Recalled(recall.slot, recall.node, dropped))

    def _exit(self, process: Process, now: float) -> None:
        request, node = process.request, self.nodes[process.request.node]
        del node.processes[request.key]
        exited = b.Exited(
            key=request.key,
            node=request.node,
            at=now,
            started=process.started,
            code=process.code,
            signal=process.signal,
            stopped=process.stopped,
            timed_out=process.timed_out,
        )
        self._record(node, exited)
        if queued := node.slots[slot := request.slot or request.key]:
            self.spawn(node, queued.pop(next(iter(queued))), now)
        else:
            del node.slots[slot]

    def spawn(self, node: Node, request: b.Start, now: float) -> None:
        arguments, seconds = request.command, 0.0
        with suppress(ValueError, IndexError):
            seconds = max(0.0, float(arguments[1])) if arguments[0] == "sleep" else 0.0
        seconds, code = (0.0, 1) if node.is_broken else (seconds, int("false" in arguments))
        process = node.processes[request.key] = Process(request, now, seconds, code)
        self._set_time_limit(process, request.time_limit or math.inf, now)
        self._record(node, b.Started(request.key, request.node, now))

    def _set_time_limit(self, process: Process, limit: float, now: float) -> None:
        if not process.stopped:
            process.timed_out = limit < process.seconds
            self.timers.set(process, max(process.started + min(limit, process.seconds), now))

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
