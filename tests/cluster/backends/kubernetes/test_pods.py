"""Manifests written for YuniKorn end as its manual says."""

import json

import pytest
import yaml

from raykorn.protocol.launch import read_launch_config
from tests.cluster.backends.kubernetes.control_plane import ROOT, Refused, path_of
from tests.cluster.backends.kubernetes.harness import CONFIG_MAPS
from tests.cluster.backends.kubernetes.kubelet import ENDS
from tests.cluster.backends.kubernetes.manifests import YUNIKORN, gang, scheduled
from tests.support import eventually

pytestmark = pytest.mark.ray

TWO_TEAMS = """\
partitions:
  - name: default
    queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: owner, resources: {guaranteed: {vcore: 2}}, properties: {preemption.delay: 1s}}
          - {name: borrower, resources: {max: {vcore: %d}}}
"""


def use_two_teams(kube, maximum):
    text = TWO_TEAMS % maximum
    kube.set_queues(text)
    eventually(lambda: text in kube.cluster.get("/config").values())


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


def test_a_spark_driver_waits_for_its_executors_capacity(kube):
    kube.add_nodes(1, cpu=2)
    driver = kube.add("driver", annotations=gang("driver", driver=1, executor=3))
    eventually(lambda: len(kube.pods("tg-")) == 4 and len(kube.placed("tg-")) == 2)
    assert "placeholders" in kube.reason("driver")["message"]
    for found in kube.pods("tg-").values():
        assert found["metadata"]["ownerReferences"][0]["uid"] == driver["metadata"]["uid"]

    kube.add_nodes(1, cpu=2)
    eventually(lambda: kube.placed("driver") and len(kube.pods("tg-")) == 3)
    kube.add("intruder", app="other")
    assert kube.reason("intruder")["reason"] == "Unschedulable"
    held = sorted(kube.placed("tg-").values())
    for number in range(3):
        kube.add(f"exec-{number}", annotations={f"{YUNIKORN}task-group-name": "executor"})
    eventually(lambda: sorted(kube.placed("exec-").values()) == held)
    assert (kube.pods("tg-"), kube.placed("intruder")) == ({}, {})
    eventually(
        lambda: {"CreatingPlaceholders", "GangReservationComplete"} <= kube.events("driver").keys()
    )
    kube.finish("exec-0")
    eventually(lambda: kube.placed("intruder"))


@pytest.mark.parametrize("style", ["Hard", "Soft"])
def test_a_gang_that_times_out_fails_or_goes_on_alone(kube, style):
    kube.add_nodes(1, cpu=2)
    parameters = f"placeholderTimeoutInSeconds=2 gangSchedulingStyle={style}"
    kube.add("first", annotations=gang("all", parameters, all=3))
    eventually(
        lambda: kube.pods()["first"]["status"]["phase"] != "Pending" and not kube.pods("tg-")
    )
    status = kube.pods()["first"]["status"]
    outcomes = {"Hard": ("Failed", "ResourceReservationTimeout"), "Soft": ("Running", None)}
    assert (status["phase"], status.get("reason")) == outcomes[style]


def test_placeholders_go_with_the_pod_that_asked_for_them(kube):
    kube.add_nodes(1, cpu=2)
    kube.add("first", annotations=gang("all", all=3))
    eventually(lambda: len(kube.placed("tg-")) == 2)
    kube.plane.call("DELETE", kube.url("first"), {"propagationPolicy": "Orphan"})
    eventually(lambda: not kube.pods())


def test_a_waiting_gang_outlives_its_first_pod(kube):
    kube.add_nodes(1, cpu=2)
    kube.add("first", annotations=gang("all", all=3))
    eventually(lambda: len(kube.pods("tg-")) == 3)
    kube.add("second", annotations=gang("all", all=3))
    kube.reason("second")
    kube.delete("first")

    def owners():
        return [one["metadata"]["ownerReferences"][0]["name"] for one in kube.pods("tg-").values()]

    eventually(lambda: owners() == ["second"] * 3)


def test_a_gang_that_is_submitted_again_under_its_id_gathers_again(kube):
    kube.add_nodes(1, cpu=2)
    kube.add("old", annotations=gang("all", all=2))
    eventually(lambda: kube.placed("old"))
    kube.delete("old")
    kube.add("new", annotations=gang("all", all=3))
    assert "placeholders" in kube.reason("new")["message"]


def test_task_groups_that_cannot_be_read_give_a_warning_and_no_gang(kube):
    kube.add_nodes(1)
    kube.add("first", annotations=gang("all", all=0))
    eventually(lambda: kube.placed("first"))
    assert "minmember" in eventually(lambda: kube.events("first").get("TaskGroupsError"))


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


def test_a_queue_takes_its_guarantee_back_from_pods_that_allow_it(kube):
    use_two_teams(kube, maximum=4)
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


def test_queues_reload_live_and_a_bad_file_changes_nothing(kube):
    use_two_teams(kube, maximum=1)
    kube.add_nodes(1)
    for name in ("a", "b"):
        kube.add(name, labels={"queue": "root.borrower"})
    assert kube.reason("b")["reason"] == "SchedulingSkipped"
    kube.set_queues("partitions: [{name: default, queues: [{name: root, colour: red}]}]")
    assert "queues.yaml:1" in eventually(
        lambda: kube.events("yunikorn-configs", "yunikorn").get("InvalidConfig")
    )
    assert TWO_TEAMS % 1 in kube.cluster.get("/config").values()
    use_two_teams(kube, maximum=2)
    eventually(lambda: kube.placed("b"))

    kube.add("lost", app="lost", labels={"queue": "root.nowhere"})
    eventually(lambda: kube.pods()["lost"]["status"].get("reason") == "ApplicationRejected")


def test_foreign_pods_take_capacity_and_gated_pods_wait(kube):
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


def test_a_daemon_sets_pod_preempts_on_its_own_node(kube):
    first, _ = kube.add_nodes(2, cpu=1)
    kube.add("resident", nodeSelector={"kubernetes.io/hostname": first})
    eventually(lambda: kube.placed("resident"))
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [first]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    container = {"name": "main", "image": "none", "resources": {"requests": {"cpu": "1"}}}
    spec = {"schedulerName": "yunikorn", "containers": [container]}
    labels = {"name": "daemon"}
    template = {"metadata": {"labels": labels}, "spec": spec}
    kind = {"apiVersion": "apps/v1", "kind": "DaemonSet"}
    daemon_set = {"selector": {"matchLabels": labels}, "template": template}
    owner = kube.plane.create(
        kind | {"metadata": {"name": "daemon"}, "spec": daemon_set}, kube.namespace
    )
    owners = [kind | {"name": "daemon", "uid": owner["metadata"]["uid"]}]
    manifest = {
        "metadata": {"name": "daemon", "ownerReferences": owners},
        "spec": spec | {"affinity": {"nodeAffinity": required}},
    }
    kube.plane.call("POST", kube.url(), manifest)
    eventually(lambda: kube.placed() == {"daemon": first})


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


def test_the_deployment_is_valid_and_its_account_can_do_no_more_than_it_must(plane, tmp_path):
    for manifest in yaml.safe_load_all((ROOT / "deploy" / "scheduler.yaml").read_text()):
        plane.call("POST", f"{path_of(manifest)}?dryRun=All&fieldValidation=Strict", manifest)
        for name, text in manifest.get("data", {}).items():
            (tmp_path / name).write_text(text)
    assert read_launch_config(tmp_path / "ray-config.yaml")[0].backend == "kubernetes"

    for path in ("/api/v1/secrets", CONFIG_MAPS):
        with pytest.raises(Refused, match="forbidden"):
            plane.text("GET", path, token=plane.service_account_token())
