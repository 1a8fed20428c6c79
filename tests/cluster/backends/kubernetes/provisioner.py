"""Stands in for a CSI driver's provisioner. The real volume controller does the rest."""

from tests.cluster.backends.kubernetes.manifests import volume
from tests.support import eventually

SELECTED_NODE = "volume.kubernetes.io/selected-node"


def selected_node(kube, claim):
    """Waits until the scheduler has named one."""
    return eventually(lambda: kube.get(claim)["metadata"].get("annotations", {}).get(SELECTED_NODE))


def provision(kube, claim, driver="test.csi"):
    """Make a volume on the node that the scheduler has named, and return that node."""
    node, about = selected_node(kube, claim), kube.get(claim)["metadata"]
    reference = {key: about[key] for key in ("namespace", "name", "uid")}
    name, class_name = f"pvc-{about['uid']}", claim["spec"]["storageClassName"]
    size = claim["spec"]["resources"]["requests"]["storage"]
    kube.create(
        volume(name, class_name, size, ("kubernetes.io/hostname", node), driver, claimRef=reference)
    )
    return node


def give_up(kube, claim):
    """Tell the scheduler that the node cannot be served, and return that node."""
    node = selected_node(kube, claim)
    kube.plane.call(
        "PATCH", kube.url_of(claim), {"metadata": {"annotations": {SELECTED_NODE: None}}}
    )
    return node
