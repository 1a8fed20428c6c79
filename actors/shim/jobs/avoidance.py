"""Keeps a retry, or a whole job, off one node for a while. `bad_nodes.py` says when, and why."""

from collections import Counter

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.jobs.asks import Asks
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Job, Stage, Task

MAX_AVOIDED = 16  # nodes at once, since the core searches separately for the asks that avoid each


class Avoidance:
    """A gang is known here by its first member."""

    def __init__(self, state: State, asks: Asks) -> None:
        self._state = state
        self._asks = asks
        self._avoided: Counter[str] = Counter()  # how many tasks and jobs avoid each node
        self.timers: Timers[Job | Task] = Timers()  # when each of those stops doing so

    def is_possible(self, job: Job, tasks: list[Task], node: str) -> bool:
        """Whether the other nodes could hold this task or gang, were they empty."""
        if node not in self._avoided and len(self._avoided) >= MAX_AVOIDED:
            return False
        state, group = self._state, job.spec.group(tasks[-1].index)
        lacking = len(tasks) * (job.spec.bundles or 1)
        ruled_out = {node, *job.spec.exclude, *state.settings.drained}
        for other in state.nodes.values():
            if other.name not in ruled_out and group.selector.items() <= other.labels.items():
                amounts = group.resources.items()
                lacking -= min(other.capacity.get(name, 0) // amount for name, amount in amounts)
                if lacking <= 0:
                    return True
        return False

    def begin_for_job(self, job: Job, node: str, seconds: float) -> None:
        job.avoided = node
        self._state.save(job)
        self.track(job, self._state.now + seconds)
        self._asks.update(job)

    def track(self, subject: Job | Task, until: float) -> None:
        """Its record names the node already."""
        self._avoided[subject.avoided] += 1
        self.timers.set(subject, until)

    def advance(self) -> None:
        for subject in self.timers.due(self._state.now):
            self._lift(subject)

    def end(self, job: Job) -> None:
        if job in self.timers:
            self.timers.cancel(job)
            self._lift(job)

    def forget(self, subject: Job | Task) -> None:
        """The job or the attempt has ended."""
        if subject.avoided and subject in self.timers:
            self.timers.cancel(subject)
            self._avoided -= Counter([subject.avoided])

    def _lift(self, subject: Job | Task) -> None:
        state = self._state
        self._avoided -= Counter([subject.avoided])
        if isinstance(subject, Job):
            subject.avoided = ""
            state.save(subject)
            self._asks.update(subject)
            return
        for task in (tasks := state.scheduling_unit(subject)):
            task.avoided = ""
            state.save(task)
        if subject.stage in (Stage.WAITING, Stage.QUEUED):
            self._asks.update(state.jobs[subject.job], tasks)
