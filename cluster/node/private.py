"""Every use of Ray's internals, but those inside a Ray program, which are in `confine/private.py`.

Each has a test that fails if Ray moves it. This module is also shipped to nodes that have no
Raykorn, so it imports only Ray.
"""

import json
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from signal import Signals
from threading import Thread
from typing import Any, NamedTuple

import ray
from ray._private import state, worker
from ray.experimental import internal_kv

Amounts = dict[str, float]
ResourceRequest = list[tuple[Amounts, dict[str, str]]]  # bundles, each with its label selector
Options = dict[str, Any]  # keyword arguments for Ray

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

    `ray start` will not join a cluster on loopback, and no public call does. Ray also gives a start
    15 s at one step and 30 s at another, whatever its settings. This waits for as long as the
    daemons take. If one of them exits, it says so on standard error and ends this process.
    """
    from ray._private import node, parameter

    raylet: Any = ray._raylet
    head, raylet_name = "gcs_address" not in options, f"raylet-{options['node_name']}"

    class LocalNode(node.Node):
        def _init_temp(self, *arguments: Any) -> None:
            # This step comes before the start of any daemon.
            Thread(target=self.exit_when_a_daemon_does, daemon=True).start()
            super()._init_temp(*arguments)

        def exit_when_a_daemon_does(self) -> None:
            while True:
                for kind, name in (("gcs_server", "gcs_server"), ("raylet", raylet_name)):
                    for daemon in self.all_processes.get(kind, []):
                        if (status := daemon.process.poll()) is not None:
                            print(name, _describe_exit(status), file=sys.stderr, flush=True)
                            os._exit(1)
                time.sleep(0.1)

        def start_api_server(self, **_: Any) -> None:
            # Do not start it: even with no dashboard, it reports usage and probes for clouds.
            on_address(self.gcs_address)

        def get_log_file_names(self, name: str, *arguments: Any, **keywords: Any) -> Any:
            if name != "raylet":
                return super().get_log_file_names(name, *arguments, **keywords)
            # Ray would number the raylets' logs, and copy them through a thread that loses a fatal
            # error. So the raylet inherits the file as its standard error.
            out, err = super().get_log_file_names(raylet_name, *arguments, **keywords)
            os.dup2(os.open(str(err), os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
            return out, None

        def start_raylet(self, *arguments: Any, **keywords: Any) -> None:
            own_stderr = os.dup(2)
            try:
                super().start_raylet(*arguments, **keywords)
            finally:
                os.dup2(own_stderr, 2)

        def start_ray_processes(self) -> None:
            # The raylet dies if its agents are slow to tell it their ports. So it is given the one
            # that it needs, and told that the dashboard agent's are not in use.
            folder = self._session_dir
            for port in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
                raylet.persist_port(folder, self.node_id, getattr(raylet, f"{port}_PORT_NAME"), -1)
            agent_has_bound = os.path.join(
                folder, raylet.get_port_filename(self.node_id, raylet.RUNTIME_ENV_AGENT_PORT_NAME)
            )
            with socket.socket() as reserved:  # it does not listen, so the agent can bind too
                reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                reserved.bind((self.node_ip_address, 0))
                self._ray_params.runtime_env_agent_port = reserved.getsockname()[1]
                super().start_ray_processes()  # type: ignore[no-untyped-call]
                while not os.path.exists(agent_has_bound):
                    time.sleep(0.05)
            while self.node_id not in _node_ids(self._gcs_client):
                time.sleep(0.05)

    # The nodes share a session folder, and would else build each runtime environment in one place.
    own_folder = f"{options['node_name']}-{os.urandom(4).hex()}/runtime_resources"
    options = options | {"runtime_env_dir_name": own_folder}
    LocalNode(parameter.RayParams(**options), head, shutdown_at_exit=False, spawn_reaper=False)


def _describe_exit(status: int) -> str:
    return f"was killed by {Signals(-status).name}" if status < 0 else f"exited with {status}"


def _node_ids(gcs_client: Any) -> set[str]:
    return {id.hex() for id in gcs_client.get_all_node_info(timeout=60)}


def available_memory() -> int:
    """What Ray shares out on this machine: the unused part of the cgroup's limit, or the host's."""
    from ray._private.utils import estimate_available_memory

    return int(estimate_available_memory())


def describe_cluster(address: str) -> tuple[str, str, set[str]]:
    """A cluster's versions of Ray and Python, and the ids of its nodes, without joining it."""
    from ray._common.usage.usage_lib import get_cluster_metadata

    client = connect_to_gcs(address)
    metadata = get_cluster_metadata(client) or {}
    return metadata.get("ray_version", ""), metadata.get("python_version", ""), _node_ids(client)


def connect_to_gcs(address: str) -> Any:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]

    return GcsClient(address=address)


def ask_about_node(gcs: Any, node_id: str, key: str, timeout: float) -> tuple[bool, str]:
    """Whether Ray counts the node as alive, and what `kv_get` would give for the key."""
    (is_alive,) = gcs.check_alive([ray.NodeID.from_hex(node_id)], timeout)
    return is_alive, (gcs.internal_kv_get(key.encode(), None, timeout) or b"").decode()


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


def nvml_binding() -> Path:
    """The one file of `nvidia-ml-py`, as Ray bundles it. It needs only the standard library."""
    return Path(ray.__file__).parent / "_private/thirdparty/pynvml/pynvml.py"


def kv_put(name: str, text: str) -> None:
    """Write to the cluster's key-value store."""
    internal_kv._internal_kv_put(name, text)


def kv_delete(name: str) -> None:
    internal_kv._internal_kv_del(name)


def kv_get(name: str) -> str:
    """The text is empty if there is no such entry."""
    return (internal_kv._internal_kv_get(name) or b"").decode()


def is_autoscaler_v2() -> bool:
    from ray.autoscaler.v2 import utils

    return utils.is_autoscaler_v2()


def cluster_state_version() -> int:
    """A number that grows each time that autoscaler v2, or anyone, reads the cluster's state."""
    from ray.autoscaler.v2 import sdk

    cluster = sdk.get_cluster_resource_state(internal_kv.internal_kv_get_gcs_client())
    return int(cluster.cluster_resource_state_version)


def request_is_accepted(version: int) -> bool | None:
    """Whether autoscaler v2 can meet the request for resources; None until it has seen `version`.

    If no autoscaler has ever reported, nothing has been refused.
    """
    from ray.core.generated import autoscaler_pb2

    status = internal_kv.internal_kv_get_gcs_client().get_cluster_status(timeout_s=60)
    reply = autoscaler_pb2.GetClusterStatusReply.FromString(status)  # type: ignore[attr-defined]
    report = reply.autoscaling_state
    if 0 < report.last_seen_cluster_resource_state_version < version:
        return None
    return not report.infeasible_cluster_resource_constraints


def request_resources(request: ResourceRequest) -> None:
    """Replace the cluster's request. Before Ray 2.56, the public call takes only integers."""
    # This is slow to import, and the actors, which load this module too, never get here.
    from ray.autoscaler._private import commands

    bundles, selectors = [bundle for bundle, _ in request], [selector for _, selector in request]
    commands.request_resources(bundles=bundles, bundle_label_selectors=selectors or None)


def requested_resources() -> ResourceRequest:
    """What was last given to `request_resources`, by anyone."""
    from ray._private.ray_constants import AUTOSCALER_RESOURCE_REQUEST_CHANNEL
    from ray.autoscaler.v2 import sdk

    if not is_autoscaler_v2():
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
                    labels[term.label_key] = f"{operator}({','.join(sorted(term.label_values))})"
            found += [(dict(entry.request.resources_bundle), labels)] * entry.count
    return found


def is_valid_selector(selector: dict[str, str]) -> bool:
    from ray._private.label_utils import validate_label_selector

    return not validate_label_selector(selector)
