"""Pod affinity, anti-affinity and topology spread.

A pod carries a tag for each rule that selects it. A topology is a node label, and a domain is the
set of nodes that share one value of that label. The rules are judged by counting tags by domain.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from raykorn.actors.core.model.filters import NodeMetadata, satisfies, untolerated_taint
from raykorn.actors.core.model.shapes import Shape
from raykorn.protocol.filters import EVERYWHERE, NODE_NAME, Avoid, Near, NodeFilter, Spread

K = TypeVar("K")


class Crowd(NamedTuple):
    """The pods that have a tag, in one domain."""

    tag: str
    topology: str
    domain: str


class Topology:
    def __init__(self, nodes: Mapping[str, NodeMetadata]) -> None:
        self.version = 0  # grows whenever a tag or a node changes
        self._nodes = nodes  # the partition's nodes, by name
        # For each tag, how many pods carry it on each node.
        self._by_node: dict[str, Counter[NodeMetadata]] = {}
        # For each tag and topology, how many pods carry it in each domain. Filled on demand.
        self._by_domain: dict[str, dict[str, Counter[str]]] = {}
        # The domains where a spread rule allows one more pod. Valid for this version only.
        self._open_domains: dict[tuple[Shape, Spread], set[str]] = {}

    def count(self, node: NodeMetadata, tags: tuple[str, ...], sign: int) -> None:
        """A pod with these tags has arrived on the node (+1), or has left it (-1)."""
        self._changed()
        for tag in tags:
            _add(self._by_node.setdefault(tag, Counter()), node, sign)
            for topology, counts in self._by_domain.get(tag, {}).items():
                if (domain := domain_of(node, topology)) is not None:
                    _add(counts, domain, sign)
            if not self._by_node[tag]:
                del self._by_node[tag]
                self._by_domain.pop(tag, None)

    def nodes_changed(self) -> None:
        self._changed()
        self._by_domain.clear()

    def broken_rule(self, node: NodeMetadata, shape: Shape) -> str:
        """The rule about other pods that the shape would break on the node, or ""."""
        filter = shape.filter
        assert filter
        for rule in filter.avoid:
            if domain_of(node, rule.topology) in self._domain_counts(rule.tag, rule.topology):
                return rule.why
        if filter.near and not self._is_near(node, filter.near, filter.near.tag in shape.tags):
            return "its pod affinity"
        for spread in filter.spread:
            if not self._is_open(node, shape, spread):
                return f"its spread over {spread.topology}"
        return ""

    def crowded_domains(self, node: NodeMetadata, shape: Shape) -> list[Crowd]:
        """The pods that keep the shape off the node, and that would let it on by leaving."""
        filter = shape.filter
        assert filter
        rules: list[Avoid | Spread] = [
            rule
            for rule in filter.avoid
            if domain_of(node, rule.topology) in self._domain_counts(rule.tag, rule.topology)
        ]
        rules += [rule for rule in filter.spread if not self._is_open(node, shape, rule)]
        found = ((rule, domain_of(node, rule.topology)) for rule in rules)
        return [Crowd(r.tag, r.topology, domain) for r, domain in found if domain is not None]

    def _is_open(self, node: NodeMetadata, shape: Shape, spread: Spread) -> bool:
        assert shape.filter
        if (shape, spread) not in self._open_domains:
            self._open_domains[shape, spread] = self._find_open_domains(shape, shape.filter, spread)
        return node.labels.get(spread.topology) in self._open_domains[shape, spread]

    def _is_near(self, node: NodeMetadata, near: Near, carries_tag: bool) -> bool:
        found = [(domain_of(node, t), self._domain_counts(near.tag, t)) for t in near.topologies]
        if any(domain is None for domain, _ in found):
            return False
        # As in Kubernetes, the first of a set of pods that want each other may go anywhere.
        is_first = carries_tag and not any(counts for _, counts in found)
        return is_first or all(domain in counts for domain, counts in found)

    def _find_open_domains(self, shape: Shape, filter: NodeFilter, spread: Spread) -> set[str]:
        counts: dict[str, int] = {}
        by_node = self._by_node.get(spread.tag, Counter())
        for node in self._nodes.values():
            if all(other.topology in node.labels for other in filter.spread):
                matches = shape.selector.items() <= node.labels.items() and (
                    filter.affinity is None or satisfies(node, filter.affinity)
                )
                tainted = spread.within_taints and untolerated_taint(node, filter)
                if (matches or not spread.within_affinity) and not tainted:
                    domain = node.labels[spread.topology]
                    counts[domain] = counts.get(domain, 0) + by_node[node]
        fewest = min(counts.values()) if len(counts) >= spread.min_domains else 0
        most = fewest + spread.max_skew - int(spread.counts_itself)
        return {domain for domain, count in counts.items() if count <= most}

    def _domain_counts(self, tag: str, topology: str) -> Counter[str]:
        if tag not in self._by_node:
            return Counter()
        known = self._by_domain.setdefault(tag, {})
        if topology not in known:
            known[topology] = Counter()
            for node, count in self._by_node[tag].items():
                if (domain := domain_of(node, topology)) is not None:
                    known[topology][domain] += count
        return known[topology]

    def _changed(self) -> None:
        self.version += 1
        self._open_domains.clear()


def domain_of(node: NodeMetadata, topology: str) -> str | None:
    return {NODE_NAME: node.name, EVERYWHERE: ""}.get(topology, node.labels.get(topology))


def _add(counts: Counter[K], key: K, change: int) -> None:
    counts[key] += change
    if not counts[key]:
        del counts[key]
