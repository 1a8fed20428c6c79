"""Manifests written for YuniKorn end as its manual says."""

import json

import pytest
import yaml

from tests.cluster.backends.kubernetes.control_plane import ROOT, path_of
from tests.cluster.backends.kubernetes.kubelet import ENDS
from tests.cluster.backends.kubernetes.manifests import YUNIKORN, scheduled
from tests.support import eventually

pytestmark = pytest.mark.ray


def test_a_job_completes_and_the_commands_follow_it(kube):
    (name,) = kube.add_nodes(1, cpu=2)
    job = yaml.safe_load((ROOT / "examples" / "pods.yaml").read_text())
    job["spec"]["template"]["metadata"]["annotations"][ENDS] = "Succeeded"
    kube.plane.create(job, kube.namespace)
    url = f"{path_of(job, kube.namespace)}/sleepers"
    eventually(lambda: kube.plane.call("GET", url)["status"].get("succeeded") == 3)
    eventually(lambda: not kube.pods("tg-"))

    one = next(iter(kube.pods()))
    assert eventually(lambda: kube.events(one).get("Binding")).endswith(name)
    assert kube.cluster.json("job", "sleepers")["queue"] == f"root.{kube.namespace}"
    (task,) = kube.cluster.json("job", f"{kube.namespace}/{one}")["tasks"]
    assert (task["state"], task["node"]) == ("succeeded", name)

    def services():
        spans = kube.cluster.json("trace", f"{kube.namespace}/{one}")
        assert {s["parent_id"] for s in spans if s["parent_id"]} <= {s["span_id"] for s in spans}
        return {span["service"] for span in spans}

    eventually(lambda: services() >= {"raykorn-shim", "raykorn-dispatcher", "raykorn-core"})
    assert "kubectl" in kube.cluster.refuses("submit", "--", "true")


def test_a_namespaces_quota_holds_pods_back_without_alarming_the_autoscaler(kube):
    kube.new_namespace(**{"namespace.quota": json.dumps({"cpu": "2"})})
    kube.add_nodes(1, cpu=8)
    for number in range(3):
        kube.add(f"p{number}")
    condition = kube.reason("p2")
    assert (condition["reason"], sorted(kube.placed())) == ("SchedulingSkipped", ["p0", "p1"])
    assert f"root.{kube.namespace}" in condition["message"]
    assert f"root.{kube.namespace}" in kube.cluster.run("why", f"{kube.namespace}/p2").stdout
    kube.finish("p0")
    eventually(lambda: kube.placed("p2"))


def test_foreign_pods_take_capacity_and_gated_pods_wait(kube):
    kube.new_namespace(**{"namespace.enableYuniKorn": "false"})  # so that a pod may be another's
    (name,) = kube.add_nodes(1)
    kube.add("foreign", 3, schedulerName="another", nodeName=name)
    kube.add("gated", schedulingGates=[{"name": "example.com/later"}])
    kube.add("large", 2)
    assert kube.reason("large")["reason"] == "Unschedulable"
    assert "gates" in eventually(lambda: kube.events("gated").get("Scheduling"))
    kube.finish("foreign")
    eventually(lambda: list(kube.placed()) == ["large"])
    kube.plane.call("PATCH", kube.url("gated"), {"spec": {"schedulingGates": None}})
    eventually(lambda: kube.placed("gated"))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "no"}}]}, "not exist"),
        ({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}, "not bound"),
        ({"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}, "resource claims"),
    ],
)
def test_a_constraint_that_is_not_evaluated_keeps_the_pod_pending(kube, spec, cause):
    kube.add_nodes(1)
    wants = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "c"}}
    kube.plane.create(claim | {"spec": wants}, kube.namespace)
    kube.add("held", **spec)
    kube.add("free")
    eventually(lambda: cause in scheduled(kube.pods()["held"]).get("message", ""))
    assert eventually(lambda: kube.events("held").get("FailedScheduling"))
    assert list(eventually(kube.placed)) == ["free"]


def test_cancel_deletes_an_applications_pods(kube):
    kube.add_nodes(1)
    kube.add("cancelled")
    eventually(kube.placed)
    kube.cluster.run("cancel", f"{kube.namespace}-app")
    eventually(lambda: not kube.pods())
    path = f"/jobs/{kube.namespace}-app"
    eventually(lambda: kube.cluster.get(path)["counts"]["cancelled"] == 1)


def test_a_pod_that_joins_another_namespaces_application_is_warned(kube):
    kube.add_nodes(1)
    first, labels = kube.namespace, {f"{YUNIKORN}app-id": f"{kube.namespace}-app"}
    kube.add("a")
    eventually(kube.placed)
    kube.new_namespace(**{"namespace.quota": json.dumps({"cpu": "100m"})})
    kube.add("b", 2, labels=labels)
    eventually(kube.placed)
    assert f"{first}/a" in eventually(lambda: kube.events("b").get("SharedApplicationId"))


def test_a_pod_with_an_absurd_size_or_date_stops_nothing(kube):
    kube.add_nodes(1)
    huge = {"name": "main", "image": "none", "resources": {"requests": {"memory": "1e300"}}}
    kube.add("huge", containers=[huge])
    assert "memory" in kube.reason("huge")["message"]
    condition = {"type": "Odd", "status": "True", "lastTransitionTime": "0000-01-01T00:00:00Z"}
    kube.add("odd", cpu=9)
    kube.plane.call("PATCH", f"{kube.url('odd')}/status", {"status": {"conditions": [condition]}})
    kube.cluster.kill("shim")
    kube.add("plain")
    assert list(eventually(kube.placed)) == ["plain"]
