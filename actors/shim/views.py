"""Turns the journal's jobs and tasks into the views that the API returns."""

import time
from collections.abc import Sequence

from raykorn.actors.store.records import Job, Stage, Task
from raykorn.protocol.jobs import CANCELLED, FAILED, FINAL, PENDING, RUNNING, Used, task_id
from raykorn.protocol.resources import in_units
from raykorn.protocol.units import show_duration
from raykorn.protocol.views import NEVER, GroupView, Holder, JobView, Obstacle, TaskView
from raykorn.tracing.spans import trace_id


def job_view(job: Job, first_pending: Task | None, obstacle: str) -> JobView:
    """`obstacle` is what the core says that the job's asks wait for."""
    state, reason = job.shown_state, job.reason
    if state not in FINAL:
        waiting = _waiting_reason(job, first_pending, obstacle)
        if state == RUNNING:
            waiting = f"more tasks wait: {waiting}" if first_pending and waiting else ""
        reason = f"stopping: {job.reason}" if job.cancel else _with_failures(job, waiting)
        if job.app and sum(job.results.values()) == job.spec.count:
            reason = "its pods have ended; it completes unless another comes within 30s"
    counts = {PENDING: 0, RUNNING: job.running} | dict.fromkeys(FINAL, 0) | job.results
    counts[PENDING] = job.spec.count - sum(counts.values())
    return JobView(
        id=job.id,
        name=job.spec.name,
        state=state,
        reason=reason,
        queue=job.queue,
        user=job.user,
        command=job.spec.command,
        resources=in_units(job.spec.resources),
        count=job.spec.count,
        gang=job.spec.gang,
        priority=job.spec.priority,
        submitted=job.submitted,
        started=job.started,
        finished=job.finished,
        counts=counts,
        groups=[
            GroupView(g.name, g.command, in_units(g.resources), g.count, g.leader, g.selector)
            for g in job.spec.groups
        ],
        bundles=job.spec.bundles,
        time_limit=job.spec.time_limit,
        selector=job.spec.selector,
        user_groups=job.groups,
        same=job.spec.same,
        prefer_same=job.spec.prefer_same,
        torch=job.spec.torch,
        export=bool(job.spec.environment),
        pty=bool(job.spec.pty),
        submission_id=job.spec.ray_job.submission_id if job.spec.ray_job else "",
        warnings=job.warnings,
        held_by=job.held_by,
        max_running=job.spec.max_running,
        exclude=job.spec.exclude,
        after=job.spec.after,
        after_any=job.spec.after_any,
        after_failure=job.spec.after_failure,
        rerun_of=job.spec.rerun_of,
    )


def task_view(cluster: str, job: Job, index: int, task: Task | None, obstacle: str) -> TaskView:
    """`task` is None if the task has not been created yet."""
    id = task_id(job.id, index)
    trace = trace_id(cluster, id)
    group = job.spec.group(index).name if job.spec.groups else ""
    if task is None:
        state, reason = PENDING, _waiting_reason(job, None, obstacle)
        if job.cancel or index in job.skipped:
            state, reason = CANCELLED, job.reason or "cancelled"
        return TaskView(id, state, reason, 1, None, None, trace, group=group)
    if task.stage is Stage.DONE:
        state, reason = str(task.outcome), task.reason
    elif task.stage is Stage.ENDED:
        state, reason = RUNNING, "it has ended, and waits for the rest of its gang"
    elif task.started is not None:
        state, reason = RUNNING, task.reason and f"stopping: {task.reason}"
    else:
        state, reason = PENDING, _waiting_reason(job, task, obstacle)
    return TaskView(
        id=id,
        state=state,
        reason=reason,
        attempt=task.attempt,
        node=task.node or None,
        exit_code=task.exit_code,
        trace_id=trace,
        signal=task.signal,
        gpus=task.devices,
        started=task.started,
        finished=task.finished,
        runs=task.runs,
        group=group,
        pod=task.pod,
        bundles=[bundle.node for bundle in task.bundles if job.spec.bundles],
        used=task.used or Used(),
        used_at=task.used_at,
    )


def own_obstacle(job: Job, task: Task | None) -> Obstacle | None:
    """Why a task waits, if the reason is the shim's own and so is unknown to the core."""
    if job.held_by and not (task and task.node):
        who = "" if job.held_by == job.user else " by an admin"
        return Obstacle("held", f"held by {job.held_by}, until `raykorn release {job.id}`{who}")
    if job.waiting_for:
        return _dependencies(job)
    if job.spec.max_running and task and task.stage is Stage.HELD:
        return Obstacle(
            "max-running", f"at most {job.spec.max_running} of its tasks may run at once"
        )
    if task and task.node and task.started is None:
        is_delayed = task.reason and (task.pod or task.stage is Stage.RESERVING)
        delay = f": {task.reason}" if is_delayed else ""
        return Obstacle("starting", f"starting on node {task.node}{delay}", nodes=[task.node])
    if task and task.stage is Stage.DELAYED and task.pod:
        return Obstacle("held", f"pod {task.pod}: {task.reason}")
    if task and task.stage is Stage.DELAYED and task.unfenced:
        return _fencing(task)
    if task and task.stage is Stage.DELAYED:
        pause = show_duration(max(round(task.since - time.time()), 1))
        return Obstacle("back-off", f"backing off for {pause} more; {task.reason}")
    return None


def own_obstacles(job: Job, tasks: Sequence[Task | None]) -> list[Obstacle]:
    """The shim's obstacles for several tasks, without repeats."""
    found = {}
    for task in tasks or [None]:
        if own := own_obstacle(job, task):
            if task and own.kind == "back-off" and job.spec.count > 1 and not job.spec.gang:
                own.text = f"{task.id} is {own.text}"
            found[own.text] = own
    if job.held_by and job.waiting_for:
        return [*found.values(), _dependencies(job)]
    return list(found.values())


def _fencing(task: Task) -> Obstacle:
    nodes = list(dict.fromkeys(lost.node for lost in task.unfenced))
    longest = max(lost.fence_after for lost in task.unfenced)
    wait = f"; such a node kills its tasks after {show_duration(longest)}" if longest else ""
    text = f"its last attempt may still run on node {nodes[0]}, if that is cut off{wait}"
    return Obstacle("fencing", text, nodes=nodes)


def _dependencies(job: Job) -> Obstacle:
    awaited = (f"{ids} to {verb}" for verb, ids in job.spec.awaited(job.waiting_for).items())
    holders = [Holder(id, {}) for id in job.waiting_for]
    return Obstacle("dependency", f"waiting for {' and '.join(awaited)}", holders)


def _with_failures(job: Job, waiting: str) -> str:
    """The reason of an unfinished job. `job.reason` is then that of its first task to fail."""
    if job.app or not (count := job.results.get(FAILED)):
        return waiting
    failed = "1 task has failed" if count == 1 else f"{count:,} tasks have failed"
    parts = [f"{failed} ({job.reason})", waiting]
    return "; ".join(filter(None, parts[::-1] if NEVER in waiting else parts))


def _waiting_reason(job: Job, task: Task | None, obstacle: str) -> str:
    if own := own_obstacle(job, task):
        return f"{obstacle}; {own.text}" if obstacle.startswith(NEVER) else own.text
    return "; ".join(filter(None, [obstacle, task.reason if task and not task.node else ""]))
