"""YuniKorn's gangs: placeholders are placed one by one, and real asks take their room."""

from collections import OrderedDict, defaultdict

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.shapes import Shape
from raykorn.actors.core.state import State
from raykorn.protocol.messages import Cause, Devices, TaskGroups
from raykorn.protocol.resources import MILLI, Resources, exceeding


class Group:
    def __init__(self) -> None:
        self.unplaced: dict[str, Request] = {}
        self.placed: OrderedDict[str, Request] = OrderedDict()
        self.members: OrderedDict[str, Request] = OrderedDict()  # real asks, held back


class Gang:
    """The placeholders of one application."""

    def __init__(self, state: State, terms: TaskGroups) -> None:
        self._state = state
        self._groups: dict[str, Group] = defaultdict(Group)
        self._gathered: Resources = defaultdict(int)
        self.terms = terms
        self.deadline = terms.deadline
        self.placeholders: dict[str, Request] = {}
        self.successors: dict[str, Request] = {}  # by the key of the placeholder that is leaving
        self.swapped: list[str] = []  # the first two real asks that took a placeholder's room
        self.complete = False  # all its placeholders were once in place together

    @property
    def unplaced(self) -> list[Request]:
        return [request for group in self._groups.values() for request in group.unplaced.values()]

    def add(self, request: Request) -> None:
        """Take a waiting ask that names a task group."""
        group = self._groups[request.task_group]
        if request.placeholder:
            self.placeholders[request.key] = group.unplaced[request.key] = request
            self._state.backlog.add(request, request.shape)
        else:
            group.members[request.key] = request

    def placed(self, placeholder: Request) -> None:
        group = self._groups[placeholder.task_group]
        group.unplaced.pop(placeholder.key, None)
        self.placeholders[placeholder.key] = group.placed[placeholder.key] = placeholder
        for name, amount in placeholder.shape.items:
            self._gathered[name] += amount
        if total := self.terms.total:
            self.complete |= not exceeding(total, {name: self._gathered[name] for name in total})
        if self.deadline is None:
            self.deadline = self._state.now + self.terms.timeout

    def removed(self, request: Request, node: Node | None) -> None:
        """The request is off the books. `node` is where it ran, if that is still there."""
        group = self._groups[request.task_group]
        for waiting in (group.unplaced, group.placed, group.members, self.placeholders):
            waiting.pop(request.key, None)
        if request.placeholder and request.granted:
            for name, amount in request.shape.items:
                self._gathered[name] -= amount
            if not any(self._gathered.values()):  # it starts afresh with its next placeholder
                self.deadline = None
        successor = self.successors.pop(request.key, None)
        if successor is None or self._state.requests.get(successor.key) is not successor:
            return
        if node and not _is_filtered_out(node, successor.shape):
            self._swap(successor, node, request.devices)
        elif node:
            self._state.backlog.add(successor, successor.shape)
        else:
            group.members[successor.key] = successor

    def match(self) -> None:
        """Pair real asks with placeholders. With none left to wait for, they queue as usual."""
        for group in self._groups.values():
            while group.members and group.placed:
                member = next(iter(group.members.values()))
                usable = (p for p in group.placed.values() if _can_take_over(member, p))
                if placeholder := next(usable, None):
                    self.successors[placeholder.key] = group.members.pop(member.key)
                    self._state.evict(group.placed.pop(placeholder.key), Cause.REPLACED, member.key)
                elif not (useless := group.placed.popitem(last=False)[1]).leaving:
                    self._state.evict(useless, Cause.TIMEOUT, f"{member.key} cannot use it")
                    if useless.shape.covers(member.shape):  # only its node was wrong
                        self._state.backlog.add(group.members.pop(member.key), member.shape)
            while group.members and not group.unplaced:
                _, member = group.members.popitem(last=False)
                self._state.backlog.add(member, member.shape)

    def is_first_swap(self, request: Request) -> bool:
        return not self.complete and self.swapped == [request.key]

    def evict_unused(self, why: str) -> None:
        """One that is being swapped or preempted is already leaving, and is left to that."""
        for placeholder in self.placeholders.values():
            if placeholder.granted and not placeholder.leaving:
                self._state.evict(placeholder, Cause.TIMEOUT, why)

    def _swap(self, member: Request, node: Node, devices: Devices) -> None:
        self.swapped = [*self.swapped, member.key][:2]
        # It needs no more than the placeholder held, so no limit can be in its way.
        self._state.take_room(member, node, devices[: -(-member.shape.gpu // MILLI)])
        self._state.out.append(self._state.grant(member, "its placeholder to end"))


def _can_take_over(member: Request, placeholder: Request) -> bool:
    node, shape = placeholder.node, member.shape
    assert node
    return not placeholder.leaving and placeholder.shape.covers(shape) and not node.mismatch(shape)


def _is_filtered_out(node: Node, shape: Shape) -> bool:
    """Judged at the swap, when the placeholder is no neighbour and the node may have changed."""
    return bool(node.mismatch(shape) or (shape.choosy and node.topology.objection(node, shape)))
