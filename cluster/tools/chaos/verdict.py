"""Checks a chaos run against the log that its tasks wrote, and checks their traces."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, pairwise

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Counters
from raykorn.cluster.client.api import Json
from raykorn.cluster.statedir import StateDir
from raykorn.cluster.tools.chaos.workload import MAX_RUNNING, SHORT_TASKS, TIME_LIMIT, Submitted
from raykorn.protocol.jobs import job_id, task_id
from raykorn.tracing.spans import orphans
from raykorn.tracing.store import read_traces

# How long after a node's death its tasks, and the rest of their gangs, may still be ended for it.
LOSS_WINDOW = 30.0
TRACES_CHECKED = 150  # those of the latest jobs, which the local store is sure to have kept whole


@dataclass
class Run:
    """What one attempt logged."""

    job: str
    task: str  # JOB.INDEX
    attempt: int
    starts: int = 0  # how often it began; more than once is a fault
    start: float = 0.0  # when it last began
    end: float | None = None  # when it finished its work
    term: float | None = None  # when it got SIGTERM


def read_task_log(text: str) -> list[Run]:
    """Every attempt that began, in the order in which they did."""
    runs: dict[tuple[str, ...], Run] = {}
    for line in text.splitlines():
        words = line.split()
        if len(words) != 5:  # the time is missing if the task's `date` was killed
            continue
        event, job, index, attempt, at = words
        run = runs.setdefault((job, index, attempt), Run(job, f"{job}.{index}", int(attempt)))
        if event == "start":
            run.starts += 1
            run.start = float(at)
        elif event == "end":
            run.end = float(at)
        elif event == "term":
            run.term = float(at)
    return [run for run in runs.values() if run.starts]


def faults(
    submitted: list[Submitted], jobs: Mapping[str, Json], runs: list[Run], losses: list[float]
) -> list[str]:
    """`jobs` is what the API reports, by id. `losses` has the time of each kill that lost tasks."""
    kinds = {job.id: job.kind for job in submitted}
    by_task = defaultdict(list)
    for run in runs:
        by_task[run.task].append(run)
    return [
        *(
            f"{id} exists, but its submission was answered with another id"
            for id in jobs
            if id not in kinds
        ),
        *(f"{r.task}: attempt {r.attempt} started {r.starts} times" for r in runs if r.starts > 1),
        *(fault for job in submitted for fault in _check_result(job, jobs.get(job.id), by_task)),
        *(fault for own in by_task.values() for fault in _check_retries(own, losses)),
        *_check_quotas(runs, kinds),
        *_check_order([run for run in runs if kinds.get(run.job) == "serial"], losses),
    ]


def broken_traces(state: StateDir, submitted: list[Submitted]) -> Iterator[str]:
    """Once the jobs have ended, every span must have its parent."""
    with closing(Journal.open(state.journal, writable=False)) as journal:
        cluster = journal.cluster()
        counters = journal.value("counters", Counters) or Counters()
    sizes = {job.id: job.tasks for job in submitted}
    # A number that no job has was that of a submission which a kill left unanswered.
    for id in map(job_id, range(max(counters.job - TRACES_CHECKED, 0) + 1, counters.job + 1)):
        subjects = [id, *(task_id(id, index) for index in range(sizes.get(id, SHORT_TASKS)))]
        traces = read_traces(state.spans, cluster, subjects)
        for subject, trace in zip(subjects, traces, strict=True):
            yield from (f"{subject}: the span {span.name} has no parent" for span in orphans(trace))


def _check_result(
    job: Submitted, reported: Json | None, by_task: Mapping[str, list[Run]]
) -> Iterator[str]:
    if reported is None:
        yield f"{job.id} was acknowledged, and is lost"
    elif job.kind == "deadline":
        state, reason = reported["state"], reported["reason"]
        if state != "failed" or "time limit" not in reason:
            yield f"{job.id} was to end at its time limit, but is {state}: {reason}"
        for run in by_task.get(f"{job.id}.0", [])[-1:]:
            if run.term and run.term - run.start < TIME_LIMIT / 2:
                yield f"{job.id} was stopped long before its time limit"
    elif reported["state"] != "succeeded":
        yield f"{job.id} is {reported['state']}: {reported['reason']}"
    else:
        last_runs = [by_task.get(f"{job.id}.{index}", [None])[-1] for index in range(job.tasks)]
        if not all(run and run.end for run in last_runs):
            yield f"{job.id} is said to have succeeded, but a task of it did not run to its end"
        elif job.kind == "gangs" and len({run.attempt for run in last_runs if run}) > 1:
            yield f"the gang {job.id} was restarted only in part"


def _check_retries(runs: list[Run], losses: list[float]) -> Iterator[str]:
    """A task runs again only after a loss, and only once its earlier attempt is over."""
    for run, later in pairwise(runs):
        if not any(run.start - LOSS_WINDOW <= loss <= later.start for loss in losses):
            yield f"{run.task}: attempt {run.attempt} was disturbed, though no node was lost"
        if (run.end or run.term or 0) > later.start:
            yield f"{run.task}: attempts {run.attempt} and {later.attempt} overlapped"


def _check_quotas(runs: list[Run], kinds: Mapping[str, str]) -> Iterator[str]:
    for queue, limit in MAX_RUNNING.items():
        own = [run for run in runs if kinds.get(run.job) == queue and run.end]
        steps = sorted(step for run in own for step in ((run.start, 1), (run.end or 0, -1)))
        if (most := max(accumulate(change for _, change in steps), default=0)) > limit:
            yield f"queue {queue} ran {most} tasks at once, and its maximum is {limit}"


def _check_order(runs: list[Run], losses: list[float]) -> Iterator[str]:
    for first, second in pairwise(runs):
        overtook = int(first.job.partition("-")[2]) > int(second.job.partition("-")[2])
        # A job that is backing off after the loss of its node may be overtaken.
        if overtook and not (losses and second.attempt > 1):
            yield f"{first.job} ran before {second.job}, which is older"
