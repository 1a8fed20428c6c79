"""The local Ray cluster starts on a slow machine, and explains a raylet's death."""

import os
import re
import subprocess
import time
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import ray._common.utils
import ray._private.utils

from raykorn.cluster.launch import processes
from raykorn.cluster.launch.ray_logs import keep_log
from raykorn.cluster.launch.ray_node import object_store_share
from raykorn.cluster.statedir import StateDir
from tests.cluster.live import UP
from tests.support import alive, eventually, read

GIB = 2**30
AGENTS = r"^\S+ -u \S+(agent/main|dashboard/agent)\.py"
STALL = 35  # seconds; Ray itself waits 15 for its agents, and 30 for a raylet


def matching(cluster, pattern):
    found = []
    for process in cluster.processes():
        with suppress(psutil.Error):
            if re.search(pattern, " ".join(process.cmdline())):
                found.append(process)
    return found


def test_the_object_store_is_sized_from_the_containers_memory(tmp_path, monkeypatch):
    (limit := tmp_path / "memory.max").write_text(str(32 * GIB))
    from_cgroup = partial(ray._common.utils.get_system_memory, tmp_path / "no-v1", limit)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GIB))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=128 * GIB))
    monkeypatch.setattr(ray._private.utils, "get_system_memory", from_cgroup)
    monkeypatch.setattr(ray._private.utils, "get_used_memory", lambda: 12 * GIB)
    assert object_store_share(nodes=2) == 3 * GIB


def test_a_kept_log_gives_the_fatal_error_and_not_one_from_long_before(tmp_path):
    (folder := tmp_path / "ray/session_latest/logs").mkdir(parents=True)
    line = "[2026-01-01 12:00:00,000 {} 12 12] (raylet) node_manager.cc:34: {}\n".format
    long_run = line("E", "a worker crashed") + line("I", "all is well") * 100
    (folder / "raylet-head.out").write_text(long_run)
    assert keep_log(tmp_path, "raylet-head", tmp_path) == (tmp_path / "raylet-head.log", "")
    assert read(tmp_path / "raylet-head.log") == long_run
    (folder / "raylet-head.err").write_text(line("C", "no space left") + line("E", "a stack"))
    assert keep_log(tmp_path, "raylet-head", tmp_path)[1] == "no space left"


@pytest.mark.ray
@pytest.mark.long
@pytest.mark.parametrize("daemon", [AGENTS, "^\\S+/gcs_server "])
def test_up_outlasts_rays_own_limits_on_a_start(cluster, daemon):
    up = cluster.spawn(*UP)
    stalled = eventually(lambda: matching(cluster, daemon))
    for process in stalled:
        process.suspend()
    time.sleep(STALL)
    for process in stalled:
        process.resume()
    assert up.communicate()[0].startswith("Raykorn is up")
    cluster.wait(cluster.submit("true"))
    assert "is down" not in read(cluster.state.logs / "supervisor.log")


@pytest.mark.ray
@pytest.mark.long
def test_up_outlasts_rays_own_limit_on_a_raylets_start(cluster, tmp_path):
    # SIGSTOP could come after the raylet has registered, and Ray would then declare it dead. So it
    # is delayed by a wrapper, which Ray takes for valgrind.
    (wrapper := tmp_path / "valgrind").write_text(f"""#!/bin/sh
        [ -e "$0.ran" ] || sleep {STALL}; touch "$0.ran"
        while [ "${{1#--}}" != "$1" ]; do shift; done
        exec "$@"
    """)
    wrapper.chmod(0o755)
    cluster.env |= {"RAY_RAYLET_VALGRIND": "1", "PATH": f"{tmp_path}:{cluster.env['PATH']}"}
    cluster.up()
    cluster.wait(cluster.submit("true"))
    assert (tmp_path / "valgrind.ran").exists()
    assert "is down" not in read(cluster.state.logs / "supervisor.log")


@pytest.mark.ray
@pytest.mark.long
def test_a_raylet_that_dies_fails_up_with_its_cause_and_its_log_is_kept(cluster):
    up = cluster.spawn(*UP)
    eventually(lambda: matching(cluster, r"^\S+ -u \S+agent/main\.py"))[0].kill()
    error, kept = up.communicate()[1].splitlines()[-1], cluster.state.logs / "raylet-head.log"
    assert error.startswith("error: Ray's head did not start: raylet-head ")
    assert re.search(rf"agent failed.*\(see {kept}\)", error)
    assert "runtime_env_agent" in read(kept)


@pytest.mark.ray
def test_a_node_that_dies_later_is_logged_with_its_cause(restartable):
    logs = restartable.state.logs
    processes.named(restartable.state, "ray/node/a/", "raylet").kill()
    eventually(lambda: "node a is down: it logged no error" in read(logs / "supervisor.log"))
    assert "NodeManager server started" in read(logs / "raylet-node-a.log")
    restartable.wait(restartable.submit("true"))


def test_a_sweep_ends_what_ray_has_started_with_an_empty_environment(tmp_path):
    state = StateDir(tmp_path)
    env = os.environ | processes.mark(state, f"{processes.RAY}head")
    script = "env -i sleep 600 & echo $!; wait"
    with subprocess.Popen(["sh", "-c", script], env=env, stdout=subprocess.PIPE) as ray:
        pid = int(ray.stdout.readline())
        eventually(lambda: psutil.Process(pid).name() == "sleep")
        processes.sweep(state)
    assert not alive(pid)
