"""Fails if Ray moves what `private` relies on. The tests on real Ray show that it still works."""

import inspect

import ray
from ray._common.usage import usage_lib
from ray._private import node, parameter, state, worker
from ray._raylet import CoreWorker, InnerGcsClient
from ray.autoscaler._private import commands
from ray.core.generated.autoscaler_pb2 import AutoscalingState, ClusterResourceState

from raykorn.cluster.node import private


def test_a_node_can_be_started_without_its_dashboard_process():
    assert {"head", "shutdown_at_exit", "spawn_reaper"} <= set(
        inspect.signature(node.Node).parameters
    )
    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    options = inspect.signature(parameter.RayParams).parameters
    assert {"gcs_address", "labels", "raylet_socket_name", "no_monitor"} <= set(options)


def test_a_worker_reports_which_devices_it_was_given():
    assert callable(CoreWorker.resource_ids)


def test_a_cluster_reports_its_versions_nodes_drains_and_free_resources():
    assert callable(usage_lib.get_cluster_metadata)
    assert callable(InnerGcsClient.get_all_node_info)
    assert callable(state.state.get_draining_nodes)
    assert callable(state.total_resources_per_node)
    assert callable(state.available_resources_per_node)


def test_init_loads_a_hook_from_the_environment_unless_told_not_to():
    source = inspect.getsource(worker)
    assert all(word in source for word in ("RAY_RUNTIME_ENV_HOOK", *private.WITHOUT_ENV_HOOK))


def test_the_request_for_resources_can_be_read_back():
    stored_by = inspect.getsource(commands.request_resources)
    assert "AUTOSCALER_RESOURCE_REQUEST_CHANNEL" in stored_by
    assert "is_autoscaler_v2" in stored_by
    assert "cluster_resource_constraints" in ClusterResourceState.DESCRIPTOR.fields_by_name
    assert private.is_valid_selector({"rack": "r1"})
    assert not private.is_valid_selector({"no spaces": "r1"})


def test_every_task_and_actor_is_submitted_through_one_method_with_all_its_options():
    for kind in (ray.remote_function.RemoteFunction, ray.actor.ActorClass):
        assert list(inspect.signature(kind._remote).parameters)[:3] == ["self", "args", "kwargs"]
        assert "._remote(" in inspect.getsource(kind.options)


def test_the_steps_of_a_nodes_start_that_we_wrap_are_still_taken():
    start = inspect.getsource(node.Node.__init__)
    assert start.index("self._init_temp(") < start.index("self.start_head_processes(")
    assert "self.start_ray_processes(" in start
    assert "self.start_raylet(" in inspect.getsource(node.Node.start_ray_processes)
    assert "self.get_log_file_names(" in inspect.getsource(node.Node.start_raylet)


def test_a_placement_groups_id_ends_with_its_jobs():
    assert 2 * ray.PlacementGroupID.size() == 36
    assert private.job_of_group("0" * 28 + "01000000") == ray.JobID.from_int(1).hex()


def test_the_autoscaler_reports_what_it_has_seen_and_refused():
    assert {
        "last_seen_cluster_resource_state_version",
        "infeasible_cluster_resource_constraints",
    } <= set(AutoscalingState.DESCRIPTOR.fields_by_name)
