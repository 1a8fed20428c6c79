"""The events that the actors get from the API server, and the commands that they send to it.

A pod's name is `namespace/name`. Every write names the pod's UID, so it cannot change a later pod
of the same name.
"""

from collections.abc import Mapping
from typing import NamedTuple

from raykorn.protocol.kubernetes.objects import Object, Pod
from raykorn.protocol.kubernetes.storage import Volume, VolumeClaim
from raykorn.protocol.queues.config import PartitionConfig


class Configured(NamedTuple):
    """The contents of YuniKorn's ConfigMaps."""

    config: PartitionConfig  # the queues
    text: str  # the queues.yaml that `config` came from
    options: dict[str, str]  # the other keys
    source: Object | None = None  # the ConfigMap that has the queues


class Misconfigured(NamedTuple):
    """The ConfigMaps are invalid."""

    error: str
    source: Object | None = None  # the ConfigMap to tell


class Listing(NamedTuple):
    """Every watched object. The shim gets this once, when this instance acquires the Lease."""

    objects: list[Object]
    settings: Configured | Misconfigured | None = None


class Changed(NamedTuple):
    """An object was added or modified."""

    object: Object


class Deleted(NamedTuple):
    object: Object  # its last state


class BindFailed(NamedTuple):
    """The pod is known not to be bound."""

    uid: str
    cause: str


class CreateFailed(NamedTuple):
    """The API server refused to create a placeholder pod."""

    name: str
    cause: str


class StorageWriteFailed(NamedTuple):
    """The API server refused a `ReserveVolume` or a `SelectNode`, and not for a newer version."""

    uid: str  # of the volume or the claim that was to be changed
    cause: str


Event = (
    Configured
    | Misconfigured
    | Listing
    | Changed
    | Deleted
    | BindFailed
    | CreateFailed
    | StorageWriteFailed
)


class Bind(NamedTuple):
    pod: Pod
    node: str
    annotations: Mapping[str, str] = {}  # the pod gets these too


class ReserveVolume(NamedTuple):
    """Have the volume controller bind the two, unless the volume has changed since."""

    volume: Volume
    claim: VolumeClaim


class SelectNode(NamedTuple):
    """Have a volume provisioned for this node, unless the claim has changed since."""

    claim: VolumeClaim
    node: str


class Create(NamedTuple):
    """Create a placeholder pod."""

    name: str
    manifest: bytes  # JSON


class Delete(NamedTuple):
    name: str
    uid: str = ""  # may be empty only for a placeholder; then any pod of that name is deleted
    is_orphan: bool = False  # if so, it is deleted only while this instance holds the Lease


class SetUnscheduled(NamedTuple):
    """Set the pod's PodScheduled condition to False, unless the pod has changed since."""

    pod: Pod
    reason: str
    message: str
    fails: bool = False  # also give it the phase Failed
    annotations: Mapping[str, str] = {}  # the pod gets these too


class RecordEvent(NamedTuple):
    """Create a Kubernetes Event."""

    about: Object
    reason: str
    note: str
    warns: bool = False  # its type is Warning, and not Normal
    action: str = ""


Command = Bind | ReserveVolume | SelectNode | Create | Delete | SetUnscheduled | RecordEvent
