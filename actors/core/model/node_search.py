"""Finds a node for an ask, or for every member of an atomic gang at once, in a trial."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from raykorn.actors.core.model.node_index import FindNode, NodePredicate
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.model.state import PartitionState
from raykorn.protocol.messages import Devices

Placement = list[tuple[Node, Devices]]  # one for each member, in the members' order


def place(
    state: PartitionState, shape: Shape, find: FindNode, allowed: NodePredicate | None = None
) -> Placement | None:
    """Where a single ask or a whole gang would go now, choosing each node with `find`."""
    members = shape.members
    if not members:
        node = find(shape, allowed)
        return None if node is None else [(node, node.pick_devices(shape))]
    if shape.same_label:
        placement = _place_in_one_domain(state, shape, allowed)
    else:
        placement = _place_anywhere(state, members, find, allowed)
    if placement and shape.prefers_even:
        return _evened(state, shape, placement, allowed)
    return placement


def _place_anywhere(
    state: PartitionState, members: Sequence[Shape], find: FindNode, allowed: NodePredicate | None
) -> Placement | None:
    placement = _place_members(state, members, lambda member: find(member, allowed))
    # If equal members fit at all, they fit in any order of nodes. Spreading members of different
    # sizes can leave only fragments where packing them would not, so those get a second try.
    if len(placement) < len(members) and len(set(members)) > 1:
        placement = _place_members(state, members, lambda m: _tightest_fit(state, m, allowed))
    return placement if len(placement) == len(members) else None


def _evened(
    state: PartitionState, gang: Shape, placement: Placement, allowed: NodePredicate | None
) -> Placement:
    """As many members on each node, on as few nodes as possible; or else the placement as it is."""
    counts = Counter(node for node, _ in placement)
    if len(set(counts.values())) == 1:
        return placement
    member, size, label = gang.members[0], len(gang.members), gang.same_label
    values = {node.labels.get(label) for node in counts}
    room = {
        node: state.nodes.count_accepted(node, member)
        for node in state.nodes
        if node.labels.get(label) in values and (not allowed or allowed(node, member))
    }
    tightest_first = sorted(room, key=room.__getitem__)
    for each in (n for n in range(min(size, max(room.values())), 0, -1) if size % n == 0):
        chosen = [node for node in tightest_first if room[node] >= each][: size // each]
        if len(chosen) * each == size and (even := _place_on(state, member, chosen, each, allowed)):
            return even
    return placement


def _place_on(
    state: PartitionState,
    member: Shape,
    nodes: list[Node],
    each: int,
    allowed: NodePredicate | None,
) -> Placement | None:
    turns = (node for node in nodes for _ in range(each))

    def find(shape: Shape) -> Node | None:
        node = next(turns)
        fits = state.nodes.accepts(node, shape) and (not allowed or allowed(node, shape))
        return node if fits else None

    placement = _place_members(state, [member] * (each * len(nodes)), find, reorder=False)
    return placement if len(placement) == each * len(nodes) else None


def fill(
    state: PartitionState,
    members: Sequence[Shape],
    nodes: Sequence[Node],
    allowed: NodePredicate | None = None,
) -> Placement | None:
    """Place all the members on these nodes, filling each before the next."""
    first_untried = dict.fromkeys(members, 0)

    def find(shape: Shape) -> Node | None:
        for index in range(first_untried[shape], len(nodes)):
            node = nodes[index]
            if state.nodes.accepts(node, shape) and (not allowed or allowed(node, shape)):
                first_untried[shape] = index
                return node
        return None

    placement = _place_members(state, members, find, reorder=False)
    return placement if len(placement) == len(members) else None


def count_placeable(state: PartitionState, members: Sequence[Shape]) -> int:
    """How many of the members fit now."""
    return len(_place_members(state, members, state.nodes.find))


def domains(label: str, nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """The nodes that have the label, by its value."""
    found: dict[str, list[Node]] = {}
    for node in nodes:
        if label in node.labels:
            found.setdefault(node.labels[label], []).append(node)
    return found


def hardest_first(shape: Shape) -> tuple[int, ...]:
    """A sort key that puts first the members with the least choice of nodes."""
    return (-len(shape.selector), -shape.gpu, *(-amount for _, amount in shape.items))


def _place_in_one_domain(
    state: PartitionState, gang: Shape, allowed: NodePredicate | None
) -> Placement | None:
    """In the fullest domain that fits it, which leaves the emptier ones to larger gangs."""
    nodes, hardest = state.nodes, min(gang.members, key=hardest_first)
    fullest_first = sorted(
        domains(gang.same_label, nodes).values(),
        key=lambda domain: sum(nodes.count_accepted(node, hardest) for node in domain),
    )
    for domain in fullest_first:
        if placement := fill(state, gang.members, domain, allowed):
            return placement
    if gang.same_required:
        return None
    # Starting with the emptiest domain spans as few as possible.
    labelled = [node for domain in reversed(fullest_first) for node in domain]
    unlabelled = [node for node in nodes if gang.same_label not in node.labels]
    return fill(state, gang.members, labelled + unlabelled, allowed)


def _tightest_fit(
    state: PartitionState, shape: Shape, allowed: NodePredicate | None
) -> Node | None:
    accepting = (node for node in state.nodes if state.nodes.accepts(node, shape))
    usable = (node for node in accepting if not allowed or allowed(node, shape))
    return min(usable, key=lambda node: [node.free[name] for name, _ in shape.items], default=None)


def _place_members(
    state: PartitionState,
    members: Sequence[Shape],
    find: Callable[[Shape], Node | None],
    reorder: bool = True,
) -> Placement:
    """Place members until one does not fit. `reorder` is for a `find` that uses the node index."""
    found: dict[int, tuple[Node, Devices]] = {}
    tags_matter = any(member.has_pod_affinity for member in members)
    with state.ledger.trial() as trial:
        for index, shape in sorted(enumerate(members), key=lambda pair: hardest_first(pair[1])):
            if (node := find(shape)) is None:
                break
            devices = node.pick_devices(shape)
            found[index] = (node, devices)
            trial.occupy(node, shape, devices, with_tags=tags_matter)
            if reorder:
                trial.reorder(node)
    return [found[index] for index in sorted(found)]
