"""What a pod's volumes require of its node and of the other pods there."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from raykorn.actors.shim.pods.index import CLAIM, claim_names
from raykorn.actors.shim.pods.state import State
from raykorn.actors.shim.pods.storage.matching import Need, allowed_topologies, smallest_first
from raykorn.actors.shim.pods.storage_catalog import ANYWHERE, reach_of
from raykorn.protocol.filters import (
    ATTACHMENTS,
    EVERYWHERE,
    NODE_NAME,
    Avoid,
    Requirement,
    Terms,
    VolumeUse,
)
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.kubernetes.storage import Volume, VolumeClaim

_NEW, _OLD = "topology.kubernetes.io/", "failure-domain.beta.kubernetes.io/"
ZONE_LABELS = tuple(prefix + name for prefix in (_NEW, _OLD) for name in ("zone", "region"))


class OldDisk(NamedTuple):
    """A kind of disk from before CSI, which a CSI driver now provisions and attaches."""

    driver: str
    plugin: str  # its name as a class's provisioner, after `kubernetes.io/`
    field: str  # of a `VolumeSpec`
    id_key: str  # what names the disk in a pod's inline volume


OLD_DISKS = {  # by their keys in a pod's inline volume
    "awsElasticBlockStore": OldDisk(
        "ebs.csi.aws.com", "aws-ebs", "aws_elastic_block_store", "volumeID"
    ),
    "gcePersistentDisk": OldDisk(
        "pd.csi.storage.gke.io", "gce-pd", "gce_persistent_disk", "pdName"
    ),
    "azureDisk": OldDisk("disk.csi.azure.com", "azure-disk", "azure_disk", "diskURI"),
    "cinder": OldDisk("cinder.csi.openstack.org", "cinder", "cinder", "volumeID"),
    "vsphereVolume": OldDisk(
        "csi.vsphere.vmware.com", "vsphere-volume", "vsphere_volume", "volumePath"
    ),
}
_DRIVERS = {f"kubernetes.io/{disk.plugin}": disk.driver for disk in OLD_DISKS.values()}


def reason_to_hold(state: State, pod: Pod) -> str:
    """Why no node would do for the pod's claims now, or else an empty string."""
    catalog = state.storage
    for name, is_ephemeral in claim_names(pod).items():
        if (claim := catalog.claims.get(name)) is None or claim.metadata.deletion_timestamp:
            return f"its volume claim {name} {'is being deleted' if claim else 'does not exist'}"
        owners = (owner.get("uid") for owner in claim.metadata.owner_references)
        if is_ephemeral and pod.metadata.uid not in owners:
            return f"the claim {name} for its ephemeral volume belongs to something else"
        if claim.is_bound and claim.spec.volume_name not in catalog.volumes:
            return f"the volume {claim.spec.volume_name} of its claim {name} does not exist"
        if not (claim.is_bound or catalog.waits_for_a_pod(claim)):
            if claim.storage_class and claim.storage_class not in catalog.classes:
                return f"its volume claim {name} is not bound, and its storage class is not known"
            return f"its volume claim {name} is not bound yet"
    return ""


def claims_of(state: State, pod: Pod) -> list[VolumeClaim]:
    """Those that exist."""
    return list(filter(None, map(state.storage.claims.get, claim_names(pod))))


def terms(state: State, pod: Pod) -> Iterator[Terms]:
    """The node affinity of each of its claims that is in no pool. The pod must not be held."""
    catalog = state.storage
    for claim in claims_of(state, pod):
        reach = ANYWHERE
        if volume := catalog.volume_of(claim):
            reach = reach_of(volume)
            yield from _zones(volume)
        elif claim.selected_node:
            reach = ((Requirement(NODE_NAME, "In", (claim.selected_node,)),),)
        elif catalog.simply_provisions(claim.storage_class):
            reach = allowed_topologies(catalog.classes[claim.storage_class])
        if reach != ANYWHERE:
            yield reach


def pooled_needs(state: State, pod: Pod) -> tuple[Need, ...]:
    """Of the pod's claims for which it matters what volumes or capacity a node has left."""
    catalog = state.storage
    pooled = [
        claim
        for claim in claims_of(state, pod)
        if catalog.waits_for_a_pod(claim)
        and catalog.is_undecided(claim)
        and not catalog.simply_provisions(claim.storage_class)
    ]
    return tuple(map(Need.of, smallest_first(pooled)))


def attachments(state: State, pod: Pod) -> tuple[VolumeUse, ...]:
    """A claim that no other pod uses has no name here, so that like pods have equal asks."""
    if not pod.spec.volumes:
        return ()
    uses = []
    for claim in claims_of(state, pod):
        if driver := _driver_of(state, claim):
            is_shared = len(state.pods_with[CLAIM, claim.path]) > 1
            uses.append(VolumeUse(ATTACHMENTS + driver, claim.path if is_shared else ""))
    inline = (
        VolumeUse(ATTACHMENTS + disk.driver, f"disk {volume[key].get(disk.id_key)}")
        for volume in pod.spec.volumes
        for key, disk in OLD_DISKS.items()
        if key in volume
    )
    return (*uses, *dict.fromkeys(inline))


def tags(state: State, pod: Pod) -> Iterator[str]:
    """For the volumes that other pods may be unable to share."""
    yield from _exclusive_claims(state, pod)
    for disk, is_writer in _inline_disks(pod):
        yield disk
        if is_writer:
            yield f"writer of {disk}"


def conflicts(state: State, pod: Pod) -> Iterator[Avoid]:
    for tag in _exclusive_claims(state, pod):
        yield Avoid(tag, EVERYWHERE, "its ReadWriteOncePod volume, which is in use")
    for disk, is_writer in _inline_disks(pod):  # only readers share a disk
        tag = disk if is_writer else f"writer of {disk}"
        yield Avoid(tag, NODE_NAME, "its inline disk, which another pod uses")


def _exclusive_claims(state: State, pod: Pod) -> Iterator[str]:
    for claim in claims_of(state, pod):
        if "ReadWriteOncePod" in claim.spec.access_modes:
            yield f"claim {claim.path}"


def _inline_disks(pod: Pod) -> Iterator[tuple[str, bool]]:
    """The name of each, and whether the pod has it for writing. An EBS disk is never shared."""
    volume: dict[str, Any]
    for volume in pod.spec.volumes:
        if disk := volume.get("awsElasticBlockStore"):
            yield f"ebs {disk.get('volumeID')}", True
        elif disk := volume.get("gcePersistentDisk"):
            yield f"gce {disk.get('pdName')}", not disk.get("readOnly")
        elif disk := volume.get("iscsi"):
            yield f"iscsi {disk.get('iqn')}", not disk.get("readOnly")
        elif disk := volume.get("rbd"):
            for monitor in disk.get("monitors") or ():
                name = f"rbd {monitor} {disk.get('pool')} {disk.get('image')}"
                yield name, not disk.get("readOnly")


def _driver_of(state: State, claim: VolumeClaim) -> str:
    """The CSI driver that attaches the claim's volume, or will. Empty if there is none."""
    if volume := state.storage.volume_of(claim):
        old = (disk.driver for disk in OLD_DISKS.values() if getattr(volume.spec, disk.field))
        return volume.spec.csi.driver if volume.spec.csi else next(old, "")
    found = state.storage.classes.get(claim.storage_class)
    return _DRIVERS.get(found.provisioner, found.provisioner) if found and found.provisions else ""


def _zones(volume: Volume) -> Iterator[Terms]:
    """Older volumes name their zones in labels. A node with no such label passes."""
    unlabelled = tuple(Requirement(label, "DoesNotExist") for label in ZONE_LABELS)
    for label in ZONE_LABELS:
        if zones := tuple(filter(None, volume.metadata.labels.get(label, "").split("__"))):
            newer = (
                Requirement(label, "DoesNotExist"),
                Requirement(label.replace(_OLD, _NEW), "In", zones),
            )
            yield ((Requirement(label, "In", zones),), newer, unlabelled)
