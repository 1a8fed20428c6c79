"""The calls that the four actors answer.

Each actor's class inherits its interface from here, and callers hold a proxy of the same type. So
mypy checks both ends of a Ray call, and an editor can go from one end to the other.

The supervisor repeats a call to an actor that was restarting, so every call is safe to repeat.
"""

from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from raykorn.protocol.compat import StrEnum
from raykorn.protocol.controls import Control, ControlResult, DrainRequest, Update
from raykorn.protocol.jobs import Requester, Spec
from raykorn.protocol.messages import Accepted, AddApp, Batch, Demand, Message
from raykorn.protocol.metrics import PartitionMetrics
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.views import (
    AuditSnapshot,
    BudgetView,
    Estimate,
    NodeDetails,
    NodeView,
    Obstacle,
    QueueDetails,
    QueueView,
    Sample,
)

Json = dict[str, Any]
ActorHandle = Any  # Ray's, whose methods are called with `.remote`


class LifecycleState(StrEnum):
    NEW = "new"
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"
    FAILED = "failed"


class Call(NamedTuple):
    """A call that is passed on as data."""

    method: str
    args: tuple[object, ...]
    kwargs: dict[str, object]

    async def apply(self, target: object) -> Any:
        return await getattr(target, self.method)(*self.args, **self.kwargs)


class ConfigProblem(NamedTuple):
    """Why the queues in Kubernetes' ConfigMaps are not in force."""

    text: str
    stops_scheduling: bool  # no others are in force either


class Health(NamedTuple):
    state: LifecycleState
    step: str  # the start step under way or, once it runs, a note for `status`
    pid: int
    error: str  # why it failed
    config_problem: ConfigProblem | None = None


@dataclass
class StopReport:
    released: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # what could not be released, and why


class Receipt(NamedTuple):
    """The answer to a submission, given once the job is in the journal."""

    id: str
    queue: str
    warnings: list[str]


class Closing(NamedTuple):
    """What the shim still waits for while the scheduler stops."""

    running: int  # tasks that still run or, on Kubernetes, binds that are under way
    longest_grace: float


class Restart(NamedTuple):
    """From the end of an incarnation that ran, until another runs. Others may fail in between."""

    actor: str
    stopped_epoch: int
    stopped_at: float
    cause: str  # of that stop
    started_epoch: int = 0  # this and the next are set once it is over
    started_at: float = 0.0


class EventIds(NamedTuple):
    epoch: int  # of the core that answered; ids begin again with each new core
    kept: range


class ActorCalls(Protocol):
    """What the supervisor asks of all four. See `actors/runtime/actor.py`."""

    def start(self) -> Awaitable[None]:
        """Run the start steps. The supervisor follows them through `health`."""

    def connect(self, name: str, epoch: int, handle: ActorHandle) -> Awaitable[None]:
        """Introduce another actor. A handle from an earlier epoch is ignored."""

    async def health(self, after: float = 0.0) -> Health:
        """Answers after a delay, so a caller that keeps one waiting sees a death at once."""

    async def serve(self, call: Call) -> bytes:
        """Make any other call, which then counts as progress.

        The result is pickled, so that the supervisor passes even a large one on without reading it.
        """

    async def stop(self, timeout: float) -> StopReport:
        """Release what it owns, however far its start got."""


class DispatcherCalls(Protocol):
    """See `actors/dispatcher/actor.py`."""

    async def post(self, batches: list[Batch]) -> None:
        """Queue the batches and return at once, so that no sender waits for a receiver."""


class ReceiverCalls(Protocol):
    """What the dispatcher asks of the other three. See `actors/runtime/machine_actor.py`."""

    async def deliver(self, batches: list[Batch]) -> list[Batch]:
        """Returns the batches that it has ready to send, which saves it a call."""


class AuditCalls(Protocol):
    async def audit_snapshot(self) -> AuditSnapshot:
        """What this actor believes to exist."""


class ShimCalls(AuditCalls, Protocol):
    """See `actors/shim/jobs/actor.py`, and `actors/shim/pods/actor.py` for Kubernetes."""

    async def submit(self, request: str, spec: Spec, owner: Requester, by: Requester) -> Receipt:
        """`request` is an idempotency key: the same one again makes no second job.

        The owner is whoever submits it, unless an admin reruns another's job.
        """

    async def control(self, control: Control) -> list[ControlResult]:
        """Hold, release, requeue or cancel some jobs, in one commit. There is a result for each."""

    async def update(self, update: Update) -> list[str]:
        """Returns what changed."""

    async def cancel(self, job: int, reason: str) -> None:
        """For a cause that is no user's command."""

    async def budgets(self, queues: list[str]) -> dict[str, list[BudgetView]]:
        """Of those of these queues that have any."""

    async def delete_submission(self, job: int) -> None:
        """Hide a finished job from Ray's Jobs API, and let its submission id be used again."""

    async def reload(self, config: PartitionConfig, text: str, user: str) -> list[str]:
        """Apply a queues.yaml. Returns what changed."""

    async def drain(self, request: DrainRequest) -> None: ...

    async def trace_restart(self, restart: Restart) -> None:
        """Show it in the traces of the jobs and tasks that lived through it."""

    async def close(self, stop_tasks: bool) -> Closing:
        """Start nothing more, because the scheduler is going down."""


class ReportCalls(Protocol):
    """Any partition in the JSON of YuniKorn's REST API. See `actors/core/actor.py`."""

    async def partitions(self) -> list[str]:
        """The names of those that are being scheduled, the shim's first."""

    async def partition_report(self, partition: str) -> Json: ...

    async def rules_report(self, partition: str) -> list[Json]: ...

    async def queue_report(self, partition: str, path: str, subtree: bool) -> Json: ...

    async def application_report(self, partition: str, id: str, queue: str) -> Json: ...

    async def application_ids(
        self, partition: str, state: str, queue: str, status: str
    ) -> list[str]: ...

    async def applications_page(
        self, partition: str, state: str, ids: list[str]
    ) -> tuple[list[Json], int]:
        """The first few of these that are still in that state, and how many ids it has used."""

    async def node_report(self, partition: str, name: str) -> Json: ...

    async def nodes_page(self, partition: str, after: str) -> list[Json]:
        """The next few nodes by name. None are left when it is empty."""

    async def utilization_report(self, partition: str) -> list[Json]: ...

    async def usage_report(self, partition: str, kind: Literal["user", "group"]) -> dict[str, Json]:
        """By the name of each user or group that has something running."""

    async def events_report(self, partition: str, start: int | None, count: int) -> Json: ...

    async def event_ids(self, beyond: int, timeout: float) -> EventIds:
        """Waits up to the timeout while the next event's id is still `beyond`."""

    async def violations(self, partition: str) -> list[str]:
        """Recount the partition, and name each invariant that does not hold."""

    async def metrics(self, partition: str) -> PartitionMetrics: ...


class ResourceManagerCalls(Protocol):
    """Carries si.v1 for other resource managers. See `actors/core/actor.py`.

    A call that names the epoch of an earlier core is refused, so that its sender registers again.
    """

    async def register_resource_manager(self, id: str, partitions: list[PartitionConfig]) -> int:
        """Returns the core's epoch."""

    async def reload_resource_managers(
        self, partitions: list[PartitionConfig], apply: bool
    ) -> None:
        """Check new queues for their partitions, and apply them if asked to."""

    async def open_si_stream(self, epoch: int, id: str, stream: str) -> int:
        """Returns a number for this reader. The stream's earlier reader, if any, is ended."""

    async def si_request(self, epoch: int, id: str, stream: str, request: bytes) -> None: ...

    async def si_responses(
        self, epoch: int, id: str, stream: str, reader: int
    ) -> list[bytes] | None:
        """Waits up to a second for some. None means that a newer reader has the stream."""


class CoreCalls(ReportCalls, ResourceManagerCalls, AuditCalls, Protocol):
    """Questions about the shim's partition. See `actors/core/actor.py`."""

    async def queues(self) -> list[QueueView]: ...

    async def nodes(self, offset: int, limit: int) -> tuple[list[NodeView], int]:
        """One page, and how many there are in all."""

    async def queue(self, path: str) -> QueueDetails: ...

    async def node(self, name: str) -> NodeDetails: ...

    async def sample(self) -> Sample: ...

    async def reasons(self, jobs: list[str], with_place: bool) -> dict[str, str]:
        """One line for each job that waits, with its place in the queue if asked for."""

    async def why(self, job: str) -> tuple[list[Obstacle], Estimate | None]: ...

    async def dry_run(self, app: AddApp, asks: list[Message]) -> tuple[Accepted, Estimate]:
        """Where an application would go, and when it would start. Nothing changes."""

    async def demand(self) -> list[Demand]:
        """What waits only for capacity, for an autoscaler."""
