"""Stand-ins for the actors' shells and the supervisor. The machines inside are the real ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

from raykorn.actors.core.machine import Core
from raykorn.actors.dispatcher.machine import Dispatcher
from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.runtime.state_machine import Effects, StateMachine
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.store.journal import Journal, JournalError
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
        return host.machine if isinstance(host, PeerHost) and host.alive else None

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
        kind = DispatcherHost if name == DISPATCHER else PeerHost
        host = self.current[name] = kind(self, name, self.journal.next_epoch(name))
        self._hosts[name, host.epoch] = host
        self.log(f"launch {name} {host.epoch}")
        for other in self.current.values():
            self.clock.after(self.clock.lag(), partial(other.connect, host))
            self.clock.after(self.clock.lag(), partial(host.connect, other))
        host.begin()

    def _tell(self, client: Client, event: b.Event) -> None:
        host = self._hosts[client]
        assert isinstance(host, PeerHost)
        match event:
            case b.PlacementGroupReady() | b.PlacementGroupsListed():
                self.clock.in_order((client, "reservations"), partial(host.hear, event))
            case b.NodeUp() | b.NodeDown():  # a death takes a while to be noticed
                lag = self.clock.random.uniform(0, 3) * isinstance(event, b.NodeDown)
                self.clock.in_order((client, event.name), partial(host.hear, event), lag)
            case _:
                for _ in range(1 + self.clock.chance(self.loss)):
                    self.clock.in_order((client, event.node), partial(host.hear, event))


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
            if self.linked and isinstance(host, PeerHost) and (taken := self.machine.take(name)):
                self.system.transmit(partial(host.deliver, taken))
                self.clock.after(self.clock.lag(), partial(self._finish, name))

    def _finish(self, name: str) -> None:
        self.machine.finish(name, True, self.clock.now)
        self.post([])


class PeerHost(Host):
    machine: StateMachine | None = None

    def begin(self) -> None:
        self._client = (self.name, self.epoch)
        self._early: list[b.Event] = []
        self._generations: dict[str, str] = {}
        self._alarm: float | None = None
        self._step([self._open_backend, self.link])

    def _open_backend(self) -> None:
        self._nodes = self.system.world.attach(self._client)
        self._generations = {node.name: node.generation for node in self._nodes}

    def link(self) -> None:
        journal = self.system.journal
        if self.name == SHIM:
            self.machine = Shim(
                self.epoch, journal.load(), journal, self._nodes, str, self.clock.now
            )
        else:
            self.machine = {CORE: Core, PLACEHOLDERS: PlaceholderManager}[self.name](self.epoch)
        self.linked = True
        for event in self._early:
            self.hear(event)
        self.wake()

    def connect(self, peer: Host) -> None:
        super().connect(peer)
        if self.machine and peer.name == DISPATCHER:
            for link in self.machine.links.values():
                link.resend_now()
            self.wake()

    def deliver(self, batches: list[Batch]) -> None:
        if self.machine and self.linked:
            for batch in batches:
                self.machine.receive(batch, self.clock.now)
            self.wake()

    def hear(self, event: b.Event) -> None:
        if self.machine is None:
            self._early.append(event)
        elif self.alive:
            self.system.log(f"{self.name} {self.epoch} hears {event}")
            if isinstance(event, b.NodeUp):
                self._generations[event.name] = event.generation
            self.machine.on_event(event, self.clock.now)
            self.wake()

    def wake(self, when: float = 0.0) -> None:
        """Events that come close together share a turn, as they do in the real shell."""
        when = max(when, self.clock.now + self.clock.random.uniform(0, 0.005))
        if self._alarm is None or when < self._alarm:
            self._alarm = when
            self.clock.at(when, partial(self._turn, when))

    def _turn(self, alarm: float) -> None:
        machine = self.machine
        if machine is None or not self.linked or alarm != self._alarm:
            return
        self._alarm = None
        before = granted_keys(machine) if isinstance(machine, Core) else set()
        turn = machine.turn(self.clock.now)
        if isinstance(machine, Core):
            check_core(machine, before)
        if not isinstance(machine, Shim) or self._commit(machine):
            self._carry_out(turn)
            if (deadline := machine.deadline()) is not None:
                self.wake(deadline)

    def _commit(self, shim: Shim) -> bool:
        system = self.system
        if changes := shim.take_changes():
            try:
                if self.clock.chance(0.01):
                    system.fault("failed journal write")
                    raise JournalError
                system.journal.commit(self.epoch, changes)
            except JournalError:
                system.crash(self)
                return False
            if self.clock.random.random() < 0.1:
                check_journal(shim, system.journal)
            if self.clock.chance(0.01):
                system.fault("crash after a commit")
                system.crash(self)
                return False
        for ticket, answer in shim.take_replies():
            system.answer(ticket, answer)
        return True

    def _carry_out(self, turn: Effects) -> None:
        for command in turn.commands:
            self.system.log(f"{self.name} {self.epoch} orders {command}")
            node = command.node if isinstance(command, b.Start | b.Stop | b.Forget) else ""
            perform = partial(self._perform, command, node, self._generations.get(node))
            self.clock.in_order((self._client, "orders", node), perform)
        if turn.batches and isinstance(dispatcher := self.peers.get(DISPATCHER), DispatcherHost):
            self.system.transmit(partial(dispatcher.post, turn.batches))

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
