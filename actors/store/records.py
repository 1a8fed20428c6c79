"""Jobs and tasks as the journal stores them, and the stages that a task goes through.

Records are stored as JSON, so a field's name never changes, and a new field needs a default.
"""

from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from raykorn.protocol.compat import StrEnum
from raykorn.protocol.jobs import (
    FINAL,
    PENDING,
    RUNNING,
    Requester,
    Spec,
    Used,
    attempt_key,
    bundle_key,
    job_id,
    task_id,
)
from raykorn.protocol.messages import Devices, PastUse, RuntimeCheckpoint
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, Resources, times

# In the usage, this and a resource's name stand for the part of it that was really in use. No
# resource's own name has a space.
MEASURED = "measured "
AT_ONCE = 30.0  # seconds, which are enough to load a framework and open a GPU
# A placeholder pod has a task's record, but is not one of its job's tasks. Its index begins here.
FIRST_PLACEHOLDER = 10**9


class Stage(StrEnum):
    """How far a task has got, in the order in which an attempt passes through the stages."""

    # The core has no ask for it: it waits for a back-off or a fence, or its pod is held.
    DELAYED = "delayed"
    HELD = "held"  # nor for this: its job is held, or has as many tasks running as it may
    WAITING = "waiting"  # the core has its ask
    RESERVING = "reserving"  # it has been granted a node, and waits for Ray to hold its resources
    QUEUED = "queued"  # it is a successor, which its node starts when its slot is free
    STARTING = "starting"  # the node has been told to start it, or its pod is being bound
    RUNNING = "running"
    STOPPING = "stopping"  # it has been told to stop, and still holds its resources
    ENDED = "ended"  # the attempt is over; whether another follows may depend on its gang
    DONE = "done"  # there will be no further attempt


# The stages that may follow each stage, for jobs' tasks and for pods. `Task.move_to` enforces it.
TRANSITIONS = {
    Stage.DELAYED: {Stage.HELD, Stage.WAITING, Stage.ENDED},
    Stage.HELD: {Stage.WAITING, Stage.ENDED},
    Stage.WAITING: {Stage.HELD, Stage.RESERVING, Stage.QUEUED, Stage.ENDED},
    Stage.QUEUED: {Stage.WAITING, Stage.RUNNING, Stage.STOPPING, Stage.ENDED},
    Stage.RESERVING: {Stage.STARTING, Stage.ENDED},
    Stage.STARTING: {Stage.RUNNING, Stage.STOPPING, Stage.ENDED},
    Stage.RUNNING: {Stage.STOPPING, Stage.ENDED},
    Stage.STOPPING: {Stage.ENDED},
    Stage.ENDED: {Stage.DONE, Stage.DELAYED},  # a pod starts over; a job's retry is a new record
    Stage.DONE: set(),
}
ON_A_NODE = (Stage.QUEUED, Stage.STARTING, Stage.RUNNING, Stage.STOPPING)  # a process may exist
NOT_ASKING = (Stage.DELAYED, Stage.HELD)  # it has not ended, yet the core does not know of it


class IllegalTransition(Exception):
    """A bug in the shim: `TRANSITIONS` does not allow this change of stage."""


class Outcome(StrEnum):
    """How an attempt ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    INTERRUPTED = "interrupted"  # through no fault of its own: it waits again, and uses no retry


class Bundle(Struct, frozen=True, array_like=True):
    """Where one allocation of an attempt is."""

    node: str
    generation: str  # of the node, when the allocation was granted
    devices: Devices  # the indexes of its GPUs on that node


class LostNode(Struct, frozen=True, array_like=True):
    """A node on which an attempt may still run, since it may only be cut off."""

    node: str
    generation: str
    fence_after: float  # the attempt's


class TorchRank(Struct, frozen=True, array_like=True):
    """Where a member of a `--torch` gang stands. As under torchrun, a node's ranks are adjacent."""

    rank: int
    node_rank: int
    node_count: int
    local_count: int  # how many members its node has
    local_devices: Devices  # the GPUs of those members, in the order of their ranks


class Task(Struct, omit_defaults=True, eq=False):
    """A task and its current attempt. Times are seconds since the Unix epoch."""

    job: int  # the job's number
    index: int  # within the job, from 0
    attempt: int  # from 1
    stage: Stage  # changed only by `move_to`
    since: float  # when it entered this stage; during a back-off, when that will end
    failures: int = 0  # earlier attempts that failed, each of which used up a retry
    runs: list[tuple[int, str]] = []  # (attempt, node) of the latest attempts that reached a node
    cancel: bool = False  # a user has cancelled it, or its job
    reason: str = ""  # why it is waiting again, is stopping, or has ended
    outcome: Outcome | None = None  # while STOPPING, what the stop will count as
    # The node on which victims are being evicted for it.
    nominated_node: str = msgspec.field(default="", name="claim")
    node: str = ""  # the node that it was granted
    generation: str = ""  # of that node, at the grant
    devices: Devices = ()  # the indexes of its GPUs on that node
    more_bundles: list[Bundle] = []  # a Ray program's other bundles, besides its driver's
    # The id of a placement group of its own. With 0, its resources are in its node's blocks.
    placement_group: int = msgspec.field(default=0, name="reservation")
    placeholder: int = 0  # until its gang starts, the id of the gang's group on its node
    slot: str = ""  # for a successor, the key of the attempt that was granted its slot
    local_rank: int = 0  # its position among its gang's members on the same node
    torch: TorchRank | None = None
    started: float | None = None  # when its process started, or its pod was seen bound
    finished: float | None = None  # when the attempt ended
    exit_code: int | None = None  # 128 plus the signal for a process that was killed
    signal: int | None = None  # the signal that killed its process
    began: float = 0.0  # when the attempt began; zero in an earlier release's record
    delayed: float = 0.0  # when its back-off began
    failed_on: list[str] = []  # the node of each of those `failures` that came at once
    avoided: str = ""  # for a while, it keeps off this node, where its last attempt failed at once
    passed_limit: bool = False  # its node stopped it for its time or its memory
    used: Used | None = None  # as its node last measured it
    used_at: float | None = None  # when that was
    gpus_idle_since: float | None = None
    fence_after: float = 0.0  # its node kills it after so long with no word of the cluster
    # Once it has ended, where it may still run. While it is delayed, where its last attempt may.
    unfenced: list[LostNode] = []

    # Only for a pod.
    pod: str = ""  # namespace/name
    uid: str = ""  # the pod's UID
    resources: Resources = {}  # the pod's requests; a job's task has those of its group
    created: float = 0.0  # when the shim first saw the pod

    def move_to(self, stage: Stage, now: float) -> None:
        if stage not in TRANSITIONS[self.stage]:
            raise IllegalTransition(f"{self.key} cannot go from {self.stage} to {stage}")
        self.stage, self.since = stage, now

    @property
    def id(self) -> str:
        return task_id(job_id(self.job), self.index)

    @property
    def key(self) -> str:
        return attempt_key(job_id(self.job), self.index, self.attempt)

    @property
    def is_placeholder(self) -> bool:
        return self.index >= FIRST_PLACEHOLDER

    @property
    def node_may_be_at_fault(self) -> bool:
        """Of an attempt that has failed: whether it did so by itself, before it could get far."""
        at_once = self.started is None or (self.finished or 0) - self.started <= AT_ONCE
        return at_once and not self.passed_limit

    @property
    def succeeded_after(self) -> float | None:
        """Of an attempt that has ended: how long it ran, if it succeeded."""
        if self.outcome is not Outcome.SUCCEEDED or self.started is None or self.finished is None:
            return None
        return self.finished - self.started

    @property
    def nodes(self) -> list[str]:
        """The node of each of its allocations, once it has any."""
        return [self.node, *[bundle.node for bundle in self.more_bundles]]

    @property
    def bundles(self) -> list[Bundle]:
        """All its allocations. The first is where its process runs."""
        first = [Bundle(self.node, self.generation, self.devices)] if self.node else []
        return first + self.more_bundles


class Job(Struct, omit_defaults=True, eq=False):
    """A submitted job or, on Kubernetes, an application whose pods are its tasks."""

    number: int  # the N of job-N
    request: str  # the submitter's idempotency key: repeating it creates no second job
    spec: Spec  # what to run
    user: str  # the submitter
    groups: list[str]  # the submitter's groups, for ACLs and limits
    submitted: float  # when the shim received it
    queue: str = ""  # empty until the core accepts it; only then is it journalled
    accepted: float = 0.0  # when the core accepted it
    state: str = PENDING  # stays so until it finishes; users are shown `shown_state`
    reason: str = ""  # why it failed or was cancelled
    cancel: bool = False  # the whole job has been cancelled
    waiting_for: list[str] = []  # those of its dependencies that have not ended yet
    expanded: int = 0  # how many of its tasks have been created
    skipped: list[int] = []  # the indexes that were cancelled before their tasks were created
    running: int = 0  # how many of its tasks have started and not ended
    results: dict[str, int] = {}  # how many of its tasks are done, by outcome
    address: tuple[str, int] = ("", 0)  # a gang's rendezvous: its first member's host and a port
    started: float | None = None  # when its first task started
    finished: float | None = None  # when it reached a final state
    warnings: list[str] = []  # the first few that its nodes have given
    app: str = ""  # for pods, their application's id, by which the core knows the job
    placeholders: int = 0  # how many placeholder pods it has had
    submitted_by: Requester | None = None  # until it is accepted: whose rights are checked
    is_admins: bool = False  # its user submitted it with an admin's token
    held_by: str = ""  # the user who has held it
    avoided: str = ""  # for a while, it keeps off this node, where its tasks fail at once
    first_spec: str = ""  # once `spec` has been changed, the digest of it as it was submitted
    has_new_time_limit: bool = False  # an update has changed it, so a node may have an older one
    has_trace: bool = False  # its own trace has a root; earlier releases recorded none
    last_requeue: list[str] = []  # the idempotency keys of the latest, each with its index

    @property
    def id(self) -> str:
        return job_id(self.number)

    @property
    def shown_state(self) -> str:
        if self.state in FINAL:
            return self.state
        return RUNNING if self.running else PENDING

    def resources(self, task: Task) -> Resources:
        return task.resources or self.spec.group(task.index).resources

    def is_yet_to_create(self, index: int) -> bool:
        position = self.spec.position(index)
        return position is not None and position >= self.expanded

    def change_spec(self, **changes: object) -> None:
        self.first_spec = self.first_spec or _digest(self.spec)
        self.spec = replace(self.spec, **changes)

    def was_submitted_as(self, spec: Spec) -> bool:
        return _digest(spec) == (self.first_spec or _digest(self.spec))

    def keys(self, task: Task) -> list[str]:
        """The keys of the attempt's asks: one, or one for each bundle of a Ray program."""
        return [bundle_key(task.key, number) for number in range(self.spec.bundles or 1)]

    def use(self, task: Task, until: float) -> "Use":
        """What the attempt has held from its start until this time."""
        since = until if task.started is None else task.started
        held = times(self.resources(task), self.spec.bundles or 1)
        if task.used and (seconds := (task.used_at or until) - since) > 0:
            held = held | _in_use(task.used, self.resources(task), seconds)
        return Use(self.queue, self.user, held, since, max(since, until))


def _digest(spec: Spec) -> str:
    """The submitter's trace context is left out, as a repeat of a request may have another."""
    encoded = msgspec.json.encode(replace(spec, caller=""), order="deterministic")
    return sha256(encoded).hexdigest()[:32]


def _in_use(used: Used, granted: Resources, seconds: float) -> Resources:
    """Its average CPUs and GPUs in use, and its peak memory, each under its `MEASURED` name."""
    amounts = {
        CPU: (used.cpu_seconds or 0) * MILLI / seconds,
        GPU: (used.gpu_utilization or 0) / 100 * granted.get(GPU, 0),
        MEMORY: used.peak_memory or 0,
    }
    return {MEASURED + name: round(amount) for name, amount in amounts.items() if amount}


class Use(NamedTuple):
    """The resources that an attempt held while it ran, and whom they are charged to."""

    queue: str
    user: str
    resources: Resources
    start: float
    end: float


class Block(Struct, omit_defaults=True):
    """A placement group with which the shim holds part of a node, for whichever tasks run there."""

    id: int
    node: str
    generation: str  # of that node
    resources: Resources
    device: int | None = None  # for a block of a GPU, its index
    was_placeholder: bool = False  # the placeholder manager made it, and so must remove it


class Drain(Struct, frozen=True, omit_defaults=True):
    """Who has drained a node, and why."""

    user: str  # empty if the scheduler has found the node to be bad
    at: float  # from when
    reason: str = ""

    def text(self, node: str) -> str:
        by = f" by {self.user}" if self.user else ""
        return f"node {node} was drained{by}: {self.reason}".removesuffix(": ")


class Settings(Struct, omit_defaults=True):
    """What operators have set, and the core could not work out again after a restart."""

    config: PartitionConfig  # the applied queues
    text: str  # the queues.yaml that `config` came from
    file_text: str = ""  # what the queues file held when `up` last read it
    drained: list[str] = []  # the names of the drained nodes
    drains: dict[str, Drain] = {}  # by name: of those, and of the nodes that are to be drained
    spent_budgets: list[tuple[str, str]] = []  # the queue and resource of each that was announced
    # On Kubernetes, the ConfigMaps' other keys. None until those have been in force.
    config_map_options: dict[str, str] | None = None
    # The queues that the last valid ConfigMaps add, until those are in force. Their pods wait.
    awaited_queues: set[str] = set()

    def drain_times(self) -> list[float]:
        """When nodes are still to be drained, in order."""
        drained = set(self.drained)
        return sorted({drain.at for name, drain in self.drains.items() if name not in drained})


class Counters(Struct):
    """The last ids that were given out. They only grow."""

    job: int = 0
    placement_group: int = msgspec.field(default=0, name="reservation")
    newest_pod: float | None = None  # when the newest pod that has had a task was created


class EventKind(StrEnum):
    """What has happened. docs/jobs.md describes those of a job's history."""

    SUBMITTED = "submitted"
    STARTED = "started"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    PREEMPTED = "preempted"
    INTERRUPTED = "interrupted"
    RETRIED = "retried"
    HELD = "held"
    RELEASED = "released"
    UPDATED = "updated"
    REQUEUED = "requeued"
    STOPPING = "stopping"  # someone has cancelled it, and its tasks are being stopped
    BUDGET = "budget"  # a queue has spent one of its budgets
    DRAINED = "drained"  # a node has stopped taking tasks


class Event(NamedTuple):
    """An entry of a job's history, or news of a queue or a node. Webhooks are sent from these."""

    at: float
    kind: str  # an `EventKind`
    text: str  # such as "exit status 1". It names its queue or node, but not its job or task
    job: int = 0  # the job's number, or 0 for news of a queue or a node
    task: int | None = None  # the task's index, or None if it concerns the whole job
    attempt: int | None = None
    queue: str = ""  # the job's, or the one whose budget is spent
    node: str = ""  # the attempt's, or the one that was drained


SCHEDULER = "raykorn"  # the user, in the admin log, of what the scheduler does by itself


class AdminEntry(NamedTuple):
    """An entry of the admin log: who changed the config, a token, a drain or another's job."""

    at: float
    user: str  # who did it
    action: str  # the command, such as "config apply", "token create", "drain" or "hold"
    subject: str  # the job's or the token's id, or the node's name; empty for the config
    text: str  # the details


@dataclass
class Changes:
    """What one commit writes, or what one recovery reads."""

    jobs: list[Job] = field(default_factory=list)  # each replaces the record of its number
    tasks: list[Task] = field(default_factory=list)  # each replaces that of its job and index
    settings: Settings | None = None  # None if unchanged
    counters: Counters | None = None  # None if unchanged
    uses: list[Use] = field(default_factory=list)  # of attempts that ended; added to the usage
    past: list[PastUse] = field(default_factory=list)  # the core's checkpoint, for fair sharing
    runtimes: list[RuntimeCheckpoint] = field(default_factory=list)  # each replaces its user's
    blocks: dict[int, Block | None] = field(default_factory=dict)  # by id; None deletes one
    events: list[Event] = field(default_factory=list)
    admin_log: list[AdminEntry] = field(default_factory=list)

    def __bool__(self) -> bool:
        return any(vars(self).values())
