"""Judges a run by what the tasks wrote down."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

from raykorn.cluster.client.api import Json
from raykorn.cluster.tools.chaos.workload import AT_ONCE, TIME_LIMIT, Submitted

# How long after a node's death its tasks, and the rest of their gangs, may still be ended for it.
AFTERMATH = 30.0


@dataclass
class Run:
    job: str
    task: str
    attempt: int
    starts: int = 0
    start: float = 0.0
    end: float | None = None
    term: float | None = None


def read_diary(text: str) -> list[Run]:
    """Every attempt that began, in the order in which they did."""
    runs: dict[tuple[str, ...], Run] = {}
    for line in text.splitlines():
        if len(words := line.split()) == 5:  # its `date` may have been killed
            entry, job, index, attempt, at = words
            run = runs.setdefault((job, index, attempt), Run(job, f"{job}.{index}", int(attempt)))
            run.starts += entry == "start"
            setattr(run, entry, float(at))
    return [run for run in runs.values() if run.starts]


def faults(
    submitted: list[Submitted], jobs: Mapping[str, Json], runs: list[Run], losses: list[float]
) -> list[str]:
    """`losses` are the times of the kills that take tasks with them."""
    kinds = {job.id: job.kind for job in submitted}
    by_task = defaultdict(list)
    for run in runs:
        by_task[run.task].append(run)
    return [
        *(
            f"{id} exists, but its submission was answered with another"
            for id in jobs
            if id not in kinds
        ),
        *(f"{r.task}: attempt {r.attempt} started {r.starts} times" for r in runs if r.starts > 1),
        *(fault for job in submitted for fault in _result(job, jobs.get(job.id), by_task)),
        *(fault for own in by_task.values() for fault in _disturbances(own, losses)),
        *_quotas(runs, kinds),
        *_order([run for run in runs if kinds.get(run.job) == "serial"], losses),
    ]


def _result(job: Submitted, seen: Json | None, by_task: Mapping[str, list[Run]]) -> Iterator[str]:
    if seen is None:
        yield f"{job.id} was acknowledged, and is lost"
    elif job.kind == "deadline":
        if seen["state"] != "failed" or "time limit" not in seen["reason"]:
            yield f"{job.id} was to end at its time limit, but is {seen['state']}: {seen['reason']}"
        for run in by_task.get(f"{job.id}.0", [])[-1:]:
            if run.term and run.term - run.start < TIME_LIMIT / 2:
                yield f"{job.id} was stopped long before its time limit"
    elif seen["state"] != "succeeded":
        yield f"{job.id} is {seen['state']}: {seen['reason']}"
    else:
        lasts = [by_task.get(f"{job.id}.{index}", [None])[-1] for index in range(job.tasks)]
        if not all(run and run.end for run in lasts):
            yield f"{job.id} is said to have succeeded, but a task of it did not run to its end"
        elif job.kind == "gangs" and len({run.attempt for run in lasts if run}) > 1:
            yield f"the gang {job.id} did not start again whole"


def _disturbances(runs: list[Run], losses: list[float]) -> Iterator[str]:
    for run, later in pairwise(runs):
        if not any(run.start - AFTERMATH <= loss <= later.start for loss in losses):
            yield f"{run.task}: attempt {run.attempt} was disturbed, though no node was lost"
        if (run.end or run.term or 0) > later.start:
            yield f"{run.task}: attempts {run.attempt} and {later.attempt} overlapped"


def _quotas(runs: list[Run], kinds: Mapping[str, str]) -> Iterator[str]:
    for queue, limit in AT_ONCE.items():
        own = [run for run in runs if kinds.get(run.job) == queue and run.end]
        steps = sorted(step for run in own for step in ((run.start, 1), (run.end or 0, -1)))
        if (most := max(accumulate(change for _, change in steps), default=0)) > limit:
            yield f"queue {queue} ran {most} tasks at once, and its maximum is {limit}"


def _order(runs: list[Run], losses: list[float]) -> Iterator[str]:
    for first, second in pairwise(runs):
        overtook = int(first.job.partition("-")[2]) > int(second.job.partition("-")[2])
        # One that backs off after its node was lost is rightly passed meanwhile.
        if overtook and not (losses and second.attempt > 1):
            yield f"{first.job} ran before {second.job}, which is older"
