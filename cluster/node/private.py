"""Every use of Ray's internals. Each has a test that fails if Ray moves it.

This module is also shipped to nodes that have no Raykorn, so it imports only Ray.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray._private import state, worker
from ray.experimental import internal_kv

Amounts = dict[str, float]
ResourceRequest = list[tuple[Amounts, dict[str, str]]]  # bundles, each with its label selector
Options = dict[str, Any]  # keyword arguments for Ray

WITHOUT_ENV_HOOK = {"_skip_env_hook": True}  # makes `ray.init` ignore RAY_RUNTIME_ENV_HOOK
_LABEL_OPERATOR_IN = 1


class RayNode(NamedTuple):
    id: str
    name: str  # its address, unless it was given a name
    address: str
    hostname: str
    resources: Amounts
    labels: dict[str, str]


def start_node(options: Options, on_address: Callable[[str], None]) -> None:
    """Start a node's daemons, which outlive this process. With no `gcs_address`, it is a head.

    `ray start` will not join a cluster on loopback, and no public call does.
    """
    from ray._private import node, parameter

    class QuietNode(node.Node):
        def start_api_server(self, **_: Any) -> None:
            # Do not start it: even with no dashboard, it reports usage and probes for clouds.
            on_address(self.gcs_address)

    head = "gcs_address" not in options
    QuietNode(parameter.RayParams(**options), head, shutdown_at_exit=False, spawn_reaper=False)


def describe_cluster(address: str) -> tuple[str, str, set[str]]:
    """A cluster's versions of Ray and Python, and the ids of its nodes, without joining it."""
    from ray._common.usage.usage_lib import get_cluster_metadata
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    client = GcsClient(address=address)
    metadata = get_cluster_metadata(client) or {}
    ids = {id.hex() for id in client.get_all_node_info(timeout=10)}
    return metadata.get("ray_version", ""), metadata.get("python_version", ""), ids


def alive_nodes() -> list[RayNode]:
    """`ray.nodes()` would also fetch and decode the nodes that have died, up to a thousand."""
    from ray.core.generated import gcs_pb2

    alive = gcs_pb2.GcsNodeInfo.ALIVE  # type: ignore[attr-defined]
    found = internal_kv.internal_kv_get_gcs_client().get_all_node_info(state_filter=alive)
    return [
        RayNode(
            id.hex(),
            node.node_name,
            node.node_manager_address,
            node.node_manager_hostname,
            dict(node.resources_total),
            dict(node.labels),
        )
        for id, node in found.items()
    ]


def total_resources() -> dict[str, Amounts]:
    """By node id. They include the resources that Ray adds to a node for each bundle there."""
    totals: dict[str, Amounts] = state.total_resources_per_node()
    return totals


def free_resources() -> dict[str, Amounts]:
    """By node id. A resource of which none is free is left out."""
    free: dict[str, Amounts] = state.available_resources_per_node()
    return free


def job_of_group(group_id: str) -> str:
    """The id of the Ray job that created a placement group, with which the group's id ends."""
    return group_id[-2 * ray.JobID.size() :]


def draining_nodes() -> dict[str, float | None]:
    """By node id: the Unix time at which Ray will remove the node, if it has set one."""
    return {id: ms / 1000 if ms else None for id, ms in state.state.get_draining_nodes().items()}


def assigned_gpus() -> tuple[int, ...]:
    """The GPUs that Ray gave the calling task, as indexes into those that the raylet sees."""
    assigned = worker.global_worker.core_worker.resource_ids()  # type: ignore[attr-defined]
    shares = (share for name, held in assigned.items() if name.startswith("GPU") for share in held)
    return tuple(sorted({int(device) for device, _ in shares}))


def kv_put(name: str, text: str) -> None:
    """Write to the cluster's key-value store."""
    internal_kv._internal_kv_put(name, text)


def kv_delete(name: str) -> None:
    internal_kv._internal_kv_del(name)


def kv_get(name: str) -> str:
    """The text is empty if there is no such entry."""
    return (internal_kv._internal_kv_get(name) or b"").decode()


def requested_resources() -> ResourceRequest:
    """What was last given to `request_resources`, by anyone."""
    from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
    from ray.autoscaler.v2 import sdk, utils

    if not utils.is_autoscaler_v2():
        stored = kv_get(AUTOSCALER_RESOURCE_REQUEST_CHANNEL.decode())
        return [(bundle, {}) for bundle in json.loads(stored or "[]")]
    found: ResourceRequest = []
    cluster = sdk.get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client())
    for constraint in cluster.cluster_resource_constraints:
        for entry in constraint.resource_requests:
            labels = {}
            for selector in entry.request.label_selectors:
                for term in selector.label_constraints:
                    operator = "in" if term.operator == _LABEL_OPERATOR_IN else "!in"
                    labels[term.label_key] = f"{operator}({','.join(term.label_values)})"
            found += [(dict(entry.request.resources_bundle), labels)] * entry.count
    return found


def is_valid_selector(selector: dict[str, str]) -> bool:
    from ray._private.label_utils import validate_label_selector

    return not validate_label_selector(selector)


def intercept_submissions(
    adjust: Callable[[str, Options], Options], on_actor: Callable[[Options, Any], None]
) -> None:
    """Pass the options of every task and actor, with the module that defines it, through `adjust`.

    `on_actor` is then called with each new actor's original options and its handle.
    """
    functions: Any = ray.remote_function.RemoteFunction
    classes: Any = ray.actor.ActorClass
    submit, create = functions._remote, classes._remote

    def submit_task(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        module = getattr(self._function, "__module__", None) or ""
        return submit(self, args, kwargs, **adjust(module, options))

    def create_actor(self: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
        module = self.__ray_metadata__.modified_class.__module__
        handle = create(self, args, kwargs, **adjust(module, options))
        on_actor(options, handle)
        return handle

    functions._remote, classes._remote = submit_task, create_actor
