"""A task in the words of the core, the placeholder manager and the backend."""

from raykorn.actors.shim.records import Job, Stage, Task
from raykorn.protocol import messages as m
from raykorn.protocol.backend import Start


def application(job: Job) -> m.AddApp:
    spec = job.spec
    app = m.AddApp(job.id, job.user, job.groups, job.queue or spec.queue, spec.tags, keep=True)
    if job.queue:
        app.placed = True
    else:
        app.demand = m.Demand(spec.resources, spec.count if spec.gang else 1, spec.selector)
    return app


def ask(job: Job, task: Task) -> m.Ask:
    return m.Ask(
        task.key,
        job.id,
        job.spec.resources,
        job.spec.priority,
        task.since,
        job.spec.selector,
        node=task.node,
        devices=task.devices,
        leaving=task.stage is Stage.STOPPING,
        claim=task.claim,
    )


def asks(job: Job, unit: list[Task]) -> list[m.Message]:
    """What the core must hold for these tasks, in whatever stage they are."""
    live = [ask(job, task) for task in unit if task.stage not in (Stage.DELAYED, Stage.ENDED)]
    return [m.AskGang(live)] if job.spec.gang and unit[0].stage is Stage.WAITING else [*live]


def placeholders(job: Job, gang: list[Task]) -> m.PlaceGang:
    members = [
        m.Placeholder(task.key, task.reservation, task.node, job.spec.resources)
        for task in gang
        if task.reservation
    ]
    return m.PlaceGang(members, gang[0].since, handed_over=gang[0].stage is not Stage.RESERVING)


def start(job: Job, task: Task, traceparent: str) -> Start:
    spec = job.spec
    ours: dict[str, object] = {
        "RAYKORN_JOB_ID": job.id,
        "RAYKORN_TASK_INDEX": task.index,
        "RAYKORN_TASK_COUNT": spec.count,
        "RAYKORN_ATTEMPT": task.attempt,
        "TRACEPARENT": traceparent,
    }
    if spec.gang:
        ours |= {
            "RANK": task.index,
            "WORLD_SIZE": spec.count,
            "LOCAL_RANK": task.local_rank,
            "MASTER_ADDR": job.address[0],
            "MASTER_PORT": job.address[1],
        }
    env = spec.env | {name: str(value) for name, value in ours.items()}
    return Start(
        task.key,
        task.node,
        spec.command,
        env,
        task.devices,
        spec.cwd,
        spec.submitted_from,
        spec.grace,
        spec.time_limit,
    )
