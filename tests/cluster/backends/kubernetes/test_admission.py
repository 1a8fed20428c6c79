"""The admission webhook, called by a real API server for real users and controllers."""

import json
import os
import signal

import pytest

from tests.cluster.backends.kubernetes.control_plane import Refused, path_of
from tests.cluster.backends.kubernetes.harness import CONFIG_MAPS, configure
from tests.cluster.backends.kubernetes.manifests import (
    YUNIKORN,
    gang,
    pod,
    priority_class,
    with_template,
)
from tests.support import eventually, reserved_port

pytestmark = pytest.mark.ray

USER = f"{YUNIKORN}user.info"
ACCESS, FILTERING = "admissionController.accessControl.", "admissionController.filtering."
FORGED = {USER: json.dumps({"user": "ann", "groups": ["vision"]})}
WEBHOOKS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
SECRET = "/api/v1/namespaces/yunikorn/secrets/raykorn-yunikorn"
ONLY_VISION = """\
partitions:
  - name: default
    queues: [{name: root, submitacl: "", queues: [{name: a, submitacl: " vision"}]}]
"""


def plain_pod(name="p", **fields):
    manifest = pod(name, **fields)
    del manifest["spec"]["schedulerName"]
    return manifest


def dry_run(kube, manifest, user="bob", namespace=None):
    """What would be stored, or else the refusal's text."""
    path = f"{path_of(manifest, namespace or kube.namespace)}?dryRun=All"
    try:
        return kube.plane.call("POST", path, manifest, user)
    except Refused as error:
        return str(error)


def is_taken_over(kube, **fields):
    return dry_run(kube, plain_pod(), **fields)["spec"]["schedulerName"] == "yunikorn"


def user_of(found):
    return json.loads(found["metadata"]["annotations"][USER])


def template_of(controller):
    spec = controller["spec"]
    return spec.get("jobTemplate", {"spec": spec})["spec"]["template"]


def test_a_plain_pod_gets_the_scheduler_an_application_and_its_user(kube):
    kube.add_nodes(1)
    made = kube.create(plain_pod(), user="ann")
    id = f"yunikorn-{kube.namespace}-autogen"
    assert made["spec"]["schedulerName"] == "yunikorn"
    assert made["metadata"]["labels"] == {f"{YUNIKORN}app-id": id, "applicationId": id}
    assert (user_of(made)["user"], user_of(made)["groups"][0]) == ("ann", "vision")
    eventually(kube.placed)
    assert kube.cluster.job(id)["user"] == "ann"
    assert "Webhook https://127.0.0.1:" in kube.cluster.run("status").stdout


@pytest.mark.parametrize(
    ("on_class", "wanted"), [("false", "false"), ("true", "true"), ("", "true")]
)
def test_a_pod_is_told_whether_its_priority_class_allows_preemption(kube, on_class, wanted):
    key = f"{YUNIKORN}allow-preemption"
    kube.create(priority_class(kube.namespace, annotations={key: on_class} if on_class else {}))
    made = dry_run(kube, plain_pod(priorityClassName=kube.namespace))
    assert made["metadata"]["annotations"][key] == wanted


def test_every_kind_of_controller_passes_its_creator_on_to_its_pods(kube):
    kinds = ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job", "ReplicationController"]
    kube.add_nodes(1, cpu=len(kinds))
    for kind in (*kinds, "CronJob"):
        made = kube.create(with_template(kind, kind.lower()), user="ann")
        assert user_of(template_of(made))["user"] == "ann", kind
    eventually(lambda: len(kube.placed()) == len(kinds))
    assert {user_of(one)["user"] for one in kube.pods().values()} == {"ann"}


def test_a_queues_acl_sees_the_real_group(kube):
    kube.use_queues(ONLY_VISION)
    kube.add_nodes(1)
    for user in ("ann", "bob"):
        labels = {"applicationId": f"{kube.namespace}-{user}", "queue": "root.a"}
        kube.create(with_template("Job", user, labels), user=user)
    eventually(lambda: kube.placed("ann"))
    eventually(lambda: any("reason" in one["status"] for one in kube.pods("bob").values()))
    assert not kube.placed("bob")


def test_a_gangs_placeholders_belong_to_its_user(kube):
    kube.add_nodes(1, cpu=1)
    kube.create(plain_pod(annotations=gang("all", all=2)), user="ann")
    eventually(lambda: len(kube.pods("tg-")) == 2)
    assert {user_of(one)["user"] for one in kube.pods("tg-").values()} == {"ann"}


def test_yunikorns_own_label_keeps_a_pods_scheduler_but_does_not_hide_its_user(kube):
    made = dry_run(kube, plain_pod(labels={"app": "yunikorn"}))
    assert (made["spec"]["schedulerName"], user_of(made)["user"]) == ("default-scheduler", "bob")


def test_an_edit_cannot_change_what_recovery_reads_from_a_pod(kube):
    kube.add_nodes(1)
    made = kube.create(plain_pod())
    record = eventually(
        lambda: kube.get(made)["metadata"]["annotations"].get("raykorn/application")
    )
    change = {"metadata": {"annotations": {"raykorn/application": "{}", "note": "kept"}}}
    annotations = kube.plane.call("PATCH", kube.url_of(made), change)["metadata"]["annotations"]
    assert (annotations["raykorn/application"], annotations["note"]) == (record, "kept")


def test_a_forged_user_is_refused_wherever_it_is_written(kube):
    refusal = "user bob is not allowed to set user annotation"
    for manifest in (
        plain_pod(annotations=FORGED),
        plain_pod(annotations=FORGED, labels={"app": "raykorn"}),
        plain_pod(annotations=FORGED, labels={"app": "yunikorn"}),
        plain_pod(annotations=FORGED | {f"internal.{YUNIKORN}placeholder": "true"}),
        with_template("CronJob", "later", annotations=FORGED),
    ):
        assert refusal in dry_run(kube, manifest)

    own = kube.create(plain_pod(), user="bob")
    with pytest.raises(Refused, match="cannot be changed"):
        kube.plane.call("PATCH", kube.url_of(own), {"metadata": {"annotations": FORGED}}, "bob")
    web = kube.create(with_template("Deployment", "web", replicas=0), user="bob")
    change = {"spec": {"template": {"metadata": {"annotations": FORGED}}}}
    with pytest.raises(Refused, match=refusal):
        kube.plane.call("PATCH", kube.url_of(web), change, "bob")

    kube.new_namespace(**{"namespace.enableYuniKorn": "false"})
    assert refusal in dry_run(kube, pod("p", annotations=FORGED))


def test_a_deeply_nested_pod_is_checked_and_bound_like_any_other(kube):
    kube.add_nodes(1)
    fields = "{}"
    for _ in range(5000):
        fields = f'{{"f:a":{fields}}}'
    entry = {"manager": "m", "operation": "Update", "apiVersion": "v1", "fieldsType": "FieldsV1"}

    def create(manifest):
        manifest["metadata"]["managedFields"] = [entry | {"fieldsV1": "DEEP"}]
        body = json.dumps(manifest).replace('"DEEP"', fields).encode()
        return kube.plane.text("POST", kube.url(), body, kube.plane.token_of("bob"))

    with pytest.raises(Refused, match="not allowed"):
        create(plain_pod(annotations=FORGED))
    assert len(create(plain_pod())) > len(fields)
    eventually(lambda: b'"nodeName"' in kube.plane.text("GET", kube.url("p")))
    kube.cluster.kill("shim")  # its successor meets the pod in a list
    kube.check()
    kube.plane.text("DELETE", f"{kube.url('p')}?gracePeriodSeconds=0")


def test_a_controller_keeps_its_user_when_its_manifest_is_sent_again(kube):
    manifest = with_template("Deployment", "web", replicas=0)
    kube.create(manifest, user="ann")
    replaced = kube.plane.call("PUT", kube.url_of(manifest), manifest, "bob")
    assert user_of(template_of(replaced))["user"] == "ann"


def test_only_the_callers_that_the_config_map_trusts_may_name_a_user(kube):
    kube.add_nodes(1)
    kube.set_config(
        {f"{ACCESS}externalGroups": "^ops$, ^speech$", f"{ACCESS}trustControllers": "false"}
    )
    eventually(lambda: "not allowed" not in dry_run(kube, plain_pod(annotations=FORGED)))
    assert "must be like" in dry_run(kube, plain_pod(annotations={USER: "ann"}))
    web = kube.create(with_template("Deployment", "web", annotations=FORGED), user="bob")
    eventually(lambda: "replicaset-controller is not allowed" in str(kube.get(web)["status"]))
    assert kube.pods() == {}

    kube.set_config({})
    eventually(kube.placed)
    assert [user_of(one)["user"] for one in kube.pods().values()] == ["ann"]


def test_a_deployment_from_before_the_webhook_does_not_breed_replica_sets(kube):
    kube.add_nodes(1)
    kube.set_config({f"{ACCESS}bypassAuth": "true"})
    eventually(lambda: USER not in dry_run(kube, plain_pod())["metadata"]["annotations"])
    web = kube.create(with_template("Deployment", "web"), user="ann")
    (old,) = eventually(kube.placed)
    kube.set_config({})
    eventually(lambda: USER in dry_run(kube, plain_pod())["metadata"]["annotations"])

    change = {"strategy": {"type": "Recreate", "rollingUpdate": None}}
    change["template"] = {"metadata": {"labels": {"version": "2"}}}
    kube.plane.call("PATCH", kube.url_of(web), {"spec": change}, "ann")
    eventually(lambda: kube.placed().keys() - {old})
    assert len(kube.plane.items(f"/apis/apps/v1/namespaces/{kube.namespace}/replicasets")) == 2


def test_the_lists_and_a_namespaces_annotations_choose_the_pods(kube):
    lists = {f"{FILTERING}bypassNamespaces": "^skip-", f"{FILTERING}noLabelNamespaces": "^bare-"}
    kube.set_config(lists | {f"{FILTERING}generateUniqueAppId": "true"})
    kube.new_namespace("skip")
    eventually(lambda: not is_taken_over(kube))
    assert "annotations" not in dry_run(kube, plain_pod())["metadata"]
    kube.new_namespace("bare")
    assert is_taken_over(kube)
    assert "labels" not in dry_run(kube, plain_pod())["metadata"]

    kube.new_namespace("skip", **{"namespace.enableYuniKorn": "true"})
    kube.add_nodes(1)
    uids = [kube.create(plain_pod(name))["metadata"]["uid"] for name in "ab"]
    eventually(lambda: len(kube.placed()) == 2)
    assert all(kube.application(uid) for uid in uids)


def test_an_invalid_config_map_is_refused_with_our_own_error(kube):
    for data, error in (
        (
            {"queues.yaml": ONLY_VISION.replace('submitacl: ""', "colour: red")},
            "queues.yaml:3.*colour",
        ),
        ({"queue.yaml": ONLY_VISION}, "the queues are read from 'queues.yaml'"),
        ({f"{FILTERING}bypassNamespaces": "(a"}, "bypassNamespaces: '.a' is not a list"),
        ({f"{ACCESS}bypassAuth": "no"}, "must be true or false"),
        ({"service.volumeBindTimeout": "soon"}, "is not a duration"),
    ):
        with pytest.raises(Refused, match=f"ConfigMap yunikorn-configs: .*{error}"):
            kube.set_config(data)
    kube.set_config({"queues.yaml": ""})
    kube.plane.call(
        "POST", CONFIG_MAPS, {"metadata": {"name": "other"}, "data": {"queues.yaml": "["}}
    )


def test_a_damaged_secret_and_a_deleted_registration_are_made_again(kube):
    kube.plane.call(
        "PUT", SECRET, {"metadata": {"name": "raykorn-yunikorn"}, "data": {"a": "YQ=="}}
    )
    kube.plane.call("DELETE", f"{WEBHOOKS}/raykorn-yunikorn")
    os.kill(kube.cluster.get("/status")["api_pid"], signal.SIGKILL)
    eventually(lambda: "a" not in kube.plane.call("GET", SECRET)["data"])
    eventually(lambda: kube.plane.items(WEBHOOKS) and is_taken_over(kube))
    eventually(lambda: kube.cluster.get("/status")["admission_error"] == "")


@pytest.mark.long
def test_a_webhook_that_is_never_called_says_so_and_blocks_neither_itself_nor_kube_system(
    kube, kubeconfig, admission
):
    cluster, nowhere = kube.cluster, f"https://127.0.0.1:{reserved_port()}"
    cluster.run("down")
    assert kube.plane.items(WEBHOOKS) == []
    configure(cluster, kubeconfig, admission | {"url": nowhere, "failure_policy": "Fail"})
    assert "warning: the admission webhook: " in cluster.up().stderr
    assert nowhere in cluster.get("/status")["admission_error"]
    assert not kube.rest("scheduler/healthcheck")["Healthy"]

    cluster.run("down")
    ours = plain_pod(labels={"app": "raykorn"})
    assert "failed calling webhook" in dry_run(kube, ours)
    assert "failed calling webhook" in dry_run(kube, plain_pod(), namespace="yunikorn")
    assert dry_run(kube, ours, namespace="yunikorn")["spec"]["schedulerName"] == "default-scheduler"
    assert not is_taken_over(kube, namespace="kube-system")
    kube.set_config({})
    configure(cluster, kubeconfig, admission)
    cluster.up()
    assert is_taken_over(kube)
