"""Rebuilds a new shim's state from the journal, and resends what the old one may not have sent.

With a million live tasks this takes many seconds. So it is a generator, which yields after each
slice, and the actor answers its health checks in between.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import attrgetter
from typing import TypeVar

from raykorn.actors.shim import job_spans, task_spans
from raykorn.actors.shim.jobs.controller import JobController
from raykorn.actors.shim.jobs.journal_reader import JournalReader
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Job, Outcome, Stage, Task
from raykorn.protocol import backend as b

SLICE = 2000  # jobs or tasks
# The old shim's last spans may have been lost with its machine. The journal's records are then
# used to send the main spans of the tasks that changed in its last seconds again.
RETRACED_SECONDS = 10.0
MAX_RETRACED = 20_000

T = TypeVar("T")


class Recovery:
    def __init__(self, state: State, jobs: JobController, journal: JournalReader) -> None:
        self._state = state
        self._jobs = jobs
        self._attempts = jobs.attempts
        self._journal = journal
        self._last_change = 0.0  # the latest among the live tasks

    def slices(self, spans_were_lost: bool) -> Iterator[None]:
        state, attempts = self._state, self._attempts
        yield from _in_slices(self._load())
        if spans_were_lost:
            yield from _in_slices(self._retrace())
        yield from _in_slices(map(attempts.reserving.capacity.adopt_block, self._journal.blocks()))
        placed = list(state.placed)
        for step in (self._adopt, self._check_nodes, self._resend):
            yield from _in_slices(step(task) for task in placed if task in state.placed)
        attempts.slots.close_all()
        state.count_budgets()

    def _load(self) -> Iterator[object]:
        """Jobs and tasks are each read in pages, as a query for each job would be far slower."""
        state, after = self._state, 0
        by_job = groupby(self._journal.scan_live_tasks(), key=attrgetter("job"))
        number, its_tasks = next(by_job, (math.inf, iter(())))
        while jobs := self._journal.unfinished_jobs(after, SLICE):
            after = jobs[-1].number
            for job in jobs:
                self._jobs.add(job)
                while number < job.number:
                    number, its_tasks = next(by_job, (math.inf, iter(())))
                tasks = list(its_tasks) if number == job.number else []
                state.tasks[job.number] = {task.index: task for task in tasks}
                times = (task.since for task in tasks if task.stage is not Stage.DELAYED)
                self._last_change = max(self._last_change, max(times, default=0.0))
                yield job
                yield from map(self._jobs.track, state.scheduling_units(job))

    def _retrace(self) -> Iterator[object]:
        state, finished = self._state, self._journal.last_finished_jobs(SLICE)
        since = max([self._last_change, *(job.finished or 0 for job in finished[:1])])
        since -= RETRACED_SECONDS
        recent = [job for job in finished if (job.finished or 0) >= since]
        left = MAX_RETRACED
        for job in [*recent, *state.jobs.values()]:
            if job.accepted >= since:
                state.spans.append(job_spans.submission(job))
            done = self._journal.last_done_tasks(job.number, SLICE) if job.results else []
            for task in [*done, *state.tasks.get(job.number, {}).values()]:
                if task.since >= since:
                    self._trace_again(job, task)
                    if not (left := left - 1):
                        return
                yield task

    def _trace_again(self, job: Job, task: Task) -> None:
        spans = self._state.spans
        spans.append(task_spans.submission(job, task))
        if task.finished is not None:
            spans.append(task_spans.attempt(job, task, task.since))
            if task.started is not None:
                spans.append(task_spans.run(job, task, task.since))

    def _adopt(self, task: Task) -> None:
        """A slot holds its resources once, under its first member."""
        attempts = self._attempts
        if task.slot:
            attempts.slots.adopt(task)
        if not task.slot or next(iter(attempts.slots.by_name[task.slot].members)) is task:
            attempts.reserving.adopt(task)

    def _check_nodes(self, task: Task) -> None:
        state, attempts = self._state, self._attempts
        if task.node not in state.nodes:
            attempts.lose(task, f"node {task.node} was lost")
            return
        if task.stage is Stage.STOPPING:
            state.commands.append(b.Stop(task.key, task.node))
        for bundle in task.bundles:
            # A restarted node may have recorded how the attempt ended, so wait for its report.
            if not state.is_up(bundle):
                what = "restarted" if bundle.node in state.nodes else "lost"
                attempts.interrupt(task, Outcome.INTERRUPTED, f"node {bundle.node} was {what}")

    def _resend(self, task: Task) -> None:
        """The backend ignores a repeat. Successors are recalled instead."""
        state, attempts = self._state, self._attempts
        attempts.plan_for_drain(task)
        attempts.send_time_limit(state.jobs[task.job], task)
        if task.stage is Stage.STARTING:
            attempts.send_start(task)
        elif task.stage is Stage.RESERVING and not (state.jobs[task.job].spec.gang and task.index):
            attempts.reserving.resume(state.scheduling_unit(task))


def _in_slices(steps: Iterable[T]) -> Iterator[None]:
    remaining = iter(steps)
    while list(islice(remaining, SLICE)):
        yield
