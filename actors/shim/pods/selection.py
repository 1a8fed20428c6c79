"""Translates Kubernetes' selectors into the core's requirements and tags."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from raykorn.actors.shim.pods.index import EVERY_POD, LABEL, NAMESPACE, Key
from raykorn.protocol.filters import Requirement, Terms
from raykorn.protocol.kubernetes.objects import (
    Expression,
    LabelSelector,
    NodeSelector,
    NodeTerm,
    Pod,
    PodTerm,
)

Selector = tuple[Requirement, ...] | None  # None selects nothing


class Selection(NamedTuple):
    """The pods that match a label selector in some namespaces."""

    pods: Selector  # on the pods' labels
    namespaces: tuple[str, ...]  # by name
    namespace_selector: Selector = None  # on namespaces' labels; it adds to `namespaces`

    def includes(self, pod: Pod, namespace_labels: Mapping[str, str]) -> bool:
        within = pod.metadata.namespace in self.namespaces or selects(
            self.namespace_selector, namespace_labels
        )
        return within and selects(self.pods, pod.metadata.labels)

    def lookups(self) -> Iterator[list[Key]]:
        """Ways to find its pods in an index: each of them has some key of every list."""
        if self.pods is None:
            yield []
        for one in self.pods or ():
            if one.operator == "In":
                yield [(LABEL, one.key, value) for value in one.values]
            elif one.operator == "Exists":
                yield [(LABEL, one.key)]
        if self.namespace_selector is None:
            yield [(NAMESPACE, name) for name in self.namespaces]
        yield [EVERY_POD]


class RuleTarget(NamedTuple):
    """The pods that an affinity, anti-affinity, spread rule or disruption budget is about."""

    selections: tuple[Selection, ...]  # a pod must be in all of them
    skips_terminating: bool = False  # a pod that is being deleted does not count
    # If set, the selected pods must avoid the rule's owner, within this topology key. The tag then
    # goes on the owner, and not on the selected pods.
    anti_affinity_topology: str = ""
    budget: str = ""  # for a disruption budget, its UID, since two may cover the same pods

    def includes(self, pod: Pod, namespace_labels: Mapping[str, str]) -> bool:
        if self.skips_terminating and pod.metadata.deletion_timestamp:
            return False
        return all(selection.includes(pod, namespace_labels) for selection in self.selections)

    @property
    def tag(self) -> str:
        """A short name, which is the same for equal targets."""
        return _digest(self)


@lru_cache(maxsize=4096)
def _digest(target: RuleTarget) -> str:
    return hashlib.blake2b(repr(target).encode(), digest_size=8).hexdigest()


def selection(term: PodTerm, pod: Pod) -> Selection:
    own = not term.namespaces and term.namespace_selector is None
    namespaces = (pod.metadata.namespace,) if own else tuple(term.namespaces)
    return Selection(selector(term.label_selector), namespaces, selector(term.namespace_selector))


def selector(given: LabelSelector | None) -> Selector:
    if given is None:
        return None
    return (*equalities(given.match_labels), *_requirements(given.match_expressions))


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return selector is not None and all(one.admits(labels.get(one.key)) for one in selector)


def equalities(labels: Mapping[str, str]) -> tuple[Requirement, ...]:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def node_terms(given: NodeSelector) -> Terms:
    """An empty term matches no node."""
    return tuple(filter(None, map(node_term, given.node_selector_terms or ())))


def node_term(given: NodeTerm) -> tuple[Requirement, ...]:
    return _requirements(given.match_expressions + given.match_fields)


def _requirements(expressions: list[Expression]) -> tuple[Requirement, ...]:
    return tuple(Requirement(one.key, one.operator, tuple(one.values)) for one in expressions)
