"""The parts of a filter that depend on the node alone, such as tolerations and node affinity."""

from raykorn.actors.core.model.volumes import NodeVolumes
from raykorn.protocol.filters import (
    CORDON,
    NodeFilter,
    Preference,
    Taint,
    Terms,
    Toleration,
    meets,
)

SOFT_TAINT_SCORE = -(10**6)  # as in kube-scheduler, it outweighs any preferred affinity

# The ways in which a node can fail to match the filter of a job's task.
EXCLUDED, AVOIDED, DRAINS_TOO_SOON = "its exclusions", "its last failure", "its time limit"
NO_STORAGE = "its unbound volume claims"  # only a pod can fail so


class NodeMetadata:
    """What a filter can see of a node."""

    __slots__ = ("name", "labels", "taints", "soft_taints", "drain_at", "volumes")

    def __init__(self, name: str) -> None:
        self.name = name
        self.labels: dict[str, str] = {}
        self.taints: tuple[Taint, ...] = ()
        self.soft_taints: tuple[Taint, ...] = ()  # those with the effect PreferNoSchedule
        self.drain_at: float | None = None  # when it is to be drained
        self.volumes = NodeVolumes()


def mismatch(node: NodeMetadata, filter: NodeFilter) -> str:
    """The part of the filter that the node does not match, or "" if it matches all."""
    if taint := untolerated_taint(node, filter):
        named = f"{taint.key}={taint.value}".removesuffix("=")
        return "its tolerations (cordoned)" if taint.key == CORDON else f"its tolerations ({named})"
    if filter.affinity is not None and not satisfies(node, filter.affinity):
        return "its node affinity"
    if not all(satisfies(node, terms) for terms in filter.volumes):
        return "its volumes' node affinity"
    if filter.storage and not node.volumes.limits.get(filter.storage):
        return NO_STORAGE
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
    return meets(node.name, node.labels, terms)


def preference_score(
    node: NodeMetadata, preferred: tuple[Preference, ...], tolerations: tuple[Toleration, ...]
) -> int:
    """The higher, the better."""
    untolerated = sum(not any(t.covers(taint) for t in tolerations) for taint in node.soft_taints)
    weight = sum(one.weight for one in preferred if satisfies(node, (one.term,)))
    return weight + untolerated * SOFT_TAINT_SCORE
