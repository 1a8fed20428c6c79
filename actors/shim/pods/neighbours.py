"""Turns pods' rules about each other into tags: ports, affinity, anti-affinity and spread."""

from collections.abc import Iterator

from raykorn.actors.shim.pods import volumes
from raykorn.actors.shim.pods.selection import (
    Interest,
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


class Neighbours:
    def __init__(self, state: State) -> None:
        self._state = state
        self._holders: dict[Interest, int] = {}  # how many pods have each
        self._interests: dict[str, set[Interest]] = {}  # by uid

    def register(self, uid: str, pod: Pod | None) -> None:
        """A pod's rules. Those whom a new one is about become stale."""
        before, now = self._interests.pop(uid, set()), set(_interests(pod) if pod else ())
        if now:
            self._interests[uid] = now
        for interest in now - before:
            self._holders[interest] = self._holders.get(interest, 0) + 1
            if self._holders[interest] == 1:
                pods = self._state.pods.items()
                self._state.stale |= {
                    id: None for id, other in pods if self._is_about(interest, other)
                }
        for interest in before - now:
            self._holders[interest] -= 1
            if not self._holders[interest]:
                del self._holders[interest]

    def tags(self, pod: Pod) -> tuple[str, ...]:
        found = {i.tag for i in self._holders if not i.repelled_in and self._is_about(i, pod)}
        found |= {i.tag for i in self._interests.get(pod.metadata.uid, ()) if i.repelled_in}
        for port in _host_ports(pod):
            found |= {
                _port_tag(port, ""),
                _port_tag(port, "*" if port.host_ip in ANY_ADDRESS else port.host_ip),
            }
        return tuple(sorted(found | set(volumes.exclusive(self._state, pod))))

    def avoid(self, pod: Pod) -> tuple[Avoid, ...]:
        rules = [
            Avoid(_port_tag(port, address), NODE_NAME, f"its host port {port.host_port}")
            for port in _host_ports(pod)
            for address in ([""] if port.host_ip in ANY_ADDRESS else ["*", port.host_ip])
        ]
        rules += [
            Avoid(Interest(i.selections).tag, i.repelled_in, "its pod anti-affinity")
            for i in _repulsions(pod)
        ]
        repelled = (i for i in self._holders if i.repelled_in and self._is_about(i, pod))
        rules += sorted(
            (Avoid(i.tag, i.repelled_in, "another pod's anti-affinity") for i in repelled), key=repr
        )
        in_use = "its ReadWriteOncePod volume, which is in use"
        return (
            *rules,
            *(Avoid(tag, EVERYWHERE, in_use) for tag in volumes.exclusive(self._state, pod)),
        )

    def _is_about(self, interest: Interest, pod: Pod) -> bool:
        namespace = self._state.namespaces.get(pod.metadata.namespace)
        return interest.includes(pod, namespace.metadata.labels if namespace else {})


def near(pod: Pod) -> Near | None:
    terms = pod.spec.affinity.pod_affinity.required if pod.spec.affinity else []
    return Near(_attraction(pod).tag, tuple(term.topology_key for term in terms)) if terms else None


def spread(pod: Pod) -> tuple[Spread, ...]:
    return tuple(
        Spread(
            _peers(pod, rule).tag,
            rule.topology_key,
            rule.max_skew,
            rule.min_domains,
            selects(selector(rule.label_selector), pod.metadata.labels),
            rule.node_affinity_policy == "Honor",
            rule.node_taints_policy == "Honor",
        )
        for rule in _hard_spread(pod)
    )


def _interests(pod: Pod) -> Iterator[Interest]:
    yield from _repulsions(pod)
    if not pod.spec.node_name:
        yield from (Interest(repulsion.selections) for repulsion in _repulsions(pod))
        yield from (_peers(pod, rule) for rule in _hard_spread(pod))
        if near(pod):
            yield _attraction(pod)


def _repulsions(pod: Pod) -> list[Interest]:
    terms = pod.spec.affinity.pod_anti_affinity.required if pod.spec.affinity else []
    return [Interest((selection(term, pod),), repelled_in=term.topology_key) for term in terms]


def _attraction(pod: Pod) -> Interest:
    """Only a pod that matches every term counts for any."""
    assert pod.spec.affinity
    return Interest(tuple(selection(term, pod) for term in pod.spec.affinity.pod_affinity.required))


def _hard_spread(pod: Pod) -> list[SpreadConstraint]:
    return [
        r for r in pod.spec.topology_spread_constraints if r.when_unsatisfiable == "DoNotSchedule"
    ]


def _peers(pod: Pod, rule: SpreadConstraint) -> Interest:
    labels, chosen = pod.metadata.labels, selector(rule.label_selector)
    if chosen is not None:
        chosen += equalities({key: labels[key] for key in rule.match_label_keys if key in labels})
    # Here alone, Kubernetes counts nothing for an empty selector.
    return Interest((Selection(chosen or None, (pod.metadata.namespace,)),), only_staying=True)


def _host_ports(pod: Pod) -> list[Port]:
    sidecars = [c for c in pod.spec.init_containers if c.restart_policy == "Always"]
    return [port for c in (*pod.spec.containers, *sidecars) for port in c.ports if port.host_port]


def _port_tag(port: Port, address: str) -> str:
    """With no address: any use of the port. With `*`: its use on every address."""
    return f"port {port.protocol} {port.host_port} {address}"
