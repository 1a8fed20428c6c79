"""Records applications and pods as the journal's jobs and tasks, and traces their progress.

The CLI and the console read these records. Recovery does not depend on them: it uses them only to
keep the ids, queues and grants that the previous shim had.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from raykorn.actors.shim import history, task_spans
from raykorn.actors.shim.budgets.counter import Budgets
from raykorn.actors.store.records import (
    AdminEntry,
    Changes,
    Counters,
    EventKind,
    Job,
    Outcome,
    Stage,
    Task,
    Use,
)
from raykorn.actors.store.usage import UsageReader
from raykorn.protocol.jobs import CANCELLED, FAILED, SUCCEEDED, Spec, task_id
from raykorn.protocol.kubernetes.contract import is_placeholder
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.kubernetes.size import pod_size
from raykorn.protocol.messages import AddApp, PastUse, SpentBudgets
from raykorn.tracing.spans import START, WAIT, SpanRecord

# In the order in which a pod passes through them. Only jobs' tasks have the other two.
_STAGES: list[Stage] = [stage for stage in Stage if stage not in (Stage.HELD, Stage.QUEUED)]
_SPAN_OF_STAGE = {Stage.WAITING: WAIT, Stage.STARTING: START}


class Recorder:
    def __init__(
        self,
        journalled: Changes,
        spans: list[SpanRecord],
        now: float,
        recorded_use: UsageReader,
    ) -> None:
        assert journalled.settings, "the launcher stores a configuration before the first start"
        self.now = now  # the time of the input that is being handled
        self.settings = journalled.settings
        self.past_usage = journalled.past  # the core's last usage checkpoint
        self._counters = journalled.counters or Counters()
        self._spans = spans  # gathered for the next turn

        # What the next commit must write.
        self.settings_changed = False
        self._changes = Changes()  # all but the jobs, the tasks and the settings
        self._changed_jobs: dict[int, Job] = {}  # by number
        self._changed_tasks: dict[tuple[int, int], Task] = {}  # by job and index

        # The previous shim's records, until recovery matches them to applications and pods.
        self._old_jobs = {job.app: job for job in journalled.jobs}
        self._old_jobs_by_number = {job.number: job for job in journalled.jobs}
        self._old_tasks = {(task.job, task.uid): task for task in journalled.tasks}

        jobs = self._old_jobs_by_number
        self._running = {t: jobs[t.job] for t in journalled.tasks if t.started is not None}
        self.budgets = Budgets(recorded_use, lambda: self._changes.uses, self._running_uses)
        self.budgets.configure(self.settings.config)

    def job_for(self, request: AddApp, first: Pod) -> Job:
        """The application's record from before a restart, or else a new one."""
        if job := self._old_jobs.pop(request.id, None):
            return job
        self._counters.job += 1
        self._changes.counters = self._counters
        images = [container.image for container in first.spec.containers] or [""]
        spec = Spec(images, pod_size(first), request.id, count=0, priority=first.spec.priority)
        job = Job(
            number=self._counters.job,
            request=f"pods/{self._counters.job}",
            spec=spec,
            user=request.user,
            groups=request.groups,
            submitted=self.now,
            accepted=self.now,
            app=request.id,
        )
        self._save(job)
        return job

    def task_for(self, job: Job, pod: Pod) -> Task:
        """The pod's record from before a restart, or else a new one."""
        if task := self._old_tasks.pop((job.number, pod.metadata.uid), None):
            return task
        task = Task(
            job=job.number,
            index=job.spec.count,
            attempt=1,
            stage=Stage.DELAYED,
            since=self.now,
            pod=pod.path,
            uid=pod.metadata.uid,
            resources=pod_size(pod),
            created=self.now,
        )
        job.spec = replace(job.spec, count=job.spec.count + 1)
        self._save(job, task)
        if job.queue:
            self._spans.append(task_spans.submission(job, task))
        return task

    def accept(self, job: Job, queue: str, tasks: Iterable[Task]) -> Iterator[None]:
        """Yields after each task."""
        if not job.queue:
            job.queue, job.accepted = queue, self.now
            self.budgets.watch(queue)
            self._save(job)
            for task in tasks:
                self._spans.append(task_spans.submission(job, task))
                if task in self._running:
                    self.budgets.started(job.use(task, self.now))
                yield

    def update(
        self,
        job: Job,
        task: Task,
        stage: Stage,
        node: str = "",
        reason: str = "",
        waited_for: str = "",
    ) -> None:
        """Record the stage that a pod is in, its node, and why it is held or is stopping."""
        if (task.stage, task.node, task.reason) == (stage, node, reason):
            return
        if task.stage is not stage:
            if node and (name := _SPAN_OF_STAGE.get(task.stage)):
                about = {"waited_for": waited_for}
                self._spans.append(
                    task_spans.span(job, task, name, task.since, self.now, more=about)
                )
            self._catch_up(task, stage)
        task.node, task.reason = node, reason
        if stage in (Stage.RUNNING, Stage.STOPPING) and task.started is None:
            task.started, job.started = self.now, job.started or self.now
            job.running += 1
            self._running[task] = job
            self.budgets.started(job.use(task, self.now))
        self._save(job, task)

    def next_attempt(self, job: Job, task: Task) -> None:
        """Each ask for a pod counts as an attempt, so that each has a key of its own."""
        task.attempt += 1
        self._save(job, task)

    def nominate(self, job: Job, task: Task, node: str) -> None:
        task.nominated_node = node
        self._save(job, task)

    def end(self, job: Job, task: Task, pod: Pod | None) -> None:
        """The pod has finished or was deleted. `pod` is its last state, if that is known."""
        task.outcome, task.reason = _outcome(task, pod)
        task.finished = self.now
        if task.started is not None:
            job.running -= 1
            del self._running[task]
            self._changes.uses.append(use := job.use(task, self.now))
            self.budgets.ended(use)
            self._spans.append(task_spans.run(job, task, self.now))
        task.move_to(Stage.ENDED, self.now)
        task.move_to(Stage.DONE, self.now)
        if task.outcome is Outcome.FAILED or task.reason.startswith(history.PREEMPTED_BY):
            self._changes.events += history.of_task(job, task)
        job.results[task.outcome.value] = job.results.get(task.outcome.value, 0) + 1
        self._save(job, task)

    def finish(self, job: Job, failure: str = "") -> None:
        """Controllers retry their pods, so one that succeeded outweighs those that failed."""
        if failure:
            job.state, job.reason = FAILED, failure
        elif SUCCEEDED in job.results:
            job.state, job.reason = SUCCEEDED, ""
        elif FAILED in job.results:
            job.state, job.reason = FAILED, "its pods failed"
        else:
            job.state, job.reason = CANCELLED, "its pods were deleted"
        job.finished = self.now
        self._changes.events.append(history.ending(job))
        self._save(job)

    def end_unmatched(self, pods: Mapping[str, Pod]) -> Iterator[None]:
        """End the records of the pods that ended while no shim was running. Yields after each."""
        for task in self._old_tasks.values():
            self.end(self._old_jobs_by_number[task.job], task, pods.get(task.uid))
            yield
        for job in self._old_jobs.values():
            self.finish(job)
            yield
        self._old_jobs, self._old_jobs_by_number, self._old_tasks = {}, {}, {}

    def log_admin(self, user: str, action: str, subject: str, text: str) -> None:
        self._changes.admin_log.append(AdminEntry(self.now, user, action, subject, text))

    def record_cancel(self, job: Job, index: int | None, user: str) -> None:
        text = f"{'' if index is None else task_id(job.id, index)} cancelled by {user}".lstrip()
        self._changes.events.append(history.of_job(job, self.now, EventKind.STOPPING, text))
        if user != job.user:
            self.log_admin(user, "cancel", job.id, f"{job.user}'s job: {text}")

    def count_budgets(self) -> SpentBudgets | None:
        """Recount if that is due. Returns a message for the core if the result is news to it."""
        message = self.budgets.advance(self.now)
        if (news := self.budgets.news(self.settings, self.now)) is not None:
            self._changes.events += news
            self.settings_changed = True
        return message

    def _running_uses(self) -> Iterator[Use]:
        return (job.use(task, self.now) for task, job in self._running.items())

    def checkpoint_usage(self, past: list[PastUse]) -> None:
        self.past_usage = self._changes.past = past

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        changes.jobs = list(self._changed_jobs.values())
        changes.tasks = list(self._changed_tasks.values())
        changes.settings = self.settings if self.settings_changed else None
        self._changed_jobs, self._changed_tasks, self.settings_changed = {}, {}, False
        return changes

    def _catch_up(self, task: Task, stage: Stage) -> None:
        """Take the task to the stage that its pod is in, by the transitions that jobs' tasks make.

        A pod may be several stages ahead: it can be bound by the time that the shim first sees it.
        It may also be behind, as after a failed bind. The task then ends and starts over.
        """
        if _STAGES.index(stage) < _STAGES.index(task.stage):
            task.move_to(Stage.ENDED, self.now)
            task.move_to(Stage.DELAYED, self.now)
        while task.stage is not stage:
            task.move_to(_STAGES[_STAGES.index(task.stage) + 1], self.now)

    def _save(self, job: Job, task: Task | None = None) -> None:
        self._changed_jobs[job.number] = job
        if task:
            self._changed_tasks[job.number, task.index] = task


def _outcome(task: Task, pod: Pod | None) -> tuple[Outcome, str]:
    """How a pod's task ended, and why. A placeholder neither succeeds nor fails."""
    status = pod.status if pod and not is_placeholder(pod) else None
    if status and status.phase == "Succeeded":
        return Outcome.SUCCEEDED, ""
    if task.stage is Stage.STOPPING and task.reason:  # it was evicted
        return Outcome.CANCELLED, task.reason
    if status and status.phase == "Failed":
        return Outcome.FAILED, f"the pod failed: {status.reason}".removesuffix(": ")
    return Outcome.CANCELLED, "the pod was deleted"
