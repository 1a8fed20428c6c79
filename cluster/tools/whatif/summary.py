"""The statistics of a simulation: waits, slowdown and utilization."""

from statistics import fmean

from msgspec import Struct
from msgspec.structs import asdict

from raykorn.cluster.tools.whatif.run import Outcome, Result
from raykorn.protocol.resources import CPU, GPU, Resources
from raykorn.protocol.units import show_duration

MIN_RUNTIME = 10.0  # the bound of bounded slowdown, so that very short jobs do not dominate it
COLUMNS = (
    "JOBS",
    "MEAN WAIT",
    "95% WAIT",
    "MAX WAIT",
    "SLOWDOWN",
    "CPU USE",
    "GPU USE",
    "PREEMPTED",
    "SKIPPED",
)


class Statistics(Struct):
    """Of a set of finished jobs. Times are in seconds."""

    jobs: int
    mean_wait: float
    p95_wait: float
    max_wait: float
    mean_bounded_slowdown: float
    utilization: float  # of the CPUs, from the first submission to the last end
    gpu_utilization: float | None
    preemptions: int

    def cells(self) -> list[str]:
        """As text, for each of `COLUMNS` but the last."""
        waits = (
            show_duration(wait) if wait else "0s"
            for wait in (self.mean_wait, self.p95_wait, self.max_wait)
        )
        uses = (
            "" if use is None else f"{use:.1%}" for use in (self.utilization, self.gpu_utilization)
        )
        return [
            f"{self.jobs:,}",
            *waits,
            f"{self.mean_bounded_slowdown:,.1f}",
            *uses,
            f"{self.preemptions or ''}",
        ]


class Summary(Statistics):
    """The statistics of all jobs under one configuration. `--json` prints this."""

    name: str  # of the configuration
    queues: dict[str, Statistics]  # by leaf queue
    skipped: dict[str, int]  # how many jobs could not run, by cause


def period(outcomes: list[Outcome]) -> tuple[float, float]:
    """From the first submission to the last end."""
    first = min(outcome.job.submitted for outcome in outcomes)
    last = max(allocation.end for outcome in outcomes for allocation in outcome.allocations)
    return first, last


def summarize(name: str, result: Result, capacity: Resources) -> Summary:
    first, last = period(result.finished)
    available = {resource: amount * (last - first) for resource, amount in capacity.items()}
    by_queue: dict[str, list[Outcome]] = {}
    for outcome in result.finished:
        by_queue.setdefault(outcome.queue, []).append(outcome)
    queues = {queue: _statistics(by_queue[queue], available) for queue in sorted(by_queue)}
    overall = asdict(_statistics(result.finished, available))
    return Summary(**overall, name=name, queues=queues, skipped=dict(result.skipped))


def rows(summaries: list[Summary]) -> list[list[str]]:
    """Each row is a configuration, a queue and `COLUMNS`. The totals come before the queues."""
    table = [
        [summary.name, "all", *summary.cells(), f"{sum(summary.skipped.values()) or ''}"]
        for summary in summaries
    ]
    queues = sorted({queue for summary in summaries for queue in summary.queues})
    if len(queues) > 1:
        for queue in queues:
            for summary in summaries:
                if queue in summary.queues:
                    table.append([summary.name, queue, *summary.queues[queue].cells(), ""])
    return table


def _bounded_slowdown(outcome: Outcome) -> float:
    return max(1, (outcome.wait + outcome.runtime) / max(outcome.runtime, MIN_RUNTIME))


def _statistics(outcomes: list[Outcome], available: dict[str, float]) -> Statistics:
    """`available` is the cluster's capacity of each resource, times the simulated period."""
    allocations = [allocation for outcome in outcomes for allocation in outcome.allocations]

    def utilization(name: str) -> float | None:
        held = sum((a.end - a.start) * a.resources.get(name, 0) for a in allocations)
        return held / available[name] if available.get(name) else None

    waits = sorted(max(outcome.wait, 0) for outcome in outcomes)
    return Statistics(
        jobs=len(outcomes),
        mean_wait=fmean(waits),
        p95_wait=waits[len(waits) * 95 // 100],
        max_wait=waits[-1],
        mean_bounded_slowdown=fmean(map(_bounded_slowdown, outcomes)),
        utilization=utilization(CPU) or 0.0,
        gpu_utilization=utilization(GPU),
        preemptions=sum(outcome.preemptions for outcome in outcomes),
    )
