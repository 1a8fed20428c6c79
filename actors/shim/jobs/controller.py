"""Takes each job from its submission to its end: admission, tasks, retries and dependencies.

A job is journalled, and its submitter answered, only once the core has accepted it into a queue.
Its tasks are created as they are needed ("expansion"), so a job of millions of tasks stays small.
"""

from collections import Counter, OrderedDict, defaultdict, deque

from raykorn.actors.shim import task_spans
from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.jobs.attempts import LEADER_FINISHED, Attempts, leaders_succeeded
from raykorn.actors.shim.jobs.journal_reader import JournalReader
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import Job, Outcome, Stage, Task
from raykorn.protocol import messages as m
from raykorn.protocol.actor_calls import Receipt
from raykorn.protocol.backend import Exited
from raykorn.protocol.errors import BadInput, RaykornError, Unavailable
from raykorn.protocol.jobs import (
    CANCELLED,
    CLIENT_GONE,
    DELETED_REQUEST,
    FAILED,
    SUCCEEDED,
    Spec,
    parse_id,
)

WAITING_WINDOW = 1000  # how many tasks of one job may exist and not be running
MAX_LIVE_TASKS = 1_000_000  # with so many unfinished jobs and tasks, submissions are refused
JOBS_PER_TURN = 2000  # how many may get their next tasks, or lose a dependency, in one turn
LONGEST_BACKOFF = 300.0
MAX_UNCREATED_TRACED = 100  # how many tasks get a trace if their job ends before its dependencies


class JobController:
    def __init__(self, state: State, journal: JournalReader) -> None:
        self._state = state
        self._journal = journal
        self._admitting: dict[str, Job] = {}  # jobs that the core has not accepted yet, by request
        # By job number: tasks that were done before their job was accepted and could be journalled.
        self._ended_early: dict[int, list[Task]] = {}
        # By job id: the jobs that wait for it to succeed, by number.
        self._dependents: dict[str, dict[int, Job]] = defaultdict(dict)
        # Each job that has yet to learn that a dependency has finished, and that dependency.
        self._to_update: deque[tuple[Job, Job]] = deque()
        # By number: the jobs that may have tasks to create in the next turn.
        self.needs_expansion: OrderedDict[int, Job] = OrderedDict()
        self.jobs_per_queue: Counter[str] = Counter()  # how many unfinished jobs each queue has
        self.queue_emptied = False  # a queue has lost its last job since the last turn
        self.attempts = Attempts(state, self._retry_or_finish)

    # Admission

    def submit(self, request: str, spec: Spec, user: str, groups: list[str]) -> None:
        """The answer is a reply under `request`, once the job has a queue and is committed."""
        state = self._state
        if request in self._admitting:
            return
        unsaved = (job for job in state.changed_jobs.values() if job.request == request)
        if known := next(unsaved, None) or self._journal.job_for(request):
            state.replies.append((request, Receipt(known.id, known.queue, [])))
            return
        if refusal := self._reason_to_refuse(spec):
            state.replies.append((request, refusal))
            return
        state.counters.job += 1
        state.counters_changed = True
        job = Job(state.counters.job, request, spec, user, groups, state.now)
        job.waiting_for = [id for id in dict.fromkeys(spec.after) if parse_id(id)[0] in state.jobs]
        self._admitting[request] = job
        self.add(job)
        if state.core_knows(job):
            state.core.send(translate.application(job))

    def add(self, job: Job) -> None:
        """Track a job, whether new or from the journal."""
        self._state.jobs[job.number] = self.needs_expansion[job.number] = job
        self._state.tasks[job.number] = {}
        self._state.uncreated += job.spec.count - job.expanded
        if job.queue:
            self.jobs_per_queue[job.queue] += 1
        for id in job.waiting_for:
            number = parse_id(id)[0]
            if number in self._state.jobs:
                self._dependents[id][job.number] = job
            else:  # it finished, and the previous shim did not get as far as this job
                self._to_update.append((job, self._journal.job(number) or _pruned(number, job)))

    def accepted(self, message: m.Accepted) -> None:
        state = self._state
        # If the job has ended meanwhile, its `RemoveApp` is already on the way to the core.
        job = state.jobs.get(parse_id(message.app)[0])
        if job is None or job.queue:
            return
        job.queue, job.accepted = message.queue, state.now
        self.jobs_per_queue[job.queue] += 1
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

    def _reason_to_refuse(self, spec: Spec) -> RaykornError | None:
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
                or self._journal.job(number)
            )
            if job is None or not job.queue:
                return BadInput(f"after: no job {id}")
            if job.state in (FAILED, CANCELLED):
                ending = "has failed" if job.state == FAILED else "was cancelled"
                return BadInput(f"after: {id} {ending}, so this job could never start")
        return None

    # Tasks

    def advance(self) -> None:
        for _ in range(JOBS_PER_TURN):
            if not self.has_work:
                break
            if self._to_update:
                self._update_dependent(*self._to_update.popleft())
            else:
                self._expand(self.needs_expansion.popitem(last=False)[1])
        self.attempts.advance()

    @property
    def has_work(self) -> bool:
        """Whether another turn should follow at once."""
        state = self._state
        may_ask = state.core.peer_epoch and state.unsent_jobs is None and not state.core.congested
        return bool(self._to_update or (self.needs_expansion and may_ask))

    def _trace_submission(self, task: Task) -> None:
        self._state.spans.append(task_spans.submission(self._state.jobs[task.job], task))

    def _expand(self, job: Job) -> None:
        """Create the job's next tasks: a whole gang, or as many as the window allows."""
        state, count = self._state, job.spec.count
        if job.waiting_for or job.cancel:
            return
        not_running = len(state.tasks[job.number]) - job.running
        to_create = count if job.spec.gang else WAITING_WINDOW - not_running
        indexes = range(job.expanded, min(job.expanded + to_create, count))
        if not indexes:
            return
        tasks = [Task(job.number, index, 1, Stage.WAITING, state.now) for index in indexes]
        job.expanded = indexes.stop
        state.uncreated -= len(indexes)
        state.save(job)
        if job.spec.gang:
            self._open(tasks)
        else:
            for task in tasks:
                self._open([task])
        if job.queue:
            for task in tasks:
                self._trace_submission(task)
                if job.spec.after and not indexes.start:
                    state.spans.append(task_spans.dependency(job, task, state.now))
        for index in [index for index in job.skipped if index in indexes]:
            job.skipped.remove(index)
            self.cancel(job.number, index, "cancelled")

    def _open(self, tasks: list[Task]) -> None:
        self.attempts.open(tasks)
        for task in tasks:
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
        cancelled = list(tasks.values() if index is None else filter(None, [tasks.get(index)]))
        for task in cancelled:
            task.cancel = True
            state.save(task)
        for task in cancelled:
            self.attempts.interrupt(task, Outcome.CANCELLED, reason)
        self._finish_job_if_done(job)

    def exited(self, event: Exited) -> None:
        """If the node has stopped a task because its client had gone, the whole job ends."""
        if event.disconnected and (task := self._state.attempts.get(event.key)):
            self.cancel(task.job, None, CLIENT_GONE)
        self.attempts.exited(event)

    def _retry_or_finish(self, tasks: list[Task]) -> None:
        """Decide whether a task or a gang tries again, now that its attempt has ended."""
        job = self._state.jobs[tasks[0].job]
        if leaders_succeeded(job, tasks):  # a follower may have failed only because they exited
            for task in tasks:
                if task.outcome is not Outcome.SUCCEEDED and not task.cancel:
                    task.outcome, task.reason = Outcome.SUCCEEDED, LEADER_FINISHED
        outcomes = {task.outcome for task in tasks}
        failures = tasks[0].failures
        if any(task.cancel for task in tasks) or outcomes == {Outcome.SUCCEEDED}:
            self._finish_tasks(job, tasks)
        elif job.spec.pty and Outcome.INTERRUPTED in outcomes and _has_had_terminal(tasks):
            # A new shell in its place would surprise whoever was typing.
            self.cancel(job.number, None, _blamed(tasks, Outcome.INTERRUPTED).reason)
            self._finish_tasks(job, tasks)
        # If nothing failed or was interrupted, the gang was stopped because of a member that then
        # succeeded. The others were cut short, so that counts as an interruption too.
        elif Outcome.INTERRUPTED in outcomes or Outcome.FAILED not in outcomes:
            # Back off if it reached a node and never ran, or a broken node would cause a busy loop.
            never_ran = all(task.started is None for task in tasks) and bool(tasks[0].runs)
            self._retry(tasks, Outcome.INTERRUPTED, failures, delay=1.0 if never_ran else 0.0)
        elif failures < job.spec.retries:
            self._retry(tasks, Outcome.FAILED, failures + 1, min(2.0**failures, LONGEST_BACKOFF))
        else:
            self._finish_tasks(job, tasks)

    def _retry(self, tasks: list[Task], cause: Outcome, failures: int, delay: float) -> None:
        blamed = _blamed(tasks, cause)
        who = f"{blamed.id}: " if len(tasks) > 1 else ""
        reason = f"attempt {blamed.attempt} ended: {who}{blamed.reason}"
        now = self._state.now
        self._open(
            [
                Task(
                    job=old.job,
                    index=old.index,
                    attempt=old.attempt + 1,
                    stage=Stage.DELAYED if delay else Stage.WAITING,
                    since=now + delay,
                    failures=failures,
                    runs=old.runs,
                    reason=reason,
                    delayed=now if delay else 0.0,
                )
                for old in tasks
            ]
        )

    def _finish_tasks(self, job: Job, tasks: list[Task]) -> None:
        state = self._state
        for task in tasks:
            if task.outcome is Outcome.INTERRUPTED:
                task.outcome = Outcome.CANCELLED
                task.reason = job.reason if job.cancel else "cancelled"
            state.move(task, Stage.DONE)
            del state.tasks[job.number][task.index]
            result = str(task.outcome)
            job.results[result] = job.results.get(result, 0) + 1
            if task.outcome is Outcome.FAILED and not job.reason:
                job.reason = task.reason if job.spec.count == 1 else f"{task.id}: {task.reason}"
            if not job.queue:
                self._ended_early.setdefault(job.number, []).append(task)
        state.save(job)
        self.needs_expansion[job.number] = job
        self._finish_job_if_done(job)

    # Finishing a job

    def _finish_job_if_done(self, job: Job) -> None:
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
            for index in range(min(count, MAX_UNCREATED_TRACED)):
                task = task_spans.uncreated_task(job, index)
                self._trace_submission(task)
                state.spans.append(task_spans.dependency(job, task, state.now, job.reason))
        job.finished = state.now
        state.save(job)
        state.core.send(m.RemoveApp(job.id, job.state == FAILED))
        self._forget(job)

    def delete_submission(self, number: int) -> None:
        """Hide a finished job from Ray's Jobs API, and let its submission id be used again."""
        job = self._state.changed_jobs.get(number) or self._journal.job(number)
        if job and job.finished is not None:
            job.request = f"{DELETED_REQUEST}{number}"
            self._state.save(job)

    def _forget(self, job: Job) -> None:
        del self._state.jobs[job.number], self._state.tasks[job.number]
        self._state.uncreated -= job.spec.count - job.expanded
        self.needs_expansion.pop(job.number, None)
        self._ended_early.pop(job.number, None)
        self.attempts.slots.forget_job(job)
        self.withdraw(job.request, BadInput(f"the job ended before it had a queue: {job.reason}"))
        if job.queue:
            self.jobs_per_queue[job.queue] -= 1
            if not self.jobs_per_queue[job.queue]:
                del self.jobs_per_queue[job.queue]
                self.queue_emptied = True
        for id in job.waiting_for:
            if (waiting := self._dependents.get(id)) is not None:
                waiting.pop(job.number, None)
        self._to_update += [(other, job) for other in self._dependents.pop(job.id, {}).values()]

    def _update_dependent(self, dependent: Job, job: Job) -> None:
        if dependent.finished is not None:
            return
        if job.state == SUCCEEDED:
            dependent.waiting_for.remove(job.id)
            self._state.save(dependent)
            self.needs_expansion[dependent.number] = dependent
        else:
            ending = "failed" if job.state == FAILED else "was cancelled"
            self.cancel(dependent.number, None, f"it was to run after {job.id}, which {ending}")


def _blamed(tasks: list[Task], cause: Outcome) -> Task:
    return max(tasks, key=lambda task: (task.outcome is cause, bool(task.reason)))


def _has_had_terminal(tasks: list[Task]) -> bool:
    return tasks[0].index == 0 and tasks[0].started is not None


def _pruned(number: int, dependent: Job) -> Job:
    """A stand-in for a finished job that the journal no longer has, and so cannot vouch for."""
    return Job(number, "", dependent.spec, "", [], 0.0, state=CANCELLED)
