"""Which pods are evicted, and which nodes are chosen or held."""

import pytest

from tests.cluster.backends.kubernetes.harness import TWO_TEAMS
from tests.cluster.backends.kubernetes.manifests import YUNIKORN, with_template
from tests.support import eventually

pytestmark = pytest.mark.ray

HOST = "kubernetes.io/hostname"
OWNER, BORROWER = {"queue": "root.owner"}, {"queue": "root.borrower"}


def test_a_disruption_budget_spares_its_pods_until_there_is_no_other_victim(kube):
    kube.use_queues(TWO_TEAMS % 4)
    kube.add_nodes(1, cpu=2)
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"role": "server"}}}
    kind = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget"}
    kube.create(kind | {"metadata": {"name": "server"}, "spec": spec})
    kube.add("batch", app="borrower", labels=BORROWER)
    eventually(kube.placed)
    kube.add(
        "server", app="borrower", labels=BORROWER | {"role": "server"}
    )  # the newest goes first
    eventually(lambda: kube.placed("server"))
    kube.add("owner-0", app="owner", labels=OWNER)
    eventually(lambda: kube.placed("owner-0"))
    assert kube.placed("server")
    kube.add("owner-1", app="owner", labels=OWNER)
    eventually(lambda: sorted(kube.placed()) == ["owner-0", "owner-1"])


def test_a_pod_that_an_anti_affinity_rules_out_is_evicted_from_a_node_with_room(kube):
    kube.use_queues(TWO_TEAMS % 4)
    kube.add_nodes(1)
    kube.add("holder", app="borrower", labels=BORROWER | {"role": "solo"})
    kube.add("bystander", app="borrower", labels=BORROWER)
    eventually(lambda: len(kube.placed()) == 2)
    term = {"labelSelector": {"matchLabels": {"role": "solo"}}, "topologyKey": HOST}
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    kube.add("asker", app="owner", labels=OWNER, affinity=apart)
    eventually(lambda: sorted(kube.placed()) == ["asker", "bystander"])


def test_preferred_affinity_and_soft_taints_choose_among_the_nodes_that_fit(kube):
    tainted, plain, liked = kube.add_nodes(3, cpu=1)
    taint = {"key": "spot", "effect": "PreferNoSchedule"}
    kube.plane.call("PATCH", f"/api/v1/nodes/{tainted}", {"spec": {"taints": [taint]}})
    kube.add_nodes(1, cpu=0)  # once the scheduler knows this node, it knows the taint
    term = {"matchExpressions": [{"key": HOST, "operator": "In", "values": [liked]}]}
    preferred = [{"weight": 1, "preference": term}]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    for name, wanted in (("a", liked), ("b", plain), ("c", tainted)):
        kube.add(name, affinity=affinity)
        assert eventually(lambda name=name: kube.placed(name)) == {name: wanted}


def test_a_queue_takes_its_guarantee_back_from_pods_that_allow_it(kube):
    kube.use_queues(TWO_TEAMS % 4)
    kube.add_nodes(1)
    for number in range(4):
        annotations = {f"{YUNIKORN}allow-preemption": str(number < 2).lower()}
        kube.add(
            f"borrower-{number}",
            app="borrower",
            labels={"queue": "root.borrower"},
            annotations=annotations,
        )
    eventually(lambda: len(kube.placed()) == 4)
    for number in range(3):
        kube.add(f"owner-{number}", app="owner", labels={f"{YUNIKORN}queue": "root.owner"})
    eventually(lambda: sorted(kube.placed()) == ["borrower-2", "borrower-3", "owner-0", "owner-1"])
    assert f"{kube.namespace}/owner-" in eventually(
        lambda: kube.events("borrower-0").get("Preempted")
    )
    assert kube.reason("owner-2")["reason"] == "Unschedulable"


def test_a_daemon_sets_pod_preempts_on_its_own_node(kube):
    first, _ = kube.add_nodes(2, cpu=1)
    kube.add("resident", nodeSelector={HOST: first})
    eventually(kube.placed)
    kube.create(with_template("DaemonSet", "daemon"))
    eventually(lambda: len(kube.placed("daemon")) == 2 and not kube.pods("resident"))
