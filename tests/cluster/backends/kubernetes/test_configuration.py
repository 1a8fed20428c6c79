"""ConfigMaps that are invalid or cannot be applied yet, with no webhook to refuse them."""

import json

import pytest

from tests.cluster.backends.kubernetes.harness import TWO_TEAMS
from tests.cluster.backends.kubernetes.manifests import (
    claim,
    mounts,
    scheduled,
    storage_class,
    volume,
)
from tests.support import eventually

pytestmark = pytest.mark.ray

BORROWER = {"queue": "root.borrower"}
MISTYPED = (TWO_TEAMS % 1).replace("vcore: 1", "vcore: 1cpu")


@pytest.fixture(scope="session")
def admission():
    return None


@pytest.fixture(scope="session")
def kubeconfig(plane, shared_scheduler, delaying_proxy_url):
    """As in the quick start, there is only ~/.kube/config. Its plugin needs the user's HOME too."""
    (home := plane.folder / "home").mkdir()
    (home / ".kube").mkdir()
    answer = {"kind": "ExecCredential", "status": {"token": plane.service_account_token()}}
    (home / "answer").write_text(json.dumps(answer))
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh"}
    user = {"exec": plugin | {"args": ["-c", "cat ~/answer"]}}
    plane.kubeconfig("at-home", user, delaying_proxy_url).replace(home / ".kube" / "config")
    shared_scheduler.env |= {"HOME": str(home), "KUBECONFIG": ""}
    shared_scheduler.env.pop("KUBERNETES_SERVICE_HOST", None)
    return ""


def configuration_check(kube):
    checks = kube.rest("scheduler/healthcheck")["HealthChecks"]
    return next(one for one in checks if one["Name"] == "Configuration")


def test_queues_reload_live_and_a_bad_file_changes_nothing(kube):
    kube.use_queues(TWO_TEAMS % 1)
    kube.add_nodes(1)
    for name in ("a", "b"):
        kube.add(name, labels=BORROWER)
    assert kube.reason("b")["reason"] == "SchedulingSkipped"
    kube.set_queues("partitions: [{name: default, queues: [{name: root, colour: red}]}]")
    event = eventually(lambda: kube.events("yunikorn-configs", "yunikorn").get("InvalidConfig"))
    assert "queues.yaml:1" in event
    assert TWO_TEAMS % 1 in kube.cluster.get("/config").values()
    eventually(lambda: "queues.yaml:1" in configuration_check(kube)["DiagnosisMessage"])
    assert kube.cluster.http("GET", "/healthz")[0] == 200
    kube.use_queues(TWO_TEAMS % 2)
    eventually(lambda: kube.placed("b") and not kube.cluster.get("/status")["config_error"])

    kube.add("lost", app="lost", labels={"queue": "root.nowhere"})
    eventually(lambda: kube.pods()["lost"]["status"].get("reason") == "ApplicationRejected")


def test_with_an_invalid_file_and_no_earlier_one_nothing_is_bound(kube):
    kube.use_queues(TWO_TEAMS % 1)
    kube.add_nodes(1)
    for name in ("p0", "p1", "p2"):
        kube.add(name, app=name, labels=BORROWER)
        eventually(kube.placed)
    kube.set_queues(MISTYPED)
    warnings = kube.restart_with_an_empty_state_folder().stderr

    said = "nothing is bound until the configuration is valid: ConfigMap yunikorn-configs"
    assert said in warnings
    assert said in kube.cluster.run("status").stdout
    assert kube.cluster.http("GET", "/healthz")[0] == 503
    assert not configuration_check(kube)["Succeeded"]
    eventually(lambda: said in scheduled(kube.pods()["p1"]).get("message", ""))
    eventually(lambda: any(said in note for note in kube.notes("p2")))
    assert list(kube.placed()) == ["p0"]

    kube.use_queues(TWO_TEAMS % 2)
    eventually(lambda: len(kube.placed()) == 2)
    eventually(lambda: kube.cluster.http("GET", "/healthz")[0] == 200)
    assert kube.application("p0")["queueName"] == "root.borrower"
    assert len(kube.placed()) == 2


@pytest.mark.long  # an application with no pods ends after 30 seconds
def test_a_file_that_was_refused_for_a_busy_queue_is_applied_once_that_is_empty(kube):
    flat = "partitions: [{name: default, queues: [{name: root, submitacl: '*', queues: [%s]}]}]"
    kube.use_queues(flat % "{name: team}")
    kube.add_nodes(1)
    kube.add("old", app="old", labels={"queue": "root.team"})
    eventually(kube.placed)
    kube.set_queues(flat % "{name: team, queues: [{name: x}]}")
    eventually(lambda: "applied once" in kube.cluster.get("/status")["config_error"])
    kube.add("new", app="new", labels={"queue": "root.team.x"})
    assert "not in force yet" in kube.reason("new")["message"]
    kube.delete("old")
    eventually(lambda: kube.placed("new"))
    assert kube.application("new")["queueName"] == "root.team.x"


@pytest.mark.long
def test_under_an_earlier_releases_rbac_it_warns_and_binds_pods_and_later_volumes(kube):
    url, name = "/apis/rbac.authorization.k8s.io/v1/clusterroles/raykorn", kube.namespace
    rules = kube.plane.call("GET", url)["rules"]
    fewer = [rule for rule in rules if rule["apiGroups"][0] not in ("storage.k8s.io", "policy")]
    kube.plane.call("PATCH", url, {"rules": fewer})
    assert (
        "apply this release's deploy/rbac.yaml" in kube.restart_with_an_empty_state_folder().stderr
    )
    kube.add_nodes(1)
    kube.create(storage_class(name), volume(name, name), claim("data", name))
    kube.add("user", volumes=mounts("data"))
    kube.add("plain")
    assert list(eventually(kube.placed)) == ["plain"]
    kube.plane.call("PATCH", url, {"rules": rules})
    eventually(lambda: kube.placed("user"))
