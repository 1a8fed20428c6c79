"""Tells the core each node's limits: on attached volumes, and on the pods of each pool."""

import hashlib
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import islice

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.pods.index import Index
from raykorn.actors.shim.pods.state import State, Steps
from raykorn.actors.shim.pods.storage import constraints
from raykorn.actors.shim.pods.storage.matching import Need, can_provision, matches
from raykorn.actors.shim.pods.storage_catalog import labels_for
from raykorn.protocol import messages as m
from raykorn.protocol.filters import ATTACHMENTS, Terms
from raykorn.protocol.kubernetes.objects import Pod

MAX_COUNTED = 128  # pods of one pool on one node; a larger limit would only change more often
KEEP_UNUSED_FOR = 60.0  # so that each new pod of a StatefulSet does not count every node again


@dataclass(eq=False)
class Pool:
    """What the waiting pods whose unbound claims have the same needs share."""

    needs: tuple[Need, ...]
    name: str
    pods: int = 0


class VolumeLimits:
    def __init__(self, state: State) -> None:
        self._state = state
        self._pools: dict[tuple[Need, ...], Pool] = {}
        self._pools_in: Index[str, Pool] = Index()  # by each of their needs' classes
        self._pool_of: dict[str, Pool] = {}  # by a pod's uid
        self._unused: Timers[Pool] = Timers()  # when to forget each that has no pod
        self._simple: dict[str, bool] = {}  # by class: the last answer of `simply_provisions`
        self._sent: dict[str, dict[str, int]] = {}  # by node and pool: what the core has

    def pool_name(self, pod: Pod) -> str:
        pool = self._pool_of.get(pod.metadata.uid)
        return pool.name if pool else ""

    # Pods

    def register(self, pod: Pod) -> Steps:
        """Update a waiting pod's pool. A new pool is counted before the pod is asked for."""
        needs = () if pod.spec.node_name else constraints.pooled_needs(self._state, pod)
        if needs and needs not in self._pools:
            digest = hashlib.blake2b(repr(needs).encode(), digest_size=8).hexdigest()
            pool = self._pools[needs] = Pool(needs, f"claims {digest}")
            for need in needs:
                self._pools_in.add(need.storage_class, pool)
            yield from self._count(pool, self._state.nodes)
        self.unregister(pod.metadata.uid)
        if needs:
            pool = self._pool_of[pod.metadata.uid] = self._pools[needs]
            pool.pods += 1
            self._unused.cancel(pool)

    def unregister(self, uid: str) -> None:
        if pool := self._pool_of.pop(uid, None):
            pool.pods -= 1
            if not pool.pods:
                self._unused.set(pool, self._state.now + KEEP_UNUSED_FOR)

    def forget_unused(self) -> Steps:
        for pool in self._unused.due(self._state.now):
            del self._pools[pool.needs]
            for need in pool.needs:
                self._pools_in.discard(need.storage_class, pool)
            for node in self._sent:
                self._send(node, {pool.name: None})
                yield

    # Nodes and storage

    def update_attach_limits(self, node: str) -> None:
        """Call it in the turn in which the core hears of the node, or that might overfill it."""
        if node not in self._state.nodes:
            self._sent.pop(node, None)
            return
        old = (pool for pool in self._sent.get(node, ()) if pool.startswith(ATTACHMENTS))
        limits: dict[str, int | None] = dict.fromkeys(old)
        if found := self._state.storage.csi_nodes.get(node):
            drivers = found.spec.drivers or ()
            limits |= {ATTACHMENTS + one.name: one.allocatable.count for one in drivers}
        self._send(node, limits)

    def recount_node(self, node: str) -> Steps:
        for pool in self._pools.values():
            yield from self._count(pool, [node])

    def recount(self) -> Steps:
        """Bring the pools up to date with the volumes, capacities and classes that have changed."""
        state, catalog = self._state, self._state.storage
        stale, catalog.stale = catalog.stale, {}
        nodes_of: dict[str, dict[str, None]] = {}  # by class
        for class_name, reach in stale:
            nodes = nodes_of.setdefault(class_name, {})
            if self._pools_in[class_name]:
                nodes |= dict.fromkeys(self._nodes_near(reach))
            yield
        for class_name, nodes in nodes_of.items():
            for pool in self._pools_in[class_name]:
                yield from self._count(pool, nodes)
            was_simple = self._simple.get(class_name)
            self._simple[class_name] = catalog.simply_provisions(class_name)
            if self._simple[class_name] != was_simple:  # its pods join or leave their pools
                yield from state.mark_claims_dirty(catalog.unbound_claims[class_name])

    def snapshot(self) -> Iterable[m.SetVolumeLimits]:
        return (m.SetVolumeLimits(node, dict(limits)) for node, limits in self._sent.items())

    def _nodes_near(self, reach: Terms) -> Iterable[str]:
        for label in labels_for(reach):
            yield from self._state.nodes_with[label] if label else self._state.nodes

    def _count(self, pool: Pool, names: Iterable[str]) -> Steps:
        """Nodes that reach the same volumes, as those of one zone do, share one answer."""
        catalog = self._state.storage
        answers: dict[Hashable, int] = {}
        for node in map(self._state.nodes.__getitem__, names):
            provisions = tuple(can_provision(catalog, need, node) for need in pool.needs)
            reached = tuple(catalog.free[need.storage_class].groups_on(node) for need in pool.needs)
            if all(provisions):
                count = MAX_COUNTED
            elif (count := answers.get((provisions, reached), -1)) < 0:
                served = islice(matches(catalog, pool.needs, node), MAX_COUNTED)
                count = answers[provisions, reached] = sum(1 for _ in served)
            self._send(node.name, {pool.name: count or None})
            yield

    def _send(self, node: str, limits: dict[str, int | None]) -> None:
        sent = self._sent.get(node, {})
        if changes := {pool: limit for pool, limit in limits.items() if sent.get(pool) != limit}:
            self._state.core.send(m.SetVolumeLimits(node, changes))
            self._sent[node] = sent
            for pool, limit in changes.items():
                if limit is None:
                    del sent[pool]
                else:
                    sent[pool] = limit
