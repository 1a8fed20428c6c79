"""Applications and pods as the journal's jobs and tasks, for the commands, the console and traces.

Recovery does not depend on it. What it finds there only keeps ids, queues and grants as they were.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from raykorn.actors.shim import task_spans
from raykorn.actors.store.records import Changes, Counters, Job, Outcome, Stage, Task
from raykorn.protocol.jobs import CANCELLED, FAILED, SUCCEEDED, Spec
from raykorn.protocol.kubernetes.contract import is_placeholder
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.kubernetes.size import pod_size
from raykorn.protocol.messages import AddApp, PastUse
from raykorn.tracing.spans import START, WAIT, SpanRecord


class Mirror:
    def __init__(self, journalled: Changes, traced: list[SpanRecord], now: float) -> None:
        assert journalled.settings, "the launcher stores a configuration before the first start"
        self.now = now
        self.settings = journalled.settings
        self.settings_changed = False
        self.past = journalled.past
        self._counters = journalled.counters or Counters()
        self._traced = traced
        self._changes = Changes()
        self._jobs: dict[int, Job] = {}
        self._tasks: dict[tuple[int, int], Task] = {}
        # From before this shim, until their applications and pods claim them.
        self._old_jobs = {job.app: job for job in journalled.jobs}
        self._old_by_number = {job.number: job for job in journalled.jobs}
        self._old_tasks = {(task.job, task.uid): task for task in journalled.tasks}

    def job_for(self, request: AddApp, first: Pod) -> Job:
        if job := self._old_jobs.pop(request.id, None):
            return job
        self._counters.job += 1
        self._changes.counters = self._counters
        images = [container.image for container in first.spec.containers] or [""]
        spec = Spec(images, pod_size(first), request.id, count=0, priority=first.spec.priority)
        number = self._counters.job
        job = Job(
            number,
            f"pods/{number}",
            spec,
            request.user,
            request.groups,
            self.now,
            accepted=self.now,
            app=request.id,
        )
        return self.save(job)

    def task_for(self, job: Job, pod: Pod) -> Task:
        if task := self._old_tasks.pop((job.number, pod.metadata.uid), None):
            return task
        task = Task(
            job.number,
            job.spec.count,
            1,
            Stage.DELAYED,
            self.now,
            pod=pod.path,
            uid=pod.metadata.uid,
        )
        task.resources, task.created = pod_size(pod), self.now
        job.spec = replace(job.spec, count=job.spec.count + 1)
        self._save(job, task)
        if job.queue:
            self._traced.append(task_spans.submission(job, task))
        return task

    def accept(self, job: Job, queue: str, tasks: list[Task]) -> None:
        if not job.queue:
            job.queue, job.accepted = queue, self.now
            self._traced += [task_spans.submission(self.save(job), task) for task in tasks]

    def move(
        self,
        job: Job,
        task: Task,
        stage: Stage,
        node: str = "",
        reason: str = "",
        waited_for: str = "",
    ) -> None:
        if (task.stage, task.node, task.reason) == (stage, node, reason):
            return
        if task.stage is not stage:
            ended = {Stage.WAITING: WAIT, Stage.STARTING: START}.get(task.stage)
            if ended and node:
                about = {"waited_for": waited_for}
                self._traced.append(
                    task_spans.phase(job, task, ended, task.since, self.now, more=about)
                )
            task.since = self.now
        task.stage, task.node, task.reason = stage, node, reason
        if stage in (Stage.RUNNING, Stage.STOPPING) and task.started is None:
            task.started, job.started = self.now, job.started or self.now
            job.running += 1
        self._save(job, task)

    def renew(self, job: Job, task: Task) -> None:
        """Each ask of a pod is an attempt, with a key of its own."""
        task.attempt += 1
        self._save(job, task)

    def claim(self, job: Job, task: Task, node: str) -> None:
        task.nominated_node = node
        self._save(job, task)

    def end(self, job: Job, task: Task, pod: Pod | None) -> None:
        phase = pod.status.phase if pod and not is_placeholder(pod) else ""
        task.outcome = {"Succeeded": Outcome.SUCCEEDED, "Failed": Outcome.FAILED}.get(
            phase, Outcome.CANCELLED
        )
        if task.stage is Stage.STOPPING and task.reason and phase != "Succeeded":
            task.outcome = Outcome.CANCELLED
        else:
            cause = f"the pod failed: {pod and pod.status.reason}".removesuffix(": ")
            task.reason = {"Succeeded": "", "Failed": cause}.get(phase, "the pod was deleted")
        task.finished = self.now
        if task.started is not None:
            job.running -= 1
            self._changes.uses.append(job.use(task, self.now))
            self._traced.append(task_spans.run(job, task, self.now))
        task.stage, task.since = Stage.DONE, self.now
        job.results[task.outcome.value] = job.results.get(task.outcome.value, 0) + 1
        self._save(job, task)

    def finish(self, job: Job, failure: str = "") -> None:
        """Controllers retry their pods, so one that succeeded outweighs those that failed."""
        job.state = next(
            (state for state in (SUCCEEDED, FAILED) if state in job.results), CANCELLED
        )
        job.reason = {FAILED: "its pods failed", CANCELLED: "its pods were deleted"}.get(
            job.state, ""
        )
        if failure:
            job.state, job.reason = FAILED, failure
        job.finished = self.now
        self.save(job)

    def close_unclaimed(self, pods: Mapping[str, Pod]) -> None:
        """What ended while no shim ran."""
        for task in self._old_tasks.values():
            self.end(self._old_by_number[task.job], task, pods.get(task.uid))
        for job in self._old_jobs.values():
            self.finish(job)
        self._old_jobs, self._old_by_number, self._old_tasks = {}, {}, {}

    def remember(self, past: list[PastUse]) -> None:
        self.past = self._changes.past = past

    def save(self, job: Job) -> Job:
        self._jobs[job.number] = job
        return job

    def take_changes(self) -> Changes:
        changes, self._changes = self._changes, Changes()
        changes.jobs, changes.tasks = list(self._jobs.values()), list(self._tasks.values())
        changes.settings = self.settings if self.settings_changed else None
        self._jobs, self._tasks, self.settings_changed = {}, {}, False
        return changes

    def _save(self, job: Job, task: Task) -> None:
        self._tasks[self.save(job).number, task.index] = task
