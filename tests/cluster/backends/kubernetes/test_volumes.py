"""Volume binding, with Kubernetes' own volume controller. A class is named for its namespace."""

import pytest

from tests.cluster.backends.kubernetes.manifests import (
    claim,
    mounts,
    storage,
    storage_class,
    volume,
    with_template,
)
from tests.cluster.backends.kubernetes.provisioner import give_up, provision, selected_node
from tests.support import eventually

pytestmark = pytest.mark.ray

HOST = "kubernetes.io/hostname"


def phases(kube):
    """Of the test's volumes, by their names without the namespace's."""
    found = kube.plane.items("/api/v1/persistentvolumes")
    ours = (one for one in found if one["spec"]["storageClassName"] == kube.namespace)
    return {
        one["metadata"]["name"].removeprefix(f"{kube.namespace}-"): one["status"]["phase"]
        for one in ours
    }


def test_a_pod_goes_to_the_smallest_free_volume_that_fits_its_claim(kube):
    name, (near, far) = kube.namespace, kube.add_nodes(2)
    kube.create(storage_class(name), claim("data", name, "2Gi"))
    for size, where in (("1", near), ("3", far), ("4", far)):
        kube.create(volume(f"{name}-{size}", name, f"{size}Gi", (HOST, where)))
    eventually(lambda: set(phases(kube).values()) == {"Available"})
    kube.add("user", volumes=mounts("data"))
    assert eventually(kube.placed) == {"user": far}
    assert phases(kube) == {"1": "Available", "3": "Bound", "4": "Available"}


def test_a_stateful_set_takes_each_volume_once_and_then_waits_for_another(kube):
    name, nodes = kube.namespace, kube.add_nodes(3)
    kube.create(storage_class(name))
    for number in (0, 1):
        kube.create(volume(f"{name}-{number}", name, on=(HOST, nodes[number])))
    servers = with_template("StatefulSet", "db", replicas=3)
    servers["spec"] |= {"podManagementPolicy": "Parallel"}
    kube.create(servers | {"spec": servers["spec"] | {"volumeClaimTemplates": [claim("d", name)]}})
    eventually(lambda: len(kube.placed()) == 2 and len(kube.pods()) == 3)
    (waiting,) = kube.pods().keys() - kube.placed().keys()
    eventually(lambda: "volume" in kube.reason(waiting)["message"])

    kube.create(volume(f"{name}-2", name, on=(HOST, nodes[2])))
    eventually(lambda: sorted(kube.placed().values()) == sorted(nodes))


def test_a_claim_that_binds_at_once_holds_its_pod_until_it_has_a_volume(kube):
    name, data = kube.namespace, claim("data", kube.namespace)
    kube.add_nodes(1)
    kube.create(storage_class(name, "test.csi", volumeBindingMode="Immediate"), data)
    kube.add("user", volumes=mounts("data"))
    eventually(lambda: "not bound yet" in kube.reason("user")["message"])
    kube.create(volume(name, name, claimRef={"namespace": name, "name": "data"}))
    kube.plane.call("PATCH", kube.url_of(data), {"spec": {"volumeName": name}})
    eventually(kube.placed)


def test_a_provisioner_is_asked_for_an_allowed_node_and_for_another_if_it_fails(kube):
    name, data = kube.namespace, claim("data", kube.namespace)
    kube.add_nodes(2, labels={"zone": "a"})
    allowed = kube.add_nodes(2, cpu=1, labels={"zone": "b"})
    kube.create(storage_class(name, "test.csi", zones="b"), data)
    kube.add("user", volumes=mounts("data"))
    first = give_up(kube, data)
    assert first in eventually(lambda: kube.events("user").get("PodVolumesBindFailure"))
    kube.add("other", nodeSelector={HOST: first})  # it fits only if the allocation was given back
    eventually(lambda: kube.placed("other"))

    second = provision(kube, data)
    assert {first, second} == set(allowed)
    assert eventually(lambda: kube.placed("user")) == {"user": second}


def test_a_volume_that_never_comes_gives_the_allocation_back(kube):
    kube.set_config({"service.volumeBindTimeout": "2s"})
    kube.add_nodes(1, cpu=1)
    data = claim("data", kube.namespace)
    kube.create(storage_class(kube.namespace, "test.csi"), data)
    kube.add("user", volumes=mounts("data"))
    selected_node(kube, data)
    kube.add("other")
    assert list(eventually(kube.placed)) == ["other"]
    assert "within 2s" in eventually(lambda: kube.events("user").get("PodVolumesBindFailure"))


def test_reported_capacity_and_attach_limits_keep_pods_off_a_node(kube):
    name, (roomy, full) = kube.namespace, kube.add_nodes(2)
    kube.create(
        storage_class(name, name), storage("CSIDriver", name, spec={"storageCapacity": True})
    )
    for where, size in ((roomy, "10Gi"), (full, "1Gi")):
        fields = {"storageClassName": name, "nodeTopology": {"matchLabels": {HOST: where}}}
        kube.create(storage("CSIStorageCapacity", where, capacity=size, **fields))
    driver = {"name": name, "nodeID": roomy, "allocatable": {"count": 1}}
    kube.create(storage("CSINode", roomy, spec={"drivers": [driver]}))
    first, second = claim("a", name, "2Gi"), claim("b", name, "2Gi")
    kube.create(first, second)
    kube.add("a", volumes=mounts("a"))
    assert provision(kube, first, driver=name) == roomy
    eventually(kube.placed)
    kube.add("b", volumes=mounts("b"))
    assert "volume" in kube.reason("b")["message"]
    kube.finish("a")
    assert selected_node(kube, second) == roomy


def test_ephemeral_volumes_and_inline_disks_are_served(kube):
    name = kube.namespace
    kube.add_nodes(1)
    kube.create(storage_class(name), volume(name, name))
    template = {"volumeClaimTemplate": {"spec": claim("", name)["spec"]}}
    kube.add("scratch", volumes=[{"name": "v", "ephemeral": template}])
    kube.add("inline", volumes=[{"name": "v", "awsElasticBlockStore": {"volumeID": "vol-0"}}])
    eventually(lambda: len(kube.placed()) == 2)
    assert phases(kube) == {name: "Bound"}
