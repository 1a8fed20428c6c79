"""Shows waiting work to Ray's autoscaler. Every call here blocks.

A cluster has one request for resources, which anyone may overwrite. So ours is added to whatever
someone else has put there, and withdrawing ours restores theirs.
"""

import json
from typing import TypedDict

from raykorn.cluster.backends.ray.nodes import to_ray
from raykorn.cluster.node import private
from raykorn.protocol.messages import Demand


class LastRequest(TypedDict):
    """Kept in Ray's key-value store, so that the next supervisor knows which bundles are ours."""

    theirs: private.ResourceRequest  # the part that someone else had requested
    whole: list[str]  # the fingerprint of the request that we wrote: theirs and ours


def show_demand(cluster: str, demands: list[Demand]) -> None:
    kv_name = f"raykorn-{cluster}-demand"
    last: LastRequest | None = json.loads(private.kv_get(kv_name) or "null")
    if not (demands or last):
        return
    # This is slow to import, and the actors, which load this module too, never get here.
    from ray.autoscaler.sdk import request_resources

    current = private.requested_resources()
    # If the request is not the one that we wrote, someone has replaced it, and all of it is theirs.
    theirs = last["theirs"] if last and _fingerprint(current) == last["whole"] else current
    ours = [
        (to_ray(demand.resources), demand.selector)
        for demand in demands
        if private.is_valid_selector(demand.selector)
        for _ in range(demand.count)
    ]
    whole = [*theirs, *ours]
    if _fingerprint(whole) != _fingerprint(current):
        private.kv_put(kv_name, json.dumps(LastRequest(theirs=theirs, whole=_fingerprint(whole))))
        request_resources(
            bundles=[bundle for bundle, _ in whole],
            bundle_label_selectors=[selector for _, selector in whole] or None,
        )
    if not ours:
        private.kv_delete(kv_name)


def _fingerprint(request: private.ResourceRequest) -> list[str]:
    """The same for two requests of the same bundles, however Ray has stored them."""
    return sorted(
        repr(sorted((name, float(amount)) for name, amount in bundle.items()))
        for bundle, _ in request
    )
