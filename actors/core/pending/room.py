"""Which nodes have room for one need. Asked again, it looks only at the nodes that have changed."""

from collections.abc import Iterable, Iterator

from raykorn.actors.core.model.node_index import NodeIndex
from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.shapes import Amounts, Shape
from raykorn.actors.core.pending.needs import Kind

MAX_REMEMBERED = 4096  # answers
FEW_CHANGES = 128  # looking at so many nodes costs no more than asking for a shortlist


class Room:
    def __init__(self, nodes: NodeIndex) -> None:
        self._nodes = nodes
        # Each earlier answer that was read to its end, with the log's mark at the time.
        self._answers: dict[tuple[Kind, Amounts], tuple[int, list[Node]]] = {}

    def nodes_for(self, kind: Kind, member: Amounts) -> Iterator[tuple[Node, int]]:
        """Each node that may accept such members, and how many. Pod affinity is left out."""
        nodes, found = self._nodes, []
        for node in self._candidates(kind, member):
            if (count := node.count_fitting(member)) > 0 and self._is_open(node, kind):
                found.append(node)
                yield node, count
        if len(self._answers) >= MAX_REMEMBERED:
            self._answers.clear()
        self._answers[kind, member] = (nodes.mark, found)

    def _candidates(self, kind: Kind, member: Amounts) -> Iterable[Node]:
        nodes = self._nodes
        if name := kind.example.required_node:
            return [nodes.by_name[name]] if name in nodes.by_name else []
        if (answer := self._answers.get((kind, member))) is None:
            return nodes.shortlist(member)
        mark, found = answer
        if mark == nodes.mark:
            return found
        unseen = nodes.mark - mark
        if unseen > FEW_CHANGES and len(shortlist := nodes.shortlist(member)) < unseen:
            return shortlist
        return dict.fromkeys((*nodes.changes_since(mark)[0], *found))

    def _is_open(self, node: Node, kind: Kind) -> bool:
        if node not in self._nodes or not node.suits(kind.example):
            return False
        reservation = self._nodes.reservations.get(node)
        if reservation is None or kind.is_gang or kind.example.required_node:
            return True
        # It keeps off the smaller asks, so this one may stand for a larger one that it lets by.
        return not reservation.excludes(Shape(node.free))
