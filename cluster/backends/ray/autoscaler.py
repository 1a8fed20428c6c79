"""Shows waiting work to Ray's autoscaler. Every call here blocks.

A cluster has one request for resources, which anyone may overwrite. So ours is added to whatever
someone else has put there, and taking ours back restores theirs.
"""

import json

from ray.autoscaler.sdk import request_resources

from raykorn.cluster.backends.ray.nodes import to_ray
from raykorn.cluster.node import private
from raykorn.protocol.messages import Demand


def show_demand(cluster: str, demands: list[Demand]) -> None:
    note = f"raykorn-{cluster}-demand"  # in Ray, so that a successor knows what is ours
    last = json.loads(private.recall(note) or "{}")
    if not (demands or last):
        return
    present = private.requested_resources()
    theirs = last["theirs"] if last and _key(present) == last["whole"] else present
    ours = [
        (to_ray(demand.resources), demand.selector)
        for demand in demands
        if private.is_valid_selector(demand.selector)
        for _ in range(demand.count)
    ]
    whole = [*theirs, *ours]
    if _key(whole) != _key(present):
        private.remember(note, json.dumps({"theirs": theirs, "whole": _key(whole)}))
        request_resources(
            bundles=[bundle for bundle, _ in whole],
            bundle_label_selectors=[selector for _, selector in whole] or None,
        )
    if not ours:
        private.remember(note, "")


def _key(request: private.Request) -> list[str]:
    """The same for two requests of the same bundles, however Ray has stored them."""
    return sorted(
        repr(sorted((name, float(amount)) for name, amount in bundle.items()))
        for bundle, _ in request
    )
