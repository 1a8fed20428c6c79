"""Turns pods' rules about each other into tags: host ports, affinity, anti-affinity and spread.

The core knows nothing of label selectors. So each set of pods that some rule is about gets a tag,
and every pod in that set carries the tag on its ask. The core counts tags by topology domain, and a
rule becomes a condition on those counts.

A new rule must find its pods, and a pod its rules, without trying every pair. So each rule is filed
under the keys of one of its requirements, such as a label's value: the one that fewest pods and
other rules share. Only the pods that have such a key are tried against it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from raykorn.actors.runtime.timers import Timers
from raykorn.actors.shim.pods.index import Index, Key, selector_keys
from raykorn.actors.shim.pods.selection import (
    RuleTarget,
    Selection,
    equalities,
    selection,
    selector,
    selects,
)
from raykorn.actors.shim.pods.state import State, Steps
from raykorn.actors.shim.pods.storage import constraints
from raykorn.protocol.filters import NODE_NAME, Avoid, Near, Spread
from raykorn.protocol.kubernetes.objects import Pod, Port, SpreadConstraint

ANY_ADDRESS = ("", "0.0.0.0")
# How long pods keep getting a tag that no rule needs. Without this, each new replica of a
# Deployment would bring its rule back, and have all the other replicas tagged again.
KEEP_UNUSED_FOR = 60.0


@dataclass(eq=False)
class Rule:
    """What the pods that have a rule about the same target share."""

    target: RuleTarget
    tag: str
    keys: list[Key]  # every pod that it selects has one of these
    owners: int = 0  # how many pods have it


class InterPodRules:
    def __init__(self, state: State) -> None:
        self._state = state
        self._rules: dict[RuleTarget, Rule] = {}
        self._rules_under: Index[Key, Rule] = Index()  # by each of their `keys`
        self._rules_of: dict[str, list[Rule]] = {}  # by their owner's uid
        self._unused: Timers[Rule] = Timers()  # when to forget each that has no owner

    def register(self, pod: Pod) -> Steps:
        yield from self.set_targets(pod.metadata.uid, _targets(pod))

    def set_targets(self, uid: str, targets: Iterable[RuleTarget]) -> Steps:
        """Update the rules of a pod or a budget. The pods that a new rule affects become dirty."""
        rules = []
        for target in dict.fromkeys(targets):
            if target not in self._rules:
                yield from self._add(target)
            rules.append(rule := self._rules[target])
            rule.owners += 1
            self._unused.cancel(rule)
        self.unregister(uid)
        if rules:
            self._rules_of[uid] = rules

    def unregister(self, uid: str) -> None:
        for rule in self._rules_of.pop(uid, ()):
            rule.owners -= 1
            if rule.owners:
                continue
            if rule.target.anti_affinity_topology:
                self._forget(rule)
            else:
                self._unused.set(rule, self._state.now + KEEP_UNUSED_FOR)

    def forget_unused(self) -> Steps:
        for rule in self._unused.due(self._state.now):
            self._forget(rule)
            yield

    def tags(self, pod: Pod) -> tuple[str, ...]:
        """What other pods' rules can see of this pod."""
        found = {rule.tag for rule in self._selecting(pod, anti_affinity=False)}
        own = self._rules_of.get(pod.metadata.uid, ())
        found |= {rule.tag for rule in own if rule.target.anti_affinity_topology}
        for port in _host_ports(pod):
            found |= {
                _port_tag(port, ""),
                _port_tag(port, "*" if port.host_ip in ANY_ADDRESS else port.host_ip),
            }
        return tuple(sorted(found | set(constraints.tags(self._state, pod))))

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
            Avoid(rule.tag, rule.target.anti_affinity_topology, "another pod's anti-affinity")
            for rule in self._selecting(pod, anti_affinity=True)
        )
        rules += sorted(against_it, key=lambda avoid: avoid.tag)
        return (*rules, *constraints.conflicts(self._state, pod))

    def _add(self, target: RuleTarget) -> Steps:
        state = self._state

        def sharers(keys: list[Key]) -> int:
            return sum(len(state.pods_with[key]) + len(self._rules_under[key]) for key in keys)

        keys = min((keys for one in target.selections for keys in one.lookups()), key=sharers)
        rule = self._rules[target] = Rule(target, target.tag, keys)
        for key in keys:
            self._rules_under.add(key, rule)
            for uid in state.pods_with[key]:
                pod = state.pods[uid]
                # An anti-affinity tags its owner. It constrains only the pods that still wait.
                is_exempt = target.anti_affinity_topology and pod.spec.node_name
                if not (is_exempt or uid in state.dirty_pods) and self._selects(target, pod):
                    state.dirty_pods[uid] = None
                yield

    def _forget(self, rule: Rule) -> None:
        del self._rules[rule.target]
        for key in rule.keys:
            self._rules_under.discard(key, rule)

    def _selecting(self, pod: Pod, anti_affinity: bool) -> list[Rule]:
        """A pod has at most one of a rule's keys, so no rule is found twice."""
        return [
            rule
            for key in (selector_keys(pod) if self._rules else ())
            for rule in self._rules_under[key]
            if bool(rule.target.anti_affinity_topology) == anti_affinity
            and self._selects(rule.target, pod)
        ]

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
