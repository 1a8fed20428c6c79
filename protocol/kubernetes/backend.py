"""What the shim and the placeholder manager hear from the API server, and ask of it.

A pod's name is `namespace/name`. Every write names the pod's UID, so it cannot hit a successor.
"""

from typing import NamedTuple

from raykorn.protocol.kubernetes.objects import Object, Pod
from raykorn.protocol.queues.config import PartitionConfig


class Configured(NamedTuple):
    """What the ConfigMaps say."""

    config: PartitionConfig
    text: str
    options: dict[str, str]
    source: Object | None = None  # the ConfigMap that has the queues


class Listing(NamedTuple):
    """All that there is. It comes once, when this instance has the Lease."""

    objects: list[Object]
    settings: Configured | None = None


class Changed(NamedTuple):
    object: Object


class Deleted(NamedTuple):
    object: Object


class BindFailed(NamedTuple):
    """The pod is known not to be bound."""

    uid: str
    cause: str


class CreateFailed(NamedTuple):
    name: str
    cause: str


Event = Configured | Listing | Changed | Deleted | BindFailed | CreateFailed


class Bind(NamedTuple):
    pod: Pod
    node: str


class Create(NamedTuple):
    name: str
    manifest: bytes


class Delete(NamedTuple):
    name: str
    uid: str = ""  # with none: whichever has the name, which only a placeholder can
    is_orphan: bool = False  # only the holder of the Lease may judge so


class SetUnscheduled(NamedTuple):
    """Skipped if the pod has changed since."""

    pod: Pod
    reason: str
    message: str
    fails: bool = False  # also give it the phase Failed


class Announce(NamedTuple):
    """A Kubernetes Event."""

    about: Object
    reason: str
    note: str
    warns: bool = False
    action: str = ""


Command = Bind | Create | Delete | SetUnscheduled | Announce
