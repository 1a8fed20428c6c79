"""Stand-ins for the actors' shells and the supervisor. The machines inside are the real ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from raykorn.actors.core.machine import Core
from raykorn.actors.dispatcher.machine import Dispatcher
from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.runtime.state_machine import StateMachine
from raykorn.actors.runtime.turn_loop import TurnHost, TurnLoop
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.store.journal import Journal, JournalError
from raykorn.actors.store.records import Changes
from raykorn.cluster.backends.simulated.world import Client
from raykorn.cluster.tools.simulator.checks import (
    WatchedWorld,
    check_core,
    check_journal,
    granted_keys,
)
from raykorn.cluster.tools.simulator.clock import Clock
from raykorn.protocol import backend as b
from raykorn.protocol.messages import ACTORS, CORE, DISPATCHER, PLACEHOLDERS, SHIM, Batch
from raykorn.tracing.spans import SpanRecord


class System:
    """The four actors, their journal and their backend."""

    def __init__(self, clock: Clock, journal: Journal, log: Callable[[str], None]) -> None:
        self.clock = clock
        self.journal = journal
        self.log = log
        self.world = WatchedWorld(self._tell, journal)
        self.current: dict[str, Host] = {}
        self.answer: Callable[[str, object], None] = lambda ticket, answer: None
        self.faults: Counter[str] = Counter()
        self.loss = clock.random.choice([0, 0.02, 0.1, 0.25])
        self._hosts: dict[Client, Host] = {}

    def start(self) -> None:
        for name in ACTORS:
            self._launch(name)

    def machine(self, name: str) -> StateMachine | None:
        host = self.current[name]
        return host.machine if isinstance(host, MachineHost) and host.alive else None

    def fault(self, kind: str, detail: object = "") -> None:
        self.faults[kind] += 1
        self.log(f"fault: {kind} {detail}")

    def crash(self, host: Host, lingers: float = 0.0) -> None:
        """Replace an actor. One that lingers goes on working beside its successor."""
        self.clock.after(lingers, host.die) if lingers else host.die()
        if self.current[host.name] is host and not host.replaced:
            host.replaced = True
            self.clock.after(self.clock.random.uniform(0.01, 1.0), partial(self._launch, host.name))

    def transmit(self, deliver: Callable[[], None]) -> None:
        """A call between actors may be late, overtaken, repeated or lost."""
        if self.clock.chance(self.loss):
            self.fault("dropped batch")
            return
        self.clock.after(self.clock.lag(), deliver)
        if self.clock.chance(self.loss):
            self.fault("repeated batch")
            self.clock.after(self.clock.random.uniform(0, 4), deliver)

    def _launch(self, name: str) -> None:
        kind = DispatcherHost if name == DISPATCHER else MachineHost
        host = self.current[name] = kind(self, name, self.journal.next_epoch(name))
        self._hosts[name, host.epoch] = host
        self.log(f"launch {name} {host.epoch}")
        for other in self.current.values():
            self.clock.after(self.clock.lag(), partial(other.connect, host))
            self.clock.after(self.clock.lag(), partial(host.connect, other))
        host.begin()

    def _tell(self, client: Client, event: b.Event) -> None:
        host = self._hosts[client]
        assert isinstance(host, MachineHost)
        match event:
            case b.PlacementGroupReady() | b.PlacementGroupsListed():
                self.clock.in_order((client, "reservations"), partial(host.on_event, event))
            case b.NodeUp() | b.NodeDown():  # a death takes a while to be noticed
                lag = self.clock.random.uniform(0, 3) * isinstance(event, b.NodeDown)
                self.clock.in_order((client, event.name), partial(host.on_event, event), lag)
            case _:
                for _ in range(1 + self.clock.chance(self.loss)):
                    self.clock.in_order((client, event.node), partial(host.on_event, event))


class Host:
    def __init__(self, system: System, name: str, epoch: int) -> None:
        self.system = system
        self.clock = system.clock
        self.name = name
        self.epoch = epoch
        self.alive = True
        self.linked = False
        self.replaced = False
        self.peers: dict[str, Host] = {}

    def begin(self) -> None:
        self._step([self.link])

    def link(self) -> None:
        self.linked = True

    def die(self) -> None:
        self.alive = self.linked = False
        self.system.world.detach((self.name, self.epoch))

    def connect(self, peer: Host) -> None:
        if peer.name not in self.peers or self.peers[peer.name].epoch < peer.epoch:
            self.peers[peer.name] = peer

    def _step(self, steps: list[Callable[[], None]]) -> None:
        def run() -> None:
            if not self.alive:
                return
            steps[0]()
            if self.clock.chance(0.05):
                self.system.fault("failed start", self.name)
                self.system.crash(self)
            elif steps[1:]:
                self._step(steps[1:])

        self.clock.after(self.clock.random.uniform(0, 0.2), run)


class DispatcherHost(Host):
    def __init__(self, system: System, name: str, epoch: int) -> None:
        super().__init__(system, name, epoch)
        self.machine = Dispatcher()

    def post(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.machine.post(batch, self.clock.now)
        for name, host in self.peers.items():
            if self.linked and isinstance(host, MachineHost) and (taken := self.machine.take(name)):
                self.system.transmit(partial(host.loop.on_batches, taken))
                self.clock.after(self.clock.lag(), partial(self._finish, name))

    def _finish(self, name: str) -> None:
        self.machine.finish(name, True, self.clock.now)
        self.post([])


class Crash(Exception):
    """The simulator kills an actor in the middle of a turn."""


class MachineHost(Host, TurnHost):
    """Runs the production turn loop, with the simulator's clock, network and faults."""

    def __init__(self, system: System, name: str, epoch: int) -> None:
        super().__init__(system, name, epoch)
        self.loop = TurnLoop(self)
        self.machine: StateMachine | None = None  # until its last start step
        self._client = (name, epoch)
        self._nodes: list[b.NodeUp] = []  # as they were when it opened the backend
        self._generations: dict[str, str] = {}  # of each node, as far as it has been told
        self._alarm: float | None = None

    def begin(self) -> None:
        self._step([self._open_backend, self.link])

    def _open_backend(self) -> None:
        self._nodes = self.system.world.attach(self._client)
        self._generations = {node.name: node.generation for node in self._nodes}

    def link(self) -> None:
        journal = self.system.journal
        if self.name == SHIM:
            self.machine = Shim(self.epoch, journal.load(), journal, self._nodes, str, self.now())
        else:
            self.machine = {CORE: Core, PLACEHOLDERS: PlaceholderManager}[self.name](self.epoch)
        self.linked = True
        self.loop.start(self.machine)

    def connect(self, peer: Host) -> None:
        super().connect(peer)
        if peer.name == DISPATCHER:
            self.loop.on_new_dispatcher()

    def on_event(self, event: b.Event) -> None:
        if self.alive:
            self.system.log(f"{self.name} {self.epoch} receives {event}")
            if isinstance(event, b.NodeUp):
                self._generations[event.name] = event.generation
            self.loop.on_events([event])

    def _on_alarm(self, alarm: float) -> None:
        if not self.alive or alarm != self._alarm:
            return
        self._alarm = None
        core = self.machine if isinstance(self.machine, Core) else None
        granted_before = granted_keys(core) if core else set()
        self.loop.take_turn()
        if core:
            check_core(core, granted_before)

    # The turn loop's host

    def now(self) -> float:
        return self.clock.now

    def is_alive(self) -> bool:
        return self.alive

    def set_alarm(self, when: float | None) -> None:
        """An alarm is a little late, so that input which comes close together shares a turn."""
        if when is None:
            return
        when = max(when, self.clock.now + self.clock.random.uniform(0, 0.005))
        if self._alarm is None or when < self._alarm:
            self._alarm = when
            self.clock.at(when, partial(self._on_alarm, when))

    def commit(self, changes: Changes) -> None:
        system = self.system
        assert isinstance(self.machine, Shim)
        if self.clock.chance(0.01):
            system.fault("failed journal write")
            raise JournalError
        system.journal.commit(self.epoch, changes)
        if self.clock.random.random() < 0.1:
            check_journal(self.machine, system.journal)
        if self.clock.chance(0.01):
            system.fault("crash after a commit")
            raise Crash

    def reply(self, ticket: str, answer: object) -> None:
        self.system.answer(ticket, answer)

    def perform(self, commands: list[b.Command]) -> None:
        for command in commands:
            self.system.log(f"{self.name} {self.epoch} sends {command}")
            node = command.node if isinstance(command, b.Start | b.Stop | b.Forget) else ""
            perform = partial(self._perform, command, node, self._generations.get(node))
            self.clock.in_order((self._client, "commands", node), perform)

    def send(self, batches: list[Batch]) -> None:
        if isinstance(dispatcher := self.peers.get(DISPATCHER), DispatcherHost):
            self.system.transmit(partial(dispatcher.post, batches))

    def finish_turn(self, spans: list[SpanRecord]) -> None:
        """The simulator keeps no traces."""

    def fail(self, error: Exception) -> None:
        """A real actor would be replaced whatever the error. Here a machine's own is a finding."""
        if not isinstance(error, JournalError | Crash):
            raise error
        self.system.crash(self)

    def _perform(self, command: b.Command, node: str, generation: str | None) -> None:
        world = self.system.world
        if node and world.nodes[node].up.generation != generation:
            return  # it was meant for an agent that died with its node
        if not self.alive and self.clock.random.random() < 0.5:
            return  # it had not left the process
        for _ in range(1 + self.clock.chance(self.system.loss)):
            world.perform(self._client, command, self.clock.now)
        self._advance_world()

    def _advance_world(self) -> None:
        world = self.system.world
        world.advance(self.clock.now)
        if (deadline := world.timers.deadline()) is not None and deadline != world.alarm:
            world.alarm = deadline
            self.clock.at(deadline, self._advance_world)
