"""One run: work and faults together, then calm, in which everything must finish and be cleared."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

from raykorn.actors.core.machine import Core
from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.runtime.placement_groups import RECONCILE_EVERY
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Changes, Settings
from raykorn.cluster.tools.simulator.checks import Violation, check_nothing_is_left
from raykorn.cluster.tools.simulator.clock import Clock
from raykorn.cluster.tools.simulator.hosts import System
from raykorn.cluster.tools.simulator.workload import LEAVES, NODES, Users, random_queues
from raykorn.protocol.errors import describe
from raykorn.protocol.messages import ACTORS, CORE, PLACEHOLDERS, SHIM
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.resources import CPU, LARGEST

STORM = 25.0  # seconds of faults
PATIENCE = 3000.0


class Result(NamedTuple):
    seed: int
    failure: str
    events: int
    faults: Counter[str]


def simulate(seed: int, log: Callable[[str], None] | None = None) -> Result:
    clock = Clock(seed)
    with closing(Journal.in_memory()) as journal:
        system = System(clock, journal, lambda line: log and log(f"{clock.now:9.3f} {line}"))
        try:
            Run(system).play()
        except Exception as error:  # a state machine that raises has failed too
            if log:
                raise
            return Result(
                seed, f"at {clock.now:.3f}: {describe(error)}", clock.events, system.faults
            )
    return Result(seed, "", clock.events, system.faults)


class Run:
    def __init__(self, system: System) -> None:
        self._system = system
        self._clock = system.clock
        self._random = system.clock.random
        self._users = Users(system)

    def play(self) -> None:
        system, clock, random = self._system, self._clock, self._random
        system.journal.commit(0, Changes(settings=Settings(self._new_queues(LEAVES), "")))
        for name in NODES:
            self._boot(name)
        system.start()
        happenings = {
            self._users.submit: random.randint(3, 10),
            self._crash_actors: random.randint(0, 8),
            self._crash_node: random.choice([0, 0, 1, 3]),
            self._users.cancel: random.choice([0, 1, 3]),
            self._reload: random.choice([0, 0, 2]),
            self._drain: random.choice([0, 0, 1]),
            self._run_foreign_work: random.choice([0, 0, 2]),
            self._steal_reservation: random.choice([0, 0, 1]),
        }
        for happening, times in happenings.items():
            for _ in range(times):
                clock.after(random.uniform(0, STORM), happening)
        clock.run(clock.now + STORM)
        clock.hostile = False
        self._finish()

    def _finish(self) -> None:
        system, clock = self._system, self._clock
        clock.run(clock.now + 15)  # the last replacements start, and the last nodes return
        for name in NODES:
            self._users.tell_shim(partial(Shim.drain, ticket="", node=name, drained=False))
        shim, core, manager = (system.machine(name) for name in (SHIM, CORE, PLACEHOLDERS))
        assert isinstance(shim, Shim)
        assert isinstance(core, Core)
        assert isinstance(manager, PlaceholderManager)
        if not clock.run(
            clock.now + PATIENCE, lambda: not (shim.state.jobs or self._users.unanswered)
        ):
            stuck = {key: str(task.stage) for key, task in shim.state.attempts.items()}
            raise Violation(f"the work did not finish: {stuck or list(shim.state.jobs)}")
        clock.run(clock.now + RECONCILE_EVERY + 5)
        self._users.check_results()
        check_nothing_is_left(shim, core, manager, system.world)

    def _crash_actors(self) -> None:
        for name in self._random.sample(ACTORS, self._random.choice([1, 1, 1, 2, 4])):
            self._crash(name)
            if self._random.random() < 0.3:  # again, while its successor starts or recovers
                self._clock.after(self._random.uniform(0.3, 1.5), partial(self._crash, name))

    def _crash(self, name: str) -> None:
        host = self._system.current[name]
        lingers = self._random.choice([0, 0, 0, 3, 12, 40]) * self._random.random()
        machine = self._system.machine(name)
        when = (
            "mid-start"
            if not host.linked
            else "mid-recovery"
            if machine and not machine.synced
            else ""
        )
        self._system.fault("overlap" if lingers else f"crash {when}".strip(), name)
        self._system.crash(host, lingers)

    def _crash_node(self) -> None:
        name = self._random.choice(list(NODES))
        if self._system.world.nodes[name].alive:
            self._system.fault("lost node", name)
            self._system.world.crash(name, self._clock.now)
            self._clock.after(self._random.choice([0, 1, 8]), partial(self._boot, name))

    def _boot(self, name: str) -> None:
        self._system.world.boot(name, NODES[name], {"rack": "x" if name == "n1" else "y"})

    def _drain(self) -> None:
        name = self._random.choice(list(NODES))
        self._system.fault("drain", name)
        self._users.tell_shim(partial(Shim.drain, ticket="", node=name, drained=True))

    def _reload(self) -> None:
        leaves = tuple(self._random.sample(LEAVES, self._random.choice([2, 3])))
        self._system.fault("reload", leaves)
        self._users.reload(self._new_queues(leaves))

    def _run_foreign_work(self) -> None:
        name, world = self._random.choice(list(NODES)), self._system.world
        self._system.fault("foreign work", name)
        world.occupy(name, {CPU: self._random.choice([1000, 4000])})
        self._clock.after(self._random.choice([1, 15]), partial(world.occupy, name, {}))

    def _steal_reservation(self) -> None:
        world = self._system.world
        if world.placement_groups:
            id = self._random.choice(list(world.placement_groups))
            self._system.fault("lost reservation", id)
            world.removed_by_hand.add(id)
            world.unreserve(id)

    def _new_queues(self, leaves: tuple[str, ...]) -> PartitionConfig:
        config, maxima = random_queues(self._random, leaves), self._system.world.maxima
        limits = {queue.path: queue.max.get(CPU, LARGEST) for queue in config.queues}
        for path in LEAVES:  # one that is left out can come back as a dynamic queue, with no limit
            maxima[path] = {CPU: max(limits.get(path, LARGEST), maxima.get(path, {CPU: 0})[CPU])}
        return config
