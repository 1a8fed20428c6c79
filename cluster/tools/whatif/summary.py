"""A run in figures."""

from statistics import fmean

from msgspec import Struct
from msgspec.structs import asdict

from raykorn.cluster.tools.whatif.run import Outcome, Result
from raykorn.protocol.resources import CPU, GPU, Resources
from raykorn.protocol.units import show_duration

SHORTEST_RUN = 10.0  # so that very short jobs do not swamp the slowdown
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


class Figures(Struct):
    jobs: int
    mean_wait: float
    p95_wait: float
    max_wait: float
    mean_bounded_slowdown: float
    utilization: float  # of the CPUs, from the first submission to the last end
    gpu_utilization: float | None
    preemptions: int

    def cells(self) -> list[str]:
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


class Summary(Figures):
    name: str
    queues: dict[str, Figures]
    skipped: dict[str, int]


def period(outcomes: list[Outcome]) -> tuple[float, float]:
    return min(o.job.submitted for o in outcomes), max(s.end for o in outcomes for s in o.spans)


def summarize(name: str, result: Result, capacity: Resources) -> Summary:
    first, last = period(result.finished)
    offered = {resource: amount * (last - first) for resource, amount in capacity.items()}
    by_queue: dict[str, list[Outcome]] = {}
    for outcome in result.finished:
        by_queue.setdefault(outcome.queue, []).append(outcome)
    queues = {queue: _figures(by_queue[queue], offered) for queue in sorted(by_queue)}
    whole = asdict(_figures(result.finished, offered))
    return Summary(**whole, name=name, queues=queues, skipped=dict(result.skipped))


def rows(summaries: list[Summary]) -> list[list[str]]:
    """Configuration, queue and `COLUMNS`: the whole, and then each queue side by side."""
    found = [
        [one.name, "all", *one.cells(), f"{sum(one.skipped.values()) or ''}"] for one in summaries
    ]
    if len(queues := sorted({queue for one in summaries for queue in one.queues})) > 1:
        found += [
            [s.name, q, *s.queues[q].cells(), ""]
            for q in queues
            for s in summaries
            if q in s.queues
        ]
    return found


def _figures(outcomes: list[Outcome], offered: dict[str, float]) -> Figures:
    def use(name: str) -> float | None:
        held = sum((s.end - s.start) * s.resources.get(name, 0) for o in outcomes for s in o.spans)
        return held / offered[name] if offered.get(name) else None

    waits = sorted(max(outcome.wait, 0) for outcome in outcomes)
    return Figures(
        jobs=len(outcomes),
        mean_wait=fmean(waits),
        p95_wait=waits[len(waits) * 95 // 100],
        max_wait=waits[-1],
        mean_bounded_slowdown=fmean(
            max(1, (o.wait + o.run) / max(o.run, SHORTEST_RUN)) for o in outcomes
        ),
        utilization=use(CPU) or 0.0,
        gpu_utilization=use(GPU),
        preemptions=sum(outcome.preemptions for outcome in outcomes),
    )
