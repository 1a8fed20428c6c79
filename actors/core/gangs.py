"""Finds a place for every member of an atomic gang at once, and leaves the nodes as they were."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from raykorn.actors.core.model.nodes import Allowed, Node, NodeIndex
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.messages import Devices

Places = list[tuple[Node, Devices]]  # in the members' order
Find = Callable[[Shape, Allowed], Node | None]


def place(gang: Shape, nodes: NodeIndex, find: Find, allowed: Allowed = None) -> Places | None:
    """Like members fit in any order of nodes if they fit at all."""
    members = gang.members
    if gang.same:
        return _place_close(gang, nodes, allowed)
    places = _try(members, lambda shape: find(shape, allowed), nodes.changed)
    if len(places) < len(members) and len(set(members)) > 1:
        # Spreading unlike members can leave only slivers, where packing them would not.
        places = _try(members, partial(_tightest, nodes, allowed), nodes.changed)
    return places if len(places) == len(members) else None


def fill(members: Sequence[Shape], nodes: Sequence[Node], allowed: Allowed = None) -> Places | None:
    """Fill these nodes one after another."""
    at = dict.fromkeys(members, 0)

    def find(shape: Shape) -> Node | None:
        for place in range(at[shape], len(nodes)):
            if (node := nodes[place]).accepts(shape) and (not allowed or allowed(node, shape)):
                at[shape] = place
                return node
        return None

    places = _try(members, find, lambda _: None)
    return places if len(places) == len(members) else None


def domains(label: str, nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """The nodes that have the label, by its value."""
    found: dict[str, list[Node]] = {}
    for node in nodes:
        if label in node.labels:
            found.setdefault(node.labels[label], []).append(node)
    return found


def how_many_fit(members: tuple[Shape, ...], nodes: NodeIndex) -> int:
    return len(_try(members, nodes.find, nodes.changed))


def ease(shape: Shape) -> tuple[int, ...]:
    """The members with the least choice go first."""
    return (-len(shape.selector), -shape.gpu, *(-amount for _, amount in shape.items))


def _place_close(gang: Shape, nodes: NodeIndex, allowed: Allowed) -> Places | None:
    """In the fullest domain that has room, which leaves the emptier ones to larger gangs."""
    hardest = min(gang.members, key=ease)
    by_room = sorted(
        domains(gang.same, nodes).values(),
        key=lambda domain: sum(node.places_for(hardest) for node in domain),
    )
    for domain in by_room:
        if places := fill(gang.members, domain, allowed):
            return places
    if gang.same_required:
        return None
    across_few = [node for domain in reversed(by_room) for node in domain]
    return fill(gang.members, across_few + [n for n in nodes if gang.same not in n.labels], allowed)


def _tightest(nodes: NodeIndex, allowed: Allowed, shape: Shape) -> Node | None:
    fitting = (n for n in nodes if n.accepts(shape) and (not allowed or allowed(n, shape)))
    return min(fitting, key=lambda n: [n.free[name] for name, _ in shape.items], default=None)


def _try(
    members: Sequence[Shape],
    find: Callable[[Shape], Node | None],
    changed: Callable[[Node], None],
) -> Places:
    found: dict[int, tuple[Node, Devices]] = {}
    for index, shape in sorted(enumerate(members), key=lambda member: ease(member[1])):
        if (node := find(shape)) is None:
            break
        found[index] = (node, node.pick_devices(shape))
        node.book(shape, found[index][1], +1)
        changed(node)
    for index, (node, devices) in found.items():
        node.book(members[index], devices, -1)
        changed(node)
    return [found[index] for index in sorted(found)]
