"""Chooses, for a pod's unbound claims on one node, free volumes or else provisioning."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raykorn.actors.shim.pods.selection import Selector, selector, selects
from raykorn.actors.shim.pods.storage_catalog import ANYWHERE, Catalog
from raykorn.protocol.filters import Requirement, Terms, meets
from raykorn.protocol.kubernetes.storage import StorageClass, Volume, VolumeClaim
from raykorn.protocol.messages import SetNode


class Need(NamedTuple):
    """What an unbound claim asks for. The claims of one StatefulSet's pods have equal needs."""

    size: int
    storage_class: str
    access_modes: tuple[str, ...]
    volume_mode: str
    attributes_class: str
    labels: Selector  # that a free volume must have

    @classmethod
    def of(cls, claim: VolumeClaim) -> "Need":
        spec = claim.spec
        return cls(
            claim.size,
            claim.storage_class,
            tuple(sorted(spec.access_modes)),
            spec.volume_mode,
            spec.volume_attributes_class_name,
            selector(spec.selector) or (),
        )

    def is_met_by(self, volume: Volume) -> bool:
        """In all but its size."""
        spec = volume.spec
        return (
            spec.volume_mode == self.volume_mode
            and spec.volume_attributes_class_name == self.attributes_class
            and all(mode in spec.access_modes for mode in self.access_modes)
            and selects(self.labels, volume.metadata.labels)
        )


def smallest_first(claims: Sequence[VolumeClaim]) -> list[VolumeClaim]:
    """In this order, a small claim does not take the only volume that a large one could use."""
    return sorted(claims, key=lambda claim: claim.size)


def allowed_topologies(storage_class: StorageClass) -> Terms:
    """The nodes for which the class may provision. An empty term matches none."""
    terms = (
        tuple(Requirement(one.key, "In", tuple(one.values)) for one in term.match_label_expressions)
        for term in storage_class.allowed_topologies
    )
    return tuple(filter(None, terms)) if storage_class.allowed_topologies else ANYWHERE


def can_provision(catalog: Catalog, need: Need, node: SetNode) -> bool:
    storage_class = catalog.classes.get(need.storage_class)
    if storage_class is None or not storage_class.provisions:
        return False
    if not meets(node.name, node.labels, allowed_topologies(storage_class)):
        return False
    if not catalog.tracks_capacity(storage_class):
        return True
    return any(catalog.capacity[need.storage_class].on(node, need.size))


def matches(
    catalog: Catalog, needs: Sequence[Need], node: SetNode
) -> Iterator[list[Volume | None]]:
    """What one such pod after another would get on the node, until no more could be served.

    Each need gets the smallest free volume that meets it, or else None, which means provisioning.
    """
    candidates = {
        need: filter(need.is_met_by, catalog.free[need.storage_class].on(node, need.size))
        for need in needs
    }
    provisioned = {need for need in candidates if can_provision(catalog, need, node)}
    taken: set[str] = set()
    while True:
        chosen = []
        for need in needs:
            if volume := next((one for one in candidates[need] if one.path not in taken), None):
                taken.add(volume.path)
            elif need not in provisioned:
                return
            chosen.append(volume)
        yield chosen
