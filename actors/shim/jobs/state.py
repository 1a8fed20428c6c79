"""What the parts of the shim share: the live work, and what the present turn has to say."""

from collections.abc import Callable, Iterable

from raykorn.actors.runtime.link import Link
from raykorn.actors.shim.task_spans import phase
from raykorn.actors.store.records import (
    TRANSITIONS,
    Changes,
    Counters,
    Job,
    Settings,
    Stage,
    Task,
    Use,
)
from raykorn.protocol.backend import Command, NodeUp
from raykorn.tracing.spans import SpanRecord


class State:
    def __init__(
        self,
        settings: Settings,
        counters: Counters,
        core: Link,
        placeholders: Link,
        commands: list[Command],
        phases: list[SpanRecord],
        traceparent: Callable[[str], str],
    ) -> None:
        self.settings = settings
        self.counters = counters
        self.jobs: dict[int, Job] = {}  # unfinished, oldest first
        self.tasks: dict[int, dict[int, Task]] = {}  # unfinished, by job and index
        self.attempts: dict[str, Task] = {}  # those that have not ended, by key
        self.nodes: dict[str, NodeUp] = {}
        self.obstacles: dict[int, str] = {}  # during a job's cancel, what it waited for
        self.closing = False
        self.now = 0.0

        self.core = core
        self.placeholders = placeholders
        self.commands = commands
        self.traceparent = traceparent
        self.replies: list[tuple[str, object]] = []  # by ticket: a result or an error
        self.spans = phases

        self.changed_jobs: dict[int, Job] = {}
        self.changed_tasks: dict[tuple[int, int], Task] = {}
        self.settings_changed = False
        self.counters_changed = False
        self.uses: list[Use] = []

    def move(self, task: Task, stage: Stage) -> None:
        assert stage in TRANSITIONS[task.stage], f"{task.key}: {task.stage} to {stage}"
        task.stage, task.since = stage, self.now
        self.save(task)

    def save(self, record: Job | Task) -> None:
        if isinstance(record, Job):
            if record.queue:
                self.changed_jobs[record.number] = record
        elif self.jobs[record.job].queue:
            self.changed_tasks[record.job, record.index] = record

    def unit(self, task: Task) -> list[Task]:
        """The tasks that start, and start again, together."""
        return list(self.tasks[task.job].values()) if self.jobs[task.job].spec.gang else [task]

    def units(self, job: Job) -> Iterable[list[Task]]:
        tasks = list(self.tasks[job.number].values())
        return [tasks] if job.spec.gang and tasks else ([task] for task in tasks)

    def trace(
        self,
        task: Task,
        name: str,
        start: float,
        end: float | None = None,
        error: str = "",
        **attributes: str | int,
    ) -> None:
        """A phase that ends now, unless told otherwise."""
        job = self.jobs[task.job]
        self.spans.append(phase(job, task, name, start, end or self.now, error, attributes))

    def take_changes(self) -> Changes:
        changes = Changes(
            list(self.changed_jobs.values()),
            list(self.changed_tasks.values()),
            self.settings if self.settings_changed else None,
            self.counters if self.counters_changed else None,
            self.uses,
        )
        self.changed_jobs, self.changed_tasks, self.uses = {}, {}, []
        self.settings_changed = self.counters_changed = False
        return changes
