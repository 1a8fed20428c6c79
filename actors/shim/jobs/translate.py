"""Translates between jobs and tasks, and the messages of the other actors and the backend."""

import math
from bisect import bisect_right
from signal import Signals

from raykorn.actors.shim.jobs import variables
from raykorn.actors.shim.jobs.blocks import pooled
from raykorn.actors.store.records import NOT_ASKING, Job, Outcome, Stage, Task
from raykorn.protocol import messages as m
from raykorn.protocol.backend import CreatePlacementGroup, Exited, Start
from raykorn.protocol.filters import NodeFilter
from raykorn.protocol.jobs import Requester, Spec
from raykorn.protocol.programs import program_digests
from raykorn.protocol.resources import CPU, GPU, MEMORY, Resources, show_amount
from raykorn.protocol.units import show_duration

START_ALLOWANCE = 2.0  # seconds from a grant to a process, with plenty to spare
CLOCK_ERROR = 1.0  # a node times a limit on one clock, and reports a run by another
_STANDARD = (CPU, MEMORY, GPU)
_SIGNALS = {signal.value: signal.name for signal in Signals}


def application(job: Job) -> m.AddApp:
    """It states its demands, so that the core can tell if it could never start."""
    spec = job.spec
    app = m.AddApp(job.id, job.user, job.groups, job.queue or spec.queue, spec.tags, keep=True)
    app.since, app.demands = job.submitted, demands(spec)
    together = spec.count if spec.gang else spec.bundles
    app.programs = program_digests(spec.name, spec.command, together)
    if job.queue:
        app.placed = True
        return app
    by = job.submitted_by or Requester(job.user, job.groups)
    app.requested = m.Requested(by, spec.priority, spec.time_limit, bool(spec.bundles))
    return app


def demands(spec: Spec) -> list[list[m.Demand]]:
    each = [
        m.Demand(group.resources, group.count if spec.gang else spec.bundles or 1, group.selector)
        for group in spec.groups or [spec]
    ]
    return [each] if spec.gang else [[demand] for demand in each]


def max_runtime(spec: Spec) -> float:
    """The longest that an attempt can hold its allocation."""
    return (spec.time_limit or math.inf) + spec.grace + START_ALLOWANCE


def outlasted(spec: Spec, drain_times: list[float], now: float) -> float:
    """The last of these times that an attempt which was granted now might run past, or zero."""
    count = bisect_right(drain_times, now + max_runtime(spec))
    return drain_times[count - 1] if count else 0.0


def asks(job: Job, tasks: list[Task], outlasts: float) -> list[m.Message]:
    """The asks or allocations that the core must hold for a lone task, or for a gang."""
    found, spec = members(job, tasks, outlasts), job.spec
    if (spec.gang or spec.bundles > 1) and tasks[0].stage is Stage.WAITING:
        label = spec.same or spec.prefer_same
        return [m.AskGang(found, label, same_required=bool(spec.same), prefers_even=spec.torch)]
    return [*found]


def members(job: Job, tasks: list[Task], outlasts: float) -> list[m.Ask]:
    live = (task for task in tasks if task.stage not in (*NOT_ASKING, Stage.ENDED))
    found = [ask for task in live for ask in _asks_of(job, task, outlasts)]
    if job.spec.gang or job.spec.bundles > 1:
        for ask in found:
            ask.gang_id = tasks[0].id
    return found


def _asks_of(job: Job, task: Task, outlasts: float) -> list[m.Ask]:
    spec, filter = job.spec, None
    group = spec.group(task.index)
    if (avoided := task.avoided or job.avoided) or spec.exclude or outlasts:
        filter = NodeFilter(excluded=frozenset(spec.exclude), avoided=avoided, outlasts=outlasts)
    found = [
        m.Ask(
            key=key,
            app=job.id,
            resources=group.resources,
            priority=spec.priority,
            since=task.since,
            selector=group.selector,
            stopping=task.stage is Stage.STOPPING,
            filter=filter,
            max_runtime=max_runtime(spec),
        )
        for key in job.keys(task)
    ]
    found[0].nominated_node = task.nominated_node
    for ask, bundle in zip(found, task.bundles, strict=False):
        ask.node, ask.devices = bundle.node, bundle.devices
    return found


def closed_slot(job: Job, name: str, tasks: list[Task], outlasts: float) -> list[m.Message]:
    """For a snapshot. The first member stands for the allocation, whichever one runs by now."""
    charged, *successors = found = [_asks_of(job, task, outlasts)[0] for task in tasks]
    charged.stopping &= not successors
    for ask in successors:
        ask.node, ask.devices, ask.stopping = "", (), False
    return [*found, m.ClosedSlot(name, [ask.key for ask in found])]


def own_group(job: Job, task: Task) -> CreatePlacementGroup:
    node, *more = task.nodes
    return CreatePlacementGroup(task.placement_group, node, job.resources(task), more_nodes=more)


def placeholder_size(job: Job, task: Task) -> Resources:
    """All but its GPUs. Ray refuses an empty group, so a member with nothing else gets a byte."""
    return pooled(job.resources(task)) or {MEMORY: 1}


def placeholders(job: Job, gang: list[Task]) -> m.PlaceGang:
    each = [m.Placeholder(t.key, t.placeholder, t.node, placeholder_size(job, t)) for t in gang]
    return m.PlaceGang(each, gang[0].since)


def start(job: Job, task: Task, traceparent: str) -> Start:
    """The command that starts the attempt's process, with the environment that it is given."""
    spec = job.spec
    group, is_first = spec.group(task.index), task.index == 0
    return Start(
        key=task.key,
        node=task.node,
        command=group.command,
        env=variables.of_task(job, task, traceparent),
        devices=task.torch.local_devices if task.torch else task.devices,
        cwd=spec.cwd,
        fallback_cwd=spec.submitted_from,
        grace=spec.grace,
        time_limit=spec.time_limit,
        memory_limit=group.resources[MEMORY] if group.limit_memory else None,
        working_dir=spec.working_dir,
        call=spec.call,
        confine_to=task.placement_group if spec.bundles else 0,
        slot=task.slot,
        environment=spec.environment,
        resources={name: n for name, n in group.resources.items() if name not in _STANDARD},
        pty=spec.pty if is_first else None,
        input=spec.input and is_first,
        ray_job=spec.ray_job,
        fence_after=task.fence_after,
        user=job.user,
        is_admins=job.is_admins,
    )


def ending(job: Job, task: Task, event: Exited) -> tuple[Outcome, str]:
    """What an exit means for the attempt, and the reason that users are given."""
    if event.timed_out and not task.cancel:
        ran, limit = event.at - (event.started or 0), show_duration(job.spec.time_limit or 0)
        if job.has_new_time_limit and ran + CLOCK_ERROR < (job.spec.time_limit or 0):
            return Outcome.INTERRUPTED, f"its node had not learnt of its new time limit of {limit}"
        return Outcome.FAILED, f"it reached its time limit of {limit}"
    if event.excess_memory and not task.cancel:
        amounts = (event.excess_memory, job.resources(task)[MEMORY])
        used, asked = (show_amount(MEMORY, amount) for amount in amounts)
        if amounts[0] <= amounts[1]:  # its cgroup never let it have more
            return Outcome.FAILED, f"it needed more memory than the {asked} that it had asked for"
        return Outcome.FAILED, f"it used {used} of memory, and had asked for {asked}"
    if event.error and not task.cancel:
        return Outcome.FAILED, event.error
    if event.stopped and task.outcome:
        return task.outcome, task.reason
    if event.stopped:
        return Outcome.INTERRUPTED, f"node {task.node} stopped it"
    if event.code == 0:
        return Outcome.SUCCEEDED, ""
    if event.signal:
        return Outcome.FAILED, f"killed by {_SIGNALS.get(event.signal, f'signal {event.signal}')}"
    return Outcome.FAILED, event.error or f"exit status {event.code}"
