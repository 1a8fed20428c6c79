"""`hold`, `release`, `requeue` and `cancel`. The API has checked the user's access."""

from raykorn.actors.shim.jobs.controller import JobController
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import EventKind, Job, Stage, Task
from raykorn.protocol.controls import Control, ControlResult, Target
from raykorn.protocol.jobs import task_id

REQUEUES_KEPT = 20  # how many of a job's latest are known again if they are repeated
CHANGED, UNCHANGED = ControlResult(True), ControlResult(False)


class Controls:
    def __init__(self, state: State, jobs: JobController) -> None:
        self._state = state
        self._jobs = jobs

    def apply(self, control: Control) -> list[ControlResult]:
        act = {
            "hold": self._hold,
            "release": self._release,
            "requeue": self._requeue,
            "cancel": self._cancel,
        }[control.action]
        results = []
        for target in control.targets:
            job = self._state.jobs.get(target.job)
            if job is None or (job.cancel and control.action != "cancel"):
                results.append(UNCHANGED)
            else:
                results.append(act(control, job, target))
        return results

    def _hold(self, control: Control, job: Job, target: Target) -> ControlResult:
        """An admin's hold replaces the owner's, which the owner could release."""
        if job.held_by and not (job.held_by == job.user != control.user):
            return UNCHANGED
        job.held_by = control.user
        self._record(control, job, EventKind.HELD, "held")
        self._jobs.attempts.hold_excess(job)
        return CHANGED

    def _release(self, control: Control, job: Job, target: Target) -> ControlResult:
        if not job.held_by:
            return UNCHANGED
        if job.held_by not in (job.user, control.user) and not target.as_admin:
            refusal = f"{job.id} was held by {job.held_by}, so only an admin can release it"
            return ControlResult(False, refusal)
        if job.spec.max_running:
            self._jobs.attempts.asks.trace_end_of_hold(job)
        job.held_by = ""
        self._record(control, job, EventKind.RELEASED, "released")
        self._jobs.look_again(job.number)
        return CHANGED

    def _requeue(self, control: Control, job: Job, target: Target) -> ControlResult:
        request = f"{control.request} {target.task}"
        if request in job.last_requeue:
            return CHANGED
        if job.spec.pty or job.spec.input:
            refusal = f"{job.id} is connected to its submitter, so it cannot wait again"
            return ControlResult(False, refusal)
        tasks = [
            task
            for task in self._tasks(job, target)
            if task.stage in (Stage.STARTING, Stage.RUNNING) and control.node in ("", *task.nodes)
        ]
        if not tasks:
            return UNCHANGED
        job.last_requeue = [*job.last_requeue[1 - REQUEUES_KEPT :], request]
        which = tasks[0].id if len(tasks) == 1 else f"{len(tasks):,} tasks"
        self._record(control, job, EventKind.REQUEUED, f"{which} requeued", tasks)
        for task in tasks:
            self._jobs.attempts.requeue(task, f"requeued by {control.user}")
        return CHANGED

    def _cancel(self, control: Control, job: Job, target: Target) -> ControlResult:
        state, index, tasks = self._state, target.task, self._tasks(job, target)
        if index is None:
            is_new = not job.cancel
        else:
            is_uncreated = job.is_yet_to_create(index)
            if not (tasks or is_uncreated):
                return UNCHANGED
            is_new = not (job.cancel or index in job.skipped or (tasks and tasks[0].cancel))
        if is_new:
            what = "cancelled" if index is None else f"{task_id(job.id, index)} cancelled"
            self._record(control, job, EventKind.STOPPING, what, None if index is None else tasks)
        state.obstacles = {job.number: target.obstacle}
        self._jobs.cancel(job.number, index, f"cancelled by {control.user}")
        state.obstacles = {}
        return CHANGED

    def _tasks(self, job: Job, target: Target) -> list[Task]:
        tasks = self._state.tasks[job.number]
        if target.task is None:
            return list(tasks.values())
        return [tasks[target.task]] if target.task in tasks else []

    def _record(
        self, control: Control, job: Job, kind: str, what: str, tasks: list[Task] | None = None
    ) -> None:
        self._state.save(job)
        self._state.record_change(job, kind, f"{what} by {control.user}", control.user, tasks)
