"""Asks that have left the backlog to wait for the allocations that they evicted.

A nomination is charged to its node and its quotas at once, like an allocation, so nothing else
can take the capacity that the victims free. The shim journals nominations, so they outlast a
restart. `policies/preemption/nominees.py` grants each when it really fits.
"""

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.protocol.messages import Nominated


class Nominations:
    """The members of an atomic gang are nominated, granted and cancelled together."""

    def __init__(self, state: PartitionState, backlog: Backlog) -> None:
        self._state = state
        self._backlog = backlog
        self.nodes = state.nominated

    def nominate(self, preemptor: Request, nodes: list[Node]) -> None:
        """`nodes` has one node for each member."""
        for request, node in zip(preemptor.with_pending_gang(), nodes, strict=True):
            self.nodes[request] = node
            self._backlog.remove(request)
            self._state.ledger.charge(request, node, node.pick_devices(request.shape))
            self._state.outbox.append(Nominated(request.key, node.name))

    def cancel(self, preemptor: Request) -> None:
        """The ask goes back to the backlog."""
        members = preemptor.with_pending_gang()
        for request in members:
            del self.nodes[request]
            self._state.ledger.credit(request)
            self._state.outbox.append(Nominated(request.key, ""))
        self._backlog.add(members[0])
