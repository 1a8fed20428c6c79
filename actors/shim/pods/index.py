"""Finds the pods that an object or a selector is about, without a look at any other."""

from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

from raykorn.protocol.kubernetes.objects import Pod

K = TypeVar("K", bound=Hashable)
V = TypeVar("V", bound=Hashable)

Key = tuple[str, ...]  # something that pods have in common: its kind, then its name
EVERY_POD: Key = ()
NODE, NAMESPACE, PRIORITY_CLASS, CLAIM = "node", "namespace", "priority class", "claim"
LABEL = "label"  # followed by a label's key, or by its key and its value


class Index(Generic[K, V]):
    """For each key, a set that keeps its order."""

    def __init__(self) -> None:
        self._sets: dict[K, dict[V, None]] = {}

    def __getitem__(self, key: K) -> Collection[V]:
        return self._sets.get(key, ())

    def __len__(self) -> int:
        return len(self._sets)

    def add(self, key: K, value: V) -> None:
        self._sets.setdefault(key, {})[value] = None

    def discard(self, key: K, value: V) -> None:
        if values := self._sets.get(key):
            values.pop(value, None)
            if not values:
                del self._sets[key]


def selector_keys(pod: Pod) -> list[Key]:
    """The keys by which a label selector can find the pod."""
    labels = pod.metadata.labels
    keys = [EVERY_POD, (NAMESPACE, pod.metadata.namespace)]
    return keys + [(LABEL, key) for key in labels] + [(LABEL, *label) for label in labels.items()]


def all_keys(pod: Pod) -> list[Key]:
    keys = [(NODE, pod.spec.node_name), (PRIORITY_CLASS, pod.spec.priority_class_name)]
    return [*keys, *((CLAIM, name) for name in claim_names(pod)), *selector_keys(pod)]


def claim_names(pod: Pod) -> dict[str, bool]:
    """The namespace/name of each claim that the pod uses, and whether it is an ephemeral one."""
    names = {}
    for volume in pod.spec.volumes:
        if claim := volume.get("persistentVolumeClaim"):
            names[f"{pod.metadata.namespace}/{claim.get('claimName')}"] = False
        elif "ephemeral" in volume:
            names[f"{pod.path}-{volume.get('name')}"] = True
    return names
