"""The shim's cache of claims, volumes, classes and drivers, with the indexes that matching needs.

A write that the shim has sent is *assumed*: the cache shows it at once, so that no volume is given
out twice. The write names the object's version, so the next version that the API server shows
either has it or has made it fail. Either way that version replaces the assumption.
"""

import heapq
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from raykorn.actors.shim.pods.index import Index
from raykorn.actors.shim.pods.selection import node_terms, selector
from raykorn.protocol.filters import NODE_NAME, Terms, meets
from raykorn.protocol.kubernetes import storage as s
from raykorn.protocol.messages import SetNode

ANYWHERE: Terms = ((),)  # one term that requires nothing
HOST_NAME = "kubernetes.io/hostname"

Label = tuple[str, str] | None  # a key and a value; None stands for every node
T = TypeVar("T", s.Volume, s.StorageCapacity)


def labels_for(terms: Terms) -> list[Label]:
    """Every node that meets the terms has one of these labels."""
    found: list[Label] = []
    for term in terms:
        listed = [one for one in term if one.operator == "In" and one.key != NODE_NAME]
        if not listed:
            return [None]
        narrowest = min(listed, key=lambda one: one.key != HOST_NAME)
        found += [(narrowest.key, value) for value in narrowest.values]
    return found


def reach_of(found: s.Volume | s.StorageCapacity) -> Terms:
    """The nodes that can use it."""
    if isinstance(found, s.Volume):
        required = found.spec.node_affinity.required
        return node_terms(required) if required else ANYWHERE
    term = selector(found.node_topology)
    return () if term is None else (term,)


class ByReach(Generic[T]):
    """One class's free volumes or capacities, grouped by the nodes that can use them."""

    def __init__(self) -> None:
        self.groups: dict[Terms, list[T]] = {}  # each is in the order of `_by_size`
        self._under: Index[Label, Terms] = Index()  # the groups, by their `labels_for`

    def add(self, found: T) -> None:
        if (reach := reach_of(found)) not in self.groups:
            for label in labels_for(reach):
                self._under.add(label, reach)
        insort(self.groups.setdefault(reach, []), found, key=_by_size)

    def remove(self, found: T) -> None:
        group = self.groups[reach := reach_of(found)]
        del group[bisect_left(group, _by_size(found), key=_by_size)]
        if not group:
            del self.groups[reach]
            for label in labels_for(reach):
                self._under.discard(label, reach)

    def groups_on(self, node: SetNode) -> tuple[Terms, ...]:
        if not self.groups:
            return ()
        labels: Iterable[Label] = (None, *node.labels.items())
        near = dict.fromkeys(reach for label in labels for reach in self._under[label])
        return tuple(reach for reach in near if meets(node.name, node.labels, reach))

    def on(self, node: SetNode, at_least: int) -> Iterator[T]:
        """Smallest first, and lazily, as a class may have thousands that any node can use."""

        def large_enough(group: list[T]) -> Iterator[T]:
            first = bisect_left(group, (at_least, ""), key=_by_size)
            return map(group.__getitem__, range(first, len(group)))

        groups = (self.groups[reach] for reach in self.groups_on(node))
        return heapq.merge(*map(large_enough, groups), key=_by_size)


def _by_size(found: s.Volume | s.StorageCapacity) -> tuple[int, str]:
    return found.size, found.path


class Catalog:
    def __init__(self) -> None:
        self.claims: dict[str, s.VolumeClaim] = {}  # by namespace/name
        self.volumes: dict[str, s.Volume] = {}  # by name, as are the next three
        self.classes: dict[str, s.StorageClass] = {}
        self.drivers: dict[str, s.CsiDriver] = {}
        self.csi_nodes: dict[str, s.CsiNode] = {}
        self._capacities: dict[str, s.StorageCapacity] = {}  # by namespace/name
        # For each assumed write, the object as the API server last showed it, by its UID.
        self._unwritten: dict[str, s.VolumeClaim | s.Volume] = {}

        self.free: dict[str, ByReach[s.Volume]] = defaultdict(ByReach)  # by class
        self.capacity: dict[str, ByReach[s.StorageCapacity]] = defaultdict(ByReach)  # by class
        self.unbound_claims: Index[str, str] = Index()  # their paths, by class
        self._claims_naming: Index[str, str] = Index()  # their paths, by a volume's name
        self._reserved_for: Index[str, str] = Index()  # volumes' names, by a claim's path

        # What the pools have yet to recount: a class, and the nodes on which it has changed.
        self.stale: dict[tuple[str, Terms], None] = {}

    # Changes

    def apply(self, found: s.StorageObject, present: bool = True) -> list[str]:
        """Returns the paths of the claims that the change concerns."""
        self._unwritten.pop(found.metadata.uid, None)
        match found:
            case s.VolumeClaim():
                return self._set_claim(found, present)
            case s.Volume():
                return self._set_volume(found, present)
            case s.StorageCapacity():
                self._set_capacity(found, present)
            case s.CsiNode():
                _swap(self.csi_nodes, found, present)
            case s.StorageClass():
                _swap(self.classes, found, present)
                self.stale[found.path, ANYWHERE] = None
                return list(self.unbound_claims[found.path])
            case s.CsiDriver():
                _swap(self.drivers, found, present)
                served = (one for one in self.classes.values() if one.provisioner == found.path)
                self.stale |= {(one.path, ANYWHERE): None for one in served}
        return []

    def assume(self, old: s.VolumeClaim | s.Volume, new: s.VolumeClaim | s.Volume) -> list[str]:
        shown = self._unwritten.get(old.metadata.uid, old)
        concerned = self.apply(new)
        self._unwritten[old.metadata.uid] = shown
        return concerned

    def take_back(self, uid: str) -> list[str]:
        """The API server has refused the assumed write."""
        return self.apply(self._unwritten[uid]) if uid in self._unwritten else []

    def is_assumed(self, claim: s.VolumeClaim) -> bool:
        return claim.metadata.uid in self._unwritten

    def _set_claim(self, claim: s.VolumeClaim, present: bool) -> list[str]:
        path = claim.path
        if old := _swap(self.claims, claim, present):
            self._claims_naming.discard(old.spec.volume_name, path)
            self.unbound_claims.discard(old.storage_class, path)
        if present and claim.spec.volume_name:
            self._claims_naming.add(claim.spec.volume_name, path)
        elif present:
            self.unbound_claims.add(claim.storage_class, path)
        return [path]

    def _set_volume(self, volume: s.Volume, present: bool) -> list[str]:
        name, old = volume.path, _swap(self.volumes, volume, present)
        if old:
            self._reserved_for.discard(old.claim, name)
        if old and old.is_free:
            self.free[old.storage_class].remove(old)
            self.stale[old.storage_class, reach_of(old)] = None
        if present and volume.claim:
            self._reserved_for.add(volume.claim, name)
        if present and volume.is_free:
            self.free[volume.storage_class].add(volume)
            self.stale[volume.storage_class, reach_of(volume)] = None
        reserved = filter(None, (volume.claim, old.claim if old else ""))
        return list(dict.fromkeys((*self._claims_naming[name], *reserved)))

    def _set_capacity(self, capacity: s.StorageCapacity, present: bool) -> None:
        if old := _swap(self._capacities, capacity, present):
            self.capacity[old.storage_class_name].remove(old)
            self.stale[old.storage_class_name, reach_of(old)] = None
        if present:
            self.capacity[capacity.storage_class_name].add(capacity)
            self.stale[capacity.storage_class_name, reach_of(capacity)] = None

    # Questions

    def volume_of(self, claim: s.VolumeClaim) -> s.Volume | None:
        """The volume that it is bound to, or else one that is reserved for it."""
        if claim.spec.volume_name:
            return self.volumes.get(claim.spec.volume_name)
        for volume in map(self.volumes.__getitem__, self._reserved_for[claim.path]):
            assert volume.spec.claim_ref
            fits = volume.size >= claim.size and volume.spec.volume_mode == claim.spec.volume_mode
            is_its = volume.spec.claim_ref.uid in ("", claim.metadata.uid)
            if fits and is_its and not volume.metadata.deletion_timestamp:
                return volume
        return None

    def is_undecided(self, claim: s.VolumeClaim) -> bool:
        """Nothing has been chosen for it yet."""
        return not (claim.spec.volume_name or claim.selected_node or self.volume_of(claim))

    def waits_for_a_pod(self, claim: s.VolumeClaim) -> bool:
        """If not, the volume controller binds it with no word from the scheduler."""
        found = self.classes.get(claim.storage_class)
        return bool(found and found.waits_for_a_pod) and not claim.spec.volume_name

    def tracks_capacity(self, storage_class: s.StorageClass) -> bool:
        driver = self.drivers.get(storage_class.provisioner)
        return driver is not None and driver.spec.storage_capacity

    def simply_provisions(self, class_name: str) -> bool:
        """Whether the class's allowed topologies alone say where a claim of it can be served."""
        found = self.classes.get(class_name)
        if found is None or not found.provisions or self.tracks_capacity(found):
            return False
        return not self.free[class_name].groups


Cached = TypeVar("Cached", bound=s.StorageObject)


def _swap(table: dict[str, Cached], found: Cached, present: bool) -> Cached | None:
    """Store or remove the object, and return what the table had."""
    old = table.pop(found.path, None)
    if present:
        table[found.path] = found
    return old
