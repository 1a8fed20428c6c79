"""A task in the words of the core, the placeholder manager and the backend."""

import math

from raykorn.actors.store.records import Job, Stage, Task
from raykorn.protocol import messages as m
from raykorn.protocol.backend import Start
from raykorn.protocol.resources import MEMORY

STARTING_TAKES = 2.0  # seconds from a grant to a process, with plenty to spare


def application(job: Job) -> m.AddApp:
    spec = job.spec
    app = m.AddApp(job.id, job.user, job.groups, job.queue or spec.queue, spec.tags, keep=True)
    app.since = job.submitted
    if job.queue:
        app.placed = True
        return app
    demands = [
        m.Demand(group.resources, group.count if spec.gang else spec.bundles or 1, group.selector)
        for group in spec.groups or [spec]
    ]
    app.demands = [demands] if spec.gang else [[demand] for demand in demands]
    return app


def asks(job: Job, unit: list[Task]) -> list[m.Message]:
    """What the core must hold for these tasks, in whatever stage they are."""
    live = (task for task in unit if task.stage not in (Stage.DELAYED, Stage.ENDED))
    found = [ask for task in live for ask in _asks_of(job, task)]
    spec = job.spec
    if not (spec.gang or spec.bundles > 1):
        return [*found]
    for ask in found:
        ask.gang_id = unit[0].id
    if unit[0].stage is Stage.WAITING:
        return [m.AskGang(found, spec.same or spec.prefer_same, same_required=bool(spec.same))]
    return [*found]


def _asks_of(job: Job, task: Task) -> list[m.Ask]:
    group, leaving = job.spec.group(task.index), task.stage is Stage.STOPPING
    limit = (job.spec.time_limit or math.inf) + job.spec.grace + STARTING_TAKES
    common = (job.id, group.resources, job.spec.priority, task.since, group.selector)
    found = [m.Ask(key, *common, leaving=leaving, max_runtime=limit) for key in job.keys(task)]
    found[0].nominated_node = task.nominated_node
    for ask, bundle in zip(found, task.bundles, strict=False):
        ask.node, ask.devices = bundle.node, bundle.devices
    return found


def placeholders(job: Job, gang: list[Task]) -> m.PlaceGang:
    members = [
        m.Placeholder(task.key, task.placement_group, task.node, job.resources(task))
        for task in gang
        if task.placement_group
    ]
    return m.PlaceGang(members, gang[0].since, handed_over=gang[0].stage is not Stage.RESERVING)


def start(job: Job, task: Task, traceparent: str) -> Start:
    spec = job.spec
    group, place = spec.locate(task.index)
    ours: dict[str, object] = {
        "RAYKORN_JOB_ID": job.id,
        "RAYKORN_JOB_USER": job.user,
        "RAYKORN_TASK_INDEX": task.index,
        "RAYKORN_TASK_COUNT": spec.count,
        "RAYKORN_ATTEMPT": task.attempt,
        "TRACEPARENT": traceparent,
    }
    if spec.groups:
        ours |= {
            "RAYKORN_GROUP": group.name,
            "RAYKORN_GROUP_INDEX": place,
            "RAYKORN_GROUP_COUNT": group.count,
        }
    if spec.gang:
        ours |= {
            "RANK": task.index,
            "WORLD_SIZE": spec.count,
            "LOCAL_RANK": group.env.get("LOCAL_RANK", task.local_rank),
            "MASTER_ADDR": job.address[0],
            "MASTER_PORT": job.address[1],
        }
    return Start(
        task.key,
        task.node,
        group.command,
        group.env | {name: str(value) for name, value in ours.items()},
        task.devices,
        spec.cwd,
        spec.submitted_from,
        spec.grace,
        spec.time_limit,
        group.resources[MEMORY] if group.limit_memory else None,
        spec.working_dir,
        spec.call,
        task.placement_group if spec.bundles else 0,
    )
