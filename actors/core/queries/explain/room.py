"""Why no node takes a shape."""

from collections import defaultdict
from collections.abc import Iterator

from raykorn.actors.core import gangs
from raykorn.actors.core.admission import misfit
from raykorn.actors.core.model.nodes import Node, NodeIndex
from raykorn.actors.core.queries.explain.words import PlaceholderSnapshot, counted, obstacle
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.resources import GPU, show, show_amount
from raykorn.protocol.views import Obstacle

Fault = tuple[str, str, str, str]  # its kind, its words for one node and for several, the resource


def obstacles(shape: Shape, nodes: NodeIndex, with_holders: bool) -> Iterator[Obstacle]:
    if fits(shape, nodes):
        return
    if never := _never(shape, nodes):
        yield obstacle("no-node", never)
    found: dict[Fault, dict[Node, None]] = defaultdict(dict)
    partial: dict[Node, None] = {}  # they would take one more member, but not enough of them
    for part in dict.fromkeys(shape.members or (shape,)):
        pieces = {name: Shape({name: amount}) for name, amount in part.items}
        for node in nodes.by_name.values():
            for fault in _faults(node, part, pieces):
                found[fault][node] = None
            if node.accepts(part):
                partial[node] = None
    if partial and not never:
        fit = gangs.how_many_fit(shape.members, nodes)
        text = f"there is room for only {fit} of its {len(shape.members)} members"
        if fit == len(shape.members):
            text = f"no one {shape.same} has room for all its {fit} members"
        holdings = _holdings(partial, shape, "") if with_holders else ()
        yield obstacle("room", text, holdings, (node.name for node in partial))
    for (kind, one, several, resource), where in sorted(found.items(), key=lambda f: -len(f[1])):
        holdings = ()
        if with_holders and kind == "room":
            holdings = _holdings(where, shape, resource)
        elif kind == "reserved":
            holdings = [(r.app.id, r.shape.resources) for n in where if (r := n.reserved_for)]
        text = counted(len(where), "node", one, several)
        yield obstacle(kind, text, holdings, (node.name for node in where))


def fits(shape: Shape, nodes: NodeIndex) -> bool:
    return bool(gangs.place(shape, nodes, nodes.find) if shape.members else nodes.find(shape))


def could_ever_fit(shape: Shape, nodes: NodeIndex) -> bool:
    """On the present nodes, were they empty and none drained."""
    return not _never(shape, nodes) or any(
        node.drained and not (node.mismatch(part) or _too_small(node, part))
        for part in dict.fromkeys(shape.members or (shape,))
        for node in nodes.by_name.values()
    )


def _never(shape: Shape, nodes: NodeIndex) -> str:
    if shape.same_required and not any(
        gangs.fill(shape.members, [node.without(node.requests.values()) for node in domain])
        for domain in gangs.domains(shape.same, nodes).values()
    ):
        return f"no one {shape.same} is large enough for its {len(shape.members)} members"
    if not shape.required_node:
        hopeless = (node.mismatch(shape) or _too_small(node, shape) for node in nodes)
        filtered_out = "no node that it may use is large enough" * (
            bool(shape.filter) and all(hopeless)
        )
        return misfit(shape.demands(), nodes) or filtered_out
    if (node := nodes.by_name.get(shape.required_node)) is None:
        return f"there is no node {shape.required_node}"
    useless = node.mismatch(shape) or _too_small(node, shape)
    return f"it needs node {node.name}, which can never hold it" if useless else ""


def _too_small(node: Node, shape: Shape) -> list[str]:
    return [name for name, amount in shape.items if node.capacity.get(name, 0) < amount]


def _faults(node: Node, shape: Shape, pieces: dict[str, Shape]) -> Iterator[Fault]:
    if what := node.mismatch(shape):
        yield "selector", f"does not match {what}", f"do not match {what}", ""
        return
    if small := _too_small(node, shape):
        needed = show({name: shape.resources[name] for name in small})
        yield "too-small", f"is too small for {needed}", f"are too small for {needed}", ""
        return
    if not node.suits(shape):
        yield "drained", "is drained", "are drained", ""
    for name, piece in pieces.items():
        if not node.has_room(piece):
            lack = f"less than {show(piece.resources)} free"
            if name == GPU and node.free[GPU] >= piece.gpu:
                lack = f"{show_amount(GPU, piece.gpu)} GPU free only in pieces of several devices"
            yield "room", f"has {lack}", f"have {lack}", name
    if shape.choosy and (rule := node.topology.objection(node, shape)):
        yield "neighbours", f"is ruled out by {rule}", f"are ruled out by {rule}", ""
    if node.is_reserved_against(shape):
        yield "reserved", "is reserved for another task", "are reserved for other tasks", ""


def _holdings(nodes: dict[Node, None], shape: Shape, resource: str) -> PlaceholderSnapshot:
    names = [resource] if resource else list(shape.resources)
    held = [(r.app.id, r.shape) for node in nodes for r in node.requests.values()]
    held += [("", foreign) for node in nodes for foreign, _ in node.foreign.values()]
    amounts = ((job, {n: s.resources[n] for n in names if n in s.resources}) for job, s in held)
    return [(job, resources) for job, resources in amounts if resources]
