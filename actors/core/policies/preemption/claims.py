"""Holds the room that victims free for the ask that evicted them.

A claim is charged to its node and quotas at once, like an allocation, so nothing else can take
that room. It is granted when it really fits.
"""

from raykorn.actors.core.model.ledger import book, book_all
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.state import State
from raykorn.protocol.messages import GangGranted, Nominated

WAITED_FOR = "preempted tasks to stop"


class Claims:
    """A gang's members are claimed, granted and given up together."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.held: dict[Request, Node] = {}

    def make(self, asker: Request, nodes: list[Node]) -> None:
        for request, node in zip(_with_gang(asker), nodes, strict=True):
            self.held[request] = node
            self._state.take_room(request, node, node.pick_devices(request.shape))
            self._state.out.append(Nominated(request.key, node.name))

    def abandon(self, asker: Request) -> None:
        for request in (members := _with_gang(asker)):
            del self.held[request]
            self._state.ledger.credit(request)
            self._state.out.append(Nominated(request.key, ""))
        self._state.backlog.add(members[0], asker.gang.shape if asker.gang else asker.shape)

    def abandon_hopeless(self) -> None:
        """With the leaving allocations off the books, a claim that does not fit never will."""
        for members in reversed(self._askers()):
            book_all(members, -1)
            if not self._book_if_they_fit(members):
                book_all(members, +1)
                self.abandon(members[0])

    def settle(self) -> None:
        """Grant each claim that fits: on its node, or on another that came free first."""
        askers = self._askers()
        book_all(self.held, -1)  # so that one slow victim does not hold up its neighbours' askers
        fitting = [self._book_if_they_fit(members) for members in askers]
        for members, fits in zip(askers, fitting, strict=True):
            book_all(() if fits else members, +1)
        for members, fits in zip(askers, fitting, strict=True):
            if fits or self._move_elsewhere(members[0]):
                self._grant(members)

    def _askers(self) -> list[list[Request]]:
        return [members for one in self.held if (members := _with_gang(one))[0] is one]

    def _book_if_they_fit(self, members: list[Request]) -> bool:
        for count, request in enumerate(members):
            if not _fits(request, node := self.held[request]):
                book_all(members[:count], -1)
                return False
            request.devices = node.pick_devices(request.shape)
            book(request, +1)
        return True

    def _move_elsewhere(self, request: Request) -> bool:
        state = self._state
        allowed = state.bookings.admit if state.bookings else None
        other = None if request.gang else state.nodes.find(request.shape, allowed)
        book(request, -1)
        fits = other is not None and _fits(request, other)
        book(request, +1)
        if other and fits:
            state.ledger.credit(request)
            state.ledger.charge(request, other, other.pick_devices(request.shape))
        return fits

    def _grant(self, members: list[Request]) -> None:
        state, is_gang = self._state, bool(members[0].gang)
        for request in members:
            state.ledger.room_on(self.held.pop(request))  # its devices may have changed
        grants = [state.grant(request, WAITED_FOR) for request in members]
        state.out.append(GangGranted(grants) if is_gang else grants[0])


def _with_gang(asker: Request) -> list[Request]:
    return asker.gang.members if asker.gang else [asker]


def _fits(request: Request, node: Node) -> bool:
    shape = request.shape
    within_quota = not any(quota.lacks(shape) for quota in request.app.limits)
    return within_quota and node.suits(shape) and node.has_room(shape)
