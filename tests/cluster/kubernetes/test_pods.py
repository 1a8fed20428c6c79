"""Manifests written for YuniKorn end as its manual says."""

import json

import pytest
import yaml

from raykorn.protocol.launch import read_launch_config
from tests.cluster.kubernetes.bed import MAPS, Y, gang, scheduled
from tests.cluster.kubernetes.kubelet import ENDS
from tests.cluster.kubernetes.plane import ROOT, Refused, path_of
from tests.cluster.live import eventually

pytestmark = pytest.mark.ray

TWO_TEAMS = """\
partitions:
  - name: default
    queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: owner, resources: {guaranteed: {vcore: 2}}, properties: {preemption.delay: 1s}}
          - {name: guest, resources: {max: {vcore: %d}}}
"""


def use_two_teams(bed, most):
    bed.set_queues(text := TWO_TEAMS % most)
    eventually(lambda: text in bed.cluster.get("/config").values())


def test_a_job_completes_and_the_commands_follow_it(bed):
    (name,) = bed.add_nodes(1, cpu=2)
    job = yaml.safe_load((ROOT / "examples" / "pods.yaml").read_text())
    job["spec"]["template"]["metadata"]["annotations"][ENDS] = "Succeeded"
    bed.plane.create(job, bed.space)
    url = f"{path_of(job, bed.space)}/sleepers"
    eventually(lambda: bed.plane.call("GET", url)["status"].get("succeeded") == 3)
    eventually(lambda: not bed.pods("tg-"))

    one = next(iter(bed.pods()))
    assert eventually(lambda: bed.events(one).get("Binding")).endswith(name)
    assert bed.cluster.json("job", "sleepers")["queue"] == f"root.{bed.space}"
    (task,) = bed.cluster.json("job", f"{bed.space}/{one}")["tasks"]
    assert (task["state"], task["node"]) == ("succeeded", name)

    def services():
        spans = bed.cluster.json("trace", f"{bed.space}/{one}")
        assert {s["parent_id"] for s in spans if s["parent_id"]} <= {s["span_id"] for s in spans}
        return {span["service"] for span in spans}

    eventually(lambda: services() >= {"raykorn-shim", "raykorn-dispatcher", "raykorn-core"})
    assert "kubectl" in bed.cluster.refuses("submit", "--", "true")


def test_a_spark_driver_waits_for_its_executors_room(bed):
    bed.add_nodes(1, cpu=2)
    driver = bed.add("driver", notes=gang("driver", driver=1, executor=3))
    eventually(lambda: len(bed.pods("tg-")) == 4 and len(bed.placed("tg-")) == 2)
    assert "placeholders" in bed.reason("driver")["message"]
    for found in bed.pods("tg-").values():
        assert found["metadata"]["ownerReferences"][0]["uid"] == driver["metadata"]["uid"]

    bed.add_nodes(1, cpu=2)
    eventually(lambda: bed.placed("driver") and len(bed.pods("tg-")) == 3)
    bed.add("intruder", app="other")
    assert bed.reason("intruder")["reason"] == "Unschedulable"
    held = sorted(bed.placed("tg-").values())
    for number in range(3):
        bed.add(f"exec-{number}", notes={f"{Y}task-group-name": "executor"})
    eventually(lambda: sorted(bed.placed("exec-").values()) == held)
    assert (bed.pods("tg-"), bed.placed("intruder")) == ({}, {})
    assert {"CreatingPlaceholders", "GangReservationComplete"} <= bed.events("driver").keys()
    bed.finish("exec-0")
    eventually(lambda: bed.placed("intruder"))


@pytest.mark.parametrize("style", ["Hard", "Soft"])
def test_a_gang_that_times_out_fails_or_goes_on_alone(bed, style):
    bed.add_nodes(1, cpu=2)
    parameters = f"placeholderTimeoutInSeconds=2 gangSchedulingStyle={style}"
    bed.add("first", notes=gang("all", parameters, all=3))
    eventually(lambda: bed.pods()["first"]["status"]["phase"] != "Pending" and not bed.pods("tg-"))
    status = bed.pods()["first"]["status"]
    outcomes = {"Hard": ("Failed", "ResourceReservationTimeout"), "Soft": ("Running", None)}
    assert (status["phase"], status.get("reason")) == outcomes[style]


def test_placeholders_go_with_the_pod_that_asked_for_them(bed):
    bed.add_nodes(1, cpu=2)
    bed.add("first", notes=gang("all", all=3))
    eventually(lambda: len(bed.placed("tg-")) == 2)
    bed.plane.call("DELETE", bed.url("first"), {"propagationPolicy": "Orphan"})
    eventually(lambda: not bed.pods())


def test_a_waiting_gang_outlives_its_first_pod(bed):
    bed.add_nodes(1, cpu=2)
    bed.add("first", notes=gang("all", all=3))
    eventually(lambda: len(bed.pods("tg-")) == 3)
    bed.add("second", notes=gang("all", all=3))
    bed.reason("second")
    bed.delete("first")

    def owners():
        return [one["metadata"]["ownerReferences"][0]["name"] for one in bed.pods("tg-").values()]

    eventually(lambda: owners() == ["second"] * 3)


def test_a_gang_that_is_submitted_again_under_its_id_gathers_again(bed):
    bed.add_nodes(1, cpu=2)
    bed.add("old", notes=gang("all", all=2))
    eventually(lambda: bed.placed("old"))
    bed.delete("old")
    bed.add("new", notes=gang("all", all=3))
    assert "placeholders" in bed.reason("new")["message"]


def test_task_groups_that_cannot_be_read_give_a_warning_and_no_gang(bed):
    bed.add_nodes(1)
    bed.add("first", notes=gang("all", all=0))
    eventually(lambda: bed.placed("first"))
    assert "minmember" in eventually(lambda: bed.events("first").get("TaskGroupsError"))


def test_a_namespaces_quota_holds_pods_back_without_alarming_the_autoscaler(bed):
    bed.enter(**{"namespace.quota": json.dumps({"cpu": "2"})})
    bed.add_nodes(1, cpu=8)
    for number in range(3):
        bed.add(f"p{number}")
    condition = bed.reason("p2")
    assert (condition["reason"], sorted(bed.placed())) == ("SchedulingSkipped", ["p0", "p1"])
    assert f"root.{bed.space}" in condition["message"]
    assert f"root.{bed.space}" in bed.cluster.run("why", f"{bed.space}/p2").stdout
    bed.finish("p0")
    eventually(lambda: bed.placed("p2"))


def test_a_queue_takes_its_guarantee_back_from_pods_that_allow_it(bed):
    use_two_teams(bed, most=4)
    bed.add_nodes(1)
    for number in range(4):
        notes = {f"{Y}allow-preemption": str(number < 2).lower()}
        bed.add(f"guest-{number}", app="guest", labels={"queue": "root.guest"}, notes=notes)
    eventually(lambda: len(bed.placed()) == 4)
    for number in range(3):
        bed.add(f"owner-{number}", app="owner", labels={f"{Y}queue": "root.owner"})
    eventually(lambda: sorted(bed.placed()) == ["guest-2", "guest-3", "owner-0", "owner-1"])
    assert f"{bed.space}/owner-" in eventually(lambda: bed.events("guest-0").get("Preempted"))
    assert bed.reason("owner-2")["reason"] == "Unschedulable"


def test_queues_reload_live_and_a_bad_file_changes_nothing(bed):
    use_two_teams(bed, most=1)
    bed.add_nodes(1)
    for name in ("a", "b"):
        bed.add(name, labels={"queue": "root.guest"})
    assert bed.reason("b")["reason"] == "SchedulingSkipped"
    bed.set_queues("partitions: [{name: default, queues: [{name: root, colour: red}]}]")
    assert "queues.yaml:1" in eventually(
        lambda: bed.events("yunikorn-configs", "yunikorn").get("InvalidConfig")
    )
    assert TWO_TEAMS % 1 in bed.cluster.get("/config").values()
    use_two_teams(bed, most=2)
    eventually(lambda: bed.placed("b"))

    bed.add("lost", app="lost", labels={"queue": "root.nowhere"})
    eventually(lambda: bed.pods()["lost"]["status"].get("reason") == "ApplicationRejected")


def test_foreign_pods_take_room_and_gated_pods_wait(bed):
    (name,) = bed.add_nodes(1)
    bed.add("foreign", 3, schedulerName="another", nodeName=name)
    bed.add("gated", schedulingGates=[{"name": "example.com/later"}])
    bed.add("large", 2)
    assert bed.reason("large")["reason"] == "Unschedulable"
    assert "gates" in eventually(lambda: bed.events("gated").get("Scheduling"))
    bed.finish("foreign")
    eventually(lambda: list(bed.placed()) == ["large"])
    bed.plane.call("PATCH", bed.url("gated"), {"spec": {"schedulingGates": None}})
    eventually(lambda: bed.placed("gated"))


def test_a_daemon_sets_pod_makes_room_on_its_own_node(bed):
    first, _ = bed.add_nodes(2, cpu=1)
    bed.add("resident", nodeSelector={"kubernetes.io/hostname": first})
    eventually(lambda: bed.placed("resident"))
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [first]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    container = {"name": "main", "image": "none", "resources": {"requests": {"cpu": "1"}}}
    spec = {"schedulerName": "yunikorn", "containers": [container]}
    labels = {"name": "daemon"}
    template = {"metadata": {"labels": labels}, "spec": spec}
    kind = {"apiVersion": "apps/v1", "kind": "DaemonSet"}
    about = {"selector": {"matchLabels": labels}, "template": template}
    owner = bed.plane.create(kind | {"metadata": {"name": "daemon"}, "spec": about}, bed.space)
    owners = [kind | {"name": "daemon", "uid": owner["metadata"]["uid"]}]
    manifest = {
        "metadata": {"name": "daemon", "ownerReferences": owners},
        "spec": spec | {"affinity": {"nodeAffinity": required}},
    }
    bed.plane.call("POST", bed.url(), manifest)
    eventually(lambda: bed.placed() == {"daemon": first})


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "no"}}]}, "not exist"),
        ({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}, "not bound"),
        ({"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}, "resource claims"),
    ],
)
def test_a_constraint_that_is_not_evaluated_keeps_the_pod_pending(bed, spec, cause):
    bed.add_nodes(1)
    wants = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "c"}}
    bed.plane.create(claim | {"spec": wants}, bed.space)
    bed.add("held", **spec)
    bed.add("free")
    eventually(lambda: cause in scheduled(bed.pods()["held"]).get("message", ""))
    assert eventually(lambda: bed.events("held").get("FailedScheduling"))
    assert list(eventually(bed.placed)) == ["free"]


def test_cancel_deletes_an_applications_pods(bed):
    bed.add_nodes(1)
    bed.add("doomed")
    eventually(bed.placed)
    bed.cluster.run("cancel", f"{bed.space}-app")
    eventually(lambda: not bed.pods())


def test_the_deployment_is_valid_and_its_account_can_do_no_more_than_it_must(plane, tmp_path):
    for manifest in yaml.safe_load_all((ROOT / "deploy" / "scheduler.yaml").read_text()):
        plane.call("POST", f"{path_of(manifest)}?dryRun=All&fieldValidation=Strict", manifest)
        for name, text in manifest.get("data", {}).items():
            (tmp_path / name).write_text(text)
    assert read_launch_config(tmp_path / "ray-config.yaml")[0].backend == "kubernetes"

    for path in ("/api/v1/secrets", MAPS):
        with pytest.raises(Refused, match="forbidden"):
            plane.text("GET", path, token=plane.raykorns_token())
