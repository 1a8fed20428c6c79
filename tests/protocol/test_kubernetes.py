"""Pods' sizes, and YuniKorn's labels and annotations."""

import json

import msgspec
import pytest

from raykorn.protocol.errors import BadInput
from raykorn.protocol.kubernetes import contract, task_groups
from raykorn.protocol.kubernetes.objects import Namespace, Pod, PriorityClass
from raykorn.protocol.kubernetes.size import amounts, pod_size

Y = contract.DOMAIN


def pod(labels=None, annotations=None, status=None, **spec):
    about = {
        "namespace": "ns",
        "uid": "u1",
        "labels": labels or {},
        "annotations": annotations or {},
    }
    return msgspec.convert({"metadata": about, "spec": spec, "status": status or {}}, Pod)


def container(cpu, **fields):
    return {"name": "c", "resources": {"requests": {"cpu": str(cpu)}}, **fields}


def sidecar(cpu):
    return container(cpu, restartPolicy="Always")


def test_quantities_are_read_as_kubernetes_writes_them():
    given = {"cpu": "1500u", "memory": "1.5Gi", "a": "2k", "b": "1e3", "nvidia.com/gpu": "2"}
    expected = {"vcore": 2, "memory": 3 * 2**29, "a": 2000, "b": 1000, "nvidia.com/gpu": 2000}
    assert amounts(given) == expected
    with pytest.raises(BadInput, match="not a quantity"):
        amounts({"cpu": "1 core"})


RESIZING = {"containerStatuses": [container(2, allocatedResources={"cpu": "3"})]}
INFEASIBLE = {"conditions": [{"type": "PodResizePending", "reason": "Infeasible"}]}


@pytest.mark.parametrize(
    ("fields", "cpus"),
    [
        ({"containers": [container(1), container(2)]}, 3),
        ({"containers": [container(1)], "initContainers": [container(4), container(2)]}, 4),
        ({"containers": [container(1)], "initContainers": [sidecar(2), container(4)]}, 6),
        ({"containers": [container(1)], "initContainers": [container(4), sidecar(2)]}, 4),
        ({"containers": [container(3)], "initContainers": [container(4), sidecar(2)]}, 5),
        ({"containers": [container(1)], "resources": {"requests": {"cpu": "5"}}}, 5),
        ({"containers": [container(1)], "overhead": {"cpu": "1"}}, 2),
        ({"containers": [container(1)], "status": RESIZING}, 3),
        ({"containers": [container(9)], "status": RESIZING}, 9),
        ({"containers": [container(9)], "status": RESIZING | INFEASIBLE}, 2),
    ],
)
def test_a_pods_size(fields, cpus):
    assert pod_size(pod(**fields)) == {"pods": 1, "vcore": cpus * 1000}


def test_labels_and_annotations_have_their_precedence():
    labels = {f"{Y}app-id": "1", "applicationId": "3", "spark-app-selector": "4"}
    labels |= {f"{Y}queue": "1", "queue": "3"}
    named = pod(labels, {f"{Y}app-id": "2", f"{Y}queue": "2"})
    assert (contract.app_ids(named), contract.queues(named)) == ([*"1234"], [*"123"])
    assert contract.app_id(pod(), {}) == "yunikorn-ns-autogen"
    assert contract.app_id(pod(), {contract.UNIQUE_IDS: "true"}) == "ns-u1"
    assert contract.app_id(pod({"applicationId": "x-uniqueautogen"}), {}) == "x-u1"


@pytest.mark.parametrize("text", ["", "{", "[]", '{"user": 7}', '{"user": "a", "groups": [1]}'])
def test_a_user_that_cannot_be_read_is_nobody(text):
    assert contract.user_and_groups(pod(annotations={contract.USER: text})) == ("nobody", [])


def test_a_pods_preemption_annotation_overrides_that_of_its_priority_class():
    opts_out = {"metadata": {"annotations": {f"{Y}allow-preemption": "false"}}}
    its_class = msgspec.convert(opts_out, PriorityClass)
    assert not contract.is_preemptible(pod(), its_class)
    assert contract.is_preemptible(pod(annotations={f"{Y}allow-preemption": "true"}), its_class)


def test_the_older_quota_annotations_count_only_alone():
    def quota(**annotations):
        about = {"annotations": {f"{Y}namespace.{key}": text for key, text in annotations.items()}}
        tags = contract.namespace_tags(msgspec.convert({"metadata": about}, Namespace))
        return json.loads(tags["namespace.resourcequota"])["resources"]

    assert quota(**{"max.cpu": "2"}) == {"vcore": {"value": 2000}}
    assert quota(**{"max.cpu": "2"}, quota='{"memory": "1k"}') == {"memory": {"value": 1000}}


@pytest.mark.parametrize(
    "change",
    [
        {"MINMEMBER": 0},
        {"MINMEMBER": 10**6},
        {"minResource": {"cpu": "-1"}},
        {"minResource": {"memory": "8E"}},
        {"minResource": {"pods": "1"}},
        {"minResource": {"cpu": "1", "vcore": "1"}},
        {"name": None},
    ],
)
def test_task_groups_that_are_invalid_are_refused(change):
    def read(group):
        return task_groups.read_groups(pod(annotations={contract.TASK_GROUPS: json.dumps([group])}))

    valid = {"name": "a", "MINMEMBER": 2, "minResource": {"cpu": 1}}
    assert read(valid)[0].size == {"vcore": 1000, "pods": 1}
    with pytest.raises(BadInput):
        read(valid | change)
