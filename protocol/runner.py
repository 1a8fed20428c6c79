"""What a node's runner is sent, what it replies, and what it records on disk: protocol 2.

A request is one line of JSON on the runner's Unix socket, and so is its reply. Each passes through
the node's agent, and the runner's `Server` handles it:

    request          reply         sent by       Server
    StatusRequest    Status        anyone        _handle
    CommandRequest   CommandReply  RunnerLink    _run_commands
    PollRequest      Report        RunnerLink    _answer_polls
    OutputRequest    OutputReply   LogWriter     _answer_output_polls
    SessionRequest   SessionReply  SessionRelay  `SessionRequests`

These are TypedDicts because the runner is shipped to nodes that have neither Raykorn nor msgspec.
The shipped code imports this module only under TYPE_CHECKING, so it must hold nothing but types.

A runner outlives an upgrade of the scheduler, so this is a released format. A change that an older
runner or scheduler would misread needs a new `PROTOCOL` in `cluster/node/runner/folder.py`.
Protocol 1 has no slots, no sessions and no `OutputRequest`: its reports carry the output. The
fields that only one of the two has are marked.
"""

from typing import Any, Literal, final

from typing_extensions import NotRequired, TypedDict

# How an attempt ends


class Used(TypedDict):
    """The fields of `jobs.Used`."""

    cpu_seconds: float | None
    peak_memory: int | None
    gpu_utilization: float | None


class Outcome(TypedDict, total=False):
    """How an attempt ended. A missing field has the default of `backend.Exited`."""

    started: float | None  # when its process was created, if it was
    code: int  # the exit code, or 128 plus the signal
    signal: int | None  # the signal that killed its first process
    stopped: bool  # the runner signalled it before it ended
    timed_out: bool  # the runner did so because of its time limit
    excess_memory: int  # the bytes that it used when it was killed for its memory limit
    lost: bool  # it went down with its node or runner, or never ran
    error: str  # why it could not be started, or was refused
    disconnected: bool  # protocol 2: the runner stopped it because its session's client had gone
    warnings: list[str]  # protocol 2: for its user
    used: Used  # protocol 2: if its process was created


class ExitRecord(Outcome):
    type: Literal["Exited"]
    at: float  # when it ended, by the node's clock


# Commands


class RayGrant(TypedDict):
    """What a Ray program needs in order to confine itself to its placement group."""

    address: str  # of the cluster's GCS
    group: str  # the placement group's id, in hex
    counts_memory: bool  # the job asked for memory, so its bundles have some
    ships_cwd: bool  # it runs in an uploaded working directory, which its workers need too
    fence_after: NotRequired[float]  # its workers keep to this too
    fence_socket: NotRequired[str]  # with that: see `runner/membership.py`


class RayGrantVariable(RayGrant):
    """The JSON in a Ray program's RAYKORN_RAY_GRANT."""

    usual: dict[str, int]  # the CRC-32 of each variable that the node's workers have anyway
    upload: NotRequired[str]  # the path of its working directory's zip file
    ships_new_files: NotRequired[bool]  # its workers also get the files that it has made there


class RayJob(TypedDict):
    """What `cluster/node/ray_job.py` needs of a job that came by Ray's Jobs API."""

    submission_id: str
    metadata: dict[str, str]
    runtime_env: dict[str, Any]  # as it was submitted
    py_modules: dict[str, str]  # each one's digest, by its package's file name


Window = tuple[int, int]  # a terminal's rows and columns


class IsolationSettings(TypedDict):
    """The section `isolation` of ray-config.yaml."""

    cgroups: bool
    run_as_submitter: bool


class Start(TypedDict):
    """The fields of `backend.Start`, and some that the link adds."""

    type: Literal["Start"]
    key: str
    node: str
    command: list[str]
    env: dict[str, str]
    devices: list[int]
    cwd: str
    fallback_cwd: str
    grace: float
    time_limit: float | None
    memory_limit: int | None
    working_dir: str
    call: str
    confine_to: int
    grant: NotRequired[RayGrant]  # only for a Ray program
    failure: NotRequired[Outcome]  # it could not be prepared: record this, and start nothing
    # These are only in protocol 2, and only where they apply.
    slot: NotRequired[str]
    environment: NotRequired[str]
    resources: NotRequired[dict[str, int]]
    pty: NotRequired[Window]
    input: NotRequired[bool]
    ray_job: NotRequired[RayJob]
    fence_after: NotRequired[float]
    user: NotRequired[str]
    is_admins: NotRequired[bool]
    isolation: NotRequired[IsolationSettings]
    refuses_unconfined: NotRequired[bool]  # kill it if it joins the Ray cluster with no grant
    withheld: NotRequired[list[str]]  # variables that it gets only from its job's own `env`


class Recall(TypedDict):
    type: Literal["Recall"]
    slot: str
    node: str
    keys: list[str]


class Stop(TypedDict):
    type: Literal["Stop"]
    key: str
    node: str


class SetTimeLimit(TypedDict):
    """Only in protocol 2."""

    type: Literal["SetTimeLimit"]
    key: str
    node: str
    time_limit: float  # counted from the attempt's start


class Forget(TypedDict):
    type: Literal["Forget"]
    key: str
    node: str


Command = Start | Recall | Stop | SetTimeLimit | Forget

# Events


class Started(TypedDict):
    type: Literal["Started"]
    at: float
    key: str
    node: str
    warnings: NotRequired[list[str]]  # protocol 2; the event is repeated when there is a new one


class Measured(TypedDict):
    """Only in protocol 2."""

    type: Literal["Measured"]
    key: str
    node: str
    at: float
    used: Used
    gpus_idle_since: float | None


class Exited(ExitRecord):
    key: str
    node: str


Event = Started | Measured | Exited


class Recalled(TypedDict):
    type: Literal["Recalled"]
    slot: str
    node: str
    keys: list[str]


# Requests and replies

# A runner's id, and the sequence number of the last event received from it. JSON has it as a list.
Cursor = tuple[str, int]
# An attempt's key, a stream's name, and the offset up to which the scheduler has stored it.
LogPosition = tuple[str, str, int]


@final
class StatusRequest(TypedDict):
    """Every version understands this, so that any release can see and end any runner."""

    close: NotRequired[bool]  # stop every task, each with its grace, and then exit
    isolation: NotRequired[IsolationSettings]  # protocol 2: say what cannot be enforced of this


@final
class Status(TypedDict):
    """Also the reply to any request that names another protocol."""

    protocol: int
    running: list[str]  # attempts' keys
    shortfalls: NotRequired[list[str]]  # the answer to `isolation`


@final
class CommandRequest(TypedDict):
    """The reply comes once the commands have been carried out, in order."""

    protocol: int
    epoch: int  # the shim's; commands are ignored once a higher epoch has been seen
    commands: list[Command]
    log_size: int  # the most bytes to keep of each stream of the attempts started here
    # Protocol 2, on a node that shares the scheduler's disk: write those attempts' logs there.
    log_folder: NotRequired[str]


@final
class CommandReply(TypedDict):
    recalled: list[Recalled]  # protocol 2: the answers to its `Recall`s


@final
class PollRequest(TypedDict):
    """A long poll: the reply waits for a new event, or for a timeout."""

    protocol: int
    epoch: int
    cursor: Cursor  # from the last report; with another runner's id, all events are sent again
    copied: NotRequired[list[LogPosition]]  # protocol 1: acknowledges the last report's output
    fence_after: NotRequired[float]  # protocol 2: what the starts to come will have
    log_store: NotRequired[str]  # protocol 2: the id of the folder that output is copied to


class LogChunk(TypedDict):
    key: str
    stream: str
    at: int  # the offset of its first byte, among all that the stream has ever had
    data: str  # base64


@final
class Report(TypedDict):
    cursor: Cursor  # for the next poll
    # What is new of each attempt, oldest first: its exit, or its start and its latest measurement.
    events: list[Event]
    idle: bool  # every attempt has been forgotten, so only a command can cause another event
    has_output: NotRequired[bool]  # protocol 2: there is output to copy, and nobody asks for it
    logs: NotRequired[list[LogChunk]]  # protocol 1


@final
class OutputRequest(TypedDict):
    """A long poll: the reply waits for output that the scheduler lacks, or for a timeout."""

    protocol: int
    stored: list[LogPosition]  # acknowledges the last reply
    log_store: NotRequired[str]  # as in `PollRequest`; a deposed leader's gets no output


@final
class OutputReply(TypedDict):
    logs: list[LogChunk]  # if there are none, the sender stops asking until a `Report` says so


class Exec(TypedDict):
    command: list[str]
    env: dict[str, str]  # added to the task's
    pty: NotRequired[Window]


@final
class SessionRequest(TypedDict):
    """Every action renews the session's lease, and may be repeated."""

    protocol: int
    key: str  # the attempt's
    session: str  # its name, which is that key for the attempt's own session
    action: Literal["exec", "read", "write", "await-reader", "resize", "renew", "close"]
    exec: NotRequired[Exec]
    offset: NotRequired[int]  # for a read, how much output has been read; for a write, its place
    data: NotRequired[str]  # for a write, in base64
    last: NotRequired[bool]  # for a write: the input ends with it
    window: NotRequired[Window]  # for a resize


class SessionState(TypedDict):
    received: int  # how many bytes of input have been taken
    input_closed: bool  # no more will be
    has_reader: bool  # the process has read some of its piped input
    output: list[tuple[str, str]]  # for a read: each piece's stream, and its bytes in base64
    offset: int  # for the next read
    code: int | None  # for a read: the exit code, if the process has ended and this is all


@final
class SessionReply(TypedDict):
    state: SessionState | None  # None if there is no such session


Request = StatusRequest | CommandRequest | PollRequest | OutputRequest | SessionRequest
Reply = Status | CommandReply | Report | OutputReply | SessionReply

# On disk


class AttemptRecord(TypedDict, total=False):
    """What one line says of an attempt, or what all its lines say together."""

    # The start record, written before the fork.
    grace: float
    # Written after the fork.
    pid: int
    birth: str | None  # the boot id, and a time in ticks by which the process had started
    started: float
    # Written with each `Measured`.
    used: Used
    # Written when the attempt ends.
    end: ExitRecord


class RecordLine(TypedDict, total=False):
    """A line of the file `records`. Its times are in whole seconds."""

    attempts: dict[str, AttemptRecord]  # by key: what to add to each attempt's record
    forgotten: dict[str, int]  # by key: when the journal was said to have the attempt's exit
    closed: dict[str, int]  # by slot: when it was recalled
