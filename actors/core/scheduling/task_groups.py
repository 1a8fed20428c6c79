"""YuniKorn's gangs: placeholders are placed one by one, and real asks then replace them."""

from collections import OrderedDict, defaultdict

from msgspec.structs import astuple

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.protocol.messages import Cause, Devices, Replacement, TaskGroups
from raykorn.protocol.resources import Resources, exceeding


class TaskGroup:
    """Each of these holds requests by key, oldest first."""

    def __init__(self) -> None:
        self.unplaced: dict[str, Request] = {}  # placeholders that wait in the backlog
        self.placed: OrderedDict[str, Request] = OrderedDict()  # placeholders, not yet matched
        self.members: OrderedDict[str, Request] = OrderedDict()  # real asks, not yet matched


class PlaceholderGang:
    """The task groups of one application."""

    def __init__(self, state: PartitionState, backlog: Backlog, terms: TaskGroups) -> None:
        self._state = state
        self._backlog = backlog
        self.terms = terms  # the total size, the timeout, and whether a timeout fails it
        self.deadline = terms.deadline  # for its placeholders; it runs from the first one's grant
        self.placeholders: dict[str, Request] = {}  # all of them, by key
        # Real asks that wait for a placeholder to stop, by the placeholder's key.
        self.replacements: dict[str, Request] = {}
        self.complete = False  # all its placeholders were once placed at the same time
        self._groups: dict[str, TaskGroup] = defaultdict(TaskGroup)  # by name
        self._placed_total: Resources = defaultdict(int)  # what its placeholders hold
        self._first_replacements: list[str] = []  # the keys of the first two that were granted

    @property
    def unplaced(self) -> list[Request]:
        return [request for group in self._groups.values() for request in group.unplaced.values()]

    def add(self, request: Request) -> None:
        """Take a waiting ask that names a task group."""
        group = self._groups[request.task_group]
        if request.placeholder:
            self.placeholders[request.key] = group.unplaced[request.key] = request
            self._backlog.add(request)
        else:
            group.members[request.key] = request

    def on_placed(self, placeholder: Request) -> None:
        group = self._groups[placeholder.task_group]
        group.unplaced.pop(placeholder.key, None)
        self.placeholders[placeholder.key] = group.placed[placeholder.key] = placeholder
        for name, amount in placeholder.shape.items:
            self._placed_total[name] += amount
        if needed := self.terms.total:
            placed = {name: self._placed_total[name] for name in needed}
            self.complete |= not exceeding(needed, placed)
        if self.deadline is None:
            self.deadline = self._state.now + self.terms.timeout

    def on_ended(self, request: Request, node: Node | None) -> None:
        """The request has been credited. `node` is where it ran, if that node is still there."""
        group = self._groups[request.task_group]
        for requests in (group.unplaced, group.placed, group.members, self.placeholders):
            requests.pop(request.key, None)
        if request.placeholder and request.granted:
            for name, amount in request.shape.items:
                self._placed_total[name] -= amount
            if not any(self._placed_total.values()):  # the next placeholder starts a new timeout
                self.deadline = None
        member = self.replacements.pop(request.key, None)
        if member is None or self._state.requests.get(member.key) is not member:
            return
        if node is None:
            group.members[member.key] = member
        elif _is_filtered_out(node, member.shape):
            self._backlog.add(member)
        else:
            self._grant_replacement(member, node, request.devices)

    def match(self) -> None:
        """Pair real asks with placeholders. With none left to wait for, they queue as usual."""
        for group in self._groups.values():
            while group.members and group.placed:
                self._match_first_member(group)
            while group.members and not group.unplaced:
                _, member = group.members.popitem(last=False)
                self._backlog.add(member)

    def is_lone_replacement(self, request: Request) -> bool:
        """Whether it is the only member so far to replace a placeholder of an incomplete gang."""
        return not self.complete and self._first_replacements == [request.key]

    def evict_unused(self, reason: str) -> None:
        """A placeholder that is being replaced or preempted is already stopping, and is skipped."""
        for placeholder in self.placeholders.values():
            if placeholder.granted and not placeholder.stopping:
                self._state.evict(placeholder, Cause.TIMEOUT, reason)

    def _match_first_member(self, group: TaskGroup) -> None:
        """Evict a placeholder for it. If it can use none, the oldest is given up."""
        member = next(iter(group.members.values()))
        usable = (p for p in group.placed.values() if _can_replace(member, p))
        if placeholder := next(usable, None):
            self.replacements[placeholder.key] = group.members.pop(member.key)
            self._state.evict(group.placed.pop(placeholder.key), Cause.REPLACED, member.key)
            return
        _, unusable = group.placed.popitem(last=False)
        if not unusable.stopping:
            self._state.evict(unusable, Cause.TIMEOUT, f"{member.key} cannot use it")
            if unusable.shape.covers(member.shape):  # only its node was wrong
                self._backlog.add(group.members.pop(member.key))

    def _grant_replacement(self, member: Request, node: Node, devices: Devices) -> None:
        """It needs no more than the placeholder held, so no quota is checked."""
        self._first_replacements = [*self._first_replacements, member.key][:2]
        self._state.ledger.charge(member, node, devices[: member.shape.device_count])
        member.used_placeholder = True
        grant = self._state.grant(member, "its placeholder to end")
        self._state.outbox.append(Replacement(*astuple(grant)))


def _can_replace(member: Request, placeholder: Request) -> bool:
    node, shape = placeholder.node, member.shape
    assert node
    return not placeholder.stopping and placeholder.shape.covers(shape) and not node.mismatch(shape)


def _is_filtered_out(node: Node, shape: Shape) -> bool:
    """Checked only once the placeholder has gone, since pod affinity must not count it."""
    if node.mismatch(shape) or node.volumes.exceeded_by(shape.volumes):
        return True
    return shape.has_pod_affinity and bool(node.topology.broken_rule(node, shape))
