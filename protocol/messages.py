"""What the actors say to each other.

On a link these arrive once and in order. When either end restarts, the link starts afresh with a
snapshot from the shim, so no message has to survive a restart.
"""

import math
from enum import StrEnum

from msgspec import Struct

from raykorn.protocol.filters import NodeFilter, Taint
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.resources import Resources

SHIM, CORE, DISPATCHER, PLACEHOLDERS = "shim", "core", "dispatcher", "placeholder-manager"
ACTORS = (SHIM, CORE, DISPATCHER, PLACEHOLDERS)

Devices = tuple[int, ...]


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


# From the shim to the core


class SnapshotBegin(Message):
    """Forget all that this shim said. Its present state follows, up to `SnapshotEnd`."""

    config: PartitionConfig


class SnapshotEnd(Message):
    """The snapshot is whole."""


class Pause(Message):
    """Grant and preempt nothing more: the scheduler is going down."""


class Reload(Message):
    ticket: int
    config: PartitionConfig


class SetNode(Message):
    """Add or change a node. One that leaves and returns has a new generation."""

    name: str
    capacity: Resources
    labels: dict[str, str] = {}
    drained: bool = False
    generation: str = ""
    taints: tuple[Taint, ...] = ()


class RemoveNode(Message):
    name: str


class SetForeign(Message):
    """Work that someone else placed takes room on a node."""

    key: str
    node: str
    resources: Resources
    tags: tuple[str, ...] = ()


class RemoveForeign(Message):
    key: str


class Demand(Struct, array_like=True, gc=False):
    """So many of one kind of task."""

    resources: Resources
    count: int
    selector: dict[str, str]


class TaskGroups(Struct, array_like=True, gc=False):
    """A YuniKorn gang: placeholders are placed one by one, against a timeout."""

    total: Resources
    hard: bool = False
    timeout: float = 900.0
    deadline: float | None = None  # from before a restart


class AddApp(Message):
    """Applications are as old as their place in the order of arrival."""

    id: str
    user: str
    groups: list[str] = []
    queue: str = ""
    tags: dict[str, str] = {}
    placed: bool = False  # `queue` was resolved before: run no rule or ACL again
    force: bool = False  # it already runs: use the recovery queue if no rule takes it
    keep: bool = False  # it lives until it is removed, even with no asks
    demands: list[list[Demand]] = []  # each is needed at once; to refuse what could never start
    task_groups: TaskGroups | None = None
    since: float | None = None  # when it was submitted


class RemoveApp(Message):
    id: str
    failed: bool = False


class Ask(Message):
    """With a `node`, it is an allocation that already runs there."""

    key: str
    app: str
    resources: Resources
    priority: int = 0
    since: float | None = None  # when it began to wait, or to run
    selector: dict[str, str] = {}
    required_node: str = ""
    task_group: str = ""
    placeholder: bool = False
    preemptible: bool = True
    may_preempt: bool = True
    node: str = ""
    devices: Devices = ()
    leaving: bool = False  # it has been told to stop
    nominated_node: str = ""  # the node where victims are making room for it
    filter: NodeFilter | None = None
    tags: tuple[str, ...] = ()  # what other asks' filters see of it
    max_runtime: float = math.inf  # the longest that it can hold its room
    gang_id: str = ""  # shared by the members of an atomic gang, which are evicted together


class AskGang(Message):
    """Grant all of these in one decision, or none."""

    members: list[Ask]
    same: str = ""  # a node label, of which they should all have one value
    same_required: bool = False  # or else wait


class PastUse(Struct, array_like=True, gc=False):
    """A queue's, or with a user, theirs in that leaf. The journal stores these."""

    queue: str
    user: str
    half_life: float
    at: float
    average: dict[str, float]


class UsageCheckpoint(Message):
    """The core gives this to the shim now and then, and gets it back in a snapshot."""

    past: list[PastUse]


class MoveDevices(Message):
    """The backend chose other GPUs than the core did."""

    key: str
    devices: Devices


class SetTags(Message):
    """Of an allocation."""

    key: str
    tags: tuple[str, ...]


class Explain(Message):
    """Answered by `Explained`, for those that still wait."""

    keys: list[str]


class Release(Message):
    """End this key, whether it waits or runs by now."""

    key: str


# From the core to the shim


class AppState(StrEnum):
    NEW = "New"
    ACCEPTED = "Accepted"
    RUNNING = "Running"
    RESUMING = "Resuming"
    COMPLETING = "Completing"
    COMPLETED = "Completed"
    FAILING = "Failing"
    FAILED = "Failed"


class Cause(StrEnum):
    PREEMPTED = "preempted"
    REPLACED = "replaced"
    TIMEOUT = "timeout"


class Synced(Message):
    """The snapshot is applied."""


class Reloaded(Message):
    ticket: int
    error: str = ""


class Accepted(Message):
    app: str
    queue: str
    warnings: list[str] = []


class Rejected(Message):
    app: str
    reason: str


class AppChanged(Message):
    app: str
    state: AppState
    deadline: float | None = None  # of its placeholders


class Granted(Message):
    key: str
    node: str
    generation: str
    devices: Devices
    waited_for: str


class GangGranted(Message):
    members: list[Granted]


class Nominated(Message):
    """Victims are making room for this ask on `node`; with no node, no longer."""

    key: str
    node: str


class Evict(Message):
    """Stop this allocation and release it. It keeps its room until then."""

    key: str
    cause: Cause
    by: str


class Dropped(Message):
    """The core has ended this key by itself."""

    key: str
    reason: str
    ran: bool = False


class Explained(Message):
    key: str
    reason: str
    over_quota: bool  # more nodes would not help


# Between the shim and the placeholder manager


class Placeholder(Struct, array_like=True, gc=False):
    key: str
    placement_group: int
    node: str
    resources: Resources


class PlaceGang(Message):
    members: list[Placeholder]
    since: float
    handed_over: bool = False


class PlaceholderSnapshot(Message):
    """The snapshot: every gang that has placeholders, and the last reservation id given out."""

    gangs: list[PlaceGang]
    last_placement_group: int


class RemovePlaceholder(Message):
    placement_group: int


class GangPlaced(Message):
    """Every member has its placeholder, and the first can be reached at `address`."""

    devices: dict[str, Devices]
    address: tuple[str, int]


class PlaceholderLost(Message):
    key: str
    reason: str


class PlaceholderPod(Struct, array_like=True, gc=False):
    name: str  # namespace/name
    manifest: bytes  # empty once it is not to be made again


class WantPods(Message):
    pods: list[PlaceholderPod]


class PlaceholderPodSnapshot(Message):
    """The snapshot: every placeholder pod that should exist. A standby knows of none."""

    pods: list[PlaceholderPod]
    leading: bool


class RemovePod(Message):
    name: str


ToCore = (
    SnapshotBegin
    | SnapshotEnd
    | Pause
    | Reload
    | SetNode
    | RemoveNode
    | SetForeign
    | RemoveForeign
    | AddApp
    | RemoveApp
    | Ask
    | AskGang
    | MoveDevices
    | SetTags
    | Explain
    | UsageCheckpoint
    | Release
)
FromCore = (
    Synced
    | Reloaded
    | Accepted
    | Rejected
    | AppChanged
    | Granted
    | GangGranted
    | Nominated
    | Evict
    | Dropped
    | Explained
    | UsageCheckpoint
)
ToPlaceholders = (
    PlaceholderSnapshot
    | PlaceGang
    | RemovePlaceholder
    | PlaceholderPodSnapshot
    | WantPods
    | RemovePod
)
AnyMessage = ToCore | FromCore | ToPlaceholders | GangPlaced | PlaceholderLost


class Batch(Struct, array_like=True, gc=False):
    """What crosses a link. The dispatcher reads all but the payload."""

    sender: str
    receiver: str
    sender_epoch: int
    receiver_epoch: int  # zero while the sender has not heard from the receiver
    seq: int  # zero for a bare acknowledgement
    ack: int
    hello: bool  # the sender is not sure that it has been heard
    payload: bytes = b""
    traced: list[tuple[str, str]] = []  # (attempt's key, what is being said about it)
