"""Translates pods and nodes into messages for the core."""

from raykorn.actors.shim.pods import inter_pod
from raykorn.actors.shim.pods.selection import node_term, node_terms
from raykorn.actors.shim.pods.state import ManagedPod, State
from raykorn.actors.shim.pods.storage import constraints
from raykorn.protocol import messages as m
from raykorn.protocol.filters import (
    CORDON,
    NODE_NAME,
    NodeFilter,
    Preference,
    Requirement,
    Taint,
    Toleration,
    VolumeUse,
)
from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes.app_record import short_uid
from raykorn.protocol.kubernetes.objects import Node, Pod
from raykorn.protocol.kubernetes.size import amounts, pod_size
from raykorn.protocol.resources import GPU, MILLI

MAX_GPUS = 4096  # on one node, because the core keeps a count for each device
FAILED_NODE_WEIGHT = -(10**9)  # it outweighs every other preference


def for_node(node: Node) -> m.SetNode:
    taints = dict.fromkeys(Taint(one.key, one.value, one.effect) for one in node.spec.taints)
    if node.spec.unschedulable:
        taints[Taint(CORDON, "", "NoSchedule")] = None
    about = node.metadata
    capacity = {name: n for name, n in amounts(node.status.allocatable).items() if n > 0}
    if GPU in capacity:
        capacity[GPU] = min(capacity[GPU], MAX_GPUS * MILLI)
    return m.SetNode(
        about.name,
        capacity,
        about.labels,
        generation=about.uid,
        taints=tuple(taint for taint in taints if taint.effect != "PreferNoSchedule"),
        soft_taints=tuple(taint for taint in taints if taint.effect == "PreferNoSchedule"),
    )


def for_pod(state: State, rules: inter_pod.InterPodRules, managed: ManagedPod, pool: str) -> m.Ask:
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
        volumes=constraints.attachments(state, pod),
    )
    if not ask.node:
        ask.selector, ask.filter = spec.node_selector, _filter(state, rules, managed, pool)
        ask.volumes += (VolumeUse(pool),) if pool else ()
    return ask


def describe(ask: m.Ask, managed: ManagedPod, now: float) -> None:
    """Add what only a new ask needs: its past, and what the REST API shows of it."""
    pod = managed.pod
    ask.allocation_tags = contract.allocation_tags(pod)
    ask.originator = managed.app.record.originator == short_uid(pod)
    if ask.node:
        ask.used_placeholder = managed.used_placeholder
        ask.asked_at, ask.since = ask.since, min(pod.bound_at or pod.created, now)


def for_foreign(state: State, rules: inter_pod.InterPodRules, pod: Pod) -> m.SetForeign:
    uid, node, volumes = pod.metadata.uid, pod.spec.node_name, constraints.attachments(state, pod)
    tags = contract.allocation_tags(pod)
    return m.SetForeign(uid, node, pod_size(pod), rules.tags(pod), volumes, tags)


def tolerates(pod: Pod, node: m.SetNode) -> bool:
    return all(any(one.covers(taint) for one in _tolerations(pod)) for taint in node.taints)


def _filter(
    state: State, rules: inter_pod.InterPodRules, managed: ManagedPod, pool: str
) -> NodeFilter:
    pod = managed.pod
    affinity = pod.spec.affinity and pod.spec.affinity.node_affinity.required
    return NodeFilter(
        _tolerations(pod),
        node_terms(affinity) if affinity else None,
        tuple(constraints.terms(state, pod)),
        rules.avoid(pod),
        inter_pod.near(pod),
        inter_pod.spread(pod),
        pool,
        _preferences(managed),
    )


def _tolerations(pod: Pod) -> tuple[Toleration, ...]:
    return tuple(
        Toleration(one.key, None if one.operator == "Exists" else one.value, one.effect)
        for one in pod.spec.tolerations
        if one.operator in ("", "Equal", "Exists")
    )


def _preferences(managed: ManagedPod) -> tuple[Preference, ...]:
    affinity = managed.pod.spec.affinity
    given = affinity.node_affinity.preferred if affinity else ()
    found = [Preference(one.weight, term) for one in given if (term := node_term(one.preference))]
    if managed.failed_nodes:
        failed = Requirement(NODE_NAME, "In", managed.failed_nodes)
        found.append(Preference(FAILED_NODE_WEIGHT, (failed,)))
    return tuple(found)
