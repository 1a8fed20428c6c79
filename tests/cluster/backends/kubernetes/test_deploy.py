"""The plain manifests and the Helm chart, on a real API server."""

import json
import os
import subprocess

import pytest
import yaml

from raykorn.protocol.launch import read_launch_config
from tests.cluster.backends.kubernetes.control_plane import ROOT, Refused, path_of
from tests.cluster.backends.kubernetes.harness import CONFIG_MAPS, TWO_TEAMS
from tests.support import eventually, need

DEPLOY = ROOT / "deploy"


@pytest.fixture
def helm(plane, tmp_path):
    need("helm")

    def run(*arguments, succeeds=True):
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "KUBECONFIG": str(plane.admin)}
        result = subprocess.run(["helm", *arguments], env=env, capture_output=True, text=True)
        assert (result.returncode == 0) == succeeds, result.stderr
        return result.stdout if succeeds else result.stderr

    return run


def launch_config(config_map, folder):
    (file := folder / "ray-config.yaml").write_text(config_map["data"]["ray-config.yaml"])
    return read_launch_config(file)[0].model_dump()


def test_the_manifests_are_valid_and_their_account_can_do_no_more_than_it_must(plane):
    for manifest in yaml.safe_load_all((DEPLOY / "scheduler.yaml").read_text()):
        manifest["metadata"]["name"] += "-dry"  # a running webhook has registered under that name
        plane.call("POST", f"{path_of(manifest)}?dryRun=All&fieldValidation=Strict", manifest)

    webhooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
    for method, path in (
        ("GET", "/api/v1/secrets"),
        ("GET", "/api/v1/namespaces/yunikorn/secrets/another"),
        ("GET", CONFIG_MAPS),
        ("POST", webhooks),
        ("DELETE", f"{webhooks}/another"),
    ):
        with pytest.raises(Refused, match="forbidden"):
            plane.text(
                method, path, {"metadata": {"name": "another"}}, plane.service_account_token()
            )


def test_the_chart_with_its_defaults_gives_the_plain_manifests(helm, tmp_path):
    def by_kind(text):
        found = {one["kind"]: one for one in yaml.safe_load_all(text) if one["kind"] != "Namespace"}
        found["ConfigMap"]["data"] = launch_config(found["ConfigMap"], tmp_path)
        found["Deployment"]["spec"]["template"]["metadata"].pop("annotations", None)
        return found

    helm("lint", "--strict", DEPLOY / "chart")
    plain = "---\n".join((DEPLOY / name).read_text() for name in ("rbac.yaml", "scheduler.yaml"))
    assert by_kind(helm("template", "raykorn", DEPLOY / "chart", "-n", "yunikorn")) == by_kind(
        plain
    )


def test_the_chart_installs_upgrades_and_leaves_nothing(plane, helm, tmp_path):
    plane.start_controllers()
    about = {"name": "batch", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    about["annotations"] = {"yunikorn.apache.org/namespace.enableYuniKorn": "false"}
    plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": about})
    defaults = {"queues.yaml": TWO_TEAMS % 1, "service.placeholderRunAsUser": 1000650000}
    values = {
        "schedulerName": "second",
        "admission": {"port": 8443, "failurePolicy": "Fail"},
        "yunikornDefaults": defaults,
        "config": {"kubernetes": {"lease": "30s"}},
        "tolerations": [{"operator": "Exists"}],
    }
    (file := tmp_path / "values.json").write_text(json.dumps(values))
    release = ("other", DEPLOY / "chart", "-n", "batch", "-f", file)
    assert "replica" in helm("install", *release, "--set", "replica=2", succeeds=False)
    helm("install", *release)

    (pod,) = eventually(lambda: plane.items("/api/v1/namespaces/batch/pods"))
    assert (pod["spec"]["priority"], pod["spec"]["tolerations"]) == (10**9, values["tolerations"])
    maps = {
        one["metadata"]["name"]: one for one in plane.items("/api/v1/namespaces/batch/configmaps")
    }
    assert maps["yunikorn-defaults"]["data"] == {key: str(one) for key, one in defaults.items()}
    settings = launch_config(maps["other"], tmp_path)["kubernetes"]
    assert (settings["namespace"], settings["lease"]) == ("batch", 30)
    service = plane.call(
        "GET", f"/api/v1/namespaces/batch/services/{settings['admission']['service']}"
    )
    assert service["spec"]["ports"][0]["targetPort"] == settings["admission"]["port"] == 8443

    helm("upgrade", *release, "--set", "admission.enabled=false")
    eventually(lambda: len(plane.items("/apis/apps/v1/namespaces/batch/replicasets")) == 2)
    webhooks = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
    assert "raykorn-second" not in str(plane.items(webhooks))
    helm("uninstall", "other", "-n", "batch")
    eventually(lambda: not plane.items("/api/v1/namespaces/batch/pods"))
