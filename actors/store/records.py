"""Jobs and tasks as the journal stores them. A new field needs a default."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec import Struct

from raykorn.protocol.jobs import (
    FINAL,
    PENDING,
    RUNNING,
    Spec,
    attempt_key,
    bundle_key,
    job_id,
    task_id,
)
from raykorn.protocol.messages import Devices, PastUse
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.resources import Resources, times


class Stage(StrEnum):
    DELAYED = "delayed"  # backing off; the core has no ask for it
    WAITING = "waiting"
    RESERVING = "reserving"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    ENDED = "ended"  # the attempt is over; the task's fate may wait on the rest of its gang
    DONE = "done"


# Where an attempt may go from each stage.
TRANSITIONS = {
    Stage.DELAYED: {Stage.WAITING, Stage.ENDED},
    Stage.WAITING: {Stage.RESERVING, Stage.ENDED},
    Stage.RESERVING: {Stage.STARTING, Stage.ENDED},
    Stage.STARTING: {Stage.RUNNING, Stage.STOPPING, Stage.ENDED},
    Stage.RUNNING: {Stage.STOPPING, Stage.ENDED},
    Stage.STOPPING: {Stage.ENDED},
    Stage.ENDED: {Stage.DONE},
    Stage.DONE: set(),
}
ON_A_NODE = (Stage.STARTING, Stage.RUNNING, Stage.STOPPING)  # a process may exist


class Outcome(StrEnum):
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"  # through no fault of its own: it waits again, and uses no retry


class Bundle(Struct, frozen=True, array_like=True):
    node: str
    generation: str
    devices: Devices


class Task(Struct, omit_defaults=True, eq=False):
    """A task and its present attempt. The next attempt is a new record."""

    job: int
    index: int
    attempt: int
    stage: Stage
    since: float  # when it entered this stage; while DELAYED, when it will leave it
    failures: int = 0
    runs: list[tuple[int, str]] = []  # the latest attempts that reached a node
    cancel: bool = False
    reason: str = ""
    outcome: Outcome | None = None  # while STOPPING, what the stop will count as
    claim: str = ""
    node: str = ""
    generation: str = ""
    devices: Devices = ()
    more_bundles: list[Bundle] = []  # a Ray program's, beside the one where its driver runs
    placement_group: int = msgspec.field(default=0, name="reservation")
    local_rank: int = 0
    started: float | None = None
    finished: float | None = None
    exit_code: int | None = None
    signal: int | None = None
    delayed: float = 0.0  # when its back-off began

    # Only for a pod.
    pod: str = ""
    uid: str = ""
    resources: Resources = {}
    created: float = 0.0

    @property
    def id(self) -> str:
        return task_id(job_id(self.job), self.index)

    @property
    def key(self) -> str:
        return attempt_key(job_id(self.job), self.index, self.attempt)

    @property
    def bundles(self) -> list[Bundle]:
        """All the room that it holds."""
        first = [Bundle(self.node, self.generation, self.devices)] if self.node else []
        return first + self.more_bundles


class Job(Struct, omit_defaults=True, eq=False):
    number: int
    request: str  # the submitter's key: a repeat of it makes no second job
    spec: Spec
    user: str
    groups: list[str]
    submitted: float
    queue: str = ""  # empty until the core accepts it; only then is it journalled
    accepted: float = 0.0
    state: str = PENDING
    reason: str = ""
    cancel: bool = False
    waiting_for: list[str] = []
    expanded: int = 0  # tasks exist for the indexes below this
    skipped: list[int] = []  # cancelled before they existed
    running: int = 0
    results: dict[str, int] = {}
    address: tuple[str, int] = ("", 0)  # of a gang's first member
    started: float | None = None
    finished: float | None = None
    app: str = ""  # for pods, their application's id, by which the core knows the job

    @property
    def id(self) -> str:
        return job_id(self.number)

    @property
    def shown_state(self) -> str:
        return self.state if self.state in FINAL else RUNNING if self.running else PENDING

    def resources(self, task: Task) -> Resources:
        return task.resources or self.spec.group(task.index).resources

    def keys(self, task: Task) -> list[str]:
        """Those of the attempt's asks."""
        return [bundle_key(task.key, number) for number in range(self.spec.bundles or 1)]

    def use(self, task: Task, until: float) -> "Use":
        since = until if task.started is None else task.started
        held = times(self.resources(task), self.spec.bundles or 1)
        return Use(self.queue, self.user, held, since, max(since, until))


class Use(NamedTuple):
    """What an attempt held while it ran."""

    queue: str
    user: str
    resources: Resources
    start: float
    end: float


class Settings(Struct, omit_defaults=True):
    config: PartitionConfig
    text: str  # the queues.yaml that `config` came from
    file_text: str = ""  # what the file said when `up` last read it
    drained: list[str] = []


class Counters(Struct):
    job: int = 0
    placement_group: int = msgspec.field(default=0, name="reservation")


@dataclass
class Changes:
    """What one commit writes, or what one recovery reads."""

    jobs: list[Job] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    settings: Settings | None = None
    counters: Counters | None = None
    uses: list[Use] = field(default_factory=list)
    past: list[PastUse] = field(default_factory=list)  # the core's memory, for fair sharing

    def __bool__(self) -> bool:
        return bool(self.jobs or self.tasks or self.settings or self.counters or self.past)
