"""Shows waiting work to Ray's autoscaler. Every call here blocks.

A cluster has one request for resources, which anyone may overwrite. So ours is added to whatever
someone else has put there, and withdrawing ours restores theirs.
"""

import json
import time

from typing_extensions import NotRequired, TypedDict

from raykorn.cluster.backends.ray.nodes import to_ray
from raykorn.cluster.backends.ray.request_search import Request, RequestSearch
from raykorn.cluster.node import private
from raykorn.protocol.messages import Demand


class LastRequest(TypedDict):
    """Kept in Ray's key-value store, so that the next supervisor knows which bundles are ours."""

    theirs: private.ResourceRequest  # the part that someone else had requested
    whole: list[str]  # the fingerprint of the request that we wrote: theirs and ours
    before: NotRequired[list[str]]  # that of the request before, which stays if our write fails


class Autoscaler:
    def __init__(self, cluster: str, default_memory: int) -> None:
        self._cluster = cluster
        self._search = RequestSearch(default_memory)
        self._written_at = 0  # the version of Ray's cluster state that first had our last request

    def show(self, demands: list[Demand]) -> None:
        demands = [demand for demand in demands if private.is_valid_selector(demand.selector)]
        if not private.is_autoscaler_v2():
            _write_request(self._cluster, self._search.without_default_memory(demands))
            return
        accepted = private.request_is_accepted(self._written_at) if demands else None
        request = self._search.next_request(demands, accepted, time.monotonic())
        if _write_request(self._cluster, request):
            self._written_at = private.cluster_state_version()


def withdraw_request(cluster: str) -> None:
    _write_request(cluster, Request())


def _write_request(cluster: str, request: Request) -> bool:
    """Returns whether the cluster's request has changed."""
    kv_name = f"raykorn-{cluster}-demand"
    last: LastRequest | None = json.loads(private.kv_get(kv_name) or "null")
    if not (request or last):
        return False
    current = private.requested_resources()
    # If the request is not the one that we wrote, someone has replaced it, and all of it is theirs.
    # An earlier release left selectors out of the fingerprint.
    forms = _fingerprint(current), _fingerprint([(bundle, {}) for bundle, _ in current])
    is_ours = last and (last["whole"] in forms or last.get("before") == forms[0])
    theirs = last["theirs"] if last and is_ours else current
    whole = [*theirs, *_as_ray_stores_it(request)]
    record = LastRequest(theirs=theirs, whole=_fingerprint(whole), before=forms[0])
    if has_changed := record["whole"] != forms[0]:
        private.kv_put(kv_name, json.dumps(record))
        private.request_resources(whole)
    if not request:
        private.kv_delete(kv_name)
    return has_changed


def _as_ray_stores_it(request: Request) -> private.ResourceRequest:
    bundles: private.ResourceRequest = []
    for bundle, count in request.items():
        labels = bundle.selector if private.is_autoscaler_v2() else ()  # v1 drops them
        selector = {name: f"in({value})" for name, value in labels}
        bundles += [(to_ray(dict(bundle.resources)), selector)] * count
    return bundles


def _fingerprint(request: private.ResourceRequest) -> list[str]:
    """The same for two requests of the same bundles, however Ray has ordered them."""
    return sorted(
        repr(sorted((name, float(amount)) for name, amount in bundle.items()))
        + (repr(sorted(selector.items())) if selector else "")
        for bundle, selector in request
    )
