"""Holds the room that victims free for the ask that evicted them.

A claim is charged to its node and quotas at once, like an allocation, so nothing else can take
that room. It is granted when it really fits.
"""

from raykorn.actors.core.ledger import book
from raykorn.actors.core.nodes import Node
from raykorn.actors.core.records import Request
from raykorn.actors.core.state import State
from raykorn.protocol.messages import Claimed

WAITED_FOR = "preempted tasks to stop"


class Claims:
    def __init__(self, state: State) -> None:
        self._state = state
        self.held: dict[Request, Node] = {}

    def make(self, request: Request, node: Node) -> None:
        self.held[request] = node
        self._state.take_room(request, node, node.pick_devices(request.shape))
        self._state.out.append(Claimed(request.key, node.name))

    def abandon(self, request: Request) -> None:
        del self.held[request]
        self._state.ledger.credit(request)
        self._state.backlog.add(request, request.shape)
        self._state.out.append(Claimed(request.key, ""))

    def abandon_hopeless(self) -> None:
        """With the leaving allocations off the books, a claim that does not fit never will."""
        for request, node in reversed(list(self.held.items())):
            book(request, -1)
            possible = _fits(request, node)
            book(request, +1)
            if not possible:
                self.abandon(request)

    def settle(self) -> None:
        """Grant each claim that fits: on its node, or on another that came free first."""
        for request in self.held:
            book(request, -1)  # so that one slow victim does not hold up its neighbours' askers
        fitting = {}
        for request, node in self.held.items():
            if _fits(request, node):
                fitting[request] = node
                request.devices = node.pick_devices(request.shape)
                book(request, +1)
        for request in self.held:
            if request not in fitting:
                book(request, +1)
        for request, node in list(self.held.items()):
            if request in fitting:
                self._state.ledger.room_on(node)  # its devices may have changed
                self._grant(request)
            elif other := self._elsewhere(request):
                self._state.ledger.credit(request)
                self._state.ledger.charge(request, other, other.pick_devices(request.shape))
                self._grant(request)

    def _elsewhere(self, request: Request) -> Node | None:
        other = self._state.nodes.find(request.shape)
        book(request, -1)
        fits = other is not None and _fits(request, other)
        book(request, +1)
        return other if fits else None

    def _grant(self, request: Request) -> None:
        del self.held[request]
        self._state.out.append(self._state.grant(request, WAITED_FOR))


def _fits(request: Request, node: Node) -> bool:
    shape = request.shape
    within_quota = not any(quota.lacks(shape) for quota in request.app.limits)
    return within_quota and node.suits(shape) and node.has_room(shape)
