"""Where each tag is, and the parts of a filter that depend on that."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING, TypeVar

from raykorn.actors.core.filters import satisfies, untolerated
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.filters import EVERYWHERE, NODE_NAME, Near, NodeFilter, Spread

if TYPE_CHECKING:
    from raykorn.actors.core.model.nodes import Node

K = TypeVar("K")


class Topology:
    def __init__(self, nodes: dict[str, Node]) -> None:
        self.version = 0
        self._nodes = nodes
        self._carriers: dict[str, Counter[Node]] = {}
        # Worked out when first needed: by tag and topology, and for one version by shape.
        self._domains: dict[str, dict[str, Counter[str]]] = {}
        self._open_domains: dict[tuple[Shape, Spread], set[str]] = {}

    def count(self, node: Node, tags: tuple[str, ...], sign: int) -> None:
        self._changed()
        for tag in tags:
            _add(self._carriers.setdefault(tag, Counter()), node, sign)
            for topology, counts in self._domains.get(tag, {}).items():
                if (domain := _domain(node, topology)) is not None:
                    _add(counts, domain, sign)
            if not self._carriers[tag]:
                del self._carriers[tag]
                self._domains.pop(tag, None)

    def nodes_changed(self) -> None:
        self._changed()
        self._domains.clear()

    def objection(self, node: Node, shape: Shape) -> str:
        """Which rule about neighbours the shape would break there, if any."""
        filter = shape.filter
        assert filter
        for rule in filter.avoid:
            if _domain(node, rule.topology) in self._by_domain(rule.tag, rule.topology):
                return rule.why
        if filter.near and not self._is_near(node, filter.near, filter.near.tag in shape.tags):
            return "its pod affinity"
        for spread in filter.spread:
            if (open := self._open_domains.get((shape, spread))) is None:
                open = self._open_domains[shape, spread] = self._spread(shape, filter, spread)
            if node.labels.get(spread.topology) not in open:
                return f"its spread over {spread.topology}"
        return ""

    def _is_near(self, node: Node, near: Near, carries_it: bool) -> bool:
        found = [(_domain(node, key), self._by_domain(near.tag, key)) for key in near.topologies]
        if any(domain is None for domain, _ in found):
            return False
        is_first = carries_it and not any(counts for _, counts in found)
        return is_first or all(domain in counts for domain, counts in found)

    def _spread(self, shape: Shape, filter: NodeFilter, spread: Spread) -> set[str]:
        """The domains that can take one more."""
        counts: dict[str, int] = {}
        carriers = self._carriers.get(spread.tag, Counter())
        for node in self._nodes.values():
            if all(other.topology in node.labels for other in filter.spread):
                wanted = shape.selector.items() <= node.labels.items() and (
                    filter.affinity is None or satisfies(node, filter.affinity)
                )
                tainted = spread.within_taints and untolerated(node, filter)
                if (wanted or not spread.within_affinity) and not tainted:
                    domain = node.labels[spread.topology]
                    counts[domain] = counts.get(domain, 0) + carriers[node]
        fewest = min(counts.values()) if len(counts) >= spread.min_domains else 0
        most = fewest + spread.max_skew - spread.counts_itself
        return {domain for domain, count in counts.items() if count <= most}

    def _by_domain(self, tag: str, topology: str) -> Counter[str]:
        if tag not in self._carriers:
            return Counter()
        if topology not in (known := self._domains.setdefault(tag, {})):
            known[topology] = Counter()
            for node, count in self._carriers[tag].items():
                if (domain := _domain(node, topology)) is not None:
                    known[topology][domain] += count
        return known[topology]

    def _changed(self) -> None:
        self.version += 1
        self._open_domains.clear()


def _domain(node: Node, topology: str) -> str | None:
    return {NODE_NAME: node.name, EVERYWHERE: ""}.get(topology, node.labels.get(topology))


def _add(counts: Counter[K], key: K, change: int) -> None:
    counts[key] += change
    if not counts[key]:
        del counts[key]
