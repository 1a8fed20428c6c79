"""`update`: the core makes the checks of a submission, and only then is the change journalled.

A job's updates go to the core one at a time. Otherwise two that each passed alone, such as a high
priority and a move to a queue that forbids it, could together break a limit.
"""

from collections import deque
from collections.abc import Iterator
from math import inf

from raykorn.actors.shim.jobs import translate
from raykorn.actors.shim.jobs.controller import JobController
from raykorn.actors.shim.jobs.state import State
from raykorn.actors.store.records import EventKind, Job, Task
from raykorn.protocol import messages as m
from raykorn.protocol.controls import Update
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import job_id, parse_id
from raykorn.protocol.units import show_duration, show_time


class Updates:
    def __init__(self, state: State, jobs: JobController) -> None:
        self._state = state
        self._jobs = jobs
        # By job number, each with its caller's ticket. The first is with the core.
        self.pending: dict[int, deque[tuple[str, Update]]] = {}

    def request(self, ticket: str, update: Update) -> None:
        """The answer is a list of what has changed, or an error."""
        waiting = self.pending.setdefault(update.job, deque())
        waiting.append((ticket, update))
        if len(waiting) == 1:
            self._send_next(update.job)

    def resend(self) -> None:
        """For a new core, after its snapshot."""
        for number in list(self.pending):
            self._send_next(number)

    def checked(self, message: m.UpdateChecked) -> None:
        number = parse_id(message.app)[0]
        ticket, update = self.pending[number].popleft()
        job = self._state.jobs.get(number)
        if job is None or message.error:
            answer: object = BadInput(message.error or f"{message.app} has ended")
        else:
            answer = self._apply(job, update, message)
        self._state.replies.append((ticket, answer))
        self._send_next(number)

    def _send_next(self, number: int) -> None:
        state, waiting = self._state, self.pending[number]
        job = state.jobs.get(number)
        while waiting and (refusal := self._refusal(job, waiting[0][1])):
            state.replies.append((waiting.popleft()[0], BadInput(refusal)))
        if not (waiting and job):
            del self.pending[number]
        elif state.unsent_jobs is None and state.core_knows(job):  # or it follows the snapshot
            state.core.send(_question(job, waiting[0][1]))

    def _refusal(self, job: Job | None, update: Update) -> str:
        if job is None or job.cancel:
            return f"{job_id(update.job)} has ended" if job is None else f"{job.id} is cancelled"
        spec = job.spec
        if spec.gang and 0 < (update.max_running or 0) < spec.count:
            return "a gang's tasks all run at once, so max_running cannot be below its count"
        is_held_by_admin = job.held_by not in ("", job.user)
        is_owner = update.by.user == job.user and not update.by.is_admin
        if is_held_by_admin and is_owner and update.queue not in (None, job.queue):
            return f"{job.id} was held by {job.held_by}, so only an admin can move it"
        for task, node in self._past_a_drain(job, update):
            drain = self._state.settings.drains[node]
            is_planned = drain.at > self._state.now
            when = f"drains at {show_time(drain.at)}" if is_planned else "is drained"
            return f"{task.id} is on node {node}, which {when}, so only an admin can extend it"
        return ""

    def _past_a_drain(self, job: Job, update: Update) -> Iterator[tuple[Task, str]]:
        """The tasks that a user's longer time limit would keep on a node after its drain."""
        state, spec, limit = self._state, job.spec, update.time_limit or 0
        if state.settings.drains and limit > (spec.time_limit or inf) and not update.by.is_admin:
            for task in state.tasks[job.number].values():
                ends_by = (task.started or state.now) + limit + spec.grace
                for node in task.nodes if task in state.placed else ():
                    if (drain := state.settings.drains.get(node)) and drain.at < ends_by:
                        yield task, node

    def _apply(self, job: Job, update: Update, checked: m.UpdateChecked) -> list[str]:
        state, jobs, old = self._state, self._jobs, job.spec
        has_moved = checked.queue != job.queue
        default_limit = checked.time_limit if has_moved else None
        priority = old.priority if update.priority is None else update.priority
        time_limit = update.time_limit or old.time_limit or default_limit
        max_running = old.max_running if update.max_running is None else update.max_running or None
        values = {
            "queue": (job.queue, checked.queue),
            "priority": (old.priority, priority),
            "time limit": (_show(old.time_limit), _show(time_limit)),
            "max running": (old.max_running or "none", max_running or "none"),
        }
        changes = [f"{name} {was} -> {now}" for name, (was, now) in values.items() if was != now]
        if time_limit != old.time_limit and values["time limit"][0] == values["time limit"][1]:
            changes.append(f"time limit {old.time_limit:g}s -> {time_limit:g}s")
        if not changes:
            return []

        # These were granted, for the old limit, while the core was being asked.
        for task, node in list(self._past_a_drain(job, update)):
            jobs.attempts.requeue(task, f"it could have outlasted the drain of node {node}")
        job.change_spec(priority=priority, time_limit=time_limit, max_running=max_running)
        if has_moved:
            job.change_spec(queue=checked.queue)  # which a rerun asks for
            job.groups = _groups(job, update)
            jobs.set_queue(job, checked.queue)
        state.save(job)
        text = f"{', '.join(changes)}, by {update.by.user}"
        state.record_change(job, EventKind.UPDATED, text, update.by.user)
        jobs.attempts.hold_excess(job)
        jobs.look_again(job.number)
        if time_limit != old.time_limit:
            jobs.attempts.asks.update(job)
            job.has_new_time_limit = True
            jobs.drains.plan(job)
            for task in state.tasks[job.number].values():
                if task in state.placed:
                    jobs.attempts.send_time_limit(job, task)
        return changes


def _groups(job: Job, update: Update) -> list[str]:
    """The owner's groups may have changed since the submission, which only their token shows."""
    return update.by.groups if update.by.user == job.user else job.groups


def _question(job: Job, update: Update) -> m.CheckUpdate:
    """A job that stays in its queue is checked only for what it raises."""
    spec, moves = job.spec, update.queue not in (None, job.queue)
    priority = spec.priority if update.priority is None else update.priority
    time_limit = update.time_limit or spec.time_limit
    is_longer = (time_limit or 0) > (spec.time_limit or inf)
    queue = (update.queue or "") if moves else ""
    app = m.AddApp(job.id, job.user, _groups(job, update), queue, spec.tags)
    app.demands = translate.demands(spec)
    app.requested = m.Requested(
        update.by,
        priority if moves or priority > spec.priority else None,
        time_limit if moves or is_longer else None,
        is_ray_program=moves and bool(spec.bundles),
    )
    return m.CheckUpdate(app, priority)


def _show(time_limit: float | None) -> str:
    return show_duration(time_limit) if time_limit else "none"
