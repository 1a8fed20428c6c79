"""What must hold after every event, and what must hold in the end."""

from collections.abc import Callable, Iterable

from msgspec import to_builtins

from raykorn.actors.core.machine import Core
from raykorn.actors.core.queries.invariants import overgrants, violations
from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Job, Stage, Task
from raykorn.cluster.backends.simulated.world import Client, Node, Process, World
from raykorn.cluster.tools.audit import differences
from raykorn.protocol import backend as b
from raykorn.protocol.jobs import parse_id
from raykorn.protocol.resources import Resources, exceeding, total
from raykorn.tracing.spans import task_of


class Violation(Exception):
    pass


def demand_none(problems: Iterable[str]) -> None:
    if found := list(problems):
        raise Violation("; ".join(found))


def granted_keys(core: Core) -> set[str]:
    requests = core.partition.state.requests if core.partition else {}
    return {key for key, request in requests.items() if request.granted}


def check_core(core: Core, granted_before: set[str]) -> None:
    if core.partition:
        demand_none(violations(core.partition))
        demand_none(overgrants(core.partition, sorted(granted_keys(core) - granted_before)))


def check_journal(shim: Shim, journal: Journal) -> None:
    """A successor must find exactly what this shim knows."""
    state, stored = shim.state, journal.load()
    jobs = [job for job in state.jobs.values() if job.queue]
    tasks = [task for job in jobs for _, task in sorted(state.tasks[job.number].items())]
    remembered = to_builtins([*jobs, *tasks, state.settings])
    journalled = to_builtins([*stored.jobs, *stored.tasks, stored.settings])
    if remembered != journalled:
        odd = [record for record in remembered if record not in journalled]
        raise Violation(f"the journal differs from the shim's memory: {odd or 'it has more'}")


def check_nothing_is_left(
    shim: Shim, core: Core, manager: PlaceholderManager, world: World
) -> None:
    demand_none(
        differences(
            shim.audit_snapshot(),
            core.audit_snapshot(),
            manager.audit_snapshot(),
            world.inventory(),
        )
    )
    assert core.partition
    state, pool = core.partition.state, shim.attempts.pool
    leftovers = {
        "the shim's jobs": shim.state.jobs or shim.state.tasks or shim.jobs.per_queue,
        "the shim's attempts": shim.state.attempts,
        "the shim's timers": len(shim.attempts.timers) + len(pool.timers),
        "the shim's reservations": pool.reservations.wanted,
        "the core's applications": state.apps or state.requests or state.bookings,
        "the core's queues": [q for q in state.tree.by_path.values() if q.dynamic or q.draining],
        "the core's timers": core.partition.deadline() is not None,
        "the placeholder manager's timers": len(manager.timers),
        "reservations": world.placement_groups,
        "records on nodes": [key for node in world.nodes.values() for key in node.disk],
    }
    demand_none(f"{what} are left: {rest}" for what, rest in leftovers.items() if rest)


class WatchedWorld(World):
    """Judges each start and each signal by what really exists, not by what an actor believes."""

    def __init__(self, tell: Callable[[Client, b.Event], None], journal: Journal) -> None:
        super().__init__(tell)
        self._journal = journal
        self.alarm: float | None = None
        self.starts: set[str] = set()
        self.removed_by_hand: set[int] = set()
        self.maxima: dict[str, Resources] = {}  # the most that each queue was ever allowed

    def spawn(self, node: Node, order: b.Start, now: float) -> None:
        job, task = self._records(order.key)
        if order.key in self.starts:
            raise Violation(f"{order.key} started twice")
        self.starts.add(order.key)
        if job is None or task is None or task.key != order.key or not task.node:
            raise Violation(f"{order.key} started, but the journal does not expect it")
        running = [key for other in self.nodes.values() for key in other.processes]
        if any(task_of(key) == task.id for key in running):
            raise Violation(f"{order.key} started while an earlier attempt runs")
        self._check_reservation(task, order)
        if job.spec.gang:
            members = self._journal.tasks(job.number, range(job.spec.count))
            if any(member.stage in (Stage.WAITING, Stage.RESERVING) for member in members):
                raise Violation(f"{order.key} started before its gang was whole")
        records = [self._records(key) for key in [*running, order.key]]
        uses = [other.use(its_task, now) for other, its_task in records if other and its_task]
        used = total(use.resources for use in uses if use.queue == job.queue)
        if exceeding(used, self.maxima.get(job.queue, {})):
            raise Violation(f"{order.key} took queue {job.queue} to {used}")
        super().spawn(node, order, now)

    def signal(self, process: Process, now: float) -> None:
        key = process.order.key
        _, task = self._records(key)
        if task is None or task.key != key or task.stage is not Stage.STOPPING:
            raise Violation(f"{key} was signalled, but the journal has it as {task}")
        held = self.placement_groups.get(task.placement_group)
        same_nodes = all(self.nodes[x.node].up.generation == x.generation for x in task.bundles)
        sound = held and held.devices is not None and same_nodes
        if sound and task.reason.startswith(("its ", "node ")):
            raise Violation(f"{key} was disturbed for no cause: {task.reason}")
        super().signal(process, now)

    def unreserve(self, id: int) -> None:
        if id in self.placement_groups and id not in self.removed_by_hand:
            for key in self.nodes[self.placement_groups[id].order.node].processes:
                _, task = self._records(key)
                if task is None or task.placement_group in (0, id):
                    raise Violation(f"reservation {id} was removed from under {key}")
        super().unreserve(id)

    def _check_reservation(self, task: Task, order: b.Start) -> None:
        if task.placement_group in self.removed_by_hand:
            return
        held = self.placement_groups.get(task.placement_group)
        granted = [(bundle.node, bundle.devices) for bundle in task.bundles]
        if held is None or [(node.up.name, devices) for node, devices in held.held] != granted:
            raise Violation(f"{order.key} started without its reservation: {held}")
        for key in self.nodes[order.node].processes:
            _, other = self._records(key)
            if other and other.placement_group == task.placement_group:
                raise Violation(f"{order.key} shares its reservation with {key}")

    def _records(self, key: str) -> tuple[Job | None, Task | None]:
        number, index = parse_id(task_of(key))
        assert index is not None
        tasks = self._journal.tasks(number, range(index, index + 1))
        return self._journal.job(number), tasks[0] if tasks else None
