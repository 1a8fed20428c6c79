"""Records applications and pods as the journal's jobs and tasks, and traces their progress.

The CLI and the console read these records. Recovery does not depend on them: it uses them only to
keep the ids, queues and grants that the previous shim had.
"""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from raykorn.actors.shim import history, job_spans, task_spans
from raykorn.actors.shim.budgets.counter import Budgets
from raykorn.actors.shim.checkpoints import Checkpoints
from raykorn.actors.store.records import (
    FIRST_PLACEHOLDER,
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
from raykorn.protocol.kubernetes.app_record import AppRecord
from raykorn.protocol.kubernetes.contract import is_placeholder
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.kubernetes.size import pod_size
from raykorn.protocol.messages import AddApp, SpentBudgets
from raykorn.tracing.spans import START, SpanRecord

# In the order in which a pod passes through them. Only jobs' tasks have the other two.
_STAGES: list[Stage] = [stage for stage in Stage if stage not in (Stage.HELD, Stage.QUEUED)]
GANG_TIMED_OUT = "ResourceReservationTimeout"  # the reason of the pods of a hard gang that failed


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
        self.checkpoints = Checkpoints(journalled)
        self._counters = journalled.counters or Counters()
        # The journal knows every pod up to this time. One of an earlier release does not say.
        self._seen_until = self._counters.newest_pod or (now if self._counters.job else -1.0)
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
        return self._new_job(request, first)

    def unmatched_jobs(self) -> Iterable[Job]:
        return self._old_jobs.values()

    def has_seen(self, pod: Pod) -> bool:
        """Whether an earlier shim on this journal made a record of the pod."""
        return pod.created <= self._seen_until

    def _new_job(self, request: AddApp, first: Pod) -> Job:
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
            submitted=self.now if request.since is None else request.since,
            accepted=self.now,
            app=request.id,
        )
        self._save(job)
        return job

    def task_for(self, job: Job, pod: Pod) -> Task:
        """The pod's record from before a restart, or else a new one."""
        if task := self._old_tasks.pop((job.number, pod.metadata.uid), None):
            return task
        task = self._new_task(job, pod)
        if job.queue:
            self._spans.append(task_spans.submission(job, task))
        return task

    def _new_task(self, job: Job, pod: Pod) -> Task:
        if is_placeholder(pod):
            index, job.placeholders = FIRST_PLACEHOLDER + job.placeholders, job.placeholders + 1
        else:
            index, job.spec = job.spec.count, replace(job.spec, count=job.spec.count + 1)
        if pod.created > (self._counters.newest_pod or 0):
            self._counters.newest_pod, self._changes.counters = pod.created, self._counters
        task = Task(
            job=job.number,
            index=index,
            attempt=1,
            stage=Stage.DELAYED,
            since=self.now,
            pod=pod.path,
            uid=pod.metadata.uid,
            resources=pod_size(pod),
            created=self.now,
            began=self.now,
        )
        self._save(job, task)
        return task

    def add_finished_job(self, app: str, record: AppRecord, pods: list[Pod]) -> Iterator[None]:
        """For a run that ended before this journal knew of it. Yields after each pod."""
        request = AddApp(app, record.user, record.groups, since=min(record.submitted, self.now))
        job = self._new_job(request, pods[0])
        job.queue, job.accepted = record.queue, job.submitted
        yield from self.add_finished_tasks(job, pods)
        failures = (pod.status.message for pod in pods if pod.status.reason == GANG_TIMED_OUT)
        _conclude(job, next(failures, ""), min(max(pod.last_change for pod in pods), self.now))
        self._save(job)

    def add_finished_tasks(self, job: Job, pods: list[Pod]) -> Iterator[None]:
        """They are no news, so they make no events for webhooks, and no spans."""
        for pod in pods:
            task = self._new_task(job, pod)
            task.node, task.finished = pod.spec.node_name, min(pod.last_change, self.now)
            if task.node:
                task.started = min(pod.bound_at or pod.created, task.finished)
                job.started = min(job.started or task.started, task.started)
                self._changes.uses.append(job.use(task, task.finished))
            self._mark_done(job, task, pod)
            yield
        if pods:
            self.budgets.configure(self.settings.config)  # so that they are counted again

    def accept(self, job: Job, queue: str, tasks: Iterable[Task]) -> Iterator[None]:
        """Yields after each task."""
        if not job.queue:
            job.queue, job.accepted, job.has_trace = queue, self.now, True
            self.budgets.watch(queue)
            self._save(job)
            self._spans.append(job_spans.submission(job))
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
        bound_at: float | None = None,
    ) -> None:
        """Record the stage that a pod is in, its node, and why it is held or is stopping.

        `bound_at` is for a pod that this shim did not bind itself.
        """
        if (task.stage, task.node, task.reason) == (stage, node, reason):
            return
        if task.stage is not stage:
            has_just_begun = task.since < task.began == self.now  # `next_attempt` has traced it
            if not (stage is Stage.DELAYED and has_just_begun):
                self._trace_phase(job, task, waited_for)
            self._catch_up(task, stage)
        task.node, task.reason = node, reason
        if stage in (Stage.RUNNING, Stage.STOPPING) and task.started is None:
            task.started = min(bound_at or self.now, self.now)
            if not task.is_placeholder:
                job.started = min(job.started or task.started, task.started)
                job.running += 1
            self._running[task] = job
            self.budgets.started(job.use(task, self.now))
        self._save(job, task)

    def next_attempt(self, job: Job, task: Task) -> None:
        """Each ask for a pod counts as an attempt, so that each has a key of its own."""
        self._trace_phase(job, task)
        self._spans.append(task_spans.attempt(job, task, self.now))
        task.attempt, task.began = task.attempt + 1, self.now
        self._save(job, task)

    def _trace_phase(self, job: Job, task: Task, waited_for: str = "") -> None:
        """Close the span of the stage that the pod leaves, or in which its attempt ends."""
        start = task_spans.phase_start(task)
        if task.stage is Stage.WAITING:
            self._spans.append(task_spans.wait(job, task, self.now, waited_for=waited_for))
        elif task.stage is Stage.STARTING and start == task.since:
            self._spans.append(task_spans.span(job, task, START, start, self.now))

    def nominate(self, job: Job, task: Task, node: str) -> None:
        task.nominated_node = node
        self._save(job, task)

    def end(self, job: Job, task: Task, pod: Pod | None, at: float | None = None) -> None:
        """The pod has finished or was deleted. `pod` is its last state, if that is known."""
        task.finished = min(max(at or self.now, task.started or 0), self.now)
        self._trace_phase(job, task)
        self._mark_done(job, task, pod)
        self._spans.append(task_spans.attempt(job, task, self.now))
        if not job.queue:
            self._spans.append(task_spans.submission(job, task))
        if job_spans.shows(job, task):
            self._spans.append(job_spans.task(job, task, self.now))
        if task.started is not None:
            job.running -= not task.is_placeholder
            del self._running[task]
            self._changes.uses.append(use := job.use(task, task.finished))
            self.budgets.ended(use)
            self._spans.append(task_spans.run(job, task, task.finished))
        is_news = task.outcome is Outcome.FAILED or task.reason.startswith(history.PREEMPTED_BY)
        if is_news and not task.is_placeholder:
            self._changes.events += history.of_task(job, task)

    def _mark_done(self, job: Job, task: Task, pod: Pod | None) -> None:
        task.outcome, task.reason = _outcome(task, pod)
        task.move_to(Stage.ENDED, self.now)
        task.move_to(Stage.DONE, self.now)
        if not task.is_placeholder:
            job.results[task.outcome.value] = job.results.get(task.outcome.value, 0) + 1
        self._save(job, task)

    def finish(self, job: Job, failure: str = "") -> None:
        _conclude(job, failure, self.now)
        self._changes.events.append(history.ending(job))
        if job.queue:
            self._spans += [*job_spans.missing_root(job), job_spans.whole(job, self.now)]
        self._save(job)

    def end_unmatched(self, pods: Mapping[str, Pod]) -> Iterator[None]:
        """End the records of the pods that ended while no shim was running. Yields after each."""
        for task in self._old_tasks.values():
            pod = pods.get(task.uid)
            ended_at = pod.last_change if pod and pod.condition("Ready").status == "False" else None
            self.end(self._old_jobs_by_number[task.job], task, pod, ended_at)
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

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        self.checkpoints.move_unsaved_to(changes)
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


def _conclude(job: Job, failure: str, at: float) -> None:
    """Controllers retry their pods, so one that succeeded outweighs those that failed."""
    if failure:
        job.state, job.reason = FAILED, failure
    elif SUCCEEDED in job.results:
        job.state, job.reason = SUCCEEDED, ""
    elif FAILED in job.results:
        job.state, job.reason = FAILED, "its pods failed"
    else:
        job.state, job.reason = CANCELLED, "its pods were deleted"
    job.finished = at


def _outcome(task: Task, pod: Pod | None) -> tuple[Outcome, str]:
    """How a pod's task ended, and why. A placeholder neither succeeds nor fails."""
    real = pod if pod and not is_placeholder(pod) else None
    if real and real.status.phase == "Succeeded":
        return Outcome.SUCCEEDED, ""
    if task.stage is Stage.STOPPING and task.reason:  # it was evicted
        return Outcome.CANCELLED, task.reason
    # The kubelet also marks a pod as failed when its deletion has killed its containers.
    if real and real.status.phase == "Failed" and not real.metadata.deletion_timestamp:
        return Outcome.FAILED, f"the pod failed: {real.status.reason}".removesuffix(": ")
    return Outcome.CANCELLED, "the pod was deleted"
