"""The fields of Kubernetes' storage objects that scheduling needs."""

from typing import Any

from msgspec import field

from raykorn.protocol.kubernetes.objects import (
    LabelSelector,
    NodeSelector,
    Object,
    Part,
    Quantities,
    ResourceRequirements,
)
from raykorn.protocol.kubernetes.size import parse_quantity

# The annotations through which the scheduler and the volume controller speak to each other.
BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
OLD_CLASS_NAME = "volume.beta.kubernetes.io/storage-class"  # it overrides `storageClassName`


class ClaimSpec(Part):
    volume_name: str = ""
    access_modes: list[str] = []
    storage_class_name: str = ""
    resources: ResourceRequirements = field(default_factory=ResourceRequirements)
    selector: LabelSelector | None = None
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""


class Phase(Part):
    phase: str = ""


class VolumeClaim(Object):
    spec: ClaimSpec = field(default_factory=ClaimSpec)

    @property
    def storage_class(self) -> str:
        return self.metadata.annotations.get(OLD_CLASS_NAME, self.spec.storage_class_name)

    @property
    def size(self) -> int:
        return parse_quantity(self.spec.resources.requests.get("storage", "0"))

    @property
    def is_bound(self) -> bool:
        return bool(self.spec.volume_name) and BIND_COMPLETED in self.metadata.annotations

    @property
    def selected_node(self) -> str:
        """The node for which a provisioner has been asked to make its volume."""
        return self.metadata.annotations.get(SELECTED_NODE, "")


class VolumeAffinity(Part):
    required: NodeSelector | None = None


class ClaimRef(Part):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class CsiSource(Part):
    driver: str = ""


class VolumeSpec(Part):
    node_affinity: VolumeAffinity = field(default_factory=VolumeAffinity)
    access_modes: list[str] = []
    storage_class_name: str = ""
    capacity: Quantities = {}
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""
    claim_ref: ClaimRef | None = None
    csi: CsiSource | None = None
    # The older kinds of disk, which a CSI driver now attaches.
    aws_elastic_block_store: Any = None
    gce_persistent_disk: Any = None
    azure_disk: Any = None
    cinder: Any = None
    vsphere_volume: Any = None


class Volume(Object):
    spec: VolumeSpec = field(default_factory=VolumeSpec)
    status: Phase = field(default_factory=Phase)

    @property
    def storage_class(self) -> str:
        return self.metadata.annotations.get(OLD_CLASS_NAME, self.spec.storage_class_name)

    @property
    def size(self) -> int:
        return parse_quantity(self.spec.capacity.get("storage", "0"))

    @property
    def claim(self) -> str:
        """The namespace/name of the claim that it is reserved for, if any."""
        reference = self.spec.claim_ref
        return f"{reference.namespace}/{reference.name}" if reference else ""

    @property
    def is_free(self) -> bool:
        is_taken = self.spec.claim_ref or self.metadata.deletion_timestamp
        return self.status.phase == "Available" and not is_taken


class TopologyExpression(Part):
    key: str
    values: list[str] = []


class TopologyTerm(Part):
    match_label_expressions: list[TopologyExpression] = []


class StorageClass(Object):
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: list[TopologyTerm] = []

    @property
    def waits_for_a_pod(self) -> bool:
        return self.volume_binding_mode == "WaitForFirstConsumer"

    @property
    def provisions(self) -> bool:
        return self.provisioner not in ("", "kubernetes.io/no-provisioner")


class DriverSpec(Part):
    storage_capacity: bool = False


class CsiDriver(Object):
    spec: DriverSpec = field(default_factory=DriverSpec)


class StorageCapacity(Object):
    """What a driver could still provision for some nodes: a CSIStorageCapacity."""

    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: str | None = None
    maximum_volume_size: str | None = None

    @property
    def size(self) -> int:
        """Of the largest volume that it could provision."""
        return parse_quantity(self.maximum_volume_size or self.capacity or "-1")


class Allocatable(Part):
    count: int | None = None


class NodeDriver(Part):
    name: str
    allocatable: Allocatable = field(default_factory=Allocatable)


class CsiNodeSpec(Part):
    drivers: list[NodeDriver] | None = None


class CsiNode(Object):
    """It has its node's name."""

    spec: CsiNodeSpec = field(default_factory=CsiNodeSpec)


StorageObject = VolumeClaim | Volume | StorageClass | CsiDriver | StorageCapacity | CsiNode
