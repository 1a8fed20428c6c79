"""Grants each nominated ask once it really fits, and cancels those that never will."""

from raykorn.actors.core.model.node_index import NodePredicate
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.nominations import Nominations
from raykorn.protocol.messages import Devices, GangGranted

WAITED_FOR = "preempted tasks to stop"


class Nominees:
    def __init__(self, state: PartitionState, nominations: Nominations) -> None:
        self._state = state
        self._nominations = nominations

    def grant_those_that_fit(self, allowed_elsewhere: NodePredicate | None) -> None:
        """Each is granted on its node, or on another that has become free first."""
        preemptors, nodes = self._preemptors(), self._nominations.nodes
        picked = []
        with self._state.ledger.trial() as trial:
            # A nominee does not count against another until it fits itself. Otherwise one slow
            # victim would hold up every nominee on its node.
            trial.release(nodes)
            for members in preemptors:
                picked.append(devices := self._pick_devices(members))
                if len(devices) == len(members):
                    for request in members:
                        trial.place(request, nodes[request])
        for members, devices in zip(preemptors, picked, strict=True):
            self._set_devices(members, devices)
        for members, devices in zip(preemptors, picked, strict=True):
            if len(devices) == len(members) or self._move(members[0], allowed_elsewhere):
                self._grant(members)

    def cancel_those_that_cannot_fit(self) -> None:
        """Call it with the stopping allocations released. The newest nominations give way first."""
        for members in reversed(self._preemptors()):
            with self._state.ledger.trial() as trial:
                trial.release(members)
                devices = self._pick_devices(members)
            self._set_devices(members, devices)
            if len(devices) < len(members):
                self._nominations.cancel(members[0])

    def _preemptors(self) -> list[list[Request]]:
        """Each nominated ask by itself, and each nominated gang as one list, oldest first."""
        firsts = (r for r in self._nominations.nodes if r.with_pending_gang()[0] is r)
        return [request.with_pending_gang() for request in firsts]

    def _pick_devices(self, members: list[Request]) -> list[Devices]:
        """The GPUs of each released member on its node, up to the first that does not fit."""
        picked = []
        with self._state.ledger.trial() as trial:
            for request in members:
                node = self._nominations.nodes[request]
                if not _fits(request, node):
                    break
                picked.append(trial.place(request, node))
        return picked

    def _set_devices(self, members: list[Request], picked: list[Devices]) -> None:
        for request, devices in zip(members, picked, strict=False):
            self._state.ledger.set_devices(request, devices)

    def _move(self, request: Request, allowed: NodePredicate | None) -> bool:
        """Charge a single ask to another node that accepts it. Returns whether there was one."""
        ledger = self._state.ledger
        other = None if request.pending_gang else self._state.nodes.find(request.shape, allowed)
        with ledger.trial() as trial:
            trial.release([request])
            if other is None or not _fits(request, other):
                return False
        ledger.credit(request)
        ledger.charge(request, other, other.pick_devices(request.shape))
        return True

    def _grant(self, members: list[Request]) -> None:
        state, is_gang = self._state, members[0].pending_gang is not None
        for request in members:
            node = self._nominations.nodes.pop(request)
            state.ledger.capacity_freed(node)  # it may have moved to other GPUs
        grants = [state.grant(request, WAITED_FOR) for request in members]
        state.outbox.append(GangGranted(grants) if is_gang else grants[0])


def _fits(request: Request, node: Node) -> bool:
    shape = request.shape
    within_quotas = not any(quota.lacks(shape) for quota in request.app.limits)
    return within_quotas and node.suits(shape) and node.has_capacity_for(shape)
