"""One seed's run: jobs and faults together, and then a quiet period in which all must finish."""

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
from raykorn.cluster.tools.simulator.changes import Changer
from raykorn.cluster.tools.simulator.checks import check_nothing_is_left, check_traces
from raykorn.cluster.tools.simulator.clock import Clock
from raykorn.cluster.tools.simulator.hosts import System
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation, require_none
from raykorn.cluster.tools.simulator.users import Users
from raykorn.cluster.tools.simulator.workload import LEAVES, NODES, random_queues
from raykorn.protocol.errors import describe
from raykorn.protocol.messages import ACTORS, CORE, PLACEHOLDERS, SHIM
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.resources import CPU, LARGEST, Resources

FAULT_PERIOD = 25.0  # virtual seconds during which jobs are submitted and faults injected
UNDO_EVERY = 20.0
FENCE_AFTER = 6.0  # in half of the seeds; in the others, no node can be cut off
FINISH_TIMEOUT = 3000.0  # virtual seconds that the jobs then have to finish


class Result(NamedTuple):
    seed: int
    events: int  # how many actions the clock ran
    faults: Counter[str]  # how many of each kind were injected
    failure: str = ""  # when and how the run failed; empty if it passed
    violated: Invariant | None = None  # None if it passed, or if it failed by crashing


def simulate(seed: int, log: Callable[[str], None] | None = None) -> Result:
    """Run one seed. With a `log`, every event is written to it, and a failure is raised."""
    clock = Clock(seed)

    def log_with_time(line: str) -> None:
        if log:
            log(f"{clock.now:9.3f} {line}")

    failure, violated = "", None
    with closing(Journal.in_memory()) as journal:
        system = System(clock, journal, log_with_time)
        try:
            Run(system).play()
        except Exception as error:  # a state machine that raises has failed too
            if log:
                raise
            failure = f"at {clock.now:.3f}: {describe(error)}"
            violated = error.invariant if isinstance(error, Violation) else None
    return Result(seed, clock.events, system.faults, failure, violated)


class Run:
    def __init__(self, system: System) -> None:
        self._system = system
        self._clock = system.clock
        self._random = system.clock.random
        self._users = Users(system)
        self._changer = Changer(system, self._users)

    def play(self) -> None:
        system, clock, random = self._system, self._clock, self._random
        system.journal.commit(0, Changes(settings=Settings(self._new_queues(LEAVES), "")))
        system.backend.fence_after = random.choice([0, FENCE_AFTER])
        for name in NODES:
            self._boot(name)
        system.start()
        if system.backend.fence_after:  # few other tasks would outlast a cut
            clock.after(random.uniform(0, 5), partial(self._users.submit_small, 3 * FENCE_AFTER))
        actions = {
            self._users.submit: random.randint(3, 10),
            self._crash_actors: random.randint(0, 8),
            self._crash_node: random.choice([0, 0, 1, 3]),
            self._cut_off_node: random.choice([1, 2, 4]) if system.backend.fence_after else 0,
            self._changer.cancel: random.choice([0, 1, 3]),
            self._changer.hold: random.choice([0, 1, 4]),
            self._changer.update: random.choice([0, 1, 5]),
            self._changer.requeue: random.choice([0, 1, 2]),
            self._users.rerun_failed: random.choice([0, 0, 2]),
            self._break_node: random.choice([0, 0, 0, 1]),
            self._reload: random.choice([0, 0, 2]),
            self._changer.drain: random.choice([0, 0, 1, 2]),
            self._run_foreign_work: random.choice([0, 0, 2]),
            self._reclaim_node: random.choice([0, 0, 0, 1]),
            self._remove_placement_group: random.choice([0, 0, 1]),
        }
        for action, times in actions.items():
            for _ in range(times):
                clock.after(random.uniform(0, FAULT_PERIOD), action)
        clock.run(clock.now + FAULT_PERIOD)
        clock.injects_faults = False
        self._finish()

    def _finish(self) -> None:
        system, clock = self._system, self._clock
        clock.run(clock.now + 15)  # the last replacements start, and the last nodes return
        self._keep_undoing_changes()
        shim, core, manager = (system.machine(name) for name in (SHIM, CORE, PLACEHOLDERS))
        down = [name for name in (SHIM, CORE, PLACEHOLDERS) if system.machine(name) is None]
        require_none(Invariant.ACTORS_RECOVER, (f"the {name} is down" for name in down))
        assert isinstance(shim, Shim)
        assert isinstance(core, Core)
        assert isinstance(manager, PlaceholderManager)
        if not clock.run(
            clock.now + FINISH_TIMEOUT, lambda: not (shim.state.jobs or self._users.unanswered)
        ):
            stuck = {key: str(task.stage) for key, task in shim.state.attempts.items()}
            raise Violation(
                Invariant.WORK_FINISHES, f"still unfinished: {stuck or list(shim.state.jobs)}"
            )
        clock.run(clock.now + RECONCILE_EVERY + 15)
        self._users.check_results()
        check_nothing_is_left(shim, core, manager, system.backend)
        check_traces(system.spans, set(system.job_of_request.values()))

    def _keep_undoing_changes(self) -> None:
        """A held job may yet be accepted, and a node may yet be found to have been bad."""
        self._changer.undo_all()
        self._clock.after(UNDO_EVERY, self._keep_undoing_changes)

    def _crash_actors(self) -> None:
        for name in self._random.sample(ACTORS, self._random.choice([1, 1, 1, 2, 4])):
            self._crash(name)
            if self._random.random() < 0.3:  # again, while its successor starts or recovers
                self._clock.after(self._random.uniform(0.3, 1.5), partial(self._crash, name))

    def _crash(self, name: str) -> None:
        host = self._system.current[name]
        overlap = self._random.choice([0, 0, 0, 3, 12, 40]) * self._random.random()
        machine = self._system.machine(name)
        if overlap:
            kind = "overlap"
        elif not host.linked:
            kind = "crash mid-start"
        elif machine and not machine.synced:
            kind = "crash mid-recovery"
        else:
            kind = "crash"
        self._system.fault(kind, name)
        self._system.crash(host, overlap)

    def _reclaim_node(self) -> None:
        """As a cloud does with a spot node: it gives notice, and then removes the node."""
        name, notice = self._random.choice(list(NODES)), self._random.choice([2, 6])
        self._system.fault("reclaimed node", name)
        self._system.backend.drain(name, deadline=self._clock.now + notice)
        self._system.advance_backend()
        self._clock.after(notice, partial(self._crash_node, name))

    def _crash_node(self, name: str = "") -> None:
        name = name or self._random.choice(list(NODES))
        backend = self._system.backend
        if name in backend.cut_off:
            self._clock.after(1, partial(self._crash_node, name))
        elif backend.nodes[name].alive:
            self._system.fault("lost node", name)
            backend.crash(name, self._clock.now)
            self._clock.after(self._random.choice([0, 1, 8]), partial(self._boot, name))

    def _cut_off_node(self) -> None:
        """Ray may give up on the node before its fence, after it, or not at all."""
        system = self._system
        busy = [name for name, node in system.backend.nodes.items() if node.processes]
        name = self._random.choice(busy or list(NODES))
        if not system.backend.nodes[name].alive or name in system.backend.cut_off:
            return
        length, given_up_after = self._random.choice([2, 10]), self._random.choice([1, 1, 8, 20])
        system.fault("short partition" if length < FENCE_AFTER else "long partition", name)
        system.advance_backend()
        system.backend.cut(name, self._clock.now)
        system.advance_backend()
        if given_up_after < length:
            self._clock.after(given_up_after, partial(system.backend.declare_dead, name))
        self._clock.after(length, partial(self._heal, name))

    def _heal(self, name: str) -> None:
        system = self._system
        system.advance_backend()
        system.backend.heal(name, self._clock.now)
        system.advance_backend()
        if not system.backend.nodes[name].alive:
            self._boot(name)

    def _boot(self, name: str) -> None:
        self._system.backend.boot(name, NODES[name], {"rack": "x" if name == "n1" else "y"})

    def _break_node(self) -> None:
        """Every command fails there for a while. A few small jobs come meanwhile."""
        backend, name = self._system.backend, self._random.choice(list(NODES))
        self._system.fault("broken node", name)
        node, backend.nodes[name].is_broken = backend.nodes[name], True
        backend.ever_broken.add(name)
        for _ in range(4):
            self._users.submit_small()
        self._clock.after(self._random.choice([2, 12]), partial(setattr, node, "is_broken", False))

    def _reload(self) -> None:
        leaves = tuple(self._random.sample(LEAVES, self._random.choice([2, 3])))
        self._system.fault("reload", leaves)
        self._changer.reload(self._new_queues(leaves))

    def _run_foreign_work(self) -> None:
        name = self._random.choice(list(NODES))
        self._system.fault("foreign work", name)
        self._set_foreign_work(name, {CPU: self._random.choice([1000, 4000])})
        self._clock.after(self._random.choice([1, 15]), partial(self._set_foreign_work, name, {}))

    def _set_foreign_work(self, name: str, foreign: Resources) -> None:
        self._system.advance_backend()
        self._system.backend.set_foreign_work(name, foreign)
        self._system.advance_backend()

    def _remove_placement_group(self) -> None:
        backend = self._system.backend
        if backend.placement_groups:
            id = self._random.choice(list(backend.placement_groups))
            self._system.fault("lost placement group", id)
            backend.removed_externally.add(id)
            backend.remove_group(id)
            self._system.advance_backend()

    def _new_queues(self, leaves: tuple[str, ...]) -> PartitionConfig:
        """Random queues. Their limits are noted for the check on each start."""
        config, maxima = random_queues(self._random, leaves), self._system.backend.maxima
        limits = {queue.path: queue.max.get(CPU, LARGEST) for queue in config.queues}
        for path in LEAVES:  # one that is left out can come back as a dynamic queue, with no limit
            maxima[path] = {CPU: max(limits.get(path, LARGEST), maxima.get(path, {CPU: 0})[CPU])}
        return config
