"""Fails if Ray moves what the `private` modules rely on. Tests on real Ray show that they work."""

import inspect
from pathlib import Path

import ray
from ray._common.usage import usage_lib
from ray._private import node, parameter, services, state, worker
from ray._raylet import CoreWorker, InnerGcsClient
from ray.autoscaler._private import commands
from ray.core.generated.autoscaler_pb2 import AutoscalingState, ClusterResourceState

from raykorn.cluster.node import private
from raykorn.cluster.node.confine import private as in_programs


def test_a_node_can_be_started_without_its_dashboard_process():
    assert {"head", "shutdown_at_exit", "spawn_reaper"} <= set(
        inspect.signature(node.Node).parameters
    )
    assert "self.start_api_server(" in inspect.getsource(node.Node.start_head_processes)
    options = inspect.signature(parameter.RayParams).parameters
    assert {"gcs_address", "labels", "raylet_socket_name", "no_monitor"} <= set(options)
    assert "runtime_env_dir_name" in options


def test_a_worker_reports_which_devices_it_was_given():
    assert callable(CoreWorker.resource_ids)


def test_ray_bundles_the_nvml_binding_as_one_file():
    assert "def nvmlDeviceGetUtilizationRates(" in private.nvml_binding().read_text()


def test_a_cluster_reports_its_versions_nodes_drains_and_free_resources():
    assert callable(usage_lib.get_cluster_metadata)
    assert callable(InnerGcsClient.get_all_node_info)
    assert callable(state.state.get_draining_nodes)
    assert callable(state.total_resources_per_node)
    assert callable(state.available_resources_per_node)


def test_init_loads_a_hook_from_the_environment_unless_told_not_to():
    hooks = inspect.getsource(worker._maybe_modify_runtime_env)
    assert "RAY_RUNTIME_ENV_HOOK in os.environ and not _skip_env_hook" in hooks
    init = inspect.getsource(worker).partition("\ndef init(")[2]
    assert init.index("_merge_runtime_env(") < init.index("_maybe_modify_runtime_env(")
    assert in_programs.JOB_CONFIG_VARIABLE == worker.RAY_JOB_CONFIG_JSON_ENV_VAR


def test_the_request_for_resources_can_be_read_back():
    stored_by = inspect.getsource(commands.request_resources)
    assert "AUTOSCALER_RESOURCE_REQUEST_CHANNEL" in stored_by
    assert "is_autoscaler_v2" in stored_by
    assert "bundle_label_selectors" in inspect.signature(commands.request_resources).parameters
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


def test_a_worker_calls_by_name_the_functions_that_a_lease_replaces():
    compiled = Path(ray._raylet.__file__).read_bytes()
    assert b"recover_args" in compiled
    assert b"set_visible_accelerator_ids" in compiled
    assert "signature.flatten_args(" in inspect.getsource(ray.remote_function)
    assert "signature.flatten_args(" in inspect.getsource(ray.actor)
    assert "worker.get_objects(" in inspect.getsource(worker)
    assert "get_accelerator_ids_for_accelerator_resource(" in inspect.getsource(ray.runtime_context)


def test_an_actor_can_be_followed_and_killed_through_a_weak_handle():
    handle = ray.actor.ActorHandle
    assert "serialize_actor_handle(" in inspect.getsource(handle._serialization_helper)
    assert list(inspect.signature(handle._deserialization_helper).parameters)[1] == "weak_ref"
    assert '"State"' in inspect.getsource(state.GlobalState)


def test_options_name_resources_and_each_vendor_has_a_device_variable():
    options = {"num_gpus": 0.5, "resources": {"licence": 1}}
    assert in_programs.requested_resources(options) == {"GPU": 0.5, "licence": 1}
    assert "NEURON_RT_VISIBLE_CORES" in in_programs.device_variables()


def test_the_raylets_command_line_begins_a_workers_with_the_nodes_python():
    source = " ".join(inspect.getsource(services.start_raylet).split())
    assert "start_worker_command = ( [ sys.executable," in source
    assert in_programs.WORKER_COMMAND_FLAG + "{subprocess.list2cmdline(" in source
    assert (Path(ray.__file__).parent / "_private/workers/default_worker.py").exists()
    assert ray.__version__ in (Path(ray.__file__).parent / "_version.py").read_text()


def test_serve_keeps_its_checkpoints_through_one_class():
    path = Path(ray.__file__).parents[1].joinpath(*in_programs.SERVE_STORE_MODULE.split("."))
    source = path.with_suffix(".py").read_text()
    assert "class RayInternalKVStore" in source
    assert source.count("gcs_client.internal_kv_") == 3  # put, get and delete
