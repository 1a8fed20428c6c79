"""Gets a pod's claims bound for the node that the core has granted it."""

from msgspec.structs import replace

from raykorn.actors.shim.pods.index import CLAIM, claim_names
from raykorn.actors.shim.pods.state import State
from raykorn.actors.shim.pods.storage import constraints
from raykorn.actors.shim.pods.storage.matching import Need, matches, smallest_first
from raykorn.actors.shim.pods.storage_catalog import reach_of
from raykorn.protocol.filters import meets
from raykorn.protocol.kubernetes import backend as k
from raykorn.protocol.kubernetes.objects import Pod
from raykorn.protocol.kubernetes.storage import SELECTED_NODE, ClaimRef, Volume, VolumeClaim
from raykorn.protocol.messages import SetNode


class CannotBind(Exception):
    """The pod's claims cannot be served on this node. The text says why."""


def bind_claims(state: State, pod: Pod, node: SetNode) -> list[str]:
    """Send whatever writes are still needed, and return the claims that are not bound yet.

    Call it again after each change to the claims. If it raises, it has sent nothing.
    """
    catalog, claims = state.storage, constraints.claims_of(state, pod)
    for claim in claims:
        if volume := catalog.volume_of(claim):
            if not meets(node.name, node.labels, reach_of(volume)):
                raise CannotBind(f"volume {volume.path} cannot be used on node {node.name}")
        elif claim.selected_node not in ("", node.name) and not claim.spec.volume_name:
            raise CannotBind(f"claim {claim.path} is being provisioned for {claim.selected_node}")
    for name in claim_names(pod):
        if name not in catalog.claims or catalog.claims[name].metadata.deletion_timestamp:
            raise CannotBind(f"claim {name} has been deleted")

    if undecided := smallest_first([claim for claim in claims if catalog.is_undecided(claim)]):
        chosen = next(matches(catalog, list(map(Need.of, undecided)), node), None)
        if chosen is None or not all(map(catalog.waits_for_a_pod, undecided)):
            raise CannotBind(f"node {node.name} has no volume or capacity left for its claims")
        for claim, volume in zip(undecided, chosen, strict=True):
            if volume:
                _reserve(state, pod, volume, claim)
            else:
                _select_node(state, pod, claim, node.name)
    unbound = [claim for claim in claims if not (claim.is_bound and catalog.volume_of(claim))]
    for claim in unbound:
        # The volume controller is slow to notice a volume that a user has reserved by name alone.
        volume = catalog.volume_of(claim)
        if volume and volume.spec.claim_ref and not volume.spec.claim_ref.uid:
            _reserve(state, pod, volume, claim)
    return [claim.path for claim in unbound]


def _reserve(state: State, pod: Pod, volume: Volume, claim: VolumeClaim) -> None:
    state.commands.append(k.ReserveVolume(volume, claim))
    reference = ClaimRef(claim.metadata.namespace, claim.metadata.name, claim.metadata.uid)
    state.storage.assume(volume, replace(volume, spec=replace(volume.spec, claim_ref=reference)))
    _tell_other_pods(state, pod, claim)


def _select_node(state: State, pod: Pod, claim: VolumeClaim, node: str) -> None:
    state.commands.append(k.SelectNode(claim, node))
    about = replace(claim.metadata, annotations=claim.metadata.annotations | {SELECTED_NODE: node})
    state.storage.assume(claim, replace(claim, metadata=about))
    _tell_other_pods(state, pod, claim)


def _tell_other_pods(state: State, pod: Pod, claim: VolumeClaim) -> None:
    """Those that share the claim must now go where its volume will be."""
    sharers = state.pods_with[CLAIM, claim.path]
    state.dirty_pods |= {uid: None for uid in sharers if uid != pod.metadata.uid}
