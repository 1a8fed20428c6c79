"""Why the present nodes could not hold an ask even if they were empty."""

from collections import Counter

from raykorn.actors.core.model import node_search
from raykorn.actors.core.model.node_index import NodeIndex
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.protocol.filters import NodeFilter
from raykorn.protocol.messages import Demand
from raykorn.protocol.resources import exceeding, show, show_amount, times, total


def could_ever_fit(state: PartitionState, shape: Shape) -> bool:
    """Whether the shape would fit on the present nodes if they were empty and none was drained."""
    return not why_shape_never_fits(state, shape) or any(
        node.drained and _is_large_enough_match(node, member)
        for member in shape.distinct_members()
        for node in state.nodes.by_name.values()
    )


def without_passing_filter(shape: Shape) -> Shape:
    """The shape without what keeps it off some nodes only for a time."""
    filter = shape.distinct_members()[0].filter
    if not (filter and (filter.avoided or filter.outlasts)):
        return shape
    if shape.members:
        lasting = {member: without_passing_filter(member) for member in shape.distinct_members()}
        members = tuple(map(lasting.__getitem__, shape.members))
        label, required = shape.same_label, shape.same_required
        return Shape(shape.resources, members=members, same_label=label, same_required=required)
    excluded = NodeFilter(excluded=filter.excluded) if filter.excluded else None
    return Shape(shape.resources, selector=shape.selector, filter=excluded)


def why_shape_never_fits(state: PartitionState, shape: Shape) -> str:
    """The reason, or "" if the shape would fit on empty nodes."""
    nodes = state.nodes
    if shape.same_required and not _fits_an_empty_domain(state, shape):
        return f"no single {shape.same_label} is large enough for its {len(shape.members)} members"
    if shape.required_node:
        if (node := nodes.by_name.get(shape.required_node)) is None:
            return f"there is no node {shape.required_node}"
        if not _is_large_enough_match(node, shape):
            return f"it needs node {node.name}, which can never hold it"
        return ""
    if reason := why_demands_never_fit(shape.demands(), nodes):
        return reason
    if shape.filter and not any(_is_large_enough_match(node, shape) for node in nodes):
        if shape.filter.excluded:
            return "it excludes every node that could hold it"
        return "no node that it may use is large enough"
    for member, count in Counter(shape.members).items():
        if member.filter and (fitting := _count_fitting_when_empty(nodes, member)) < count:
            return f"the nodes that it may use can hold only {fitting} of its {count} members"
    return ""


def why_demands_never_fit(
    together: list[Demand], nodes: NodeIndex, with_drained: bool = False
) -> str:
    """The reason, or "" if empty nodes could hold all these demands at once."""
    for demand in together:
        if reason := _why_demand_never_fits(demand, nodes, with_drained):
            return reason
    needed = total(times(demand.resources, demand.count) for demand in together)
    for name in exceeding(needed, nodes.capacity):
        wanted, present = show({name: needed[name]}), show_amount(name, nodes.capacity[name])
        return f"the gang needs {wanted}, and the present nodes have {present}"
    return ""


def too_small_in(node: Node, shape: Shape) -> list[str]:
    """The resources of which the shape needs more than the node's whole capacity."""
    return [name for name, amount in shape.items if node.capacity.get(name, 0) < amount]


def _is_large_enough_match(node: Node, shape: Shape) -> bool:
    return not (node.mismatch(shape) or too_small_in(node, shape))


def _count_fitting_when_empty(nodes: NodeIndex, shape: Shape) -> int:
    return sum(
        min(node.capacity.get(name, 0) // amount for name, amount in shape.items)
        for node in nodes
        if node.suits(shape)
    )


def _fits_an_empty_domain(state: PartitionState, gang: Shape) -> bool:
    for domain in node_search.domains(gang.same_label, state.nodes).values():
        with state.ledger.trial() as trial:
            for node in domain:
                trial.vacate(state.ledger.requests_on(node))
            if node_search.fill(state, gang.members, domain):
                return True
    return False


def _why_demand_never_fits(demand: Demand, nodes: NodeIndex, with_drained: bool) -> str:
    fitting, largest, any_matches = 0, dict.fromkeys(demand.resources, 0), False
    for node in nodes.by_name.values():
        if (
            node.drained and not with_drained
        ) or not demand.selector.items() <= node.labels.items():
            continue
        any_matches = True
        fitting += min(node.capacity.get(n, 0) // amount for n, amount in demand.resources.items())
        if fitting >= demand.count:
            return ""
        largest = {name: max(most, node.capacity.get(name, 0)) for name, most in largest.items()}
    labels = ", ".join(f"{name}={value}" for name, value in demand.selector.items())
    kind = f"node with {labels}" if labels else "node"
    if not any_matches:
        return f"there is no {kind} that takes work"
    if fitting:
        return f"the present nodes can hold only {fitting} of the gang's {demand.count} members"
    if short := exceeding(demand.resources, largest):
        wanted = show({name: demand.resources[name] for name in short})
        return f"no {kind} has {wanted}; the largest has {show({n: largest[n] for n in short})}"
    return f"no {kind} has all of {show(demand.resources)}"
