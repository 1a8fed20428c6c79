"""What a task finds in its environment, for a given raylet, submitter and job."""

import json
import os
import zlib

import pytest

from raykorn.cluster.backends.ray.runner_codec import encode_start
from raykorn.cluster.node.runner import exported
from raykorn.cluster.node.runner.environment import Environments
from raykorn.cluster.node.runner.raylet import Raylet
from raykorn.protocol.backend import Start

GRANT = {"address": "127.0.0.1:1", "group": "ab", "counts_memory": False, "ships_cwd": False}


@pytest.fixture
def on_node(tmp_path):
    """Makes a node, and returns a function that gives a new task's environment there."""

    def make(raylet_env=(), resources=()):
        environments = Environments(tmp_path, "n", Raylet(dict(raylet_env), dict(resources), ""))

        def build(key="job-1.0.1", env=(), devices=(), submitter=None, **fields):
            start = encode_start(Start(key, "n", ["true"], dict(env), devices, "", "", 1, None))
            if submitter is not None:
                (tmp_path / "uploads").mkdir(exist_ok=True)
                (tmp_path / "uploads" / key).write_bytes(exported.encode(submitter))
                fields["environment"] = key
            built = environments.build(start | fields)
            build.warnings = environments.warnings(start | fields, built)
            return built

        build.release = environments.devices.release
        return build

    return make


@pytest.mark.parametrize(
    ("cpus", "of_node", "of_job", "threads"),
    [("4", {}, {}, "4"), ("2.5", {}, {}, "2"), ("0.1", {}, {}, "1"), ("0", {}, {}, "1"),
     ("4", {"OMP_NUM_THREADS": "7"}, {}, "7"),
     ("4", {"OMP_NUM_THREADS": "7"}, {"OMP_NUM_THREADS": "9"}, "9")],
)  # fmt: skip
def test_threads_follow_the_cpus_unless_someone_has_chosen(on_node, cpus, of_node, of_job, threads):
    assert on_node(of_node)(env={"RAYKORN_CPUS": cpus, **of_job})["OMP_NUM_THREADS"] == threads


@pytest.mark.parametrize(
    ("raylet", "resources", "variable", "second", "none"),
    [
        ({"HIP_VISIBLE_DEVICES": "4,6"}, {}, "HIP_VISIBLE_DEVICES", "6", ""),
        ({"HIP_VISIBLE_DEVICES": "4,6"}, {}, "CUDA_VISIBLE_DEVICES", "6", ""),
        ({"ROCR_VISIBLE_DEVICES": "4,6"}, {}, "HIP_VISIBLE_DEVICES", "1", ""),
        ({}, {"accelerator_type:AMD-Instinct-MI300X": 1}, "HIP_VISIBLE_DEVICES", "1", ""),
        ({"ZE_AFFINITY_MASK": "4,6"}, {}, "ZE_AFFINITY_MASK", "6", ""),
        (
            {"ONEAPI_DEVICE_SELECTOR": "level_zero:4,6"},
            {},
            "ONEAPI_DEVICE_SELECTOR",
            "level_zero:6",
            "!level_zero:*",
        ),
    ],
)
def test_each_vendors_variable_shows_only_the_tasks_gpus(
    on_node, raylet, resources, variable, second, none
):
    build = on_node(raylet, resources)
    assert build(devices=(1,), env={variable: "0,1,2"})[variable] == second
    assert build()[variable] == none


def test_other_accelerators_are_shared_out_and_taken_back(on_node):
    build, cores = (
        on_node({"NEURON_RT_VISIBLE_CORES": "4,5,6"}, {"TPU": 4}),
        "NEURON_RT_VISIBLE_CORES",
    )
    first = build("job-1.0.1", resources={"neuron_cores": 2, "TPU": 1})
    assert (first[cores], first["TPU_VISIBLE_CHIPS"], first["TPU_HOST_BOUNDS"]) == (
        "4,5",
        "0",
        "1,1,1",
    )
    second = build("job-2.0.1", resources={"neuron_cores": 1})
    assert (second[cores], second["TPU_VISIBLE_CHIPS"]) == ("6", "")
    build.release("job-1.0.1")
    assert build("job-3.0.1", resources={"neuron_cores": 1})[cores] == "4"


def test_an_export_overrides_the_node_and_the_job_overrides_both(on_node):
    node = {"A": "node", "B": "node", "C": "node", "VIRTUAL_ENV": "/", "HOME": "/"}
    odd = {"BASH_FUNC_f%%": "() {\n echo ${A}\n}", "LATIN": os.fsdecode(b"caf\xe9"), "EMPTY": ""}
    submitter = {"B": "mine", "C": "mine", "HOME": "/no/such/home", **odd}
    env = on_node(node)(submitter=submitter, env={"C": "job"})
    assert env == {"A": "node", "B": "mine", "C": "job", "HOME": "/", **odd} | {
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONUNBUFFERED": "1",
    }


def test_an_export_carries_no_credential_and_nothing_of_another_job(on_node):
    names = """RAYKORN_TOKEN RAY_AUTH_TOKEN RAY_JOB_HEADERS RAYKORN_JOB_ID RAYKORN_GROUP RANK
        WORLD_SIZE MASTER_PORT PET_NNODES TORCHELASTIC_RUN_ID SLURM_PROCID OMP_NUM_THREADS
        HIP_VISIBLE_DEVICES TRACEPARENT RAYKORN_RAY_GRANT RAY_RUNTIME_ENV_HOOK"""
    submitter = dict.fromkeys(names.split(), "theirs") | {"RAYKORN_URL": "url"}
    env = on_node()(submitter=submitter)
    assert ("theirs" in env.values(), env["RAYKORN_URL"]) == (False, "url")


def test_a_virtualenv_that_the_node_lacks_is_warned_of(on_node, tmp_path):
    build = on_node()
    build("job-1.0.1", submitter={"VIRTUAL_ENV": str(tmp_path)})
    assert build.warnings == []
    build("job-2.0.1", submitter={"VIRTUAL_ENV": "/no/venv"})
    assert build.warnings == ["node n has no /no/venv, so the task gets another Python"]


def test_a_ray_programs_thread_count_is_not_meant_for_its_workers(on_node):
    env = on_node()(env={"RAYKORN_CPUS": "4"}, grant=GRANT)
    assert json.loads(env["RAYKORN_RAY_GRANT"])["usual"]["OMP_NUM_THREADS"] == zlib.crc32(b"4")
