"""Builds the pods and nodes that the tests create, and reads a pod's status."""

import json

YUNIKORN = "yunikorn.apache.org/"  # the prefix of its labels and annotations


def pod(name, cpu="1", labels=None, annotations=None, **spec):
    container = {"name": "main", "image": "none", "resources": {"requests": {"cpu": str(cpu)}}}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": labels or {}, "annotations": annotations or {}},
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
    """The annotations of a pod of task group `own`. `members` counts each group's one-CPU pods."""
    groups = [{"name": n, "minMember": k, "minResource": {"cpu": "1"}} for n, k in members.items()]
    return {
        f"{YUNIKORN}task-group-name": own,
        f"{YUNIKORN}task-groups": json.dumps(groups),
        f"{YUNIKORN}schedulingPolicyParameters": parameters,
    }


def scheduled(found):
    """A pod's PodScheduled condition, which is empty until it has one."""
    conditions = found["status"].get("conditions", ())
    return next((one for one in conditions if one["type"] == "PodScheduled"), {})


def with_template(kind, name, labels=None, annotations=None, replicas=1, **spec):
    """A controller of one-CPU pods, which name no scheduler."""
    labels = {"name": name, **(labels or {})}
    template = pod(name, labels=labels, annotations=annotations, **spec)
    template = {"metadata": template["metadata"], "spec": template["spec"]}
    del template["metadata"]["name"], template["spec"]["schedulerName"]
    version, body = "apps/v1", {"selector": {"matchLabels": labels}, "template": template}
    if kind in ("Job", "CronJob"):
        template["spec"]["restartPolicy"] = "Never"
        version, body = "batch/v1", {"template": template, "parallelism": replicas}
    elif kind != "DaemonSet":
        body["replicas"] = replicas
    if kind == "CronJob":
        body = {"schedule": "0 0 29 2 *", "jobTemplate": {"spec": body}}
    elif kind == "ReplicationController":
        version, body["selector"] = "v1", labels
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": body}


def priority_class(name, value=0, annotations=None):
    metadata = {"name": name, "annotations": annotations or {}}
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    return kind | {"metadata": metadata, "value": value}


def storage(kind, name, **fields):
    return {"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}, **fields}


def storage_class(name, provisioner="kubernetes.io/no-provisioner", zones=(), **fields):
    """Its claims wait for their first pod."""
    allowed = [{"matchLabelExpressions": [{"key": "zone", "values": list(zones)}]}] if zones else []
    fields = {"volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": allowed} | fields
    return storage("StorageClass", name, provisioner=provisioner, **fields)


def volume(name, class_name, size="1Gi", on=None, driver="test.csi", **spec):
    """`on` is the label and value of the nodes that can use it."""
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": driver, "volumeHandle": name},
    } | spec
    spec |= {"storageClassName": class_name, "capacity": {"storage": size}}
    if on:
        term = {"matchExpressions": [{"key": on[0], "operator": "In", "values": [on[1]]}]}
        spec["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
    kind = {"apiVersion": "v1", "kind": "PersistentVolume"}
    return kind | {"metadata": {"name": name}, "spec": spec}


def claim(name, class_name, size="1Gi", **spec):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}} | spec
    kind = {"apiVersion": "v1", "kind": "PersistentVolumeClaim"}
    return kind | {"metadata": {"name": name}, "spec": spec | {"storageClassName": class_name}}


def mounts(*claims):
    """A pod's `volumes`."""
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
