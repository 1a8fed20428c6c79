"""Kubernetes' selectors as the core's requirements, and as tags."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from raykorn.protocol.filters import Requirement, Terms
from raykorn.protocol.kubernetes.objects import (
    Expression,
    LabelSelector,
    NodeSelector,
    Pod,
    PodTerm,
)

Selector = tuple[Requirement, ...] | None  # None selects nothing


class Selection(NamedTuple):
    pods: Selector
    namespaces: tuple[str, ...]
    more_namespaces: Selector = None

    def includes(self, pod: Pod, its_namespace: Mapping[str, str]) -> bool:
        within = pod.metadata.namespace in self.namespaces or selects(
            self.more_namespaces, its_namespace
        )
        return within and selects(self.pods, pod.metadata.labels)


class Interest(NamedTuple):
    """The pods that some pod's rule is about: those in all of these selections."""

    selections: tuple[Selection, ...]
    only_staying: bool = False  # one that is being deleted does not count
    repelled_in: str = ""  # the rule is the other pod's anti-affinity, in this topology

    def includes(self, pod: Pod, its_namespace: Mapping[str, str]) -> bool:
        if self.only_staying and pod.metadata.deletion_timestamp:
            return False
        return all(selection.includes(pod, its_namespace) for selection in self.selections)

    @property
    def tag(self) -> str:
        return _digest(self)


@lru_cache(maxsize=4096)
def _digest(interest: Interest) -> str:
    return hashlib.blake2b(repr(interest).encode(), digest_size=8).hexdigest()


def selection(term: PodTerm, pod: Pod) -> Selection:
    own = not term.namespaces and term.namespace_selector is None
    namespaces = (pod.metadata.namespace,) if own else tuple(term.namespaces)
    return Selection(selector(term.label_selector), namespaces, selector(term.namespace_selector))


def selector(given: LabelSelector | None) -> Selector:
    return (
        None
        if given is None
        else (*equalities(given.match_labels), *_requirements(given.match_expressions))
    )


def selects(selector: Selector, labels: Mapping[str, str]) -> bool:
    return selector is not None and all(one.admits(labels.get(one.key)) for one in selector)


def equalities(labels: Mapping[str, str]) -> tuple[Requirement, ...]:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def node_terms(given: NodeSelector) -> Terms:
    """An empty term matches no node."""
    terms = (
        _requirements(t.match_expressions + t.match_fields) for t in given.node_selector_terms or ()
    )
    return tuple(filter(None, terms))


def _requirements(expressions: list[Expression]) -> tuple[Requirement, ...]:
    return tuple(Requirement(one.key, one.operator, tuple(one.values)) for one in expressions)
