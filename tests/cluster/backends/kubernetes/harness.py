"""Drives Raykorn on a real control plane, under the RBAC that is shipped."""

import secrets

from tests.cluster.backends.kubernetes.kubelet import ENDS, Kubelet, holds_capacity
from tests.cluster.backends.kubernetes.manifests import YUNIKORN, node, pod, scheduled
from tests.support import eventually

CONFIG_MAPS = "/api/v1/namespaces/yunikorn/configmaps"


def configure(cluster, kubeconfig):
    text = f"kubernetes: {{kubeconfig: {kubeconfig}}}\napi: {{port: 0}}"
    (cluster.folder / "ray-config.yaml").write_text(f"backend: kubernetes\n{text}")


class Harness:
    """Each test has a namespace and nodes of its own."""

    def __init__(self, plane, cluster):
        self.plane, self.cluster = plane, cluster
        self.kubelet = Kubelet(plane)
        self.namespace = "default"

    def new_namespace(self, **annotations):
        self.namespace = f"team-{secrets.token_hex(3)}"
        metadata = {
            "name": self.namespace,
            "annotations": {YUNIKORN + key: text for key, text in annotations.items()},
        }
        self.plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})

    def clear(self):
        jobs = f"/apis/batch/v1/namespaces/{self.namespace}/jobs"
        self.plane.call("DELETE", jobs, {"propagationPolicy": "Background"})

        self.plane.delete_pods_and_nodes()
        self.plane.call("DELETE", CONFIG_MAPS)
        self.kubelet.bound.clear()

    def check(self):
        self.cluster.audit()
        assert self.kubelet.overcommitted == []

    def add_nodes(self, count, cpu=4):
        names = [f"{self.namespace}-{secrets.token_hex(2)}-{n}" for n in range(count)]
        for name in names:
            self.kubelet.capacity[name] = cpu * 1000
            self.plane.create(node(name, cpu, {"kubernetes.io/hostname": name}))
        eventually(lambda: set(names) <= {one["name"] for one in self.cluster.get("/nodes")})
        return names

    def set_queues(self, text):
        manifest = {"metadata": {"name": "yunikorn-configs"}, "data": {"queues.yaml": text}}
        if any(
            one["metadata"]["name"] == "yunikorn-configs" for one in self.plane.items(CONFIG_MAPS)
        ):
            self.plane.call("PUT", f"{CONFIG_MAPS}/yunikorn-configs", manifest)
        else:
            self.plane.call("POST", CONFIG_MAPS, manifest)

    def add(self, name, *arguments, app="app", labels=None, **fields):
        labels = {f"{YUNIKORN}app-id": f"{self.namespace}-{app}", **(labels or {})}
        return self.plane.create(pod(name, *arguments, labels=labels, **fields), self.namespace)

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
        found = self.plane.items(
            f"/apis/events.k8s.io/v1/namespaces/{namespace or self.namespace}/events"
        )
        return {e["action"]: e["note"] for e in found if e["regarding"]["name"] == name}
