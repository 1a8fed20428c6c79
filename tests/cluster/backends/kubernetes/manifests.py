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
