"""Turns pods' rules about each other into tags: host ports, affinity, anti-affinity and spread.

The core knows nothing of label selectors. So each set of pods that some rule is about gets a tag,
and every pod in that set carries the tag on its ask. The core counts tags by topology domain, and a
rule becomes a condition on those counts.
"""

from collections.abc import Iterator

from raykorn.actors.shim.pods import volumes
from raykorn.actors.shim.pods.selection import (
    RuleTarget,
    Selection,
    equalities,
    selection,
    selector,
    selects,
)
from raykorn.actors.shim.pods.state import State
from raykorn.protocol.filters import EVERYWHERE, NODE_NAME, Avoid, Near, Spread
from raykorn.protocol.kubernetes.objects import Pod, Port, SpreadConstraint

ANY_ADDRESS = ("", "0.0.0.0")


class InterPodRules:
    def __init__(self, state: State) -> None:
        self._state = state
        self._rule_counts: dict[RuleTarget, int] = {}  # how many pods have a rule about each
        self._targets: dict[str, set[RuleTarget]] = {}  # of each pod's rules, by its uid

    def register(self, uid: str, pod: Pod | None) -> None:
        """Update a pod's rules, or remove them. The pods that need a new tag become dirty."""
        before = self._targets.pop(uid, set())
        after = set(_targets(pod) if pod else ())
        if after:
            self._targets[uid] = after
        for target in after - before:
            self._rule_counts[target] = self._rule_counts.get(target, 0) + 1
            if self._rule_counts[target] == 1:
                pods = self._state.pods.items()
                self._state.dirty_pods |= {
                    id: None for id, other in pods if self._selects(target, other)
                }
        for target in before - after:
            self._rule_counts[target] -= 1
            if not self._rule_counts[target]:
                del self._rule_counts[target]

    def tags(self, pod: Pod) -> tuple[str, ...]:
        """What other pods' rules can see of this pod."""
        found = {
            t.tag
            for t in self._rule_counts
            if not t.anti_affinity_topology and self._selects(t, pod)
        }
        found |= {
            t.tag for t in self._targets.get(pod.metadata.uid, ()) if t.anti_affinity_topology
        }
        for port in _host_ports(pod):
            found |= {
                _port_tag(port, ""),
                _port_tag(port, "*" if port.host_ip in ANY_ADDRESS else port.host_ip),
            }
        return tuple(sorted(found | set(volumes.exclusive_tags(self._state, pod))))

    def avoid(self, pod: Pod) -> tuple[Avoid, ...]:
        """The tags that this pod must not share a node or a topology domain with."""
        rules = [
            Avoid(_port_tag(port, address), NODE_NAME, f"its host port {port.host_port}")
            for port in _host_ports(pod)
            for address in ([""] if port.host_ip in ANY_ADDRESS else ["*", port.host_ip])
        ]
        rules += [
            Avoid(RuleTarget(t.selections).tag, t.anti_affinity_topology, "its pod anti-affinity")
            for t in _anti_affinities(pod)
        ]
        against_it = (
            t for t in self._rule_counts if t.anti_affinity_topology and self._selects(t, pod)
        )
        rules += sorted(
            (
                Avoid(t.tag, t.anti_affinity_topology, "another pod's anti-affinity")
                for t in against_it
            ),
            key=repr,
        )
        in_use = "its ReadWriteOncePod volume, which is in use"
        return (
            *rules,
            *(Avoid(tag, EVERYWHERE, in_use) for tag in volumes.exclusive_tags(self._state, pod)),
        )

    def _selects(self, target: RuleTarget, pod: Pod) -> bool:
        namespace = self._state.namespaces.get(pod.metadata.namespace)
        return target.includes(pod, namespace.metadata.labels if namespace else {})


def near(pod: Pod) -> Near | None:
    """The pod's required affinity."""
    terms = pod.spec.affinity.pod_affinity.required if pod.spec.affinity else []
    return Near(_affinity(pod).tag, tuple(term.topology_key for term in terms)) if terms else None


def spread(pod: Pod) -> tuple[Spread, ...]:
    """The pod's hard topology spread constraints."""
    return tuple(
        Spread(
            _spread_target(pod, rule).tag,
            rule.topology_key,
            rule.max_skew,
            rule.min_domains,
            selects(selector(rule.label_selector), pod.metadata.labels),
            rule.node_affinity_policy == "Honor",
            rule.node_taints_policy == "Honor",
        )
        for rule in _hard_spread(pod)
    )


def _targets(pod: Pod) -> Iterator[RuleTarget]:
    """Once a pod is bound, only its anti-affinity still constrains anything."""
    yield from _anti_affinities(pod)
    if not pod.spec.node_name:
        yield from (RuleTarget(one.selections) for one in _anti_affinities(pod))
        yield from (_spread_target(pod, rule) for rule in _hard_spread(pod))
        if near(pod):
            yield _affinity(pod)


def _anti_affinities(pod: Pod) -> list[RuleTarget]:
    terms = pod.spec.affinity.pod_anti_affinity.required if pod.spec.affinity else []
    return [
        RuleTarget((selection(term, pod),), anti_affinity_topology=term.topology_key)
        for term in terms
    ]


def _affinity(pod: Pod) -> RuleTarget:
    """As in Kubernetes, a pod counts for an affinity only if it matches all its terms."""
    assert pod.spec.affinity
    return RuleTarget(
        tuple(selection(term, pod) for term in pod.spec.affinity.pod_affinity.required)
    )


def _hard_spread(pod: Pod) -> list[SpreadConstraint]:
    return [
        r for r in pod.spec.topology_spread_constraints if r.when_unsatisfiable == "DoNotSchedule"
    ]


def _spread_target(pod: Pod, rule: SpreadConstraint) -> RuleTarget:
    labels, chosen = pod.metadata.labels, selector(rule.label_selector)
    if chosen is not None:
        chosen += equalities({key: labels[key] for key in rule.match_label_keys if key in labels})
    # In a spread constraint, unlike elsewhere, an empty selector counts no pods.
    return RuleTarget(
        (Selection(chosen or None, (pod.metadata.namespace,)),), skips_terminating=True
    )


def _host_ports(pod: Pod) -> list[Port]:
    sidecars = [c for c in pod.spec.init_containers if c.restart_policy == "Always"]
    return [port for c in (*pod.spec.containers, *sidecars) for port in c.ports if port.host_port]


def _port_tag(port: Port, address: str) -> str:
    """An empty address stands for any use of the port, and `*` for its use on every address."""
    return f"port {port.protocol} {port.host_port} {address}"
