"""Drives Raykorn on a real control plane, under the RBAC that is shipped."""

import json
import secrets
import shutil

from raykorn.protocol.queues.load import NAMESPACE_QUEUES
from tests.cluster.backends.kubernetes.control_plane import path_of
from tests.cluster.backends.kubernetes.kubelet import ENDS, Kubelet, holds_capacity
from tests.cluster.backends.kubernetes.manifests import YUNIKORN, node, pod, scheduled
from tests.support import eventually

CONFIG_MAPS = "/api/v1/namespaces/yunikorn/configmaps"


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
CONTROLLERS = {
    "apis/batch/v1": ["cronjobs", "jobs"],
    "apis/apps/v1": ["deployments", "replicasets", "statefulsets", "daemonsets"],
    "api/v1": ["replicationcontrollers"],
}


def configure(cluster, kubeconfig, admission=None):
    """Returns whether that has changed anything."""
    section = json.dumps({"kubeconfig": str(kubeconfig), "admission": admission})
    text = f"backend: kubernetes\nkubernetes: {section}\napi: {{port: 0}}"
    file = cluster.folder / "ray-config.yaml"
    is_new = file.read_text() != text
    file.write_text(text)
    return is_new


class Harness:
    """Each test has a namespace and nodes of its own."""

    def __init__(self, plane, cluster):
        self.plane, self.cluster = plane, cluster
        self.kubelet = Kubelet(plane)
        self.namespace = "default"

    def new_namespace(self, prefix="team", **annotations):
        self.namespace = f"{prefix}-{secrets.token_hex(3)}"
        metadata = {
            "name": self.namespace,
            "annotations": {YUNIKORN + key: text for key, text in annotations.items()},
        }
        self.plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def clear(self):
        for version, resources in CONTROLLERS.items():
            for resource in resources:
                path = f"/{version}/namespaces/{self.namespace}/{resource}"
                self.plane.call("DELETE", path, {"propagationPolicy": "Background"})
        self.plane.delete_pods_and_nodes()
        self.plane.call("DELETE", CONFIG_MAPS)
        eventually(lambda: self.cluster.get("/config")["text"] == NAMESPACE_QUEUES)
        self.kubelet.bound.clear()

    def check(self):
        self.cluster.audit()
        assert self.kubelet.overcommitted == []

    def restart_with_an_empty_state_folder(self):
        self.cluster.run("down")
        shutil.rmtree(self.cluster.state.path)
        return self.cluster.up()

    def add_nodes(self, count, cpu=4, labels=None):
        names = [f"{self.namespace}-{secrets.token_hex(2)}-{n}" for n in range(count)]
        for name in names:
            self.kubelet.capacity[name] = cpu * 1000
            self.plane.create(node(name, cpu, {"kubernetes.io/hostname": name, **(labels or {})}))
        eventually(lambda: set(names) <= {one["name"] for one in self.cluster.get("/nodes")})
        return names

    def use_queues(self, text):
        """Set them, and wait until they are in force."""
        self.set_queues(text)
        eventually(lambda: self.cluster.get("/config")["text"] == text)

    def set_queues(self, text):
        self.set_config({"queues.yaml": text})

    def set_config(self, data):
        manifest = {"metadata": {"name": "yunikorn-configs"}, "data": data}
        if any(
            one["metadata"]["name"] == "yunikorn-configs" for one in self.plane.items(CONFIG_MAPS)
        ):
            self.plane.call("PUT", f"{CONFIG_MAPS}/yunikorn-configs", manifest)
        else:
            self.plane.call("POST", CONFIG_MAPS, manifest)

    def add(self, name, *arguments, app="app", labels=None, **fields):
        labels = {f"{YUNIKORN}app-id": f"{self.namespace}-{app}", **(labels or {})}
        return self.plane.create(pod(name, *arguments, labels=labels, **fields), self.namespace)

    def create(self, *manifests, user=None):
        return [self.plane.create(one, self.namespace, user) for one in manifests][-1]

    def get(self, manifest):
        """The object as it is now."""
        return self.plane.call("GET", self.url_of(manifest))

    def url_of(self, manifest):
        return f"{path_of(manifest, self.namespace)}/{manifest['metadata']['name']}"

    def rest(self, path):
        """One of YuniKorn's routes, or None if it is not found."""
        status, _, body = self.cluster.http("GET", f"/ws/v1/{path}")
        assert status in (200, 404), body
        return json.loads(body) if status == 200 else None

    def application(self, app="app"):
        return self.rest(f"partition/default/application/{self.namespace}-{app}") or {}

    def url(self, name=""):
        return f"/api/v1/namespaces/{self.namespace}/pods/{name}".removesuffix("/")

    def delete(self, name):
        self.plane.call("DELETE", self.url(name))

    def finish(self, name):
        self.plane.call("PATCH", self.url(name), {"metadata": {"annotations": {ENDS: "Succeeded"}}})

    def pods(self, prefix=""):
        named = {found["metadata"]["name"]: found for found in self.plane.items(self.url())}
        return {name: found for name, found in named.items() if name.startswith(prefix)}

    def placed(self, prefix=""):
        return {n: p["spec"]["nodeName"] for n, p in self.pods(prefix).items() if holds_capacity(p)}

    def reason(self, name):
        """The pod's PodScheduled condition, once that has a reason."""

        def with_reason():
            condition = scheduled(self.pods()[name])
            return condition.get("reason") and condition

        return eventually(with_reason)

    def events(self, name, namespace=None):
        """The note of one of its Events for each action."""
        return {one["action"]: one["note"] for one in self._events(name, namespace)}

    def notes(self, name):
        return [one["note"] for one in self._events(name)]

    def _events(self, name, namespace=None):
        path = f"/apis/events.k8s.io/v1/namespaces/{namespace or self.namespace}/events"
        found = self.plane.items(path)
        return [one for one in found if "action" in one and one["regarding"]["name"] == name]
