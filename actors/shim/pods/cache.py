"""Applies the API server's changes to the shim's cache, and marks the pods that they affect."""

from typing import Any

from msgspec.structs import replace

from raykorn.actors.shim.pods import asks, index
from raykorn.actors.shim.pods.applications import Applications
from raykorn.actors.shim.pods.disruption import DisruptionBudgets
from raykorn.actors.shim.pods.reconciler import PodReconciler
from raykorn.actors.shim.pods.state import State, Steps
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import objects as o
from raykorn.protocol.kubernetes import storage as s


class CacheUpdater:
    def __init__(self, state: State, applications: Applications, reconciler: PodReconciler) -> None:
        self._state = state
        self._applications = applications
        self._reconciler = reconciler
        self._gated: set[str] = set()  # uids of our pods whose scheduling gates have been reported
        self.budgets = DisruptionBudgets(state, reconciler.rules)

    def apply(self, changed: o.Object, present: bool) -> Steps:
        match changed:
            case o.Pod() if present and not changed.is_terminated:
                self._pod_changed(changed)
            case o.Pod():
                self._pod_removed(changed)
            case o.Node():
                yield from self._node_changed(changed, present)
            case o.DisruptionBudget():
                yield from self.budgets.apply(changed, present)
            case o.Namespace() | o.PriorityClass():
                yield from self._other_changed(changed, present)
            case _ if isinstance(changed, s.StorageObject):
                yield from self._storage_changed(changed, present)
        yield

    def storage_write_failed(self, failure: k.StorageWriteFailed) -> Steps:
        for claim in self._state.storage.take_back(failure.uid):
            yield from self._fail_binds(claim, failure.cause)

    def _pod_changed(self, pod: o.Pod) -> None:
        state, uid = self._state, pod.metadata.uid
        if pod.spec.scheduling_gates and state.is_ours(pod) and uid not in self._gated:
            self._gated.add(uid)
            state.commands.append(
                k.RecordEvent(pod, "Scheduling", "it waits for its scheduling gates")
            )
        if pod.spec.node_name or (state.is_ours(pod) and not pod.spec.scheduling_gates):
            self._gated.discard(uid)
            self._reindex(uid, state.pods.get(uid), pod)
            state.pods[uid], state.dirty_pods[uid] = pod, None
            if managed := state.managed.get(uid):
                managed.pod = pod

    def _pod_removed(self, pod: o.Pod) -> None:
        state, uid = self._state, pod.metadata.uid
        self._gated.discard(uid)
        if cached := state.pods.pop(uid, None):
            self._reindex(uid, cached, None)
            self._reconciler.rules.unregister(uid)
            self._reconciler.limits.unregister(uid)
            self._reconciler.uncount_foreign(uid)
            if managed := state.managed.pop(uid, None):
                self._reconciler.remove(managed, pod)
                self._applications.remove_pod(managed)

    def _reindex(self, uid: str, old: o.Pod | None, new: o.Pod | None) -> None:
        before, after = (set(index.all_keys(pod) if pod else ()) for pod in (old, new))
        for key in before - after:
            self._state.pods_with.discard(key, uid)
        for key in after - before:
            self._state.pods_with.add(key, uid)
            # A claim that has come to be shared is attached under its name from now on.
            if key and key[0] == index.CLAIM and len(sharers := self._state.pods_with[key]) == 2:
                self._state.dirty_pods |= dict.fromkeys(sharers)

    def _node_changed(self, node: o.Node, present: bool) -> Steps:
        state, name = self._state, node.metadata.name
        old = state.nodes.get(name)
        new = asks.for_node(node) if present else None
        if new == old:
            return
        if new:
            state.nodes[name] = new
        else:
            del state.nodes[name]
        state.core.send(new or m.RemoveNode(name))
        if not (old and new and old.labels == new.labels):
            for label in old.labels.items() if old else ():
                state.nodes_with.discard(label, name)
            for label in new.labels.items() if new else ():
                state.nodes_with.add(label, name)
        if not (old and new):  # the node has come or gone
            self._reconciler.limits.update_attach_limits(name)
            on_node = state.pods_with[index.NODE, name]
            for uid in on_node:
                state.foreign.pop(uid, None)  # the core forgets a node's foreign work with it
                # Count it in the same turn, or the core might take a new node to be empty.
                self._reconciler.count_as_foreign(state.pods[uid])
            yield from state.mark_pods_dirty(on_node)
        if new and not (old and old.labels == new.labels):
            yield from self._reconciler.limits.recount_node(name)

    def _storage_changed(self, changed: s.StorageObject, present: bool) -> Steps:
        state, catalog = self._state, self._state.storage
        if isinstance(changed, s.VolumeClaim) and (old := catalog.claims.get(changed.path)):
            was_selected = old.selected_node and not catalog.is_assumed(old)
            # A provisioner that cannot serve the node says so by removing the annotation.
            if was_selected and not (changed.selected_node or changed.spec.volume_name):
                cause = f"no volume could be provisioned for {old.path} on node {old.selected_node}"
                yield from self._fail_binds(old.path, cause)
        yield from state.mark_claims_dirty(catalog.apply(changed, present))
        if isinstance(changed, s.CsiNode):
            self._reconciler.limits.update_attach_limits(changed.path)

    def _fail_binds(self, claim: str, cause: str) -> Steps:
        """Of the pods that wait for the claim. Any others that use it become dirty."""
        for uid in self._state.pods_with[index.CLAIM, claim]:
            self._state.dirty_pods[uid] = None
            if (managed := self._state.managed.get(uid)) and managed.unbound_claims:
                self._reconciler.binder.fail(managed, cause)
            yield

    def _other_changed(self, changed: o.Namespace | o.PriorityClass, present: bool) -> Steps:
        state, name, is_namespace = self._state, changed.path, isinstance(changed, o.Namespace)
        table: dict[str, Any] = state.namespaces if is_namespace else state.priority_classes
        old = table.pop(name, None)
        if present:
            table[name] = changed
            if old and _without_version(old) == _without_version(changed):
                return  # only fields that we do not read have changed, such as its status
        kind = index.NAMESPACE if is_namespace else index.PRIORITY_CLASS
        yield from state.mark_pods_dirty(state.pods_with[kind, name])


def _without_version(found: o.Object) -> o.Object:
    return replace(found, metadata=replace(found.metadata, resource_version=""))
