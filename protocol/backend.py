"""The interface between the actors and the backend, where work runs: commands and events.

Every command may be repeated, and every event may arrive twice or late. Tags and fields are wire
names: a node's runner and the simulated backend's actor both outlive an upgrade of the scheduler.
"""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Struct, field

from raykorn.protocol.jobs import RayJob, Used, Window
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import Resources


class Record(Struct, tag=True, gc=False):
    """A command or an event."""


class CreatePlacementGroup(Record, tag="Reserve"):
    """Reserve capacity on a node. `PlacementGroupReady` answers it, if it ever succeeds."""

    id: int  # chosen by the shim, and never used twice
    node: str  # for the first bundle
    resources: Resources  # of each bundle
    rendezvous: bool = False  # also find a free port on the node, for a gang's first member
    more_nodes: list[str] = []  # for a Ray program, the node of each further bundle


class RemovePlacementGroup(Record, tag="Unreserve"):
    id: int


class ListPlacementGroups(Record, tag="ListReservations"):
    """Answered by `PlacementGroupsListed`, which reflects every earlier command."""


class Start(Record):
    """Start an attempt, unless it has been started or stopped before.

    A node runs one attempt of a slot at a time, and queues the others in the order of arrival.
    """

    key: str  # the attempt's
    node: str
    command: list[str]
    env: dict[str, str]  # added to the node's own environment
    devices: Devices  # the indexes of its GPUs
    cwd: str  # the folder that the user named, if any
    fallback_cwd: str  # with no `cwd`, the folder to use if the node has it
    grace: float  # seconds between SIGTERM and SIGKILL
    time_limit: float | None  # the node enforces it, so it holds while the scheduler is down
    memory_limit: int | None = None  # in bytes; the task is killed if it uses more
    working_dir: str = ""  # the digest of an upload, in a copy of which the job runs
    call: str = ""  # the digest of a pickled call, which runs in place of the command
    confine_to: int = 0  # for a Ray program, the id of its placement group
    # For a successor, the key of the attempt that was granted the slot. Any other attempt has a
    # slot of its own, named by its own key.
    slot: str = ""
    environment: str = ""  # the digest of the submitter's exported environment
    resources: Resources = {}  # those other than CPUs, memory and GPUs, which may be accelerators
    pty: Window | None = None  # it gets a terminal of this size
    input: bool = False  # its standard input is a pipe, which a client fills
    ray_job: RayJob | None = None
    fence_after: float = 0.0  # if set, it is killed once its node has been cut off for so long
    user: str = ""  # its job's, as whom it may have to run
    is_admins: bool = False  # that user is an admin


class Recall(Record):
    """Drop a slot's queued successors, and ignore any that come later. Answered by `Recalled`.

    The answer may be lost, so this is repeated. A dropped attempt leaves no record, and can start
    later in another slot.
    """

    slot: str
    node: str
    keys: list[str]  # the successors that the shim has not seen start


class Stop(Record):
    """Send SIGTERM, and SIGKILL after the grace. Answered by `Exited`, even if it never started."""

    key: str
    node: str


class SetTimeLimit(Record):
    """Change a running attempt's time limit. It does nothing to any other attempt."""

    key: str
    node: str
    time_limit: float  # counted from the attempt's start


class Forget(Record):
    """The attempt's end is in the journal, so the node need not report it again."""

    key: str
    node: str


class Fence(Record):
    """Answered by `Fenced`, once no attempt with this `fence_after` can run on a lost node.

    For a node that is not known to be lost, it is answered as soon as that is heard from.
    """

    node: str
    generation: str
    after: float


GroupCommand = CreatePlacementGroup | RemovePlacementGroup | ListPlacementGroups
NodeCommand = Start | Recall | Stop | SetTimeLimit | Forget
Command = GroupCommand | NodeCommand | Fence


class NodeUp(Record):
    """A node has joined, or has changed."""

    name: str
    generation: str  # differs each time that a node of this name comes up
    capacity: Resources
    labels: dict[str, str] = {}
    foreign: Resources = {}  # held by work that Raykorn did not schedule
    draining: bool = False  # the backend is about to remove it
    drain_deadline: float | None = None  # when it will do so even if tasks still run there
    fence_after: float = 0.0  # for the attempts that start there; 0 if it cannot be cut off


class NodeDown(Record):
    name: str


class Fenced(Record):
    generation: str
    after: float


class PlacementGroupReady(Record, tag="Reserved"):
    id: int
    devices: Devices = ()  # the GPUs that the backend chose for the first bundle
    address: tuple[str, int] = ("", 0)  # a host and a free port, if a rendezvous was asked for
    more_devices: list[Devices] = []  # the GPUs of each further bundle


class PlacementGroupsListed(Record, tag="Listed"):
    # The caller's own groups, by id: whether each holds its capacity.
    placement_groups: dict[int, bool] = field(name="reservations")


class Started(Record):
    key: str
    node: str
    at: float  # when the process started, by the node's clock
    warnings: list[str] = []  # for its user; the event is repeated when there is a new one


class Measured(Record):
    """What a running attempt has used so far. The longer it has run, the more seldom this comes."""

    key: str
    node: str
    at: float  # when it was measured, by the node's clock
    used: Used
    gpus_idle_since: float | None = None  # set while none of its GPUs has done any work since then


class Exited(Record):
    key: str
    node: str
    at: float  # when it ended, by the node's clock
    started: float | None = None  # when it started; None if it never did
    code: int | None = None  # the exit code: 128 plus the signal for a process that was killed
    signal: int | None = None  # the signal that killed it
    stopped: bool = False  # the runner signalled it before it ended
    timed_out: bool = False  # the runner did so because of its time limit
    excess_memory: int = 0  # if it was killed for its memory limit, the bytes that it was using
    lost: bool = False  # it went down with its node or runner, or never ran
    error: str = ""  # why it could not be started, or was refused
    disconnected: bool = False  # the runner stopped it because its session's client had gone
    warnings: list[str] = []  # for its user
    used: Used | None = None


class Recalled(Record):
    slot: str
    node: str
    keys: list[str]  # those of the `Recall` that the node has neither started nor ended


NodeEvent = Started | Measured | Exited | Recalled
Event = NodeUp | NodeDown | Fenced | PlacementGroupReady | PlacementGroupsListed | NodeEvent


class Inventory(Struct):
    """What really exists on the backend, for an audit."""

    nodes: list[str]  # the names of the live ones
    placement_groups: dict[Any, str]  # the node of each, by id; on Kubernetes, placeholder pods
    processes: dict[str, str]  # the node of each, by its attempt's key or its pod's name
    silent: list[str] = []  # the nodes whose agents did not answer


class Connection(Protocol):
    """One actor's connection. On Kubernetes, `kubernetes.backend` has the commands and events."""

    async def open(self) -> list[Any]:
        """Start watching the backend. Returns its current state; later events go to `emit`."""

    def perform(self, commands: list[Any]) -> None:
        """Carry these out in order, in the background."""

    async def close(self) -> None:
        """Valid however far `open` got. Leaves tasks and placement groups as they are."""


class Backend(Protocol):
    """Made by the launcher, and handed to the actors."""

    def connect(
        self,
        owner: str,
        epoch: int,
        emit: Callable[[list[Any]], None],
        fail: Callable[[BaseException], None],
    ) -> Connection:
        """The shim's connection runs tasks. Each owner sees only its own placement groups."""

    async def prepare(self) -> list[str]:
        """Get every node ready to run tasks. Returns warnings."""

    async def inventory(self) -> Inventory: ...

    async def tear_down(self, keep_tasks: bool) -> None:
        """Remove what `prepare` made and, unless tasks are kept, every placement group."""
