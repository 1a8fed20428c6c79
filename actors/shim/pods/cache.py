"""Applies the API server's changes to the shim's cache, and marks the pods that they affect."""

from typing import Any

from msgspec.structs import replace

from raykorn.actors.shim.pods import asks, index
from raykorn.actors.shim.pods.applications import Applications
from raykorn.actors.shim.pods.index import Index
from raykorn.actors.shim.pods.reconciler import PodReconciler
from raykorn.actors.shim.pods.state import State, Steps
from raykorn.protocol import messages as m
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import objects as o


class CacheUpdater:
    def __init__(self, state: State, applications: Applications, reconciler: PodReconciler) -> None:
        self._state = state
        self._applications = applications
        self._reconciler = reconciler
        self._gated: set[str] = set()  # uids of our pods whose scheduling gates have been reported
        self._claims_of: Index[str, str] = Index()  # by a volume's name: the claims that name it

    def apply(self, changed: o.Object, present: bool) -> Steps:
        match changed:
            case o.Pod() if present and not changed.is_terminated:
                self._pod_changed(changed)
            case o.Pod():
                self._pod_removed(changed)
            case o.Node():
                yield from self._node_changed(changed, present)
            case _:
                yield from self._other_changed(changed, present)
        yield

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
        if not (old and new):  # the node has come or gone
            on_node = state.pods_with[index.NODE, name]
            for uid in on_node:
                state.foreign.pop(uid, None)  # the core forgets a node's foreign work with it
                # Count it in the same turn, or the core might take a new node to be empty.
                self._reconciler.count_as_foreign(state.pods[uid])
            yield from state.mark_pods_dirty(on_node)

    def _other_changed(self, changed: o.Object, present: bool) -> Steps:
        state, about = self._state, changed.metadata
        tables: dict[type, dict[str, Any]] = {
            o.Namespace: state.namespaces,
            o.PriorityClass: state.priority_classes,
            o.VolumeClaim: state.claims,
            o.Volume: state.volumes,
        }
        table, name = tables[type(changed)], f"{about.namespace}/{about.name}".removeprefix("/")
        old = table.pop(name, None)
        if present:
            table[name] = changed
            if old and _without_version(old) == _without_version(changed):
                return  # only fields that we do not read have changed, such as its status
        keys: list[index.Key]
        match changed:
            case o.Namespace():
                keys = [(index.NAMESPACE, name)]
            case o.PriorityClass():
                keys = [(index.PRIORITY_CLASS, name)]
            case o.VolumeClaim():
                keys = [(index.CLAIM, name)]
                if old:
                    self._claims_of.discard(old.spec.volume_name, name)
                if present:
                    self._claims_of.add(changed.spec.volume_name, name)
            case _:
                keys = [(index.CLAIM, claim) for claim in self._claims_of[name]]
        for key in keys:
            yield from state.mark_pods_dirty(state.pods_with[key])


def _without_version(found: o.Object) -> o.Object:
    return replace(found, metadata=replace(found.metadata, resource_version=""))
