"""The parts of a filter that depend on the node alone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from raykorn.protocol.filters import CORDON, NODE_NAME, NodeFilter, Taint, Terms

if TYPE_CHECKING:
    from raykorn.actors.core.model.nodes import Node


def mismatch(node: Node, filter: NodeFilter) -> str:
    """What of the filter the node does not match, if anything."""
    if taint := untolerated(node, filter):
        named = f"{taint.key}={taint.value}".removesuffix("=")
        return "its tolerations (cordoned)" if taint.key == CORDON else f"its tolerations ({named})"
    if filter.affinity is not None and not satisfies(node, filter.affinity):
        return "its node affinity"
    if not all(satisfies(node, terms) for terms in filter.volumes):
        return "its volumes' node affinity"
    return ""


def untolerated(node: Node, filter: NodeFilter) -> Taint | None:
    for taint in node.taints:
        if not any(toleration.covers(taint) for toleration in filter.tolerations):
            return taint
    return None


def satisfies(node: Node, terms: Terms) -> bool:
    return any(
        all(r.admits(node.name if r.key == NODE_NAME else node.labels.get(r.key)) for r in term)
        for term in terms
    )
