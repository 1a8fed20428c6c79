"""Binds a pod to the node that it was granted: first its volume claims, and then the pod itself.

A bind that fails only clears `granted_node`. Reconciling the pod then gives its allocation back.
"""

from contextlib import suppress

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.pods import asks
from raykorn.actors.shim.pods.state import ManagedPod, State, Steps
from raykorn.actors.shim.pods.storage.binding import CannotBind, bind_claims
from raykorn.protocol.errors import BadInput, first_few
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.units import show_duration

BIND_BACK_OFF = 10.0  # how long a pod is held after its bind has failed
FAILED_NODES_KEPT = 8  # for each pod; it tries other nodes before these


class Binder:
    def __init__(self, state: State) -> None:
        self._state = state
        self.timers: Timers[ManagedPod] = Timers()  # when each gives up on its claims

    def start(self, managed: ManagedPod, node: str) -> bool:
        """Returns False, with nothing done, if the node has no volumes left for the pod."""
        state = self._state
        try:
            managed.unbound_claims = bind_claims(state, managed.pod, state.nodes[node])
        except CannotBind:
            return False
        managed.granted_node = node
        managed.app.note_holding(managed)
        if managed.unbound_claims:
            self.timers.set(managed, state.now + self._timeout())
            state.dirty_pods[managed.pod.metadata.uid] = None  # it leaves its pool
        else:
            self._bind_pod(managed)
        return True

    def advance(self, managed: ManagedPod) -> None:
        """Something has changed about a pod that waits for its claims."""
        state, name = self._state, managed.granted_node
        if managed.pod.spec.node_name:  # someone else has bound it
            self.forget(managed)
        elif (node := state.nodes.get(name)) is None:
            self.fail(managed, f"node {name} is gone")
        elif not state.paused:
            try:
                if unbound := bind_claims(state, managed.pod, node):
                    managed.unbound_claims = unbound
                elif not asks.tolerates(managed.pod, node):
                    self.fail(managed, f"node {name} was cordoned or tainted meanwhile")
                else:
                    self.forget(managed)
                    self._bind_pod(managed)
            except CannotBind as error:
                self.fail(managed, str(error))

    def fire_timers(self) -> Steps:
        for managed in self.timers.due(self._state.now):
            claims, limit = first_few(managed.unbound_claims), show_duration(self._timeout())
            self.fail(managed, f"the volumes of {claims} were not bound within {limit}")
            yield

    def fail(self, managed: ManagedPod, cause: str) -> None:
        state = self._state
        reason = "PodVolumesBindFailure" if managed.unbound_claims else "PodBindFailure"
        state.commands.append(k.RecordEvent(managed.pod, reason, cause, warns=True))
        managed.failed_nodes = (*managed.failed_nodes, managed.granted_node)[-FAILED_NODES_KEPT:]
        managed.granted_node, managed.back_off_until = "", state.now + BIND_BACK_OFF
        managed.bind_failure = cause
        self.forget(managed)
        state.dirty_pods[managed.pod.metadata.uid] = None

    def forget(self, managed: ManagedPod) -> None:
        managed.unbound_claims = []
        self.timers.cancel(managed)

    def _bind_pod(self, managed: ManagedPod) -> None:
        record = {} if managed.is_placeholder else managed.record_annotations()
        self._state.commands.append(k.Bind(managed.pod, managed.granted_node, record))

    def _timeout(self) -> float:
        with suppress(BadInput):  # the admission webhook refuses such a value
            return contract.volume_bind_timeout(self._state.options)
        return contract.volume_bind_timeout({})
