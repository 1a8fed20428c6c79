"""Decides which attempts have asks in the core. A hold, or `max_running`, keeps some from it.

An attempt is *active* from its ask until it ends. A job may have `max_running` active attempts, or
none while it is held. The others are in the stage `held`, and go ahead by index as there is room.

To take an ask back, the shim sends `Withdraw`. The attempt keeps its key, so a grant that was
already on its way could be mistaken for the answer to its next ask. So it stays held until the core
has answered `Withdrawn`, and whatever the core says of a held attempt is ignored.
"""

from collections import Counter
from heapq import heappop, heappush
from math import inf

from raykorn.actors.shim import task_spans
from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import NOT_ASKING, Job, Stage, Task
from raykorn.protocol import messages as m


class Asks:
    def __init__(self, state: State) -> None:
        self._state = state
        self._active: Counter[int] = Counter()  # by job number
        # By job number, a heap of the indexes that are held, or were. A gang has only its first.
        self._held: dict[int, list[int]] = {}
        self._withdrawing: dict[str, int] = {}  # each unanswered `Withdraw`: its first key, its job

    def room(self, job: Job) -> float:
        """How many more of its attempts may be active. It is negative if too many are."""
        limit = inf if job.spec.gang else job.spec.max_running or inf
        return (0 if job.held_by else limit) - self._active[job.number]

    def may_ask(self, job: Job) -> bool:
        """Whether another attempt may be active without going ahead of one that is held."""
        return self.room(job) > 0 and self._first_held(job) is None

    # Following the attempts

    def opened(self, job: Job, tasks: list[Task]) -> None:
        """A lone task or a gang has a new attempt, or has been read from the journal."""
        if tasks[0].stage is Stage.HELD:
            self._note_held(tasks)
        elif tasks[0].stage is not Stage.DELAYED:
            self._active[job.number] += sum(task.stage is not Stage.ENDED for task in tasks)
        if tasks[0].stage is Stage.WAITING and self._state.core_knows(job):
            (message,) = translate.asks(job, tasks, self.outlasted(job))
            self._state.core.send(message, [task_spans.ask_hop(task) for task in tasks])

    def ended(self, job: Job, task: Task, stage: Stage) -> None:
        """The attempt has ended from this stage. Only this sends a release."""
        if stage is Stage.HELD:
            self._state.held -= 1
        elif stage not in NOT_ASKING:
            self._active[job.number] -= 1
            first, *other_bundles = job.keys(task)
            hop = task_spans.release_hop(first, has_run=task.started is not None)
            self._state.core.send(m.Release(first, task.succeeded_after), [hop])
            for key in other_bundles:
                self._state.core.send(m.Release(key))

    def forget_job(self, job: Job) -> None:
        self._active.pop(job.number, None)
        self._held.pop(job.number, None)

    # Holding and going on

    def withdraw(self, job: Job, tasks: list[Task]) -> None:
        """Hold a lone task or a gang that waits."""
        state = self._state
        for task in tasks:
            state.trace_wait(task)
            task.nominated_node = ""
            state.move(task, Stage.HELD)
        self._active[job.number] -= len(tasks)
        self._note_held(tasks)
        if state.core_knows(job):
            self._withdrawing[tasks[0].key] = job.number
            state.core.send(m.Withdraw([key for task in tasks for key in job.keys(task)]))

    def withdrawn(self, key: str) -> int:
        """Returns the number of the job, which may now be able to ask again."""
        return self._withdrawing.pop(key)

    def core_restarted(self) -> list[int]:
        """Nothing more can come from the old one. Returns the jobs, as `withdrawn` does."""
        unanswered, self._withdrawing = self._withdrawing, {}
        return list(unanswered.values())

    def ask_for_held(self, job: Job) -> None:
        """As far as there is room."""
        state = self._state
        while (first := self._first_held(job)) and self.room(job) > 0:
            if first.key in self._withdrawing:
                return
            tasks = state.scheduling_unit(first)
            for task in tasks:
                state.end_phase(task, task_spans.held(job, task, state.now))
                state.move(task, Stage.WAITING)
            state.held -= len(tasks)
            self.opened(job, tasks)

    def trace_end_of_hold(self, job: Job) -> None:
        """Its tasks may stay held, but from now on for its `max_running`."""
        state = self._state
        for task in state.tasks[job.number].values():
            if task.stage is Stage.HELD:
                state.end_phase(task, task_spans.held(job, task, state.now))
                task.since = state.now
                state.save(task)

    def _note_held(self, tasks: list[Task]) -> None:
        self._state.held += len(tasks)
        heappush(self._held.setdefault(tasks[0].job, []), tasks[0].index)

    def _first_held(self, job: Job) -> Task | None:
        indexes = self._held.get(job.number)
        while indexes:
            task = self._state.tasks[job.number].get(indexes[0])
            if task and task.stage is Stage.HELD:
                return task
            heappop(indexes)
        return None

    # Changing

    def outlasted(self, job: Job) -> float:
        state = self._state
        return (
            translate.outlasted(job.spec, state.drain_times, state.now) if state.drain_times else 0
        )

    def update(self, job: Job, tasks: list[Task] | None = None) -> None:
        """Give the core the present terms of a lone task or a gang, or of all the job's."""
        state, outlasts = self._state, self.outlasted(job)
        if state.core_knows(job):
            for unit in [tasks] if tasks else state.scheduling_units(job):
                if asks := translate.members(job, unit, outlasts):
                    state.core.send(m.UpdateAsks(asks))
