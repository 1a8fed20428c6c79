"""Checks each commit against the holds, limits, budgets and drains that the journal has.

A turn may include both a grant and a later change that would have forbidden it. So a grant is
wrong only if it is forbidden both before the commit and after it.
"""

from collections.abc import Iterator

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import ON_A_NODE, Changes, Job, Settings, Stage, Task
from raykorn.actors.store.usage import seconds_held, steps
from raykorn.cluster.tools.simulator.invariants import Invariant, Violation
from raykorn.protocol.queues.properties import resolve_properties
from raykorn.protocol.resources import MILLI

# Every run gives these to one parent queue, and no reload changes them.
LIMITED_QUEUE, MAX_PRIORITY, MAX_TIME_LIMIT = "root.p", 5, 30.0
TURN = 0.01  # how long before its commit a grant may have been handled
REPORT_DELAY = 5.0  # how long an end can be unknown to the shim


def check_controls(changes: Changes, journal: Journal, broken: set[str], now: float) -> None:
    """Call it before the commit. `broken` has the nodes that have ever been so."""
    settings = journal.settings()
    assert settings
    for job in changes.jobs:
        too_much = job.spec.priority > MAX_PRIORITY or (job.spec.time_limit or 1e9) > MAX_TIME_LIMIT
        if too_much and job.queue.startswith(f"{LIMITED_QUEUE}."):
            raise Violation(
                Invariant.WITHIN_QUEUE_LIMITS, f"{job.id} is in {job.queue}: {job.spec}"
            )
    for node, drain in (changes.settings or settings).drains.items():
        if not drain.user and node not in broken:
            raise Violation(Invariant.NO_NEEDLESS_DRAIN, drain.text(node))
    changed = {job.number: job for job in changes.jobs}
    for task in _newly_placed(changes, journal):
        if (before := journal.job(task.job)) is None:
            continue
        after = changed.get(task.job, before)
        count = sum(_is_placed(t) for t in _latest(task.job, changes, journal))
        first = _objections(before, task, count, settings, journal, now)
        later = _objections(after, task, count, changes.settings or settings, journal, now)
        for invariant in first.keys() & later.keys():
            raise Violation(invariant, f"{task.key} was placed on {task.node}: {first[invariant]}")


def _latest(job: int, changes: Changes, journal: Journal) -> list[Task]:
    tasks = [*journal.live_tasks_of(job), *(task for task in changes.tasks if task.job == job)]
    return list({task.index: task for task in tasks}.values())


def _is_placed(task: Task) -> bool:
    return task.stage is Stage.RESERVING or task.stage in ON_A_NODE


def _newly_placed(changes: Changes, journal: Journal) -> Iterator[Task]:
    for task in filter(_is_placed, changes.tasks):
        old = journal.tasks_by_index(task.job, [task.index]).get(task.index)
        if old is None or old.attempt != task.attempt or not _is_placed(old):
            yield task


def _objections(
    job: Job, task: Task, placed: int, settings: Settings, journal: Journal, now: float
) -> dict[Invariant, str]:
    """`placed` is how many of the job's tasks have a node, this one included."""
    found, spec = {}, job.spec
    if job.held_by or (not spec.gang and placed > (spec.max_running or placed)):
        found[Invariant.HOLDS_HOLD] = f"held by {job.held_by!r}, {placed} of {spec.max_running}"
    ends_by = now - TURN + (spec.time_limit or 1e9) + spec.grace
    for node in task.nodes:
        drain = settings.drains.get(node)
        is_outlasted = drain and now < drain.at < ends_by and not task.slot
        if node in spec.exclude or is_outlasted:
            found[Invariant.OFF_RULED_OUT_NODES] = f"{spec.exclude}, {drain}"
    if overspent := _overspent(job, task, settings, journal, now):
        found[Invariant.WITHIN_BUDGET] = overspent
    return found


def _overspent(job: Job, task: Task, settings: Settings, journal: Journal, now: float) -> str:
    """It counts as `raykorn usage` does, and not as the shim does. Only root has budgets here."""
    root = resolve_properties(settings.config.queues[0].properties, None)
    if not (root.budgets and root.budget_period):
        return ""
    since, until = int((now + TURN - root.budget_period) // 60), int(now // 60) + 1
    # The commit may say that a running attempt ended a while ago.
    running = (job.use(task, now - REPORT_DELAY) for job, task in journal.running_tasks())
    held = seconds_held([*journal.usage(since, until), *steps(running)], since, until)
    for name, most in root.budgets.items():
        used = sum(seconds for key, seconds in held.items() if key[2] == name) / MILLI
        if name in job.resources(task) and used > most:
            return f"{used:.1f}s of {most}s of {name} are used"
    return ""
