"""Every use of Ray's internals. Each has a test that fails if Ray moves it.

This module is also shipped to nodes that have no Raykorn, so it imports only Ray.
"""

import json
from collections.abc import Callable
from typing import Any

import ray
from ray._private import state, worker
from ray.experimental import internal_kv

Amounts = dict[str, float]
Request = list[tuple[Amounts, dict[str, str]]]  # bundles, each with its label selector
Options = dict[str, Any]

WITHOUT_ENV_HOOK = {"_skip_env_hook": True}  # for `ray.init`


def start_node(options: Options, on_address: Callable[[str], None]) -> None:
    """Start a node's daemons, which outlive this process. With no `gcs_address`, a head.

    `ray start` will not join a cluster on loopback, and no public call does.
    """
    from ray._private import node, parameter

    class QuietNode(node.Node):
        def start_api_server(self, **_: Any) -> None:
            # Even with no dashboard, this is the process that reports usage and probes for clouds.
            on_address(self.gcs_address)

    head = "gcs_address" not in options
    QuietNode(parameter.RayParams(**options), head, shutdown_at_exit=False, spawn_reaper=False)


def describe_cluster(address: str) -> tuple[str, str, set[str]]:
    """Without joining: its versions of Ray and Python, and the ids of its nodes."""
    from ray._common.usage.usage_lib import get_cluster_metadata
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    client = GcsClient(address=address)
    about = get_cluster_metadata(client) or {}
    ids = {id.hex() for id in client.get_all_node_info(timeout=10)}
    return about.get("ray_version", ""), about.get("python_version", ""), ids


def node_resources() -> tuple[dict[str, Amounts], dict[str, Amounts]]:
    """By node id: the totals, with those that placement groups add, and what is free."""
    return state.total_resources_per_node(), state.available_resources_per_node()


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def assigned_gpus() -> tuple[int, ...]:
    """Within a task: which of the node's GPUs Ray gave it, by position rather than by name."""
    assigned = worker.global_worker.core_worker.resource_ids()  # type: ignore[attr-defined]
    shares = (share for name, held in assigned.items() if name.startswith("GPU") for share in held)
    return tuple(sorted({int(device) for device, _ in shares}))


def remember(name: str, text: str) -> None:
    """In the cluster's own store. Empty text removes the entry."""
    internal_kv._internal_kv_put(name, text) if text else internal_kv._internal_kv_del(name)


def recall(name: str) -> str:
    return (internal_kv._internal_kv_get(name) or b"").decode()


def requested_resources() -> Request:
    """What was last given to `request_resources`, by anyone."""
    from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
    from ray.autoscaler.v2 import sdk, utils

    if not utils.is_autoscaler_v2():
        return [
            (b, {})
            for b in json.loads(recall(AUTOSCALER_RESOURCE_REQUEST_CHANNEL.decode()) or "[]")
        ]
    found: Request = []
    cluster = sdk.get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client())
    for constraint in cluster.cluster_resource_constraints:
        for entry in constraint.resource_requests:
            labels = {
                # Operator 1 is "in".
                term.label_key: f"{'!' * (term.operator != 1)}in({','.join(term.label_values)})"
                for selector in entry.request.label_selectors
                for term in selector.label_constraints
            }
            found += [(dict(entry.request.resources_bundle), labels)] * entry.count
    return found


def is_valid_selector(selector: dict[str, str]) -> bool:
    from ray._private.label_utils import validate_label_selector

    return not validate_label_selector(selector)


def intercept_submissions(
    adjust: Callable[[str, Options], Options], on_actor: Callable[[Options, Any], None]
) -> None:
    """Pass the options of every task and actor, with the module that defines it, through `adjust`.

    `on_actor` then hears of each actor, with the options that it had before.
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
