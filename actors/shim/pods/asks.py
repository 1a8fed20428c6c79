"""A pod or a node in the core's words."""

from raykorn.actors.shim.pods import neighbours, volumes
from raykorn.actors.shim.pods.selection import node_terms
from raykorn.actors.shim.pods.state import Member, State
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
    capacity = dict(+amounts(node.status.allocatable))
    return m.SetNode(about.name, capacity, about.labels, False, about.uid, tuple(taints))


def for_member(state: State, others: neighbours.Neighbours, member: Member) -> m.Ask:
    """With no key yet."""
    pod, spec = member.pod, member.pod.spec
    group = pod.metadata.annotations.get(contract.TASK_GROUP, "")
    ask = m.Ask(
        "",
        member.app.id,
        pod_size(pod),
        spec.priority,
        min(pod.created, state.now),
        required_node=contract.required_node(pod),
        task_group=group
        * (member.is_placeholder or any(g.name == group for g in member.app.groups)),
        placeholder=member.is_placeholder,
        preemptible=contract.is_preemptible(pod, state.classes.get(spec.priority_class_name)),
        may_preempt=spec.preemption_policy != "Never",
        node=member.node,
        leaving=bool(member.evicted_by or pod.metadata.deletion_timestamp),
        tags=others.tags(pod),
    )
    if not ask.node:
        ask.selector, ask.filter = spec.node_selector, _filter(state, others, pod)
    return ask


def _filter(state: State, others: neighbours.Neighbours, pod: Pod) -> NodeFilter:
    affinity = pod.spec.affinity and pod.spec.affinity.node_affinity.required
    return NodeFilter(
        tuple(
            Toleration(one.key, None if one.operator == "Exists" else one.value, one.effect)
            for one in pod.spec.tolerations
            if one.operator in ("", "Equal", "Exists")
        ),
        node_terms(affinity) if affinity else None,
        tuple(volumes.terms(state, pod)),
        others.avoid(pod),
        neighbours.near(pod),
        neighbours.spread(pod),
    )
