"""Translates pods and nodes into messages for the core."""

from raykorn.actors.shim.pods import inter_pod, volumes
from raykorn.actors.shim.pods.selection import node_terms
from raykorn.actors.shim.pods.state import ManagedPod, State
from raykorn.protocol import messages as m
from raykorn.protocol.filters import CORDON, NodeFilter, Taint, Toleration
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.objects import Node, Pod
from raykorn.protocol.kubernetes.size import amounts, pod_size


def for_node(node: Node) -> m.SetNode:
    taints = {
        Taint(t.key, t.value, t.effect): None
        for t in node.spec.taints
        if t.effect != "PreferNoSchedule"
    }
    if node.spec.unschedulable:
        taints[Taint(CORDON, "", "NoSchedule")] = None
    about = node.metadata
    capacity = {name: n for name, n in amounts(node.status.allocatable).items() if n > 0}
    return m.SetNode(about.name, capacity, about.labels, generation=about.uid, taints=tuple(taints))


def for_pod(state: State, rules: inter_pod.InterPodRules, managed: ManagedPod) -> m.Ask:
    """The pod's ask, or its allocation if it has a node. The caller gives it a key."""
    pod, spec = managed.pod, managed.pod.spec
    group = pod.metadata.annotations.get(contract.TASK_GROUP, "")
    if not (managed.is_placeholder or any(known.name == group for known in managed.app.groups)):
        group = ""
    ask = m.Ask(
        key="",
        app=managed.app.id,
        resources=pod_size(pod),
        priority=spec.priority,
        since=min(pod.created, state.now),
        required_node=contract.required_node(pod),
        task_group=group,
        placeholder=managed.is_placeholder,
        preemptible=contract.is_preemptible(
            pod, state.priority_classes.get(spec.priority_class_name)
        ),
        may_preempt=spec.preemption_policy != "Never",
        node=managed.node,
        stopping=bool(managed.eviction_reason or pod.metadata.deletion_timestamp),
        tags=rules.tags(pod),
    )
    if not ask.node:
        ask.selector, ask.filter = spec.node_selector, _filter(state, rules, pod)
    return ask


def _filter(state: State, rules: inter_pod.InterPodRules, pod: Pod) -> NodeFilter:
    affinity = pod.spec.affinity and pod.spec.affinity.node_affinity.required
    return NodeFilter(
        tuple(
            Toleration(one.key, None if one.operator == "Exists" else one.value, one.effect)
            for one in pod.spec.tolerations
            if one.operator in ("", "Equal", "Exists")
        ),
        node_terms(affinity) if affinity else None,
        tuple(volumes.terms(state, pod)),
        rules.avoid(pod),
        inter_pod.near(pod),
        inter_pod.spread(pod),
    )
