"""Takes each job from its submission to its end: admission, tasks and retries.

A job is journalled, and its submitter answered, only once the core has accepted it into a queue.
Its tasks are created as they are needed ("expansion"), so a job of millions of tasks stays small.
"""

from collections import Counter, OrderedDict

from raykorn.actors.runtime.timers import earliest
from raykorn.actors.shim import history, job_spans, task_spans
from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.jobs.attempts import LEADER_FINISHED, Attempts, leaders_succeeded
from raykorn.actors.shim.jobs.bad_nodes import BadNodes
from raykorn.actors.shim.jobs.dependencies import Dependencies
from raykorn.actors.shim.jobs.drains import Drains
from raykorn.actors.shim.jobs.journal_reader import JournalReader
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import EventKind, Job, Outcome, Stage, Task
from raykorn.protocol import messages as m
from raykorn.protocol.actor_calls import Receipt
from raykorn.protocol.backend import Exited
from raykorn.protocol.errors import BadInput, KeyReused, RaykornError, Unavailable, quote
from raykorn.protocol.jobs import (
    CANCELLED,
    CLIENT_GONE,
    DELETED_REQUEST,
    FAILED,
    SUCCEEDED,
    Requester,
    Spec,
    parse_id,
)
from raykorn.protocol.units import show_duration

WAITING_WINDOW = 1000  # how many tasks of one job may exist and not be running
MAX_LIVE_TASKS = 1_000_000  # with so many unfinished jobs and tasks, submissions are refused
JOBS_PER_TURN = 2000  # how many may get their next tasks, or lose a dependency, in one turn
LONGEST_BACKOFF = 300.0
FAILED_ON_KEPT = 20  # how many nodes `Task.failed_on` lists


class JobController:
    def __init__(self, state: State, journal: JournalReader, drains_bad_nodes: bool) -> None:
        self._state = state
        self._journal = journal
        self._admitting: dict[str, Job] = {}  # jobs that the core has not accepted yet, by request
        # By job number: tasks that were done before their job was accepted and could be journalled.
        self._ended_early: dict[int, list[Task]] = {}
        self._dependencies = Dependencies(state, journal)
        # By number: the jobs that may have tasks to create, or to ask for, in the next turn.
        self.needs_expansion: OrderedDict[int, Job] = OrderedDict()
        self.jobs_per_queue: Counter[str] = Counter()  # how many unfinished jobs each queue has
        self.queue_emptied = False  # a queue has lost its last job since the last turn
        self.attempts = Attempts(state, self._retry_or_finish)
        self.drains = Drains(state, self.attempts)
        self.bad_nodes = BadNodes(state, self.attempts.asks, self.drains, drains_bad_nodes)

    # Admission

    def submit(self, request: str, spec: Spec, owner: Requester, by: Requester) -> None:
        """The answer is a reply under `request`, once the job has a queue and is committed."""
        state = self._state
        if request in self._admitting:
            return
        unsaved = (job for job in state.changed_jobs.values() if job.request == request)
        if known := next(unsaved, None) or self._journal.job_for(request):
            reused = KeyReused(f"this Idempotency-Key has made {known.id}, from another request")
            receipt = Receipt(known.id, known.queue, [])
            state.replies.append((request, receipt if known.was_submitted_as(spec) else reused))
            return
        if refusal := self._reason_to_refuse(spec):
            state.replies.append((request, refusal))
            return
        state.counters.job += 1
        state.counters_changed = True
        job = Job(state.counters.job, request, spec, owner.user, owner.groups, state.now)
        job.submitted_by, job.held_by = by, owner.user if spec.hold else ""
        job.is_admins = owner.is_admin
        job.waiting_for = [id for id in spec.dependencies if parse_id(id)[0] in state.jobs]
        self._admitting[request] = job
        self.add(job)
        if state.core_knows(job):
            state.core.send(translate.application(job))

    def is_admitting(self, request: str) -> bool:
        return request in self._admitting

    def add(self, job: Job) -> None:
        """Track a job, whether new or from the journal."""
        self._state.jobs[job.number] = self.needs_expansion[job.number] = job
        self._state.tasks[job.number] = {}
        self._state.uncreated += job.spec.count - job.expanded
        if job.queue:
            self.jobs_per_queue[job.queue] += 1
            self._state.budgets.watch(job.queue)
        if job.avoided:  # the suspicion has gone with the previous shim
            self.bad_nodes.avoidance.track(job, self._state.now)
        self._dependencies.add(job)
        self.drains.plan(job)

    def accepted(self, message: m.Accepted) -> None:
        state = self._state
        # If the job has ended meanwhile, its `RemoveApp` is already on the way to the core.
        job = state.jobs.get(parse_id(message.app)[0])
        if job is None or job.queue:
            return
        by = job.submitted_by.user if job.submitted_by else job.user
        job.accepted, job.submitted_by, job.has_trace = state.now, None, True
        self.set_queue(job, message.queue)
        del self._admitting[job.request]
        if message.time_limit and not job.spec.time_limit:
            job.change_spec(time_limit=message.time_limit)
            self.attempts.asks.update(job)
            self.drains.plan(job)
        state.events.append(history.submission(job, by))
        state.spans.append(job_spans.submission(job))
        state.spans += (task_spans.submission(job, one) for one in task_spans.uncreated_tasks(job))
        if job.held_by:
            state.record_change(job, EventKind.HELD, f"held by {job.user}", job.user)
        if by != job.user:
            state.log_admin(by, "rerun", job.spec.rerun_of, f"{job.user}'s job: rerun as {job.id}")
        for task in [*self._ended_early.pop(job.number, ()), *state.tasks[job.number].values()]:
            state.save(task)
            self._trace_submission(task)
        unknown = [name for name in job.spec.exclude if name not in state.nodes][:3]
        warnings = message.warnings + [f"there is no node {quote(n)} to exclude" for n in unknown]
        if job.spec.exclude and state.nodes.keys() <= set(job.spec.exclude):
            warnings.append("it excludes every node, so the job will wait")
        state.replies.append((job.request, Receipt(job.id, job.queue, warnings)))

    def set_queue(self, job: Job, queue: str) -> None:
        self._leave_queue(job)
        job.queue = queue
        self.jobs_per_queue[queue] += 1
        self._state.budgets.watch(queue)
        self._state.save(job)

    def _leave_queue(self, job: Job) -> None:
        if job.queue:
            self.jobs_per_queue[job.queue] -= 1
            if not self.jobs_per_queue[job.queue]:
                del self.jobs_per_queue[job.queue]
                self.queue_emptied = True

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
        return self._dependencies.refusal(spec)

    # Tasks

    def advance(self) -> None:
        for _ in range(JOBS_PER_TURN):
            if not self.has_work:
                break
            if not self._dependencies.unsettled:
                self._expand(self.needs_expansion.popitem(last=False)[1])
                continue
            job, reason = self._dependencies.settle_next()
            if reason:
                self.cancel(job.number, None, reason)
            elif job.finished is None:
                self.needs_expansion[job.number] = job
        self.drains.advance()
        self.bad_nodes.avoidance.advance()
        self.attempts.advance()

    def look_again(self, number: int) -> None:
        """The job may now have tasks to create, or to ask for."""
        if job := self._state.jobs.get(number):
            self.needs_expansion[number] = job

    def next_timer(self) -> float | None:
        own = (self.drains.next_timer(), self.bad_nodes.avoidance.timers.deadline())
        return self._state.now if self.has_work else earliest(self.attempts.next_timer(), *own)

    @property
    def has_work(self) -> bool:
        """Whether another turn should follow at once."""
        state = self._state
        may_ask = state.core.peer_epoch and state.unsent_jobs is None and not state.core.congested
        return bool(self._dependencies.unsettled or (self.needs_expansion and may_ask))

    def _trace_submission(self, task: Task) -> None:
        if not task_spans.has_early_root(job := self._state.jobs[task.job], task):
            self._state.spans.append(task_spans.submission(job, task))

    def _expand(self, job: Job) -> None:
        """Create the job's next tasks: a whole gang, or as many as the window allows."""
        state, count = self._state, job.spec.count
        if job.waiting_for or job.cancel:
            return
        self.attempts.asks.ask_for_held(job)
        not_running = len(state.tasks[job.number]) - job.running
        to_create = count if job.spec.gang else WAITING_WINDOW - not_running
        is_first = not job.expanded
        indexes = job.spec.indexes(range(job.expanded, job.expanded + to_create))
        if not indexes:
            return
        now = state.now
        tasks = [Task(job.number, index, 1, Stage.WAITING, now, began=now) for index in indexes]
        job.expanded += len(indexes)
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
                if is_first and job.spec.dependencies:
                    state.spans.append(task_spans.dependency(job, task, state.now))
        for index in [index for index in job.skipped if index <= indexes[-1]]:
            job.skipped.remove(index)
            self.cancel(job.number, index, "cancelled")

    def _open(self, tasks: list[Task]) -> None:
        """Begin a new attempt of a lone task or a gang."""
        job = self._state.jobs[tasks[0].job]
        is_held = tasks[0].stage is Stage.WAITING and not self.attempts.asks.may_ask(job)
        for task in tasks:
            if is_held:
                task.move_to(Stage.HELD, task.since)
            self._state.save(task)
            self._state.new_attempts.add(task)
        self.track(tasks)

    def track(self, tasks: list[Task]) -> None:
        """The attempt of a lone task or a gang, whether new or from the journal."""
        self.attempts.open(tasks)
        if node := tasks[0].avoided:
            until = tasks[0].since + self.bad_nodes.time_to_avoid(node)
            self.bad_nodes.avoidance.track(tasks[0], until)

    def cancel(self, number: int, index: int | None, reason: str) -> None:
        """Cancel a job, or one of its tasks. What has finished already is left as it is."""
        state = self._state
        if (job := state.jobs.get(number)) is None:
            return
        tasks = state.tasks[number]
        if index is None and not job.cancel:
            job.cancel, job.reason = True, reason
        elif index is not None and job.is_yet_to_create(index):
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
        suspect = self.bad_nodes.attempt_ended(job, tasks)
        failures = tasks[0].failures
        self.needs_expansion[job.number] = job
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
            self._open(self._retry(tasks, Outcome.INTERRUPTED, delay=1.0 if never_ran else 0.0))
        elif failures < job.spec.retries:
            self._retry_after_failure(job, tasks, suspect)
        else:
            self._finish_tasks(job, tasks)

    def _retry_after_failure(self, job: Job, tasks: list[Task], suspect: str) -> None:
        """`suspect` is the node that may be to blame, if any."""
        state, failures = self._state, tasks[0].failures + 1
        delay = min(2.0 ** (failures - 1), LONGEST_BACKOFF)
        retry = self._retry(tasks, Outcome.FAILED, delay)
        avoids = bool(suspect) and self.bad_nodes.avoidance.is_possible(job, tasks, suspect)
        for task in retry:
            task.failures, task.avoided = failures, suspect if avoids else ""
            task.failed_on = (
                [*task.failed_on, suspect][-FAILED_ON_KEPT:] if suspect else task.failed_on
            )
        text = f"retry {failures} of {job.spec.retries}, in {show_duration(delay)}"
        blamed = retry[tasks.index(_blamed(tasks, Outcome.FAILED))]
        state.events.append(history.of_attempt(job, blamed, state.now, EventKind.RETRIED, text))
        self._open(retry)

    def _retry(self, tasks: list[Task], cause: Outcome, delay: float) -> list[Task]:
        """The records of the next attempt."""
        blamed = _blamed(tasks, cause)
        who = f"{blamed.id}: " if len(tasks) > 1 else ""
        now = self._state.now
        unfenced = list(dict.fromkeys(lost for old in tasks for lost in old.unfenced))
        return [
            Task(
                job=old.job,
                index=old.index,
                attempt=old.attempt + 1,
                stage=Stage.DELAYED if delay or unfenced else Stage.WAITING,
                since=now + delay,
                failures=old.failures,
                failed_on=old.failed_on,
                runs=old.runs,
                reason=f"attempt {blamed.attempt} ended: {who}{blamed.reason}",
                began=now,
                delayed=now if delay or unfenced else 0.0,
                unfenced=unfenced if old is tasks[0] else unfenced[:1],  # the first waits for all
            )
            for old in tasks
        ]

    def _finish_tasks(self, job: Job, tasks: list[Task]) -> None:
        state = self._state
        for task in tasks:
            if task.outcome is Outcome.INTERRUPTED:
                task.outcome = Outcome.CANCELLED
                task.reason = job.reason if job.cancel else "cancelled"
            task.unfenced = []
            state.move(task, Stage.DONE)
            del state.tasks[job.number][task.index]
            result = str(task.outcome)
            job.results[result] = job.results.get(result, 0) + 1
            if task.outcome is Outcome.FAILED and not job.reason:
                job.reason = (
                    task.reason
                    if job.spec.count == 1 and not task.index
                    else f"{task.id}: {task.reason}"
                )
            if job_spans.shows(job, task):
                state.spans.append(job_spans.task(job, task, state.now))
            if not job.queue:
                self._ended_early.setdefault(job.number, []).append(task)
        state.save(job)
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
            for task in task_spans.uncreated_tasks(job):
                self._trace_submission(task)
                state.spans.append(task_spans.dependency(job, task, state.now, job.reason))
        job.finished, job.held_by = state.now, ""
        if job.queue:
            state.events.append(history.ending(job))
            state.spans += [*job_spans.missing_root(job), job_spans.whole(job, state.now)]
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
        for task in self._ended_early.pop(job.number, ()):  # their asks have been traced
            self._state.spans.append(task_spans.submission(job, task, job.reason))
        for part in (self.attempts.slots, self.attempts.asks, self.drains, self.bad_nodes):
            part.forget_job(job)
        self.withdraw(job.request, BadInput(f"the job ended before it had a queue: {job.reason}"))
        self._leave_queue(job)
        self._dependencies.finished(job)


def _blamed(tasks: list[Task], cause: Outcome) -> Task:
    return max(tasks, key=lambda task: (task.outcome is cause, bool(task.reason)))


def _has_had_terminal(tasks: list[Task]) -> bool:
    return tasks[0].index == 0 and tasks[0].started is not None
