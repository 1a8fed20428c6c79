"""What the parts of a partition share, and the few steps that every policy is made of."""

from raykorn.actors.core.model.ledger import Ledger
from raykorn.actors.core.model.nodes import Node, NodeIndex
from raykorn.actors.core.model.queues import QueueTree
from raykorn.actors.core.model.records import App, Request, Unit
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.policies.backfill.bookings import Bookings
from raykorn.actors.core.policies.fair_share import Trails
from raykorn.actors.core.policies.packing import Packer
from raykorn.protocol.messages import Cause, Devices, Evict, Granted, Message
from raykorn.protocol.queues.config import PartitionConfig


class State:
    def __init__(self, config: PartitionConfig) -> None:
        self.config = config
        self.tree = QueueTree(config)
        self.nodes = NodeIndex(config)
        self.backlog = Backlog(self.tree, self.nodes)
        self.packer = Packer(self.nodes)
        self.trails = Trails(lambda: self.now)
        self.ledger = Ledger(self.nodes, self.backlog, self.trails)
        self.apps: dict[str, App] = {}
        self.requests: dict[str, Request] = {}
        self.leaving: dict[str, Request] = {}  # allocations whose room will come free
        self.reservations: dict[str, Node] = {}  # by the key of the ask that holds the node
        self.bookings = Bookings()
        self.touched: dict[App, None] = {}  # applications whose state may have changed
        self.grants: list[Request] = []  # those that their applications have yet to hear of
        self.now = 0.0
        self.out: list[Message] = []

    def take_room(self, request: Request, node: Node, devices: Devices) -> None:
        """The ask stops waiting, and is charged."""
        self.backlog.remove(request)
        self.unreserve(request)
        self.ledger.charge(request, node, devices)

    def grant(self, request: Request, waited_for: str = "", since: float | None = None) -> Granted:
        """Room that is charged becomes an allocation."""
        node = request.node
        assert node
        request.granted, request.gang = True, None
        request.since = self.now if since is None else since
        if request.unit and not request.shape.required_node:
            request.app.units.setdefault(request.unit, Unit()).add(request)
        self.touched[request.app] = None
        self.grants.append(request)
        return Granted(request.key, node.name, node.generation, request.devices, waited_for)

    def evict(self, request: Request, cause: Cause, by: str) -> None:
        request.leaving = True
        self.leave_unit(request)
        if cause is not Cause.REPLACED:  # that room is spoken for
            self.leaving[request.key] = request
        self.touched[request.app] = None
        self.out.append(Evict(request.key, cause, by))

    def leave_unit(self, request: Request) -> None:
        if unit := request.app.units.get(request.unit):
            unit.discard(request)
            if not unit.members:
                del request.app.units[request.unit]

    def reserve(self, request: Request, node: Node) -> None:
        self.reservations[request.key] = node
        node.reserved_for = request
        self.nodes.changed(node)

    def unreserve(self, request: Request) -> None:
        if self.reservations and (node := self.reservations.pop(request.key, None)):
            node.reserved_for = None
            self.ledger.room_on(node)
        if self.bookings:
            for booking in self.bookings.around(request.app.limits):
                if booking.request is request:
                    self.bookings.remove(booking)
                    self.backlog.open_gates()
