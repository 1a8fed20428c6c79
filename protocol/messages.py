"""What the actors say to each other.

On a link these arrive once and in order. When either end restarts, the link starts afresh with a
snapshot from the shim, so no message has to survive a restart.
"""

import math

from msgspec import Struct

from raykorn.protocol.compat import StrEnum
from raykorn.protocol.filters import NodeFilter, Taint, VolumeUse
from raykorn.protocol.jobs import Requester
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.resources import Resources

SHIM, CORE, DISPATCHER, PLACEHOLDERS = "shim", "core", "dispatcher", "placeholder-manager"
ACTORS = (SHIM, CORE, DISPATCHER, PLACEHOLDERS)

Devices = tuple[int, ...]


class Message(Struct, tag=True, array_like=True, gc=False):
    pass


# From the shim to the core


class SnapshotBegin(Message):
    """Forget all earlier messages. The shim's present state follows, up to `SnapshotEnd`."""

    config: PartitionConfig


class SnapshotEnd(Message):
    """The snapshot is complete, so the core may grant again."""


class Pause(Message):
    """Grant and preempt nothing more: the scheduler is going down."""


class Reload(Message):
    """Try a new configuration. Answered by `Reloaded`, with the same ticket."""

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
    drain_at: float | None = None  # when it is to be drained
    soft_taints: tuple[Taint, ...] = ()  # those with the effect PreferNoSchedule


class SetVolumeLimits(Message):
    """Change some of a node's limits, by pool. None removes one."""

    node: str
    limits: dict[str, int | None]


class SetDisruptionBudget(Message):
    """How many more of the pods that have this tag may be evicted. None removes the budget."""

    tag: str
    allowed: int | None


class RemoveNode(Message):
    name: str


class SetForeign(Message):
    """Work that another scheduler placed uses capacity on a node."""

    key: str
    node: str
    resources: Resources
    tags: tuple[str, ...] = ()
    volumes: tuple[VolumeUse, ...] = ()
    allocation_tags: dict[str, str] = {}  # as in `Ask`


class RemoveForeign(Message):
    key: str


class Demand(Struct, array_like=True, gc=False):
    """A number of tasks of one size."""

    resources: Resources
    count: int
    selector: dict[str, str]
    running: bool = False  # for an autoscaler: this is in use on a node already, and does not wait
    gang: str = ""  # for an autoscaler: the waiting gang that needs all its demands or none


class TaskGroups(Struct, array_like=True, gc=False):
    """A YuniKorn gang: placeholders are placed one by one, against a timeout."""

    total: Resources  # of all its placeholders
    hard: bool = False  # on a timeout the application fails, rather than go on without a gang
    timeout: float = 900.0
    deadline: float | None = None  # when the timeout ends, if it began before a restart


class PlaceholderCounts(Struct, array_like=True, gc=False):
    """What has become of one task group's placeholders. It is only reported."""

    group: str
    size: Resources  # of each
    count: int
    replaced: int = 0
    timed_out: int = 0


class Requested(Struct, array_like=True, gc=False):
    """What someone asks for that a queue may limit. None is not checked."""

    by: Requester
    priority: int | None
    time_limit: float | None
    is_ray_program: bool = False


class AddApp(Message):
    """Answered by `Accepted` or `Rejected`. FIFO order is the order in which these arrive."""

    id: str
    user: str
    groups: list[str] = []
    queue: str = ""
    tags: dict[str, str] = {}
    placed: bool = False  # `queue` was resolved before: run no rule or ACL again
    force: bool = False  # it already runs: use the recovery queue if no rule takes it
    keep: bool = False  # it lives until it is removed, even with no asks
    # Each list must fit all at once. The core rejects an application that could never start.
    demands: list[list[Demand]] = []
    task_groups: TaskGroups | None = None
    since: float | None = None  # when it was submitted
    requested: Requested | None = None  # only a job has this
    # Its past, for the reports of a core that has not seen it.
    peak: Resources = {}  # the most that it has held
    placeholders: list[PlaceholderCounts] = []
    programs: list[str] = []  # what it runs, the most exact first; see `program_digests`


class CheckUpdate(Message):
    """Would the application's queue admit it like this? Answered by `UpdateChecked`.

    If it names a queue, the question is about that one, and the core also moves it there.
    """

    app: AddApp
    # If it passes, all its asks have this at once, also those that the shim sends meanwhile.
    priority: int


class RemoveApp(Message):
    id: str
    failed: bool = False


class Ask(Message):
    """A request for resources. With a `node`, it is an allocation that already runs there."""

    key: str
    app: str
    resources: Resources
    priority: int = 0
    since: float | None = None  # when it began to wait, or to run
    selector: dict[str, str] = {}  # the labels that its node must have
    required_node: str = ""
    task_group: str = ""
    placeholder: bool = False
    preemptible: bool = True
    may_preempt: bool = True
    node: str = ""
    devices: Devices = ()  # the indexes of its GPUs on that node
    stopping: bool = False  # it has been told to stop
    nominated_node: str = ""  # where victims are being evicted for it
    filter: NodeFilter | None = None
    tags: tuple[str, ...] = ()  # what other asks' affinity and spread rules match
    max_runtime: float = math.inf  # the longest that it can hold its allocation
    gang_id: str = ""  # shared by the members of an atomic gang, which are evicted together
    volumes: tuple[VolumeUse, ...] = ()
    # The rest are only reported, by YuniKorn's REST API.
    allocation_tags: dict[str, str] = {}  # such as its pod's name
    originator: bool = False  # it is its application's first pod
    used_placeholder: bool = False  # this allocation took a placeholder's place
    asked_at: float | None = None  # when this allocation began to wait


class AskGang(Message):
    """Grant all of these in one decision, or none."""

    members: list[Ask]
    same: str = ""  # a node label that should have the same value on all their nodes
    same_required: bool = False  # if so, the gang waits until that is possible
    prefers_even: bool = False  # its members are alike, and each node should have as many


class UpdateAsks(Message):
    """A lone task's or a gang's asks, or allocations, have a new time limit or filter."""

    asks: list[Ask]


class Withdraw(Message):
    """Release these, as they are to be asked for again under the same keys.

    Until `Withdrawn` answers, whatever the core says of those keys is about the old asks.
    """

    keys: list[str]


class SpentBudget(Struct, array_like=True, gc=False):
    queue: str
    resource: str
    text: str  # for `why`
    renews: float | None  # the earliest time at which some of it is back


class SpentBudgets(Message):
    """All those that are spent now. The shim counts them, as it has the record of past use."""

    budgets: list[SpentBudget]


class PastUse(Struct, array_like=True, gc=False):
    """The decayed usage of a queue, or of one user in a leaf. The journal stores these."""

    queue: str
    user: str  # empty for the queue as a whole
    half_life: float
    at: float  # when the average was taken
    average: dict[str, float]  # of each resource


class UsageCheckpoint(Message):
    """The core sends this to the shim to be journalled, and gets it back in a snapshot."""

    past: list[PastUse]


class RuntimeCheckpoint(Message):
    """The run times that the core has learned of one user. It travels like a `UsageCheckpoint`."""

    user: str
    at: float  # when it last changed
    averages: dict[str, float]  # seconds, by trait; empty if the user is to be forgotten


class MoveDevices(Message):
    """The backend chose other GPUs than the core did."""

    key: str
    devices: Devices


class SetTags(Message):
    """Change what other asks see of an allocation."""

    key: str
    tags: tuple[str, ...]
    volumes: tuple[VolumeUse, ...] = ()


class Explain(Message):
    """Why do these asks wait? Answered by an `Explained` for each one that still does."""

    keys: list[str]


class Release(Message):
    """End this ask or, if it has been granted meanwhile, its allocation."""

    key: str
    succeeded_after: float | None = None  # its task's run time, if the task succeeded


class ShortTasks(Message):
    """The application's tasks have proved short, so its allocations may have successors."""

    app: str
    successors: int  # how many each may have at once; zero if the tasks are short no longer


class GiveBack(Message):
    """This successor has not started, and will not. It waits again, and its slot is closed."""

    key: str


class ClosedSlot(Message):
    """In a snapshot, after these asks: the first is an allocation, and the rest its successors."""

    slot: str
    keys: list[str]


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
    """Why an allocation is evicted."""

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
    time_limit: float | None = None  # the queue's, for a job that has none


class UpdateChecked(Message):
    app: str
    error: str = ""  # if it is set, nothing has changed
    queue: str = ""  # the one that it is in now
    time_limit: float | None = None  # as in `Accepted`


class Withdrawn(Message):
    key: str  # the first of the `Withdraw`


class Rejected(Message):
    app: str
    reason: str


class AppChanged(Message):
    app: str
    state: AppState
    deadline: float | None = None  # when its placeholders time out


class Granted(Message):
    key: str
    node: str
    generation: str  # the node's, so that the shim can tell if it has restarted since
    devices: Devices
    waited_for: str  # what last blocked the ask, for its trace


class Replacement(Granted):
    """The ask takes the place of a placeholder that has ended."""


class GangGranted(Message):
    members: list[Granted]


class Successors(Message):
    """These asks may start in the slot one after another, with no further grant."""

    slot: str  # the key of the ask that was granted it
    keys: list[str]
    waited_for: str


class Inherited(Granted):
    """A slot's allocation has passed to this successor. Only the core's history is told."""

    named_at: float  # when it became a successor


class CloseSlot(Message):
    """Give back the slot's successors that have not started."""

    slot: str
    evicted_by: str = ""  # if set, also stop one that has started, as in `Evict`


class Nominated(Message):
    """Victims on `node` are being evicted for this ask. An empty node ends the nomination."""

    key: str
    node: str


class Evict(Message):
    """Stop this allocation and release it. It keeps its resources until then."""

    key: str
    cause: Cause
    by: str  # the key of the ask that needs the capacity, or what else required it


class Dropped(Message):
    """The core has ended this ask or allocation by itself, as when its node is removed."""

    key: str
    reason: str
    ran: bool = False  # whether it was an allocation


class Explained(Message):
    key: str
    reason: str
    over_quota: bool  # more nodes would not help


# Between the shim and the placeholder manager


class Placeholder(Struct, array_like=True, gc=False):
    key: str
    placement_group: int  # shared by the gang's members on its node
    node: str
    resources: Resources


class PlaceGang(Message):
    """Reserve capacity for every member. Answered by `GangPlaced` or `PlaceholderLost`."""

    members: list[Placeholder]
    since: float  # when the shim first asked for them


class PlaceholderSnapshot(Message):
    """Every placeholder that should exist, and the last placement group id that was given out."""

    gangs: list[PlaceGang]  # those that have not started
    handed_over: dict[int, str]  # the node of each group that the shim now uses, by its id
    last_placement_group: int


class RemovePlaceholder(Message):
    placement_group: int


class GangPlaced(Message):
    """Every member has its placeholder, and the first can be reached at `address`."""

    keys: list[str]
    address: tuple[str, int]


class PlaceholderLost(Message):
    key: str  # of a member that has no placeholder
    reason: str


class BlockLost(Message):
    """A group that was handed over no longer holds its capacity."""

    placement_group: int


class PlaceholderPod(Struct, array_like=True, gc=False):
    name: str  # namespace/name
    manifest: bytes  # empty once it is not to be made again


class WantPods(Message):
    pods: list[PlaceholderPod]


class PlaceholderPodSnapshot(Message):
    """The `WantPods` of this session so far have named every placeholder pod that should exist."""

    leading: bool  # false for a standby, which knows of no pods and so must remove none


class RemovePod(Message):
    name: str


ToCore = (
    SnapshotBegin
    | SnapshotEnd
    | Pause
    | Reload
    | SetNode
    | RemoveNode
    | SetVolumeLimits
    | SetDisruptionBudget
    | SetForeign
    | RemoveForeign
    | AddApp
    | CheckUpdate
    | RemoveApp
    | Ask
    | AskGang
    | UpdateAsks
    | Withdraw
    | SpentBudgets
    | MoveDevices
    | SetTags
    | Explain
    | UsageCheckpoint
    | RuntimeCheckpoint
    | Release
    | ShortTasks
    | GiveBack
    | ClosedSlot
)
FromCore = (
    Synced
    | Reloaded
    | Accepted
    | Rejected
    | UpdateChecked
    | Withdrawn
    | AppChanged
    | Granted
    | Replacement
    | GangGranted
    | Successors
    | CloseSlot
    | Nominated
    | Evict
    | Dropped
    | Explained
    | UsageCheckpoint
    | RuntimeCheckpoint
)
ToPlaceholders = (
    PlaceholderSnapshot
    | PlaceGang
    | RemovePlaceholder
    | PlaceholderPodSnapshot
    | WantPods
    | RemovePod
)
AnyMessage = ToCore | FromCore | ToPlaceholders | GangPlaced | PlaceholderLost | BlockLost


# For a span of the dispatcher's: an attempt's key, the message's topic, and the span's parent.
Hop = tuple[str, str, str]


class Batch(Struct, array_like=True, gc=False):
    """What crosses a link. The dispatcher reads all but the payload."""

    sender: str
    receiver: str
    sender_epoch: int
    receiver_epoch: int  # zero while the sender has not heard from the receiver
    seq: int  # zero for a bare acknowledgement
    ack: int  # the last sequence number that the sender has applied
    hello: bool  # the sender has had no answer in this session yet
    payload: bytes = b""
    traced: list[Hop] = []
    sent: float = 0.0  # when it was first sent

    @property
    def tag(self) -> str:
        """Tells its hops from an attempt's others with the same topic."""
        return f"{self.sender_epoch}.{self.receiver_epoch}.{self.seq}"
