"""What users and operators ask the shim to change about jobs and nodes."""

from typing import Literal, NamedTuple

from raykorn.protocol.jobs import Requester

Action = Literal["hold", "release", "requeue", "cancel"]


class Target(NamedTuple):
    """A job, or one task of it."""

    job: int
    task: int | None = None  # its index
    as_admin: bool = False  # the requester is an admin of the cluster or of the job's queue
    obstacle: str = ""  # for a cancel: what the job waited for, which goes into its trace


class Control(NamedTuple):
    """One action on some jobs."""

    request: str  # an idempotency key, since a repeated requeue would stop the next attempts
    action: Action
    user: str
    targets: list[Target]
    node: str = ""  # a requeue stops only the tasks there


class ControlResult(NamedTuple):
    changed: bool  # false if it was so already, or has ended
    error: str = ""  # why it was refused


class Update(NamedTuple):
    """A change to a job. None leaves a value as it is."""

    job: int
    by: Requester
    priority: int | None = None
    time_limit: float | None = None
    queue: str | None = None
    max_running: int | None = None  # zero lifts the limit


class DrainRequest(NamedTuple):
    node: str
    drained: bool  # false for `undrain`
    user: str
    reason: str = ""
    at: float | None = None  # None means now
