"""The API's replies as text for a terminal."""

import shlex
import time

from raykorn.cluster.cli.output import amounts, plain, shorten, show_hours, table
from raykorn.protocol.jobs import FAILED, PENDING, RUNNING
from raykorn.protocol.resources import CPU, GPU, MEMORY, from_units, show_amount, show_name
from raykorn.protocol.units import show_duration
from raykorn.protocol.views import (
    BudgetView,
    Estimate,
    HistoryEntry,
    IdleGpus,
    JobView,
    NodeView,
    Obstacle,
    QueueView,
    StatusView,
    TaskView,
    WhyView,
)

HOLDERS_SHOWN = 5
HISTORY_SHOWN = 30  # the latest entries

# What an obstacle's holders do with their resources, by its kind. The default is "holds".
_HOLDER_VERBS = {
    "ahead": "wants",
    "rivals": "wants",
    "reserved": "wants",
    "booked": "wants",
    "preemption": "would give up",
    "victims": "is giving up",
}
# The text of these kinds of obstacle already names the node.
_KINDS_NAMING_THEIR_NODE = ("starting", "victims")


def actors(status: StatusView) -> str:
    header = ("ACTOR", "STATE", "PID", "EPOCH", "STEP", "RESTARTS", "LAST FAILURE")
    rows = [
        (a.name, a.state, a.pid, a.epoch, a.step, a.restarts or "", a.last_error)
        for a in status.actors
    ]
    return table(header, rows)


def jobs(listed: list[JobView]) -> str:
    show_users = len({job.user for job in listed}) > 1

    def row(job: JobView) -> tuple[object, ...]:
        done = job.count - job.counts[PENDING] - job.counts[RUNNING]
        return (
            job.id,
            shorten(job.name or shlex.join(job.command), 28),
            job.user if show_users else "",
            job.queue,
            job.state,
            job.counts[RUNNING],
            f"{done}/{job.count}",
            job.counts[FAILED] or "",
            _elapsed(job.submitted, None),
            job.reason,
        )

    header = ("JOB", "NAME", "USER", "QUEUE", "STATE", "RUNNING", "DONE", "FAILED", "AGE", "REASON")
    return table(header, map(row, listed))


def job(job: JobView) -> str:
    facts = {
        "Job": f"{job.id} ({job.name})" if job.name else job.id,
        "State": f"{job.state}: {job.reason}" if job.reason else job.state,
        "Queue": f"{job.queue}, priority {job.priority}, user {job.user}",
        **_commands_and_needs(job),
        "Limits": _limits(job),
        "Tasks": ", ".join(
            f"{n:,} {state}" for state, n in job.counts.items() if n and job.count > 1
        ),
        "Submitted": local_time(job.submitted),
    }
    lines = [f"{name:10} {plain(text)}" for name, text in facts.items() if text]
    lines += [f"{'Warning':10} {plain(text)}" for text in job.warnings]
    header = ["TASK", "POD", "GROUP", "STATE", "ATTEMPT", "NODE", "GPUS", "TIME"]
    header += ["CPU USED", "PEAK MEMORY", "GPU USED", "EXIT", "REASON"]
    lines += ["", table(header, (_task_row(job, task) for task in job.tasks))]
    return "\n".join([*lines, "", _history(job.history)] if job.history else lines)


def _limits(job: JobView) -> str:
    limits = [
        job.time_limit and f"{show_duration(job.time_limit)} for each attempt",
        job.max_running and f"{job.max_running:,} running at once",
        job.exclude and f"not on {shorten(', '.join(job.exclude), 60)}",
    ]
    return "; ".join(str(limit) for limit in limits if limit)


def _history(entries: list[HistoryEntry]) -> str:
    """In a long one, the plain starts and successes make room for the rest."""
    shown = entries
    if len(entries) > HISTORY_SHOWN:
        shown = [one for one in entries if not (one.task and one.event in ("started", "succeeded"))]
    rows = [
        (
            local_time(one.at),
            one.event,
            one.task,
            one.attempt,
            "" if one.text == one.event else one.text,
        )
        for one in shown[-HISTORY_SHOWN:]
    ]
    text = table(("TIME", "EVENT", "TASK", "ATTEMPT", "DETAILS"), rows)
    left_out = len(entries) - len(rows)
    return f"{text}\nand {left_out:,} more entries; --json lists them" if left_out else text


def _commands_and_needs(job: JobView) -> dict[str, str]:
    if job.groups:
        return {
            f"[{g.name}]": f"{g.count} x {amounts(g.resources)}: {shlex.join(g.command)}"
            for g in job.groups
        }
    needs = f"{job.count * (job.bundles or 1)} x {amounts(job.resources)}"
    if job.gang:
        needs = f"{'torch ' if job.torch else ''}gang of {needs}"
    elif job.bundles:
        needs = f"Ray program with {needs}"
    return {"Command": shlex.join(job.command), "Needs": needs}


def _task_row(job: JobView, task: TaskView) -> tuple[object, ...]:
    return (
        task.id,
        task.pod,
        task.group,
        task.state,
        task.attempt,
        ",".join(dict.fromkeys(task.bundles)) or task.node,
        ",".join(map(str, task.gpus)),
        _elapsed(task.started, task.finished),
        *_used_beside_granted(job, task),
        task.exit_code,
        task.reason,
    )


def _used_beside_granted(job: JobView, task: TaskView) -> tuple[str, str, str]:
    """Its average CPUs, its peak memory and its GPUs' utilisation. What is not known is empty."""
    group = next((group for group in job.groups if group.name == task.group), job)
    granted, used = from_units(group.resources), task.used
    cpu = memory = gpu = ""
    seconds = (task.used_at or 0) - (task.started or 0)
    if used.cpu_seconds is not None and seconds > 0:
        cpu = f"{used.cpu_seconds / seconds:.2f} of {show_amount(CPU, granted.get(CPU, 0))}"
    if used.peak_memory is not None:
        peak = show_amount(MEMORY, -(-used.peak_memory // 2**20) * 2**20)
        memory = f"{peak} of {show_amount(MEMORY, granted.get(MEMORY, 0))}"
    if used.gpu_utilization is not None:
        gpu = f"{used.gpu_utilization:.0f}% of {show_amount(GPU, granted.get(GPU, 0))}"
    return cpu, memory, gpu


def why(answer: WhyView) -> str:
    changes = (plain(f"Changed at {local_time(one.at)}: {one.text}") for one in answer.changes)
    return "\n".join([_obstacles(answer), *changes])


def _obstacles(answer: WhyView) -> str:
    heading = f"{answer.id} is {answer.state}"
    is_running = answer.state == RUNNING
    if not answer.obstacles:
        if answer.summary:
            return plain(f"{heading}: {answer.summary}")
        return plain(f"{heading}, and none of its tasks wait" if is_running else heading)
    lines = [f"{heading}, and more of its tasks wait:" if is_running else f"{heading}:"]
    for obstacle in answer.obstacles:
        lines += map(plain, _obstacle_lines(obstacle))
    if answer.estimate:
        lines.append(estimate(answer.estimate))
    return "\n".join(lines)


def _obstacle_lines(obstacle: Obstacle) -> list[str]:
    lines = [f"  * {obstacle.text}"]
    nodes = shorten(", ".join(obstacle.nodes), 40)
    if nodes and obstacle.kind not in _KINDS_NAMING_THEIR_NODE:
        lines[0] += f" ({nodes})"
    if obstacle.kind == "dependency" or not obstacle.holders:  # a dependency's text names its jobs
        return lines
    verb = _HOLDER_VERBS.get(obstacle.kind, "holds")
    shown = obstacle.holders[:HOLDERS_SHOWN]
    for holder in shown:
        held = amounts(holder.resources) or "a place"
        lines.append(f"      {holder.job or 'foreign work'} {verb} {held}")
    if not_shown := len(obstacle.holders) - len(shown) + obstacle.more_holders:
        lines.append(f"      and {not_shown:,} more")
    return lines


def estimate(estimate: Estimate) -> str:
    if estimate.start is None:
        return plain(f"Its start cannot be estimated: {estimate.note}.")
    seconds_left = max(estimate.start - time.time(), 0)
    if seconds_left < 1 and not estimate.guess:
        return "Estimated start: now."
    time_format = "%H:%M:%S" if seconds_left < 12 * 3600 else "%Y-%m-%d %H:%M"
    start = time.strftime(time_format, time.localtime(estimate.start))
    when = f"{start}, in {show_duration(round(seconds_left))}"
    if estimate.guess:
        return f"Estimated start: about {when}; this is a guess from the run times of earlier jobs."
    condition = "capacity is reserved for it" if estimate.booked else "if no later job goes ahead"
    return f"Estimated start: by {when}; {condition}."


def queues(listed: list[QueueView]) -> str:
    def row(queue: QueueView) -> tuple[object, ...]:
        return (
            queue.name,
            "draining" if queue.draining else "",
            amounts(queue.used),
            amounts(queue.guaranteed),
            amounts(queue.max),
            amounts(queue.pending),
            f"{queue.running_jobs}/{queue.max_jobs}" if queue.max_jobs else queue.running_jobs,
            queue.waiting_jobs,
            "; ".join(map(_budget, queue.budgets)),
        )

    header = ("QUEUE", "STATE", "USED", "GUARANTEED", "MAX", "PENDING", "RUNNING", "WAITING")
    return table((*header, "BUDGET LEFT"), map(row, listed))


def _budget(budget: BudgetView) -> str:
    left, whole = show_hours(budget.left), show_hours(budget.hours)
    text = f"{left} of {whole} {show_name(budget.resource)}-hours"
    if not budget.left and budget.renews:
        return f"{text}, until {local_time(budget.renews)}"
    return f"{text} this month" if budget.period == "month" else f"{text} per {budget.period}"


def nodes(listed: list[NodeView]) -> str:
    resources = list(dict.fromkeys(name for node in listed for name in node.capacity))

    def row(node: NodeView) -> tuple[object, ...]:
        used, capacity = from_units(node.used), from_units(node.capacity)
        usage = {
            name: f"{show_amount(name, used.get(name, 0))}/{show_amount(name, amount)}"
            for name, amount in capacity.items()
        }
        return (
            node.name,
            "drained" if node.drained else "ready",
            node.tasks,
            *(usage.get(name, "") for name in resources),
            amounts(node.foreign),
            node.reserved_for,
            ",".join(f"{name}={value}" for name, value in node.labels.items()),
            _drain(node),
        )

    titles = [show_name(name).upper() for name in resources]
    header = ("NODE", "STATE", "TASKS", *titles, "FOREIGN", "RESERVED FOR", "LABELS", "DRAIN")
    return table(header, map(row, listed))


def _drain(node: NodeView) -> str:
    if node.drain_at is None:
        return ""
    when = f"{'since' if node.drained else 'from'} {local_time(node.drain_at)}"
    return f"{when}, by {node.drained_by or 'raykorn'}: {node.drain_reason}".removesuffix(": ")


def idle_gpus(listed: list[IdleGpus]) -> str:
    def row(one: IdleGpus) -> tuple[object, ...]:
        devices, idle = ",".join(map(str, one.gpus)), _elapsed(one.idle_since, None)
        return (one.task, one.user, one.queue, one.node, devices, f"{one.granted:g}", idle)

    return table(("TASK", "USER", "QUEUE", "NODE", "GPUS", "HOLDS", "IDLE"), map(row, listed))


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _elapsed(start: float | None, end: float | None) -> str:
    if start is None:
        return ""
    return show_duration(max(round((end or time.time()) - start, 2), 0))
