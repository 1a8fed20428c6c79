"""The records of one partition, and the two decisions that change a request: grant and evict."""

from raykorn.actors.core.model.latencies import Latencies
from raykorn.actors.core.model.ledger import Ledger
from raykorn.actors.core.model.node_index import NodeIndex
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import QueueTree
from raykorn.actors.core.model.records import App, Request, RunningGang
from raykorn.protocol.messages import Cause, Evict, Granted, Message
from raykorn.protocol.queues.config import PartitionConfig

LITTLE_WORK = 5000  # it takes some milliseconds
REST_PER_WORK = 20e-6  # seconds, which are about ten times as long as the work takes


def rest_after(work: int) -> float:
    """How long to leave before doing the same again, so that it takes little of the core's time."""
    return work * REST_PER_WORK if work > LITTLE_WORK else 0.0


class PartitionState:
    """What exists and what it holds. The backlog and each policy keep their own state."""

    def __init__(self, config: PartitionConfig) -> None:
        self.config = config  # the configuration in force
        self.now = 0.0  # the time of the message or pass in hand; the core reads no clock
        self.version = 0  # grows with each pass that has something new to act on
        # How much planning and searching has been done, in units of about one record looked at.
        # The core reads no clock, so this is what bounds a turn.
        self.work = 0
        self.tree = QueueTree(config)
        self.nodes = NodeIndex()
        self.ledger = Ledger(self.nodes)  # changes the usage of all these records
        self.apps: dict[str, App] = {}  # by id, oldest first
        self.requests: dict[str, Request] = {}  # every ask and allocation, by key, oldest first
        self.nominated: dict[Request, Node] = {}  # where each ask is nominated, oldest first
        # Evicted allocations whose capacity will be free for anyone once they are released.
        self.stopping: dict[str, Request] = {}
        # By the tag of each disruption budget: how many more of its pods may be evicted.
        self.disruptions_allowed: dict[str, int] = {}
        self.latencies = Latencies()

        # What decisions leave for a later step of the pass.
        self.changed_apps: dict[App, None] = {}  # an ordered set of those that may change state
        self.new_grants: list[Request] = []  # not yet reflected in their applications' states
        self.outbox: list[Message] = []  # decisions that the partition has yet to return

    def grant(self, request: Request, waited_for: str = "", since: float | None = None) -> Granted:
        """Make a charged request an allocation. The caller sends the message, if one is due."""
        node = request.node
        assert node
        request.granted, request.pending_gang = True, None
        request.since = self.now if since is None else since
        if self.ledger.changed is not None:
            self.ledger.changed[request] = None
        if request.gang_id and not request.shape.required_node:
            request.app.running_gangs.setdefault(request.gang_id, RunningGang()).add(request)
        self.changed_apps[request.app] = None
        self.new_grants.append(request)
        return Granted(request.key, node.name, node.generation, request.devices, waited_for)

    def withdraw_grant(self, request: Request) -> None:
        """Make a successor that never started an ask again, whether or not it was charged."""
        self.ledger.credit(request)
        self.stopping.pop(request.key, None)
        request.granted = request.stopping = False
        request.since = request.asked_at

    def evict(self, request: Request, cause: Cause, by: str) -> None:
        """Ask the shim to stop an allocation. It stays charged until it is released."""
        self.mark_stopping(request, frees_capacity=cause is not Cause.REPLACED)
        self.changed_apps[request.app] = None
        self.outbox.append(Evict(request.key, cause, by))

    def mark_stopping(self, request: Request, frees_capacity: bool = True) -> None:
        """A replaced placeholder frees no capacity, because its member takes it over."""
        request.stopping = True
        self.ledger.note_change(request)
        self.leave_running_gang(request)
        if frees_capacity:
            self.stopping[request.key] = request

    def leave_running_gang(self, request: Request) -> None:
        if gang := request.app.running_gangs.get(request.gang_id):
            gang.discard(request)
            if not gang.members:
                del request.app.running_gangs[request.gang_id]
