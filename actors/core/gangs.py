"""Finds a place for every member of an atomic gang at once, and leaves the nodes as they were."""

from collections.abc import Callable
from functools import partial

from raykorn.actors.core.nodes import Node, NodeIndex
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.messages import Devices

Places = list[tuple[Node, Devices]]


def place(members: tuple[Shape, ...], nodes: NodeIndex) -> Places | None:
    """In the members' order. Like members fit in any order of nodes if they fit at all."""
    places = _try(members, nodes, nodes.find)
    if len(places) < len(members) and len(set(members)) > 1:
        # Spreading unlike members can leave only slivers, where packing them would not.
        places = _try(members, nodes, partial(_tightest, nodes))
    return places if len(places) == len(members) else None


def how_many_fit(members: tuple[Shape, ...], nodes: NodeIndex) -> int:
    return len(_try(members, nodes, nodes.find))


def _tightest(nodes: NodeIndex, shape: Shape) -> Node | None:
    fitting = (node for node in nodes if node.accepts(shape))
    return min(fitting, key=lambda n: [n.free[name] for name, _ in shape.items], default=None)


def _try(
    members: tuple[Shape, ...], nodes: NodeIndex, find: Callable[[Shape], Node | None]
) -> Places:
    found: dict[int, tuple[Node, Devices]] = {}
    for index, shape in sorted(enumerate(members), key=lambda member: _ease(member[1])):
        if (node := find(shape)) is None:
            break
        found[index] = (node, node.pick_devices(shape))
        node.book(shape, found[index][1], +1)
        nodes.changed(node)
    for index, (node, devices) in found.items():
        node.book(members[index], devices, -1)
        nodes.changed(node)
    return [found[index] for index in sorted(found)]


def _ease(shape: Shape) -> tuple[int, ...]:
    """The members with the least choice go first."""
    return (-len(shape.selector), -shape.gpu, *(-amount for _, amount in shape.items))
