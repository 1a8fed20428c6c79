"""Preemption, reservations and preferences, as pods meet them."""

import pytest
from msgspec.structs import replace

from raykorn.protocol.kubernetes import contract
from raykorn.protocol.kubernetes import objects as o
from tests.actors.shim.fake_api_server import FakeApiServer
from tests.actors.shim.pod_workloads import (
    CLOUD,
    HOST,
    REQUIRED,
    attach_limit,
    avoiding,
    node,
    pod,
    unbound_claim,
    using,
)

OWNER = {contract.QUEUE: "root.owner"}
RED = {"colour": "red"}


def small(name, labels=(), **spec):
    return pod(name, name, cpu=1, labels=labels, **spec)


def with_labels(found, **labels):
    about = replace(found.metadata, labels=found.metadata.labels | labels)
    return replace(found, metadata=about)


def budget(allowed):
    spec = o.BudgetSpec(o.LabelSelector(RED))
    return o.DisruptionBudget(o.Metadata("budget", "ns", "budget"), spec, o.BudgetStatus(allowed))


def with_port(found):
    (container,) = found.spec.containers
    containers = [replace(container, ports=[o.Port(80)])]
    return replace(found, spec=replace(found.spec, containers=containers))


@pytest.mark.parametrize(("allowed", "victim"), [(0, "plain"), (1, "guarded")])
def test_a_budget_that_is_spent_moves_the_eviction_to_another_node(pod_rig, allowed, victim):
    residents = [small("guarded", RED, nodeName="a"), small("plain", nodeName="b", priority=1)]
    api = FakeApiServer(pod_rig, node("a"), node("b"), budget(allowed), *residents)
    api.add(small("asker", OWNER, priority=2))
    api.wait(3)
    assert api.placed.keys() == {"guarded", "plain", "asker"} - {victim}


def test_a_budget_is_broken_if_there_is_no_other_victim(pod_rig):
    api = FakeApiServer(pod_rig, node("a"), budget(0), small("guarded", RED, nodeName="a"))
    api.add(small("asker", OWNER))
    api.wait(3)
    assert api.placed == {"asker": "a"}


SPREAD = {"maxSkew": 1, "topologyKey": HOST, "whenUnsatisfiable": "DoNotSchedule"}
ZONE = {"topologyKey": "zone", "labelSelector": {"matchLabels": RED}}
ON_A = {"nodeSelector": {HOST: "a"}}
CURABLE = {
    "its own anti-affinity": (
        small("holder", RED, **ON_A),
        small("asker", OWNER, affinity=avoiding(**RED), **ON_A),
    ),
    "the other's anti-affinity": (
        small("holder", affinity=avoiding(**RED), **ON_A),
        small("asker", OWNER | RED, **ON_A),
    ),
    "a pod elsewhere in its zone": (
        small("holder", RED, nodeSelector={HOST: "b"}),
        small("asker", OWNER, affinity={"podAntiAffinity": {REQUIRED: [ZONE]}}, **ON_A),
    ),
    "topology spread": (
        small("holder", RED, **ON_A),
        small(
            "asker",
            OWNER | RED,
            topologySpreadConstraints=[
                SPREAD | {"labelSelector": {"matchLabels": RED}, "nodeAffinityPolicy": "Ignore"}
            ],
            **ON_A,
        ),
    ),
    "a host port": (with_port(small("holder", **ON_A)), with_port(small("asker", OWNER, **ON_A))),
    "an attach limit": (
        small("holder", volumes=using("c"), **ON_A),
        small("asker", OWNER, volumes=using("d"), **ON_A),
    ),
    "a ReadWriteOncePod volume": (
        small("holder", volumes=using("alone")),
        small("asker", OWNER, volumes=using("alone")),
    ),
}


@pytest.mark.parametrize("rule", CURABLE)
def test_the_pod_that_a_rule_is_about_is_evicted_though_the_node_has_room(pod_rig, rule):
    nodes = [with_labels(node(name, 8), zone="z") for name in "ab"]
    claims = [unbound_claim(name, "cloud") for name in "cd"]
    claims.append(unbound_claim("alone", "cloud", mode="ReadWriteOncePod"))
    api = FakeApiServer(pod_rig, *nodes, attach_limit("a", 1), CLOUD, *claims)
    holder, asker = CURABLE[rule]
    api.add(holder)
    api.add(small("bystander", **ON_A), asker)
    assert sorted(api.placed) == ["bystander", "holder"]
    api.wait(3)
    assert sorted(api.placed) == ["asker", "bystander"]


def test_nothing_is_evicted_for_a_rule_that_a_foreign_pod_would_still_break(pod_rig):
    foreign = small("foreign", RED, nodeName="a", schedulerName="other")
    api = FakeApiServer(pod_rig, node("a", 8), foreign, small("holder", RED))
    api.add(small("asker", OWNER, affinity=avoiding(**RED)))
    api.wait(5)
    assert sorted(api.placed) == ["foreign", "holder"]


def daemon(name):
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["a"]}]}
    found = small(name, affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [term]}}})
    return replace(
        found, metadata=replace(found.metadata, owner_references=[{"kind": "DaemonSet"}])
    )


@pytest.mark.parametrize(
    ("resident", "is_held"),
    [
        (small("resident"), True),
        (daemon("resident"), False),
        (small("resident", nodeName="a", schedulerName="other"), False),
    ],
)
def test_a_node_is_held_for_a_large_pod_only_if_what_is_in_its_way_can_leave(
    pod_rig, resident, is_held
):
    api = FakeApiServer(pod_rig, node("a", 4), resident)
    api.add(pod("big", "big", cpu=4))
    api.wait(10)
    api.add(small("small"))
    api.wait(10)
    assert ("small" in api.placed) != is_held


def test_weights_add_up_and_a_soft_taint_counts_unless_it_is_tolerated(pod_rig):
    def liking(key, weight):
        return {
            "weight": weight,
            "preference": {"matchExpressions": [{"key": key, "operator": "Exists"}]},
        }

    spot = replace(node("spot"), spec=o.NodeSpec(taints=[o.Taint("spot", "", "PreferNoSchedule")]))
    nodes = [with_labels(node("both"), x="", y=""), with_labels(node("z"), z=""), node("plain")]
    api = FakeApiServer(pod_rig, spot, *reversed(nodes))
    preferred = [liking("x", 3), liking("y", 3), liking("z", 5)]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    for name in "pqrs":
        api.add(small(name, affinity=affinity))
    assert api.placed == {"p": "both", "q": "z", "r": "plain", "s": "spot"}

    api.delete(*"rs")
    api.add(with_labels(spot, x=""))
    api.add(small("t", affinity=affinity, tolerations=[{"key": "spot", "operator": "Exists"}]))
    assert api.placed["t"] == "spot"
