"""Stand-ins for the Ray actors and the supervisor. The machines inside are the real ones."""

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
from raykorn.actors.store.records import SCHEDULER, Changes, EventKind, IllegalTransition
from raykorn.cluster.backends.simulated.cluster import Client
from raykorn.cluster.backends.simulated.costs import INSTANT, LIKE_RAY, Costs
from raykorn.cluster.tools.simulator.checked_cluster import CheckedCluster
from raykorn.cluster.tools.simulator.checks import (
    check_journal,
    check_new_grants,
    check_starts_are_held,
    check_submissions,
    check_usage,
    granted_keys,
)
from raykorn.cluster.tools.simulator.clock import Clock
from raykorn.cluster.tools.simulator.control_checks import check_controls
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation
from raykorn.protocol import backend as b
from raykorn.protocol.messages import ACTORS, CORE, DISPATCHER, PLACEHOLDERS, SHIM, Batch
from raykorn.tracing.spans import SpanRecord

# Its probes outlast an order's first deadline.
OVERLOADED_RAY = Costs(create=0.3, remove=0.1, list_each=0.01, probe=12.0, node_poll=3.0)


class System:
    """The four actors, their journal and their backend."""

    def __init__(self, clock: Clock, journal: Journal, log: Callable[[str], None]) -> None:
        self.clock = clock
        self.journal = journal
        self.log = log
        self.backend = CheckedCluster(self._deliver_event, journal)
        self.backend.costs = clock.random.choice([INSTANT, LIKE_RAY, LIKE_RAY, OVERLOADED_RAY])
        self._backend_alarm: float | None = None  # when the backend's timers are next run
        self.current: dict[str, Host] = {}  # the latest incarnation of each actor, by name
        # Receives the shim's replies to users.
        self.answer: Callable[[str, object], None] = lambda ticket, answer: None
        self.job_of_request: dict[str, str] = {}  # the id that was committed for each submission
        self.spans: dict[str, list[SpanRecord]] = {name: [] for name in ACTORS}
        self.faults: Counter[str] = Counter()  # how many of each kind have been injected
        self.loss = clock.random.choice([0, 0.02, 0.1, 0.25])  # the chance of a drop or a repeat
        self._hosts: dict[Client, Host] = {}  # every incarnation so far

    def start(self) -> None:
        for name in ACTORS:
            self._launch(name)

    def machine(self, name: str) -> StateMachine | None:
        host = self.current[name]
        return host.machine if isinstance(host, MachineHost) and host.alive else None

    def fault(self, kind: str, detail: object = "") -> None:
        self.faults[kind] += 1
        self.log(f"fault: {kind} {detail}")

    def crash(self, host: Host, overlap: float = 0.0) -> None:
        """Replace an actor. The old incarnation goes on working for `overlap` seconds."""
        if overlap:
            self.clock.after(overlap, host.die)
        else:
            host.die()
        if self.current[host.name] is host and not host.replaced:
            host.replaced = True
            self.clock.after(self.clock.random.uniform(0.01, 1.0), partial(self._launch, host.name))

    def advance_backend(self) -> None:
        """Run the backend's timers that are due, and set an alarm for the next."""
        self.backend.advance(self.clock.now)
        deadline = self.backend.timers.deadline()
        if deadline is not None and deadline != self._backend_alarm:
            self._backend_alarm = deadline
            self.clock.at(deadline, self.advance_backend)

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

    def _deliver_event(self, client: Client, event: b.Event) -> None:
        host = self._hosts[client]
        assert isinstance(host, MachineHost)
        match event:
            case b.PlacementGroupReady() | b.PlacementGroupsListed() | b.Fenced():
                self.clock.in_order((client, "placement groups"), partial(host.on_event, event))
            case b.NodeUp() | b.NodeDown():  # a death takes a while to be noticed
                detection = self.clock.random.uniform(0, 3)
                lag = detection if isinstance(event, b.NodeDown) else 0.0
                self.clock.in_order((client, event.name), partial(host.on_event, event), lag)
            case b.Recalled() if self.clock.chance(0.3):  # recalls are rare
                self.fault("lost answer to a recall")
            case _:
                for _ in range(2 if self.clock.chance(self.loss) else 1):
                    self.clock.in_order((client, event.node), partial(host.on_event, event))


class Host:
    """One incarnation of an actor."""

    def __init__(self, system: System, name: str, epoch: int) -> None:
        self.system = system
        self.clock = system.clock
        self.name = name
        self.epoch = epoch
        self.alive = True
        self.linked = False  # it has finished starting, and exchanges batches
        self.replaced = False  # a successor has been scheduled
        self.peers: dict[str, Host] = {}  # the newest incarnation of each actor that it knows of

    def begin(self) -> None:
        self._run_start_steps([self.link])

    def link(self) -> None:
        self.linked = True

    def die(self) -> None:
        self.alive = self.linked = False
        self.system.backend.detach((self.name, self.epoch))

    def connect(self, peer: Host) -> None:
        if peer.name not in self.peers or self.peers[peer.name].epoch < peer.epoch:
            self.peers[peer.name] = peer

    def _run_start_steps(self, steps: list[Callable[[], None]]) -> None:
        """Each step takes a while, and the start may fail after any of them."""

        def run() -> None:
            if not self.alive:
                return
            steps[0]()
            if self.clock.chance(0.05):
                self.system.fault("failed start", self.name)
                self.system.crash(self)
            elif steps[1:]:
                self._run_start_steps(steps[1:])

        self.clock.after(self.clock.random.uniform(0, 0.2), run)


class DispatcherHost(Host):
    def __init__(self, system: System, name: str, epoch: int) -> None:
        super().__init__(system, name, epoch)
        self.machine = Dispatcher()

    def post(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.machine.post(batch)
        for name, host in self.peers.items():
            if self.linked and isinstance(host, MachineHost):
                taken, spans = self.machine.take(name, self.clock.now)
                self.system.spans[self.name] += spans
                if taken:
                    self.system.transmit(partial(host.loop.on_batches, taken))
                    self.clock.after(self.clock.lag(), partial(self._finish, name))

    def _finish(self, name: str) -> None:
        self.machine.finish(name)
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
        self._alarm: float | None = None  # when its next turn is due

    def begin(self) -> None:
        self._run_start_steps([self._open_backend, self.link])

    def _open_backend(self) -> None:
        self._nodes = self.system.backend.attach(self._client)
        self._generations = {node.name: node.generation for node in self._nodes}

    def link(self) -> None:
        journal = self.system.journal
        if self.name == SHIM:
            self.machine = shim = Shim(self.epoch, journal, self._nodes, str, self.now())
            list(shim.recover())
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
            check_usage(core)
            check_new_grants(core, granted_before)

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

    def record(self, spans: list[SpanRecord]) -> None:
        # One that has been replaced goes on only here. The supervisor would have killed it.
        if self.system.journal.epoch(self.name) == self.epoch or self.name != SHIM:
            self.system.spans[self.name] += spans

    def commit(self, changes: Changes) -> None:
        system = self.system
        assert isinstance(self.machine, Shim)
        if self.clock.chance(0.01):
            system.fault("failed journal write")
            raise JournalError
        if system.journal.epoch(SHIM) == self.epoch:  # or else the journal refuses the commit
            check_submissions(changes, system.job_of_request)
            check_starts_are_held(changes, system.journal)
            check_controls(changes, system.journal, system.backend.ever_broken, self.now())
        system.journal.commit(self.epoch, changes)
        for event in changes.events:
            if event.kind == EventKind.BUDGET:
                system.fault("spent budget", event.text)
        if any(entry.user == SCHEDULER for entry in changes.admin_log):
            system.fault("bad node drained")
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
            if isinstance(command, b.Recall):
                self.system.fault("recalled slot", command.slot)
            node = command.node if isinstance(command, b.NodeCommand) else ""
            perform = partial(self._perform, command, node, self._generations.get(node))
            self.clock.in_order((self._client, "commands", node), perform)

    def send(self, batches: list[Batch]) -> None:
        if isinstance(dispatcher := self.peers.get(DISPATCHER), DispatcherHost):
            self.system.transmit(partial(dispatcher.post, batches))

    def finish_turn(self) -> None:
        """Nothing waits for a turn here."""

    def fail(self, error: Exception) -> None:
        """An injected error replaces the actor. Any other is a bug, and fails the run."""
        if isinstance(error, IllegalTransition):
            raise Violation(Invariant.ENDS_ONCE, str(error)) from error
        if not isinstance(error, JournalError | Crash):
            raise error
        self.system.crash(self)

    def _perform(self, command: b.Command, node: str, generation: str | None) -> None:
        backend = self.system.backend
        if node and backend.nodes[node].up.generation != generation:
            return  # it was meant for an agent that died with its node
        if not self.alive and self.clock.random.random() < 0.5:
            return  # the actor died before the command had left its process
        for _ in range(2 if self.clock.chance(self.system.loss) else 1):
            backend.perform(self._client, command, self.clock.now)
        self.system.advance_backend()
