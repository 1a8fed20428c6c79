"""The parts of a filter that depend on the node alone: tolerations, affinity and exclusions."""

from raykorn.protocol.filters import CORDON, NODE_NAME, NodeFilter, Taint, Terms

# The ways in which a node can fail to match the filter of a job's task.
EXCLUDED, AVOIDED, DRAINS_TOO_SOON = "its exclusions", "its last failure", "its time limit"


class NodeMetadata:
    """What a filter can see of a node."""

    __slots__ = ("name", "labels", "taints", "drain_at")

    def __init__(self, name: str) -> None:
        self.name = name
        self.labels: dict[str, str] = {}
        self.taints: tuple[Taint, ...] = ()
        self.drain_at: float | None = None  # when it is to be drained


def mismatch(node: NodeMetadata, filter: NodeFilter) -> str:
    """The part of the filter that the node does not match, or "" if it matches all."""
    if taint := untolerated_taint(node, filter):
        named = f"{taint.key}={taint.value}".removesuffix("=")
        return "its tolerations (cordoned)" if taint.key == CORDON else f"its tolerations ({named})"
    if filter.affinity is not None and not satisfies(node, filter.affinity):
        return "its node affinity"
    if not all(satisfies(node, terms) for terms in filter.volumes):
        return "its volumes' node affinity"
    if node.name in filter.excluded:
        return EXCLUDED
    if node.drain_at is not None and node.drain_at <= filter.outlasts:
        return DRAINS_TOO_SOON
    return AVOIDED if filter.avoided and node.name == filter.avoided else ""


def untolerated_taint(node: NodeMetadata, filter: NodeFilter) -> Taint | None:
    for taint in node.taints:
        if not any(toleration.covers(taint) for toleration in filter.tolerations):
            return taint
    return None


def satisfies(node: NodeMetadata, terms: Terms) -> bool:
    """Whether the node meets every requirement of at least one term."""
    return any(
        all(r.admits(node.name if r.key == NODE_NAME else node.labels.get(r.key)) for r in term)
        for term in terms
    )
