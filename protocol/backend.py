"""The interface between the actors and the place where work runs.

Every command may be repeated, and every event may arrive twice or late.
"""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Struct

from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import Resources


class Record(Struct, tag=True, gc=False):
    pass


class CreatePlacementGroup(Record):
    """Set room aside on a node. Answered by `PlacementGroupReady`, or never."""

    id: int
    node: str
    resources: Resources
    rendezvous: bool = False  # also find a free port there
    more_nodes: list[str] = []  # as much again on each of these: a Ray program's bundles


class RemovePlacementGroup(Record):
    id: int


class ListPlacementGroups(Record):
    """Answered by `PlacementGroupsListed`, which reflects every earlier command."""


class Start(Record):
    """Start an attempt, unless it has been started or stopped before."""

    key: str
    node: str
    command: list[str]
    env: dict[str, str]
    devices: Devices
    cwd: str
    fallback_cwd: str
    grace: float
    time_limit: float | None  # the node enforces it, so it holds while the scheduler is down
    memory_limit: int | None = None
    working_dir: str = ""  # an upload, of which the job gets a copy to run in
    call: str = ""  # an upload, which runs in place of the command
    confine_to: int = 0  # a Ray program's reservation


class Stop(Record):
    """SIGTERM, the attempt's grace, SIGKILL. Answered by `Exited`, even if it never started."""

    key: str
    node: str


class Forget(Record):
    """The attempt's end is in the journal, so the node need not report it again."""

    key: str
    node: str


Command = CreatePlacementGroup | RemovePlacementGroup | ListPlacementGroups | Start | Stop | Forget


class NodeUp(Record):
    """A node has come, or has changed."""

    name: str
    generation: str  # differs each time that a node of this name comes up
    capacity: Resources
    labels: dict[str, str] = {}
    foreign: Resources = {}  # held by work that did not come through us
    draining: bool = False  # the backend is taking it away


class NodeDown(Record):
    name: str


class PlacementGroupReady(Record):
    id: int
    devices: Devices = ()
    address: tuple[str, int] = ("", 0)
    more_devices: list[Devices] = []


class PlacementGroupsListed(Record):
    """The caller's reservations, and whether each holds its room."""

    placement_groups: dict[int, bool]


class Started(Record):
    key: str
    node: str
    at: float


class Exited(Record):
    key: str
    node: str
    at: float
    started: float | None = None
    code: int | None = None  # 128 plus the signal for a killed process
    signal: int | None = None
    stopped: bool = False  # we signalled it before it ended
    timed_out: bool = False  # we did so for its time limit
    excess_memory: int = 0  # what it used when we killed it for that
    lost: bool = False  # it went down with its node or runner, or never ran
    error: str = ""  # why it could not be started


Event = NodeUp | NodeDown | PlacementGroupReady | PlacementGroupsListed | Started | Exited


class Inventory(Struct):
    """What really exists, for an audit."""

    nodes: list[str]
    placement_groups: dict[Any, str]  # an id or a placeholder pod's name: node
    processes: dict[str, str]  # attempt's key: node
    silent: list[str] = []  # nodes that did not answer


class Connection(Protocol):
    """One actor's use of the backend. On Kubernetes, it speaks `kubernetes.backend`'s words."""

    async def open(self) -> list[Any]:
        """Begin to follow the backend. Returns what there is; all later news is emitted."""

    def perform(self, commands: list[Any]) -> None:
        """Carry these out in order, in the background."""

    async def close(self) -> None:
        """Valid however far `open` got. Leaves tasks and reservations as they are."""


class Backend(Protocol):
    """Made by the launcher, and handed to the actors."""

    def connect(
        self,
        owner: str,
        epoch: int,
        emit: Callable[[list[Any]], None],
        fail: Callable[[BaseException], None],
    ) -> Connection:
        """The shim's connection runs tasks. Each owner sees only its own reservations."""

    async def prepare(self) -> None:
        """Get every node ready to run tasks."""

    async def inventory(self) -> Inventory: ...

    async def dismantle(self, keep_tasks: bool) -> None:
        """Remove what `prepare` made and, unless tasks are kept, every reservation."""
