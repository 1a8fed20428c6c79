"""Finds a node on which jobs fail through no fault of their own, and drains it.

Theory of operation
-------------------
Such a node is always free, so it would take and fail every job in the queue. One failure proves
nothing, as a job may be broken too. So a failure that comes at once is only a *suspicion* against
its node. It is:

    confirmed   when that task succeeds on another node, or when another task of the job does and
                the job has failed on no other. A long run counts as a success.
    dropped     when a task that started later succeeds on the node, using the same GPUs if any.

With confirmed suspicions from `MIN_JOBS` different jobs, the node is drained, and every task that
failed there at once gets that retry back. A job and its reruns count as one.

A retry, or a sweep's next task, would mostly go to the same free node, and prove nothing. So for a
while they avoid it, through `avoidance.py`.

Suspicions are not journalled, so after a restart of the shim they are gathered anew.
"""

from dataclasses import dataclass, field

from raykorn.actors.shim import history
from raykorn.actors.shim.jobs.asks import Asks
from raykorn.actors.shim.jobs.avoidance import Avoidance
from raykorn.actors.shim.jobs.drains import Drains
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Drain, EventKind, Job, Outcome, Task
from raykorn.protocol.jobs import job_id

MIN_JOBS = 3
LONG_RUN = 300.0
SUSPICIONS_LAST = 3600.0
MAX_SUSPICIONS = 100  # against one node
MAX_DRAINED = 0.1  # of all nodes, and at least one. More suggest a fault that they all share.
# How long a retry waits for another node, and how long if several jobs have failed there.
AVOIDED_FOR, AVOIDED_FOR_SUSPECT = 10.0, 600.0
FAILURES_OF_A_SWEEP = 3  # with so many on one node, and none elsewhere, its other tasks avoid that


@dataclass
class Suspicion:
    """One job's failures on one node."""

    first_run: str  # the job's id or, for a rerun, that of the job that it repeats
    at: float = 0.0  # when the last one ended
    count: int = 0
    avoided_for: float = 0.0  # the longest that the whole job has avoided the node
    devices: set[int] = field(default_factory=set)
    is_confirmed: bool = False


class BadNodes:
    def __init__(self, state: State, asks: Asks, drains: Drains, is_enabled: bool) -> None:
        self._state = state
        self._drains = drains
        self._is_enabled = is_enabled
        self._by_node: dict[str, dict[int, Suspicion]] = {}  # and then by job number, oldest first
        self._by_job: dict[int, dict[str, Suspicion]] = {}  # the same, for unfinished jobs
        self.avoidance = Avoidance(state, asks)

    # Evidence

    def attempt_ended(self, job: Job, tasks: list[Task]) -> str:
        """For a lone task or a whole gang. Returns the node that it has made a suspect, if any."""
        self.avoidance.forget(tasks[0])
        outcomes = {task.outcome for task in tasks}
        if outcomes == {Outcome.SUCCEEDED}:
            self._succeeded(job, tasks)
        elif self._is_enabled and Outcome.FAILED in outcomes:
            failed = (task for task in tasks if task.outcome is Outcome.FAILED)
            first = min(failed, key=lambda task: task.finished or 0)  # the others may have followed
            if first.node_may_be_at_fault and Outcome.INTERRUPTED not in outcomes:
                self._suspect(job, first)
                self._steer_sweep(job, first)
                return first.node
        return ""

    def still_runs(self, task: Task) -> None:
        state = self._state
        if self._by_node and task.started and state.now - task.started >= LONG_RUN:
            job = state.jobs[task.job]
            if not job.spec.gang or task.index == 0:
                self._succeeded(job, state.scheduling_unit(task))

    def _suspect(self, job: Job, task: Task) -> None:
        against = self._by_node.setdefault(task.node, {})
        suspicion = against.pop(job.number, None) or Suspicion(job.spec.first_run or job.id)
        suspicion.at = task.finished or self._state.now
        suspicion.count += 1
        suspicion.devices.update(task.devices)
        against[job.number] = self._by_job.setdefault(job.number, {})[task.node] = suspicion
        if len(against) > MAX_SUSPICIONS:
            self._drop(task.node, min(against, key=lambda number: against[number].is_confirmed))

    def _steer_sweep(self, job: Job, failed: Task) -> None:
        """Once briefly, and once more for long if other jobs come to fail there too."""
        suspects, node = self._by_job[job.number], failed.node
        if len(suspects) > 1:  # the job itself is the likelier cause
            self.avoidance.end(job)
        elif (suspicion := suspects.get(node)) and not (job.spec.gang or job.avoided):
            seconds = self.time_to_avoid(node)
            is_due = suspicion.count >= FAILURES_OF_A_SWEEP and seconds > suspicion.avoided_for
            if is_due and self.avoidance.is_possible(job, [failed], node):
                suspicion.avoided_for = seconds
                self.avoidance.begin_for_job(job, node, seconds)

    def time_to_avoid(self, node: str) -> float:
        return AVOIDED_FOR_SUSPECT if len(self._recent(node)) >= MIN_JOBS else AVOIDED_FOR

    def _succeeded(self, job: Job, tasks: list[Task]) -> None:
        if not self._by_node:
            return
        for task in tasks:
            for number, suspicion in list(self._by_node.get(task.node, {}).items()):
                if suspicion.at <= (task.started or 0):
                    suspicion.devices -= set(task.devices)
                    if not suspicion.devices:
                        self._drop(task.node, number)
        suspects, used = self._by_job.get(job.number, {}), {task.node for task in tasks}
        for node in list(suspects) if len(suspects) == 1 else tasks[0].failed_on:
            if node in suspects and node not in used:
                suspects[node].is_confirmed = True
                self._judge(node)

    def _drop(self, node: str, number: int) -> None:
        del self._by_node[node][number]
        self._by_job.get(number, {}).pop(node, None)
        if not self._by_node[node]:
            del self._by_node[node]

    def _recent(self, node: str) -> dict[int, Suspicion]:
        since = self._state.now - SUSPICIONS_LAST
        return {n: one for n, one in self._by_node.get(node, {}).items() if one.at > since}

    # The verdict

    def _judge(self, node: str) -> None:
        state = self._state
        confirmed = {one.first_run: n for n, one in self._recent(node).items() if one.is_confirmed}
        if len(confirmed) < MIN_JOBS or node not in state.nodes or node in state.settings.drained:
            return
        drained = sum(state.is_bad(name) for name in state.settings.drains if name in state.nodes)
        if drained >= max(1, int(MAX_DRAINED * len(state.nodes))):
            return
        jobs = ", ".join(job_id(number) for number in sorted(confirmed.values())[:MIN_JOBS])
        reason = f"{jobs} failed there at once, and then ran well on other nodes"
        self._drains.drain(node, Drain("", state.now, reason))
        for number in list(self._by_node[node]):
            self._drop(node, number)
        for tasks in state.tasks.values():
            for task in tasks.values():
                if node in task.failed_on:
                    self._give_back_retries(task, node)

    def _give_back_retries(self, task: Task, node: str) -> None:
        state, job = self._state, self._state.jobs[task.job]
        task.failures -= task.failed_on.count(node)
        task.failed_on = [other for other in task.failed_on if other != node]
        state.save(task)
        if not job.spec.gang or task.index == 0:
            text = f"its failures on node {node} use no retry, as that node is bad"
            state.events.append(history.of_attempt(job, task, state.now, EventKind.RETRIED, text))

    def forget_job(self, job: Job) -> None:
        self._by_job.pop(job.number, None)
        self.avoidance.forget(job)

    def forget_node(self, node: str) -> None:
        for number in list(self._by_node.get(node, ())):
            self._drop(node, number)
