"""Why no node accepts a shape now. Nodes that refuse it for the same reason count together."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from raykorn.actors.core.model import filters, node_search
from raykorn.actors.core.model.node_index import NodeIndex
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.obstacles.builder import Holdings, counted, holdings_of, obstacle
from raykorn.actors.core.pending.obstacles.never_fits import (
    could_ever_fit,
    too_small_in,
    why_shape_never_fits,
    without_passing_filter,
)
from raykorn.protocol.filters import ATTACHMENTS
from raykorn.protocol.resources import GPU, show, show_amount
from raykorn.protocol.views import NEVER, Obstacle


class _Refusal(NamedTuple):
    """One reason for which a node refuses a shape."""

    kind: str  # of the obstacle
    singular: str  # the words that follow "1 node"
    plural: str  # the words that follow "2 nodes"
    resource: str = ""  # the one that is short, if that is the reason


_WORDING = {
    filters.NO_STORAGE: _Refusal(
        "volumes",
        "has no free volume or storage capacity for its claims",
        "have no free volume or storage capacity for its claims",
    ),
    filters.EXCLUDED: _Refusal("excluded", "is excluded", "are excluded"),
    filters.AVOIDED: _Refusal("excluded", "is avoided for now, as it failed there", ""),
    filters.DRAINS_TOO_SOON: _Refusal(
        "drained",
        "is to be drained before its time limit would end",
        "are to be drained before its time limit would end",
    ),
}


def fits_now(state: PartitionState, shape: Shape) -> bool:
    return node_search.place(state, shape, state.nodes.find) is not None


def node_obstacles(state: PartitionState, shape: Shape, with_holders: bool) -> Iterator[Obstacle]:
    nodes = state.nodes
    if fits_now(state, shape):
        return
    if never := why_shape_never_fits(state, lasting := without_passing_filter(shape)):
        if not could_ever_fit(state, lasting):
            yield obstacle("no-node", NEVER + never)
        elif not lasting.distinct_members()[0].filter:  # it waits for drained nodes
            yield obstacle("no-node", never)

    refusing: dict[_Refusal, dict[Node, None]] = defaultdict(dict)
    accepting: dict[Node, None] = {}  # these accept a member of the gang, but not enough members
    for member in shape.distinct_members():
        by_resource = {name: Shape({name: amount}) for name, amount in member.items}
        for node in nodes.by_name.values():
            for refusal in _refusals(nodes, node, member, by_resource):
                refusing[refusal][node] = None
            if nodes.accepts(node, member):
                accepting[node] = None

    holdings: Holdings
    if accepting and not never:
        count = node_search.count_placeable(state, shape.members)
        text = f"there is capacity for only {count} of its {len(shape.members)} members"
        if count == len(shape.members):
            text = f"no single {shape.same_label} has capacity for all its {count} members"
        holdings = _holdings(state, accepting, shape.resources) if with_holders else ()
        yield obstacle("room", text, holdings, (node.name for node in accepting))
    for refusal, where in sorted(refusing.items(), key=lambda item: -len(item[1])):
        holdings = ()
        if refusal.kind == "room" and with_holders:
            holdings = _holdings(state, where, [refusal.resource])
        elif refusal.kind == "reserved":
            holdings = holdings_of(nodes.reservations[node].request for node in where)
        text = counted(len(where), "node", refusal.singular, refusal.plural)
        yield obstacle(refusal.kind, text, holdings, (node.name for node in where))


def _refusals(
    nodes: NodeIndex, node: Node, shape: Shape, by_resource: dict[str, Shape]
) -> Iterator[_Refusal]:
    if constraint := node.mismatch(shape):
        usual = _Refusal("selector", f"does not match {constraint}", f"do not match {constraint}")
        yield _WORDING.get(constraint, usual)
        return
    if too_small := too_small_in(node, shape):
        needed = show({name: shape.resources[name] for name in too_small})
        yield _Refusal("too-small", f"is too small for {needed}", f"are too small for {needed}")
        return
    if not node.suits(shape):
        yield _Refusal("drained", "is drained", "are drained")
    for name, part in by_resource.items():
        if not node.has_capacity_for(part):
            lack = f"less than {show(part.resources)} free"
            if name == GPU and node.free[GPU] >= part.gpu:
                lack = f"{show_amount(GPU, part.gpu)} GPU free only in pieces of several devices"
            yield _Refusal("room", f"has {lack}", f"have {lack}", name)
    if shape.has_pod_affinity and (rule := node.topology.broken_rule(node, shape)):
        yield _Refusal("neighbours", f"is ruled out by {rule}", f"are ruled out by {rule}")
    for pool in node.volumes.exceeded_by(shape.volumes):
        if pool.startswith(ATTACHMENTS):
            yield _Refusal("volumes", f"is at its limit of {pool}", f"are at their limit of {pool}")
        else:  # the pods that have just been granted it take all that it has
            yield _WORDING[filters.NO_STORAGE]
    if nodes.is_reserved_against(node, shape):
        yield _Refusal("reserved", "is reserved for another task", "are reserved for other tasks")


def _holdings(state: PartitionState, nodes: Collection[Node], names: Collection[str]) -> Holdings:
    """Who holds these resources on these nodes. Foreign allocations have no job id."""
    held = [(r.app.id, r.shape) for node in nodes for r in state.ledger.requests_on(node)]
    held += [("", foreign.shape) for node in nodes for foreign in node.foreign.values()]
    for job, shape in held:
        if amounts := {name: shape.resources[name] for name in names if name in shape.resources}:
            yield job, amounts
