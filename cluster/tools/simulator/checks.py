"""Checks the invariants: after each turn, at each commit, and at the end of a run."""

from collections import Counter
from collections.abc import Iterable

from msgspec import to_builtins

from raykorn.actors.core.machine import Core
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.queries.invariants import overgrants, violations
from raykorn.actors.placeholders.machine import PlaceholderManager
from raykorn.actors.shim.jobs.machine import Shim
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import ON_A_NODE, Changes, Stage
from raykorn.cluster.backends.simulated.cluster import SimulatedCluster
from raykorn.cluster.tools.audit import differences
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation, require_none
from raykorn.protocol.resources import GPU, MILLI, Resources
from raykorn.tracing.spans import SpanRecord, orphans, span_of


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


def check_starts_are_held(changes: Changes, journal: Journal) -> None:
    """Called before a commit. Blocks cover each task that it starts, with all others on its node.

    A block that the same turn gives back still counts, as its needed part is ordered again.
    """
    starting = [t for t in changes.tasks if t.stage is Stage.STARTING and not t.placement_group]
    if not starting:
        return
    blocks = {block.id: block for block in [*journal.blocks(), *changes.blocks.values()] if block}
    if changes.blocks.keys() - blocks.keys():
        return  # a block has come and gone within the turn, so the journal never has its size
    jobs = {job.number: job for job in [*journal.jobs(finished=False), *changes.jobs]}
    tasks = {task.id: task for task in [*journal.live_tasks(), *changes.tasks]}
    for task in starting:
        spare: Counter[str] = Counter()
        for block in (block for block in blocks.values() if block.generation == task.generation):
            devices = () if block.device is None else (block.device,)
            spare.update(block.resources | by_device(block.resources, devices))
        on_node = [t for t in tasks.values() if t.generation == task.generation]
        slots = {t.slot or t.key: t for t in on_node if t.stage in ON_A_NODE}
        for other in (other for other in slots.values() if not other.placement_group):
            resources = jobs[other.job].resources(other)
            spare.subtract(resources | by_device(resources, other.devices))
        own = jobs[task.job].resources(task)
        # A gang brings its own capacity, and a GPU is counted by its device.
        names = [*(() if jobs[task.job].spec.gang else own), *by_device(own, task.devices)]
        if short := [name for name in names if spare[name] < 0 and name != GPU]:
            raise Violation(Invariant.HELD_IN_RAY, f"{task.key} starts with too little {short[0]}")


def by_device(resources: Resources, devices: Iterable[int]) -> Resources:
    return {f"GPU {device}": min(resources[GPU], MILLI) for device in devices}


def check_journal(shim: Shim, journal: Journal) -> None:
    """A shim that replaced this one now would have to find exactly what this one knows."""
    state, stored = shim.state, journal.load()
    jobs = [job for job in state.jobs.values() if job.queue]
    tasks = [task for job in jobs for _, task in sorted(state.tasks[job.number].items())]
    blocks = sorted(shim.attempts.reserving.capacity.blocks(), key=lambda block: block.id)
    remembered = to_builtins([*jobs, *tasks, *blocks, state.settings])
    journalled = to_builtins([*stored.jobs, *stored.tasks, *journal.blocks(), stored.settings])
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
    assert manager.groups
    state, attempts, jobs = core.partition.state, shim.attempts, shim.jobs
    capacity = attempts.reserving.capacity
    leftovers = {
        "the shim's jobs": shim.state.jobs or shim.state.tasks or shim.jobs.jobs_per_queue,
        "the shim's attempts": shim.state.attempts or shim.state.placed,
        "the shim's fences": attempts.fencing.waiting,
        "the shim's slots": attempts.slots.by_name,
        "the shim's timers": any([attempts.timers, attempts.slots.timers, capacity.timers]),
        "the timers of drains and bad nodes": len(jobs.drains.timers)
        + len(jobs.bad_nodes.avoidance.timers),
        "the shim's held tasks or updates": shim.state.held or shim.updates.pending,
        "the shim's placement groups": capacity.groups.wanted or capacity.nodes,
        "the core's applications": state.apps
        or state.requests
        or core.partition.policies[Backfill].reservations,
        "the core's queues": [q for q in state.tree.by_path.values() if q.dynamic or q.draining],
        "the core's traced asks": core.tracing.asks,
        "the core's timers": core.partition.deadline() is not None,
        "the placeholder manager's timers": len(manager.groups.deadlines),
        "placement groups": backend.placement_groups,
        "records on nodes": [key for n in backend.nodes.values() for key in (*n.disk, *n.slots)],
    }
    left = (f"{what} are left: {rest}" for what, rest in leftovers.items() if rest)
    require_none(Invariant.NOTHING_LEFT, left)


def check_traces(records: dict[str, list[SpanRecord]], jobs: set[str]) -> None:
    """`records` has each actor's, and `jobs` the ids of those that were accepted."""
    spans = [
        span_of("simulated", actor, record, now=0.0)
        for actor, own in records.items()
        for record in own
        if record.key.partition(".")[0] in jobs
    ]
    lost = (
        f"{one.name} of {one.attributes['raykorn.task']} has no parent" for one in orphans(spans)
    )
    require_none(Invariant.TRACES_ARE_WHOLE, lost)
