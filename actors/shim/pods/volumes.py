"""The constraints that a pod's volumes put on its node, and those that Raykorn cannot evaluate."""

from collections.abc import Iterator

from raykorn.actors.shim.pods.index import claim_names
from raykorn.actors.shim.pods.selection import node_terms
from raykorn.actors.shim.pods.state import State
from raykorn.protocol.filters import Requirement, Terms
from raykorn.protocol.kubernetes.objects import Pod, Volume

BOUND = "pv.kubernetes.io/bind-completed"
INLINE_DISKS = ("awsElasticBlockStore", "gcePersistentDisk", "iscsi", "rbd")  # they can conflict
_NEW, _OLD = "topology.kubernetes.io/", "failure-domain.beta.kubernetes.io/"
ZONE_LABELS = tuple(prefix + name for prefix in (_NEW, _OLD) for name in ("zone", "region"))


def reason_to_hold(state: State, pod: Pod) -> str:
    """Why the pod must stay pending, if it has a hard constraint that we cannot evaluate."""
    if pod.spec.resource_claims:
        return "it has resource claims, which Raykorn does not allocate"
    if inline := [kind for volume in pod.spec.volumes for kind in INLINE_DISKS if kind in volume]:
        return f"it has an inline {inline[0]} volume, whose conflicts Raykorn does not evaluate"
    for name in claim_names(pod):
        if (claim := state.claims.get(name)) is None or claim.metadata.deletion_timestamp:
            return f"its volume claim {name} {'is being deleted' if claim else 'does not exist'}"
        if not (BOUND in claim.metadata.annotations and claim.spec.volume_name in state.volumes):
            return f"its volume claim {name} is not bound, and Raykorn does not bind volumes"
    return ""


def terms(state: State, pod: Pod) -> Iterator[Terms]:
    """The node affinity of each of the pod's volumes. Every claim must be bound."""
    for name in claim_names(pod):
        volume = state.volumes[state.claims[name].spec.volume_name]
        if required := volume.spec.node_affinity.required:
            yield node_terms(required)
        yield from _zones(volume)


def exclusive_tags(state: State, pod: Pod) -> list[str]:
    """A tag for each claim that only one pod may use."""
    claims = ((name, state.claims.get(name)) for name in claim_names(pod))
    return [
        f"claim {name}" for name, c in claims if c and "ReadWriteOncePod" in c.spec.access_modes
    ]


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
