"""Makes the grant look like the whole cluster, so that programs size themselves to it."""

from collections.abc import Callable
from typing import Any

import ray
import ray.autoscaler.sdk

from .grant import Amounts, counted, grant

_ray_totals, _ray_free = ray.cluster_resources, ray.available_resources
_ray_nodes: Callable[[], list[dict[str, Any]]] = ray.nodes


def install() -> None:
    vars(ray).update(cluster_resources=_totals, available_resources=_free, nodes=_nodes)
    vars(ray.autoscaler.sdk).update(request_resources=_request_nothing)


def _totals() -> Amounts:
    return _uncounted(_ray_totals()) | _bundles(len(grant().nodes))


def _free() -> Amounts:
    group, bundle, _ = grant()
    free = _ray_free()
    ours = {name: free.get(f"{name}_group_{group.id.hex()}", 0) for name in bundle}
    return _uncounted(free) | counted(ours)


def _nodes() -> list[dict[str, Any]]:
    nodes = _ray_nodes()
    for node in nodes:
        ours = _bundles(grant().nodes.count(node["NodeID"]))
        node["Resources"] = _uncounted(node["Resources"]) | ours
    return nodes


def _request_nothing(*_: Any, **__: Any) -> None:
    """More nodes would be of no use to a job that cannot leave its grant."""


def _bundles(count: int) -> Amounts:
    return counted({name: amount * count for name, amount in grant().bundle.items()})


def _uncounted(resources: Amounts) -> Amounts:
    return {
        name: amount
        for name, amount in resources.items()
        if "_group_" not in name and (name == "object_store_memory" or not counted({name: 1}))
    }
