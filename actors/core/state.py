"""What the parts of a partition share, and the few steps that every policy is made of."""

from raykorn.actors.core.backlog import Backlog
from raykorn.actors.core.ledger import Ledger
from raykorn.actors.core.nodes import Node, NodeIndex
from raykorn.actors.core.queues import QueueTree
from raykorn.actors.core.records import App, Request
from raykorn.protocol.messages import Cause, Devices, Evict, Granted, Message
from raykorn.protocol.queues.config import PartitionConfig


class State:
    def __init__(self, config: PartitionConfig) -> None:
        self.config = config
        self.tree = QueueTree(config)
        self.nodes = NodeIndex(config)
        self.backlog = Backlog(self.tree, self.nodes)
        self.ledger = Ledger(self.nodes, self.backlog)
        self.apps: dict[str, App] = {}
        self.requests: dict[str, Request] = {}
        self.leaving: dict[str, Request] = {}  # allocations whose room will come free
        self.reservations: dict[str, Node] = {}  # by the key of the ask that holds the node
        self.touched: dict[App, None] = {}  # applications whose state may have changed
        self.grants: list[Request] = []  # those that their applications have yet to hear of
        self.now = 0.0
        self.out: list[Message] = []

    def take_room(self, request: Request, node: Node, devices: Devices) -> None:
        """The ask stops waiting, and is charged."""
        self.backlog.remove(request)
        self.unreserve(request)
        self.ledger.charge(request, node, devices)

    def grant(self, request: Request, waited_for: str = "") -> Granted:
        """Room that is charged becomes an allocation."""
        node = request.node
        assert node
        request.granted, request.since, request.gang = True, self.now, None
        self.touched[request.app] = None
        self.grants.append(request)
        return Granted(request.key, node.name, node.generation, request.devices, waited_for)

    def evict(self, request: Request, cause: Cause, by: str) -> None:
        request.leaving = True
        if cause is not Cause.REPLACED:  # that room is spoken for
            self.leaving[request.key] = request
        self.touched[request.app] = None
        self.out.append(Evict(request.key, cause, by))

    def reserve(self, request: Request, node: Node) -> None:
        self.reservations[request.key] = node
        node.reserved_for = request
        self.nodes.changed(node)

    def unreserve(self, request: Request) -> None:
        if self.reservations and (node := self.reservations.pop(request.key, None)):
            node.reserved_for = None
            self.ledger.room_on(node)
