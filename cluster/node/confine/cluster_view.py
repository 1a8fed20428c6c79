"""Makes the grant look like the whole cluster, so that programs size themselves to it."""

from collections.abc import Callable
from typing import Any

import ray
import ray.autoscaler.sdk

from .grant import Amounts, counted, grant, is_counted

HEAD = "node:__internal_head__"  # the resource by which Ray's libraries find the head

# Ray's own functions, which `install` replaces.
_ray_cluster_resources, _ray_available_resources = ray.cluster_resources, ray.available_resources
_ray_nodes: Callable[[], list[dict[str, Any]]] = ray.nodes


def install() -> None:
    vars(ray).update(
        cluster_resources=_cluster_resources, available_resources=_available_resources, nodes=_nodes
    )
    vars(ray.autoscaler.sdk).update(request_resources=_request_nothing)


def free_in_bundles() -> list[Amounts]:
    """What is free in each of the grant's bundles. Ray's figures may be a moment old."""
    granted, free = grant(), _ray_available_resources()
    id = granted.group.id.hex()
    return [
        {name: free.get(f"{name}_group_{index}_{id}", 0) for name in granted.bundle}
        for index in range(len(granted.nodes))
    ]


def _cluster_resources() -> Amounts:
    return _uncounted(_ray_cluster_resources()) | _sum_of_bundles(len(grant().nodes))


def _available_resources() -> Amounts:
    group, bundle = grant().group, grant().bundle
    free = _ray_available_resources()
    free_in_grant = {name: free.get(f"{name}_group_{group.id.hex()}", 0) for name in bundle}
    return _uncounted(free) | counted(free_in_grant)


def _nodes() -> list[dict[str, Any]]:
    nodes = _ray_nodes()
    for node in nodes:
        granted_here = _sum_of_bundles(grant().nodes.count(node["NodeID"]))
        node["Resources"] = _uncounted(node["Resources"]) | granted_here
        # As on a Ray of its own, the head is where the program runs. Serve's controller needs that.
        node["Resources"].pop(HEAD, None)
        if node["NodeID"] == grant().nodes[0]:
            node["Resources"][HEAD] = 1.0
    return nodes


def _request_nothing(*_: object, **__: object) -> None:
    """More nodes would be of no use to a job that cannot leave its grant."""


def _sum_of_bundles(count: int) -> Amounts:
    return counted({name: amount * count for name, amount in grant().bundle.items()})


def _uncounted(resources: Amounts) -> Amounts:
    """The resources that the grant does not limit, which the program sees as they are."""
    return {
        name: amount
        for name, amount in resources.items()
        if "_group_" not in name and (name == "object_store_memory" or not is_counted(name))
    }
