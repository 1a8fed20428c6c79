"""What the API and `--json` report. CPUs and GPUs are whole units, and times are Unix seconds."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from raykorn.protocol.jobs import Used
from raykorn.protocol.messages import Devices

Amounts = dict[str, float]

MAX_DIFFERENCES = 1000  # that an audit lists
NEVER = "it can never start as things stand: "  # an obstacle that begins so is told first


class TaskView(Struct):
    id: str
    state: str
    reason: str
    attempt: int
    node: str | None
    exit_code: int | None
    trace_id: str
    signal: int | None = None
    gpus: Devices = ()
    started: float | None = None
    finished: float | None = None
    runs: list[tuple[int, str]] = []  # the attempts that have logs, each with its node
    group: str = ""
    pod: str = ""  # namespace/name
    bundles: list[str] = []  # for a Ray program, the node of each bundle
    used: Used = Used()  # by its latest attempt
    used_at: float | None = None  # when that was measured


class HistoryEntry(Struct):
    at: float
    task: str | None  # its id, or None if the entry is about the whole job
    attempt: int | None
    event: str  # docs/controls.md lists these
    text: str


class GroupView(Struct):
    name: str
    command: list[str]
    resources: Amounts
    count: int
    leader: bool
    selector: dict[str, str] = {}


class JobView(Struct):
    id: str
    name: str
    state: str
    reason: str
    queue: str
    user: str
    command: list[str]
    resources: Amounts
    count: int
    gang: bool
    priority: int
    submitted: float
    started: float | None
    finished: float | None
    counts: dict[str, int]  # tasks in each state
    tasks: list[TaskView] = []
    groups: list[GroupView] = []  # if any, `command` and `resources` are the first group's
    bundles: int = 0  # above zero for a Ray program
    time_limit: float | None = None
    selector: dict[str, str] = {}
    same: str = ""
    prefer_same: str = ""
    user_groups: list[str] = []
    torch: bool = False
    export: bool = False  # its tasks have the submitter's environment
    pty: bool = False
    submission_id: str = ""  # for a job from Ray's Jobs API
    warnings: list[str] = []  # from the nodes that have run it
    held_by: str = ""
    max_running: int | None = None
    exclude: list[str] = []
    after: list[str] = []
    after_any: list[str] = []
    after_failure: list[str] = []
    rerun_of: str = ""
    trace_id: str = ""  # of the job's own trace
    history: list[HistoryEntry] = []  # oldest first; a listing of jobs leaves it empty


class JobSummary(Struct):
    """What anyone may know of a job, and what the caller may do with it."""

    job: JobView  # as in a listing
    task: str | None  # the task that the caller named, if any
    may_open: bool  # its tasks, history, logs and traces
    may_change: bool
    may_release: bool  # false if an admin has held it, and the caller is only its owner


class LogMatch(Struct):
    offset: int  # of its line
    text: str  # the line, or the part of a long one that is near the match


class LogMatches(Struct):
    matches: list[LogMatch]
    next: int  # the offset at which to go on; a line that is not finished is searched again
    more: bool  # whether it stopped before the end, as it had found enough


class ControlView(Struct):
    """What a hold, a release, a requeue or a cancel did to one job or task."""

    id: str
    changed: bool  # false if it was so already, has ended, or the change was refused
    error: str = ""  # why it was refused


class IdleGpus(Struct):
    """A running task whose GPUs have all done no work for some time."""

    task: str
    user: str
    queue: str
    node: str
    gpus: Devices
    granted: float  # how many GPUs it holds
    idle_since: float


class Holder(Struct):
    job: str  # empty for foreign work
    resources: Amounts  # what it holds there, or for a job that is ahead, what it wants


class Obstacle(Struct):
    """One thing that keeps a job waiting. docs/jobs.md lists the kinds."""

    kind: str
    text: str
    holders: list[Holder] = []
    more_holders: int = 0  # beyond those listed
    nodes: list[str] = []


def never_first(obstacles: Iterable[Obstacle]) -> list[Obstacle]:
    return sorted(obstacles, key=lambda one: not one.text.startswith(NEVER))


class Estimate(Struct):
    """When a waiting job will start, if every task runs to its time limit or its prediction."""

    start: float | None
    note: str = ""  # why there is none
    # It has a backfill reservation. A priority, a guarantee or a wrong prediction may delay it.
    booked: bool = False
    guess: bool = False  # it rests on predicted run times, so the start may also be later


class DryRun(Struct):
    queue: str
    warnings: list[str]
    estimate: Estimate


class WhyView(Struct):
    id: str
    state: str
    summary: str
    obstacles: list[Obstacle]
    estimate: Estimate | None = None
    changes: list[HistoryEntry] = []  # the latest that people have made to it


class Sample(Struct):
    """The cluster at one moment."""

    time: float
    jobs: int
    tasks: int
    capacity: Amounts
    used: dict[str, Amounts]  # by leaf queue


class TokenView(Struct):
    id: str
    user: str
    groups: list[str]
    role: str
    created: float
    token: str | None = None  # only when it is made
    expires: float | None = None  # None means never


class AdminEntryView(Struct):
    """An entry of the admin log."""

    id: int  # rises with each entry
    at: float
    user: str  # who did it
    action: str  # the command, such as "config apply", "token create" or "drain"
    subject: str  # the job's or the token's id, or the node's name; empty for the config
    text: str  # the details


class BudgetView(Struct):
    resource: str
    hours: float  # the whole budget
    used: float  # in hours, as is `left`
    left: float
    period: str  # "month", or a time such as "7d"
    renews: float | None  # for a sliding period, only while it is spent


class QueueView(Struct):
    name: str
    leaf: bool
    dynamic: bool
    draining: bool
    guaranteed: Amounts
    max: Amounts
    used: Amounts
    pending: Amounts
    running_jobs: int
    waiting_jobs: int
    max_jobs: int | None
    budgets: list[BudgetView] = []  # its own; those of the queues above it bind it too


class QueueProperty(Struct):
    name: str
    value: str
    set_in: str  # the queue itself, or the one above it from which it inherits this


class QueueLimit(Struct):
    """What one user or group may hold in a queue."""

    queue: str
    kind: str  # "user" or "group"
    name: str  # `*` stands for all others
    max: Amounts
    max_jobs: int | None


class QueueAcl(Struct):
    queue: str
    kind: str  # "submit" or "admin"
    everyone: bool
    users: list[str]
    groups: list[str]


class QueueDetails(Struct):
    """A queue, with all that binds it from above."""

    queue: QueueView
    above: list[QueueView]  # from the root down
    children: list[QueueView]  # the first 1,000 by name
    child_count: int
    policies: dict[str, Any]  # in force; times are in seconds
    properties: list[QueueProperty]  # the settings behind those that are not defaults
    limits: list[QueueLimit]
    acls: list[QueueAcl]
    users: dict[str, Amounts]  # what each holds in it and below it


class NodeView(Struct):
    name: str
    drained: bool
    labels: dict[str, str]
    capacity: Amounts
    used: Amounts
    foreign: Amounts
    gpus: list[float]  # the share of each device that is taken
    tasks: int
    reserved_for: str | None
    queues: dict[str, Amounts] = {}  # what each leaf holds there
    drain_at: float | None = None  # when it was drained, or is to be
    drain_reason: str = ""
    drained_by: str = ""
    gpu_jobs: list[list[str]] = []  # for each device, the jobs that have a share of it


class Allocation(Struct):
    task: str
    job: str
    user: str
    queue: str
    resources: Amounts
    gpus: Devices
    since: float
    state: str  # "granted", "placeholder" or "stopping"


class NodeDetails(Struct):
    node: NodeView
    allocations: list[Allocation]  # up to 1,000, those with GPUs first


class UsageView(Struct):
    queue: str | None
    user: str | None
    hours: Amounts  # of each resource; for memory, GiB-hours
    used: Amounts = {}  # how many of those hours were measured to be in use


class ActorView(Struct):
    name: str
    state: str
    pid: int | None
    epoch: int
    step: str  # while it starts
    restarts: int
    last_error: str


class StatusView(Struct):
    actors: list[ActorView]
    api_url: str
    grpc_address: str | None
    ray_address: str
    supervisor_pid: int
    cluster: str
    backend: str
    state_dir: str
    stopping: bool
    jaeger_url: str | None = None
    api_pid: int | None = None
    api_restarts: int = 0
    journal: str = ""  # its file's path, or its database's URL without a password
    journal_error: str = ""  # why that database cannot be reached now
    standbys: list[str] = []  # each one's host and state folder
    config_error: str = ""  # on Kubernetes, why the ConfigMaps' queues are not in force
    scheduling: bool = True  # false while no queues at all are in force
    admission_url: str = ""  # where the API server calls the admission webhook, if it is on
    admission_error: str = ""  # why it may not be working


class AuditSnapshot(Struct):
    """What one actor believes, for an audit."""

    apps: list[str] = []
    attempts: dict[str, str] = {}  # the node of each attempt, by its key; empty while it waits
    processes: dict[str, str] = {}  # the node of each attempt that should have a process
    foreign: dict[str, str] = {}  # the node of each allocation that is not ours
    placement_groups: dict[Any, str] = {}  # the node of each ordinary task's group, by its id
    placeholders: dict[Any, str] = {}  # the node of each, by its group's id or its pod's name
    nodes: list[str] = []
    violations: list[str] = []  # the core's own invariants that do not hold


class DefaultsView(Struct):
    """What a client must know before it submits."""

    export: bool  # whether a job that does not say gets its submitter's environment
    python: str  # the first Python on the PATH of the scheduler's node, if there is one
    withheld: tuple[str, ...] = ()  # the variables to leave out of an exported environment


class SessionStarted(Struct):
    task: str
    session: str


class SessionView(Struct):
    """The reply to any request of a session. Only a read has `output` and `code`."""

    received: int  # how many bytes of input have been taken
    input_closed: bool  # no more will be
    has_reader: bool  # the process has read some of its piped input
    output: list[tuple[str, bytes]]  # each piece's stream, and its bytes
    offset: int  # for the next read
    code: int | None  # the exit code, once the process has ended and this is the last output
