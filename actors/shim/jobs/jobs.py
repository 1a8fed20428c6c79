"""A job's life: admission, its tasks as they are needed, retries, dependencies and its end."""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Protocol

from raykorn.actors.shim import task_spans
from raykorn.actors.shim.jobs import orders
from raykorn.actors.shim.jobs.attempts import DISMISSED, Attempts, leaders_succeeded
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Job, Outcome, Stage, Task
from raykorn.protocol import messages as m
from raykorn.protocol.actor_calls import Receipt
from raykorn.protocol.errors import BadInput, RaykornError, Unavailable
from raykorn.protocol.jobs import CANCELLED, FAILED, SUCCEEDED, Spec, parse_id

WAITING_WINDOW = 1000  # tasks of one job that exist before they run
MAX_LIVE_TASKS = 1_000_000
LONGEST_BACKOFF = 300.0
UNBORN_TRACED = 100  # tasks of a job that ends while it waits for another


class History(Protocol):
    """Finished jobs, which are on disk only."""

    def job(self, number: int) -> Job | None: ...
    def job_for(self, request: str) -> Job | None: ...
    def last_touched(self) -> list[tuple[Job, Task]]: ...


class Jobs:
    def __init__(self, state: State, history: History) -> None:
        self._state = state
        self._history = history
        self._admitting: dict[str, Job] = {}  # by request
        self._ended_early: dict[int, list[Task]] = {}  # before their job could be journalled
        self._dependents: dict[str, dict[int, Job]] = defaultdict(dict)
        self._finished: deque[Job] = deque()  # their dependents have yet to hear
        self.hungry: OrderedDict[int, Job] = OrderedDict()  # may have tasks left to create
        self.per_queue: Counter[str] = Counter()
        self.queue_emptied = False
        self.attempts = Attempts(state, self._settle)

    # Admission

    def submit(self, request: str, spec: Spec, user: str, groups: list[str]) -> None:
        """The answer is a reply under `request`, once the job has a queue and is committed."""
        state = self._state
        if request in self._admitting:
            return
        unsaved = (job for job in state.changed_jobs.values() if job.request == request)
        if known := next(unsaved, None) or self._history.job_for(request):
            state.replies.append((request, Receipt(known.id, known.queue, [])))
            return
        if refusal := self._refusal(spec):
            state.replies.append((request, refusal))
            return
        state.counters.job += 1
        state.counters_changed = True
        job = Job(state.counters.job, request, spec, user, groups, state.now)
        job.waiting_for = [id for id in dict.fromkeys(spec.after) if parse_id(id)[0] in state.jobs]
        self._admitting[request] = job
        self.hold(job)
        state.core.send(orders.application(job))

    def hold(self, job: Job) -> None:
        """Take on a new job, or one from the journal."""
        self._state.jobs[job.number] = self.hungry[job.number] = job
        self._state.tasks[job.number] = {}
        if job.queue:
            self.per_queue[job.queue] += 1
        for id in job.waiting_for:
            self._dependents[id][job.number] = job

    def accepted(self, message: m.Accepted) -> None:
        state = self._state
        # A job that has ended was removed from the core then, accepted or not.
        job = state.jobs.get(parse_id(message.app)[0])
        if job is None or job.queue:
            return
        job.queue, job.accepted = message.queue, state.now
        self.per_queue[job.queue] += 1
        del self._admitting[job.request]
        state.save(job)
        for task in [*self._ended_early.pop(job.number, ()), *state.tasks[job.number].values()]:
            state.save(task)
            self._trace_submission(task)
        state.replies.append((job.request, Receipt(job.id, job.queue, message.warnings)))

    def rejected(self, message: m.Rejected) -> None:
        if job := self._state.jobs.get(parse_id(message.app)[0]):
            self.withdraw(job.request, BadInput(message.reason))

    def withdraw(self, request: str, error: RaykornError) -> None:
        """Give up a submission that has not been accepted."""
        if job := self._admitting.pop(request, None):
            self._state.replies.append((request, error))
            self.cancel(job.number, None, str(error))

    def _refusal(self, spec: Spec) -> RaykornError | None:
        state = self._state
        if state.closing:
            return Unavailable("the scheduler is stopping, and takes no new jobs")
        if len(state.attempts) + len(state.jobs) >= MAX_LIVE_TASKS:
            return Unavailable(f"{MAX_LIVE_TASKS:,} jobs and tasks are unfinished; try again later")
        for id in spec.after:
            number = parse_id(id)[0]
            job = (
                state.jobs.get(number)
                or state.changed_jobs.get(number)
                or self._history.job(number)
            )
            if job is None or not job.queue:
                return BadInput(f"after: no job {id}")
            if job.state in (FAILED, CANCELLED):
                ending = "has failed" if job.state == FAILED else "was cancelled"
                return BadInput(f"after: {id} {ending}, so this job could never start")
        return None

    # Tasks

    def advance(self) -> None:
        state = self._state
        self.attempts.advance()
        while self._finished or (self.hungry and not state.core.congested):
            if self._finished:
                self._tell_dependents(self._finished.popleft())
            else:
                self._expand(self.hungry.popitem(last=False)[1])

    def _trace_submission(self, task: Task) -> None:
        self._state.spans.append(task_spans.submission(self._state.jobs[task.job], task))

    def _expand(self, job: Job) -> None:
        state, count = self._state, job.spec.count
        if job.waiting_for or job.cancel:
            return
        room = (
            count if job.spec.gang else WAITING_WINDOW + job.running - len(state.tasks[job.number])
        )
        indexes = range(job.expanded, min(job.expanded + room, count))
        if not indexes:
            return
        tasks = [Task(job.number, index, 1, Stage.WAITING, state.now) for index in indexes]
        job.expanded = indexes.stop
        state.save(job)
        for unit in [tasks] if job.spec.gang else ([task] for task in tasks):
            self._open(unit)
        if job.queue:
            for task in tasks:
                self._trace_submission(task)
                if job.spec.after and not indexes.start:
                    state.spans.append(task_spans.dependency(job, task, state.now))
        for index in [index for index in job.skipped if index in indexes]:
            job.skipped.remove(index)
            self.cancel(job.number, index, "cancelled")

    def _open(self, unit: list[Task]) -> None:
        self.attempts.open(unit)
        for task in unit:
            self._state.save(task)

    def cancel(self, number: int, index: int | None, reason: str) -> None:
        """Cancel a job, or one of its tasks. What has finished already is left as it is."""
        state = self._state
        if (job := state.jobs.get(number)) is None:
            return
        tasks = state.tasks[number]
        if index is None and not job.cancel:
            job.cancel, job.reason = True, reason
        elif index is not None and job.expanded <= index < job.spec.count:
            job.skipped = sorted({*job.skipped, index})
        state.save(job)
        doomed = [task for task in tasks.values() if index in (None, task.index)]
        for task in doomed:
            task.cancel = True
            state.save(task)
        for task in doomed:
            self.attempts.interrupt(task, Outcome.CANCELLED, reason)
        self._finish_if_over(job)

    def _settle(self, unit: list[Task]) -> None:
        """Every attempt of a task, or of a gang, has ended. Is there to be another?"""
        job = self._state.jobs[unit[0].job]
        if leaders_succeeded(job, unit):  # a follower may have tripped over their going
            for task in unit:
                if task.outcome is not Outcome.SUCCEEDED and not task.cancel:
                    task.outcome, task.reason = Outcome.SUCCEEDED, DISMISSED
        outcomes = {task.outcome for task in unit}
        failures = unit[0].failures
        if any(task.cancel for task in unit) or outcomes == {Outcome.SUCCEEDED}:
            self._conclude(job, unit)
        # With no failure either, the gang was stopped for a member that then finished after all.
        elif Outcome.INTERRUPTED in outcomes or Outcome.FAILED not in outcomes:
            # A node that cannot start anything is not to be asked again in a tight loop.
            never_ran = all(task.started is None for task in unit) and bool(unit[0].runs)
            self._again(unit, Outcome.INTERRUPTED, failures, delay=1.0 if never_ran else 0.0)
        elif failures < job.spec.retries:
            self._again(unit, Outcome.FAILED, failures + 1, min(2.0**failures, LONGEST_BACKOFF))
        else:
            self._conclude(job, unit)

    def _again(self, unit: list[Task], cause: Outcome, failures: int, delay: float) -> None:
        culprit = max(unit, key=lambda task: (task.outcome is cause, bool(task.reason)))
        who = f"{culprit.id}: " if len(unit) > 1 else ""
        reason = f"attempt {culprit.attempt} ended: {who}{culprit.reason}"
        stage, since = Stage.DELAYED if delay else Stage.WAITING, self._state.now + delay
        self._open(
            [
                Task(
                    old.job,
                    old.index,
                    old.attempt + 1,
                    stage,
                    since,
                    failures,
                    old.runs,
                    reason=reason,
                    delayed=self._state.now if delay else 0.0,
                )
                for old in unit
            ]
        )

    def _conclude(self, job: Job, unit: list[Task]) -> None:
        state = self._state
        for task in unit:
            if task.outcome is Outcome.INTERRUPTED:
                task.outcome, task.reason = (
                    Outcome.CANCELLED,
                    job.reason if job.cancel else "cancelled",
                )
            state.move(task, Stage.DONE)
            del state.tasks[job.number][task.index]
            result = str(task.outcome)
            job.results[result] = job.results.get(result, 0) + 1
            if task.outcome is Outcome.FAILED and not job.reason:
                job.reason = task.reason if job.spec.count == 1 else f"{task.id}: {task.reason}"
            if not job.queue:
                self._ended_early.setdefault(job.number, []).append(task)
        state.save(job)
        self.hungry[job.number] = job
        self._finish_if_over(job)

    # The end

    def _finish_if_over(self, job: Job) -> None:
        state, count = self._state, job.spec.count
        if job.finished is not None or state.tasks[job.number]:
            return
        if job.expanded < count and not job.cancel:
            return
        if job.expanded < count:
            job.results[CANCELLED] = job.results.get(CANCELLED, 0) + count - job.expanded
        if job.results.get(SUCCEEDED) == count:
            job.state, job.reason = SUCCEEDED, ""
        else:
            job.state = FAILED if FAILED in job.results and not job.cancel else CANCELLED
            job.reason = job.reason or "a task was cancelled"
        if job.queue and job.waiting_for:
            for task in (
                task_spans.unborn(job, index) for index in range(min(count, UNBORN_TRACED))
            ):
                self._trace_submission(task)
                state.spans.append(task_spans.dependency(job, task, state.now, job.reason))
        job.finished = state.now
        state.save(job)
        state.core.send(m.RemoveApp(job.id, job.state == FAILED))
        self._forget(job)

    def _forget(self, job: Job) -> None:
        del self._state.jobs[job.number], self._state.tasks[job.number]
        self.hungry.pop(job.number, None)
        self._ended_early.pop(job.number, None)
        self.withdraw(job.request, BadInput(f"the job ended before it had a queue: {job.reason}"))
        if job.queue:
            self.per_queue[job.queue] -= 1
            if not self.per_queue[job.queue]:
                del self.per_queue[job.queue]
                self.queue_emptied = True
        for id in job.waiting_for:
            if (waiting := self._dependents.get(id)) is not None:
                waiting.pop(job.number, None)
        self._finished.append(job)

    def _tell_dependents(self, job: Job) -> None:
        for dependent in list(self._dependents.pop(job.id, {}).values()):
            if job.state == SUCCEEDED:
                dependent.waiting_for.remove(job.id)
                self._state.save(dependent)
                self.hungry[dependent.number] = dependent
            else:
                ending = "failed" if job.state == FAILED else "was cancelled"
                self.cancel(dependent.number, None, f"it was to run after {job.id}, which {ending}")
