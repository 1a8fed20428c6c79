"""Fails if Ray moves what `private` relies on. The tests on real Ray show that it still works."""

import inspect

from ray._private import node, parameter
from ray._raylet import CoreWorker


def test_a_node_can_be_started_without_its_dashboard_process():
    assert {"head", "shutdown_at_exit", "spawn_reaper"} <= set(
        inspect.signature(node.Node).parameters
    )
    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    options = inspect.signature(parameter.RayParams).parameters
    assert {"gcs_address", "labels", "raylet_socket_name", "no_monitor"} <= set(options)


def test_a_worker_tells_which_devices_it_was_given():
    assert callable(CoreWorker.resource_ids)
