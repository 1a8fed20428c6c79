"""Stands in for the shim and the nodes: jobs arrive, run for their recorded time, and end."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from math import inf
from typing import NamedTuple

from raykorn.actors.core.partition import Partition
from raykorn.actors.core.queries.why import Explainer
from raykorn.cluster.tools.whatif.workload import Job, Workload
from raykorn.protocol import messages as m
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.resources import Resources


class Allocation(NamedTuple):
    """One attempt's time on a node."""

    start: float
    end: float
    resources: Resources


@dataclass(eq=False)
class Outcome:
    """What happened to one job."""

    job: Job
    queue: str = ""  # the queue that the core placed it in
    # By task index: the start of the attempt that ran to its end.
    starts: dict[int, float] = field(default_factory=dict)
    allocations: list[Allocation] = field(default_factory=list)  # evicted attempts' too
    preemptions: int = 0  # a gang's eviction counts once

    @property
    def wait(self) -> float:
        """The mean wait of its tasks. An attempt that was evicted counts as waiting."""
        return sum(self.starts.values()) / len(self.starts) - self.job.submitted

    @property
    def runtime(self) -> float:
        """The mean run time of its tasks."""
        return sum(task.runtime for task in self.job.tasks) / len(self.job.tasks)


class Result(NamedTuple):
    finished: list[Outcome]
    skipped: Counter[str]  # how many jobs could not run, by cause


class Attempt(NamedTuple):
    outcome: Outcome  # of its job
    task: int  # its task's index
    started: float = inf  # infinite while it waits


class Simulation:
    """One workload under one configuration. The clock jumps from each event to the next."""

    def __init__(self, workload: Workload, config: PartitionConfig) -> None:
        self._core = Partition(config, explains=False)
        # Jobs that are yet to be submitted, with the next one last.
        self._arrivals = sorted(workload.jobs, key=lambda job: job.submitted)[::-1]
        self._now = self._arrivals[-1].submitted
        self._live: dict[str, Outcome] = {}  # submitted and unfinished jobs, by id
        self._attempts: dict[str, Attempt] = {}  # those that wait or run, by key
        self._ends: list[tuple[float, str]] = []  # a heap of started attempts' end times and keys
        self._keys = count()
        self._result = Result([], Counter())
        self._send(*workload.nodes, m.SnapshotEnd())

    def run(self, progress: Callable[[int], None]) -> Result:
        """`progress` is called from time to time with the number of jobs submitted so far."""
        arrivals, ends, job_count = self._arrivals, self._ends, len(self._arrivals)
        while (now := self._next_event_time()) < inf:
            self._now = now
            while ends and ends[0][0] <= now:
                _, key = heappop(ends)
                if key in self._attempts:  # otherwise it was evicted before its end
                    self._finish(key)
            while arrivals and arrivals[-1].submitted <= now:
                self._submit(arrivals.pop())
                if len(arrivals) % 200 == 0:
                    progress(job_count - len(arrivals))
            self._receive(self._core.schedule(now))
        # Nothing more will happen, so the jobs that are left can never start.
        explainer, backlog, state = Explainer(self._core), self._core.backlog, self._core.state
        for id in self._live:
            reason = next(
                (explainer.summary(group.ask_class) for group in backlog.groups_of(state.apps[id])),
                "",
            )
            self._result.skipped[f"no way to start ({reason})"] += 1
        return self._result

    def _next_event_time(self) -> float:
        arrival = self._arrivals[-1].submitted if self._arrivals else inf
        end = self._ends[0][0] if self._ends else inf
        return max(self._now, self._core.next_event_time(min(arrival, end)))

    def _submit(self, job: Job) -> None:
        self._live[job.id] = outcome = Outcome(job)
        self._send(
            m.AddApp(job.id, job.user, job.groups, job.queue, keep=True, programs=job.programs)
        )
        self._receive(self._core.schedule(self._now, may_grant=False))
        if outcome.queue:  # it was accepted
            self._ask(outcome, list(range(len(job.tasks))))

    def _ask(self, outcome: Outcome, tasks: list[int]) -> None:
        job, asks = outcome.job, []
        for index in tasks:
            key, task = str(next(self._keys)), job.tasks[index]
            self._attempts[key] = Attempt(outcome, index)
            ask = m.Ask(
                key,
                job.id,
                task.resources,
                priority=job.priority,
                selector=task.selector,
                max_runtime=job.max_runtime,
            )
            asks.append(ask)
        if job.gang:
            self._send(m.AskGang(asks, job.same, job.same_required))
        else:
            self._send(*asks)

    def _receive(self, messages: list[m.Message]) -> None:
        evicted: dict[Outcome, list[int]] = {}
        for message in messages:
            match message:
                case m.Granted():
                    self._start(message.key)
                case m.GangGranted():
                    for member in message.members:
                        self._start(member.key)
                case m.Evict():
                    attempt = self._release(message.key)
                    evicted.setdefault(attempt.outcome, []).append(attempt.task)
                case m.Accepted():
                    self._live[message.app].queue = message.queue
                case m.Rejected():
                    del self._live[message.app]
                    self._result.skipped[f"a refusal ({message.reason})"] += 1
        for outcome, tasks in evicted.items():
            outcome.preemptions += 1 if outcome.job.gang else len(tasks)
            self._ask(outcome, tasks)

    def _start(self, key: str) -> None:
        attempt = self._attempts[key] = self._attempts[key]._replace(started=self._now)
        heappush(self._ends, (self._now + attempt.outcome.job.tasks[attempt.task].runtime, key))

    def _finish(self, key: str) -> None:
        outcome, task, started = self._release(key, succeeded=True)
        outcome.starts[task] = started
        if len(outcome.starts) == len(outcome.job.tasks):
            self._result.finished.append(self._live.pop(outcome.job.id))
            self._send(m.RemoveApp(outcome.job.id))

    def _release(self, key: str, succeeded: bool = False) -> Attempt:
        attempt = self._attempts.pop(key)
        resources = attempt.outcome.job.tasks[attempt.task].resources
        attempt.outcome.allocations.append(Allocation(attempt.started, self._now, resources))
        self._send(m.Release(key, self._now - attempt.started if succeeded else None))
        return attempt

    def _send(self, *messages: m.Message) -> None:
        for message in messages:
            self._core.handle(message, self._now)
