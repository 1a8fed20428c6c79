"""Raykorn on a control plane, under the RBAC that is shipped, and words to test it with."""

import json
import secrets

from tests.cluster.kubernetes.kubelet import ENDS, Kubelet, holds_room
from tests.cluster.kubernetes.plane import PODS
from tests.cluster.live import eventually

Y = "yunikorn.apache.org/"
MAPS = "/api/v1/namespaces/yunikorn/configmaps"


def configure(cluster, kubeconfig, lease=15):
    text = f"kubernetes: {{kubeconfig: {kubeconfig}, lease: {lease}}}\napi: {{port: 0}}"
    (cluster.folder / "ray-config.yaml").write_text(f"backend: kubernetes\n{text}")


def pod(name, cpu="1", labels=None, notes=None, **spec):
    container = {"name": "main", "image": "none", "resources": {"requests": {"cpu": str(cpu)}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}, "annotations": notes or {}},
        "spec": {"schedulerName": "yunikorn", "containers": [container], **spec},
    }


def node(name, cpu=4, labels=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels or {}},
        "spec": spec,
        "status": {"allocatable": {"cpu": str(cpu), "memory": "16Gi", "pods": "110"}},
    }


def gang(own, parameters="", **members):
    """The annotations of a pod of group `own`, in a gang with so many one-CPU members of each."""
    groups = [{"name": n, "minMember": k, "minResource": {"cpu": "1"}} for n, k in members.items()]
    return {
        f"{Y}task-group-name": own,
        f"{Y}task-groups": json.dumps(groups),
        f"{Y}schedulingPolicyParameters": parameters,
    }


def scheduled(found):
    conditions = found["status"].get("conditions", ())
    return next((one for one in conditions if one["type"] == "PodScheduled"), {})


class Bed:
    """Each test has a namespace and nodes of its own."""

    def __init__(self, plane, cluster):
        self.plane, self.cluster = plane, cluster
        self.kubelet = Kubelet(plane)
        self.space = "default"

    def enter(self, **notes):
        self.space = f"team-{secrets.token_hex(3)}"
        about = {"name": self.space, "annotations": {Y + key: text for key, text in notes.items()}}
        self.plane.create({"apiVersion": "v1", "kind": "Namespace", "metadata": about})

    def clear(self):
        jobs = f"/apis/batch/v1/namespaces/{self.space}/jobs"
        self.plane.call("DELETE", jobs, {"propagationPolicy": "Background"})

        def is_empty():
            spaces = {found["metadata"]["namespace"] for found in self.plane.items(PODS)}
            for space in spaces:
                self.plane.call("DELETE", f"/api/v1/namespaces/{space}/pods")
            return not spaces

        eventually(is_empty)
        self.plane.call("DELETE", "/api/v1/nodes")
        self.plane.call("DELETE", MAPS)
        self.kubelet.bound.clear()

    def check(self):
        assert self.cluster.get("/audit")["differences"] == []
        assert self.kubelet.overcommitted == []

    def add_nodes(self, count, cpu=4):
        names = [f"{self.space}-{secrets.token_hex(2)}-{n}" for n in range(count)]
        for name in names:
            self.kubelet.capacity[name] = cpu * 1000
            self.plane.create(node(name, cpu, {"kubernetes.io/hostname": name}))
        eventually(lambda: set(names) <= {one["name"] for one in self.cluster.get("/nodes")})
        return names

    def set_queues(self, text):
        manifest = {"metadata": {"name": "yunikorn-configs"}, "data": {"queues.yaml": text}}
        if any(one["metadata"]["name"] == "yunikorn-configs" for one in self.plane.items(MAPS)):
            self.plane.call("PUT", f"{MAPS}/yunikorn-configs", manifest)
        else:
            self.plane.call("POST", MAPS, manifest)

    def add(self, name, *arguments, app="app", labels=None, **fields):
        labels = {f"{Y}app-id": f"{self.space}-{app}", **(labels or {})}
        return self.plane.create(pod(name, *arguments, labels=labels, **fields), self.space)

    def url(self, name=""):
        return f"/api/v1/namespaces/{self.space}/pods/{name}".removesuffix("/")

    def delete(self, name):
        self.plane.call("DELETE", self.url(name))

    def finish(self, name):
        self.plane.call("PATCH", self.url(name), {"metadata": {"annotations": {ENDS: "Succeeded"}}})

    def pods(self, prefix=""):
        named = {found["metadata"]["name"]: found for found in self.plane.items(self.url())}
        return {name: found for name, found in named.items() if name.startswith(prefix)}

    def placed(self, prefix=""):
        return {n: p["spec"]["nodeName"] for n, p in self.pods(prefix).items() if holds_room(p)}

    def reason(self, name):
        """Once it has been given one."""
        return eventually(lambda: (c := scheduled(self.pods()[name])).get("reason") and c)

    def events(self, name, space=None):
        found = self.plane.items(f"/apis/events.k8s.io/v1/namespaces/{space or self.space}/events")
        return {e["action"]: e["note"] for e in found if e["regarding"]["name"] == name}
