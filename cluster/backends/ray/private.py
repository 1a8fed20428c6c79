"""Every use of Ray's internals. Each has a test that fails if Ray moves it."""

from collections.abc import Callable
from typing import Any

from ray._private import node, parameter, worker


def start_node(options: dict[str, Any], on_address: Callable[[str], None]) -> None:
    """Start a node's daemons, which outlive this process. With no `gcs_address`, a head.

    `ray start` will not join a cluster on loopback, and no public call does.
    """

    class QuietNode(node.Node):
        def start_api_server(self, **_: Any) -> None:
            # Even with no dashboard, this is the process that reports usage and probes for clouds.
            on_address(self.gcs_address)

    head = "gcs_address" not in options
    QuietNode(parameter.RayParams(**options), head, shutdown_at_exit=False, spawn_reaper=False)


def assigned_gpus() -> tuple[int, ...]:
    """Within a task: which of the node's GPUs Ray gave it, by position rather than by name."""
    assigned = worker.global_worker.core_worker.resource_ids()  # type: ignore[attr-defined]
    shares = (share for name, held in assigned.items() if name.startswith("GPU") for share in held)
    return tuple(sorted({int(device) for device, _ in shares}))
