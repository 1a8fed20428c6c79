"""Checks the invariants: after each turn, at each start and signal, and at the end of a run."""

from collections.abc import Callable

from msgspec import to_builtins

from raykorn.actors.core.machine import Core
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.queries.invariants import overgrants, violations
from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Changes, Job, Stage, Task
from raykorn.cluster.backends.simulated.cluster import Client, Node, Process, SimulatedCluster
from raykorn.cluster.tools.audit import differences
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation, require_none
from raykorn.protocol import backend as b
from raykorn.protocol.jobs import parse_id
from raykorn.protocol.resources import Resources, exceeding, total
from raykorn.tracing.spans import task_of

# How the reasons for a lost or late node, placement group or placeholder begin.
_REASONS_THAT_BLAME_THE_BACKEND = ("its ", "node ", "Ray ")


def granted_keys(core: Core) -> set[str]:
    requests = core.partition.state.requests if core.partition else {}
    return {key for key, request in requests.items() if request.granted}


def check_usage(core: Core) -> None:
    if core.partition:
        require_none(Invariant.USAGE_ADDS_UP, violations(core.partition))


def check_new_grants(core: Core, granted_before: set[str]) -> None:
    if core.partition:
        new_keys = sorted(granted_keys(core) - granted_before)
        require_none(Invariant.WITHIN_LIMITS, overgrants(core.partition, new_keys))


def check_submissions(changes: Changes, job_of_request: dict[str, str]) -> None:
    """`job_of_request` holds the earlier commits' jobs, and this adds the new ones to it."""
    for job in changes.jobs:
        if (first := job_of_request.setdefault(job.request, job.id)) != job.id:
            raise Violation(
                Invariant.ONE_JOB_PER_SUBMISSION, f"{job.request} made {first} and {job.id}"
            )


def check_journal(shim: Shim, journal: Journal) -> None:
    """A shim that replaced this one now would have to find exactly what this one knows."""
    state, stored = shim.state, journal.load()
    jobs = [job for job in state.jobs.values() if job.queue]
    tasks = [task for job in jobs for _, task in sorted(state.tasks[job.number].items())]
    remembered = to_builtins([*jobs, *tasks, state.settings])
    journalled = to_builtins([*stored.jobs, *stored.tasks, stored.settings])
    if remembered != journalled:
        missing = [record for record in remembered if record not in journalled]
        detail = f"it lacks {missing}" if missing else "it has records that the shim does not"
        raise Violation(Invariant.JOURNAL_IS_CURRENT, detail)


def check_nothing_is_left(
    shim: Shim, core: Core, manager: PlaceholderManager, backend: SimulatedCluster
) -> None:
    require_none(
        Invariant.ACTORS_AGREE,
        differences(
            shim.audit_snapshot(),
            core.audit_snapshot(),
            manager.audit_snapshot(),
            backend.inventory(),
        ),
    )
    assert core.partition
    state, pool = core.partition.state, shim.attempts.pool
    leftovers = {
        "the shim's jobs": shim.state.jobs or shim.state.tasks or shim.jobs.jobs_per_queue,
        "the shim's attempts": shim.state.attempts,
        "the shim's timers": len(shim.attempts.timers) + len(pool.timers),
        "the shim's placement groups": pool.groups.wanted,
        "the core's applications": state.apps
        or state.requests
        or core.partition.policies[Backfill].reservations,
        "the core's queues": [q for q in state.tree.by_path.values() if q.dynamic or q.draining],
        "the core's timers": core.partition.deadline() is not None,
        "the placeholder manager's timers": len(manager.timers),
        "placement groups": backend.placement_groups,
        "records on nodes": [key for node in backend.nodes.values() for key in node.disk],
    }
    left = (f"{what} are left: {rest}" for what, rest in leftovers.items() if rest)
    require_none(Invariant.NOTHING_LEFT, left)


class CheckedCluster(SimulatedCluster):
    """Checks each start and signal against the journal and what runs, not an actor's memory."""

    def __init__(self, emit: Callable[[Client, b.Event], None], journal: Journal) -> None:
        super().__init__(emit)
        self._journal = journal
        self.starts: set[str] = set()  # the keys of all the attempts that have started
        self.removed_externally: set[int] = set()  # the placement groups that a fault has removed
        self.maxima: dict[str, Resources] = {}  # the most that each queue was ever allowed

    def spawn(self, node: Node, request: b.Start, now: float) -> None:
        job, task = self._records(request.key)
        if request.key in self.starts:
            raise Violation(Invariant.STARTS_ONCE, f"{request.key} started twice")
        self.starts.add(request.key)
        if job is None or task is None or task.key != request.key or not task.node:
            raise Violation(
                Invariant.COMMIT_BEFORE_COMMAND,
                f"{request.key} started, but the journal does not expect it",
            )
        running = [key for other in self.nodes.values() for key in other.processes]
        if any(task_of(key) == task.id for key in running):
            raise Violation(
                Invariant.ONE_ATTEMPT_AT_A_TIME,
                f"{request.key} started while an earlier attempt runs",
            )
        self._check_placement_group(task, request)
        if job.spec.gang:
            members = self._journal.tasks(job.number, range(job.spec.count))
            if any(member.stage in (Stage.WAITING, Stage.RESERVING) for member in members):
                raise Violation(
                    Invariant.GANG_STARTS_WHOLE, f"{request.key} started before its gang was whole"
                )
        records = [self._records(key) for key in [*running, request.key]]
        uses = [other.use(its_task, now) for other, its_task in records if other and its_task]
        used = total(use.resources for use in uses if use.queue == job.queue)
        if exceeding(used, self.maxima.get(job.queue, {})):
            raise Violation(
                Invariant.WITHIN_LIMITS, f"{request.key} took queue {job.queue} to {used}"
            )
        super().spawn(node, request, now)

    def signal(self, process: Process, now: float) -> None:
        key = process.request.key
        _, task = self._records(key)
        if task is None or task.key != key or task.stage is not Stage.STOPPING:
            raise Violation(
                Invariant.COMMIT_BEFORE_COMMAND,
                f"{key} was signalled, but the journal has it as {task}",
            )
        held = self.placement_groups.get(task.placement_group)
        same_nodes = all(self.nodes[x.node].up.generation == x.generation for x in task.bundles)
        intact = held and held.devices is not None and same_nodes
        if intact and task.reason.startswith(_REASONS_THAT_BLAME_THE_BACKEND):
            raise Violation(Invariant.NO_NEEDLESS_STOP, f"{key} was stopped because {task.reason}")
        super().signal(process, now)

    def remove_group(self, id: int) -> None:
        if id in self.placement_groups and id not in self.removed_externally:
            for key in self.nodes[self.placement_groups[id].request.node].processes:
                _, task = self._records(key)
                if task is None or task.placement_group in (0, id):
                    raise Violation(
                        Invariant.RUNS_IN_PLACEMENT_GROUP,
                        f"placement group {id} was removed while {key} ran",
                    )
        super().remove_group(id)

    def _check_placement_group(self, task: Task, request: b.Start) -> None:
        if task.placement_group in self.removed_externally:
            return
        held = self.placement_groups.get(task.placement_group)
        granted = [(bundle.node, bundle.devices) for bundle in task.bundles]
        if held is None or [(node.up.name, devices) for node, devices in held.held] != granted:
            raise Violation(
                Invariant.RUNS_IN_PLACEMENT_GROUP,
                f"{request.key} started without its placement group: {held}",
            )
        for key in self.nodes[request.node].processes:
            _, other = self._records(key)
            if other and other.placement_group == task.placement_group:
                raise Violation(
                    Invariant.RUNS_IN_PLACEMENT_GROUP,
                    f"{request.key} shares its placement group with {key}",
                )

    def _records(self, key: str) -> tuple[Job | None, Task | None]:
        """The journal's job and task for a key. The task may be at another attempt."""
        number, index = parse_id(task_of(key))
        assert index is not None
        tasks = self._journal.tasks(number, range(index, index + 1))
        return self._journal.job(number), tasks[0] if tasks else None
