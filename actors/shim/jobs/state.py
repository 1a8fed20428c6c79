"""The state that the parts of the shim share: the unfinished work, and the next turn's output."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

from raykorn.actors.runtime.link import Link
from raykorn.actors.shim import history, job_spans
from raykorn.actors.shim.budgets.counter import Budgets
from raykorn.actors.shim.jobs.journal_reader import JournalReader
from raykorn.actors.shim.task_spans import change, span, uncreated_tasks, wait
from raykorn.actors.store.records import (
    AdminEntry,
    Block,
    Bundle,
    Changes,
    Counters,
    Event,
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
        journal: JournalReader,
        core: Link,
        placeholders: Link,
        commands: list[Command],
        spans: list[SpanRecord],
        traceparent: Callable[[str], str],
    ) -> None:
        self.settings = settings  # the applied queues and the drained nodes
        self.counters = counters  # the last job number and placement group id given out
        self.jobs: dict[int, Job] = {}  # the unfinished ones by number, oldest first
        self.tasks: dict[int, dict[int, Task]] = {}  # those that are not done, by job and index
        self.attempts: dict[str, Task] = {}  # the tasks whose attempt has not ended, by its key
        self.uncreated = 0  # how many tasks the unfinished jobs have yet to create
        self.held = 0  # how many tasks are in that stage
        self.placed: dict[Task, None] = {}  # an ordered set of those that have a node
        self._placed_on: dict[str, dict[Task, None]] = {}  # the same, under each of their nodes
        # While the core is being sent a snapshot, the numbers of the jobs that are yet to go.
        self.unsent_jobs: OrderedDict[int, None] | None = None
        self.nodes: dict[str, NodeUp] = {}  # the live ones, by name
        self.drain_times: list[float] = []  # when nodes are to be drained, in order
        self.budgets = Budgets(journal, lambda: self.uses, self._running_uses)
        self.obstacles: dict[int, str] = {}  # while a job is being cancelled, what it waited for
        self.closing = False  # the scheduler is stopping, so nothing more starts
        self.now = 0.0  # the time of the input that is being handled
        self.traceparent = traceparent  # gives the W3C trace context for an attempt's key

        # What the next turn sends.
        self.core = core  # the link to the core
        self.placeholders = placeholders  # the link to the placeholder manager
        self.commands = commands  # for the backend
        self.replies: list[tuple[str, object]] = []  # a caller's ticket, and a result or an error
        self.spans = spans  # for the tracer
        self.late_spans: list[SpanRecord] = []  # likewise, but only after the commit

        # What the next turn commits.
        self.changed_jobs: dict[int, Job] = {}  # by number
        self.changed_tasks: dict[tuple[int, int], Task] = {}  # by job and index
        self.new_attempts: set[Task] = set()  # the attempts that the journal does not have yet
        self.changed_blocks: dict[int, Block | None] = {}  # by id; None for one that has gone
        self.settings_changed = False
        self.counters_changed = False
        self.uses: list[Use] = []  # the usage of the attempts that have ended
        self.events: list[Event] = []
        self.admin_log: list[AdminEntry] = []

    @property
    def backlog(self) -> int:
        """How many tasks, created or not, have yet to get a node."""
        return self.uncreated + len(self.attempts) - len(self.placed) - self.held

    def move(self, task: Task, stage: Stage) -> None:
        task.move_to(stage, self.now)
        self.save(task)

    def save(self, record: Job | Task) -> None:
        """Include the record in the next commit, unless its job has not been accepted yet."""
        if isinstance(record, Job):
            if record.queue:
                self.changed_jobs[record.number] = record
        elif self.jobs[record.job].queue:
            self.changed_tasks[record.job, record.index] = record

    def place(self, task: Task) -> None:
        self.placed[task] = None
        for name in task.nodes:
            self._placed_on.setdefault(name, {})[task] = None

    def unplace(self, task: Task) -> None:
        del self.placed[task]
        for name in set(task.nodes):
            del self._placed_on[name][task]
            if not self._placed_on[name]:
                del self._placed_on[name]

    def placed_on(self, name: str) -> list[Task]:
        return list(self._placed_on.get(name, ()))

    def is_up(self, bundle: Bundle) -> bool:
        """Whether the node is up, and has not restarted since the grant."""
        node = self.nodes.get(bundle.node)
        return node is not None and node.generation == bundle.generation

    def is_bad(self, node: str) -> bool:
        """Whether it was drained because jobs failed there."""
        return (drain := self.settings.drains.get(node)) is not None and not drain.user

    def core_knows(self, job: Job) -> bool:
        """If it does not, a snapshot will tell it of the job and all its asks."""
        if self.unsent_jobs is None:
            return bool(self.core.peer_epoch)
        return bool(job.queue) and job.number not in self.unsent_jobs

    def scheduling_unit(self, task: Task) -> list[Task]:
        """The tasks that are granted and retried together with this one: its gang, or itself."""
        return list(self.tasks[task.job].values()) if self.jobs[task.job].spec.gang else [task]

    def scheduling_units(self, job: Job) -> Iterable[list[Task]]:
        tasks = list(self.tasks[job.number].values())
        return [tasks] if job.spec.gang and tasks else ([task] for task in tasks)

    def trace(
        self, task: Task, name: str, start: float, end: float | None = None, error: str = ""
    ) -> None:
        """Record a span of the task's trace. It ends now, unless `end` is given."""
        job = self.jobs[task.job]
        self.spans.append(span(job, task, name, start, end or self.now, error))

    def trace_wait(
        self, task: Task, end: float | None = None, error: str = "", **attributes: str
    ) -> None:
        self.end_phase(task, wait(self.jobs[task.job], task, end or self.now, error, **attributes))

    def end_phase(self, task: Task, phase: SpanRecord) -> None:
        """If the commit of a new attempt fails, nothing will ever record this span's parent."""
        (self.late_spans if task in self.new_attempts else self.spans).append(phase)

    def record_change(
        self, job: Job, kind: str, text: str, user: str, tasks: list[Task] | None = None
    ) -> None:
        """Put what someone has done into the job's history and traces, and the admin log.

        It concerns the whole job, unless `tasks` are given.
        """
        self.events.append(history.of_job(job, self.now, kind, text))
        if tasks is None:
            tasks = list(self.tasks[job.number].values()) or uncreated_tasks(job)
        self.spans += (change(job, task, self.now, text) for task in tasks)
        self.spans.append(job_spans.change(job, self.now, text))
        if user != job.user:
            self.log_admin(user, history.COMMANDS[kind], job.id, f"{job.user}'s job: {text}")

    def log_admin(self, user: str, action: str, subject: str, text: str) -> None:
        self.admin_log.append(AdminEntry(self.now, user, action, subject, text))

    def count_budgets(self) -> bool:
        """If a recount is due, tell the core and the webhooks of a change, and return true."""
        if (due := self.budgets.next_timer()) is None or due > self.now:
            return False
        if message := self.budgets.advance(self.now):
            self.core.send(message)
        if (news := self.budgets.news(self.settings, self.now)) is not None:
            self.events += news
            self.settings_changed = True
        return True

    def _running_uses(self) -> Iterable[Use]:
        started = (task for task in self.placed if task.started is not None)
        return (self.jobs[task.job].use(task, self.now) for task in started)

    def take_changes(self) -> Changes:
        changes = Changes(
            jobs=list(self.changed_jobs.values()),
            tasks=list(self.changed_tasks.values()),
            settings=self.settings if self.settings_changed else None,
            counters=self.counters if self.counters_changed else None,
            uses=self.uses,
            blocks=self.changed_blocks,
            events=self.events,
            admin_log=self.admin_log,
        )
        self.changed_jobs, self.changed_tasks, self.uses = {}, {}, []
        self.changed_blocks, self.events, self.admin_log = {}, [], []
        self.new_attempts.clear()
        self.settings_changed = self.counters_changed = False
        return changes
