"""The submitter's environment, and tasks that join Ray unconfined, on a real cluster."""

import os
import sys
import venv

import pytest

from raykorn.cluster import Client
from tests.support import eventually

pytestmark = pytest.mark.ray

JOIN = "import ray; ray.init(); print(ray.get(ray.remote(num_gpus=1)(lambda: 'free GPU').remote()))"


@pytest.fixture
def virtualenv(running):
    """It is active for the commands of `running`."""
    path = running.folder / "my venv"
    venv.create(path, symlinks=True)
    (packages,) = path.glob("lib/python*/site-packages")
    (packages / "only_mine.py").write_text("print(WORD := 'mine')")
    running.env |= {"VIRTUAL_ENV": str(path), "PATH": f"{path}/bin:{os.environ['PATH']}"}
    return path


def test_an_export_brings_the_virtualenv_and_without_it_there_is_a_warning(running, virtualenv):
    command = ("--", "python3", "-m", "only_mine")
    exported = running.run("run", "--export", *command)
    assert (exported.stdout, exported.stderr) == ("mine\n", "")
    errors = running.run("run", *command, status=1).stderr
    assert f"warning: your environment {virtualenv} is active" in errors
    assert "No module named only_mine" in errors


def test_an_export_has_odd_values_exactly_and_no_token_under_any_name(running):
    token = running.create_token("ines")
    odd = {"ODD": "${HOME} $x ~ 'a' \"b\"\n\\", "LATIN": os.fsdecode(b"caf\xe9"), "a.b-c": ""}
    running.env |= odd | {"RAYKORN_TOKEN": token, "COPY": f"Bearer {token}", "RANK": "3"}
    job = running.run("submit", "--export", "--", "env", "-0").stdout.strip()
    assert running.wait(job)["export"]
    entries = running.http("GET", f"/v1/jobs/{job}/log")[2].split(b"\0")
    env = dict(os.fsdecode(entry).partition("=")[::2] for entry in entries)
    assert (env.items() >= odd.items(), env.keys() & {"RANK", "COPY", "RAYKORN_TOKEN"}) == (
        True,
        set(),
    )
    stored = [path.read_bytes() for path in running.state.uploads.iterdir()]
    assert not any(token.encode() in data for data in stored)


def test_a_job_submitted_by_a_task_has_none_of_that_tasks_variables(running):
    inner = f"'{running.program}' run --export --cpu 2 -- env"
    outer = running.submit(inner, gang=True, gpu=1, env={"WORD": "outer"})
    running.wait(outer)
    env = dict(line.partition("=")[::2] for line in running.output(outer).splitlines())
    assert [env[name] for name in ("WORD", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")] == [
        "outer",
        "2",
        "",
    ]
    assert (env["RAYKORN_JOB_ID"] != outer, env.keys() & {"RANK", "PET_NNODES"}) == (True, set())


def test_an_executor_that_exports_runs_in_the_callers_python(running, virtualenv, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(virtualenv / "bin/python"))
    url, token = running.state.api_url.read_text(), running.state.token.read_text()
    with Client(url, token) as client, client.executor(export=True) as executor:
        assert executor.submit(lambda: __import__("only_mine").WORD).result() == "mine"


def submit_unconfined(cluster, command=("timeout", "600", sys.executable, "-I", "-c", JOIN)):
    """A local cluster's address and token are hidden from tasks, so this one is given them."""
    env = {
        "RAY_ADDRESS": cluster.get("/status")["ray_address"],
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(cluster.state.ray_token),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    return cluster.submit_command(command, env=env)


def test_a_task_that_joins_ray_without_a_grant_is_warned_of_in_its_log_and_its_job(running):
    job = submit_unconfined(running)
    (warning,) = running.wait(job)["warnings"]
    assert "joined the Ray cluster without --ray" in warning
    assert warning in running.run("job", job).stdout
    assert running.run("logs", job).stderr.count(warning) == 1


@pytest.mark.long
def test_a_cluster_can_refuse_such_a_task_and_export_by_default(cluster):
    cluster.configure(
        "[{name: a, resources: {cpu: 2, gpu: 1}}], unconfined: refuse", "defaults: {export: true}"
    )
    cluster.up()
    job = submit_unconfined(cluster)
    assert "which this cluster refuses" in cluster.wait(job, state="failed")["reason"]
    assert "free GPU" not in cluster.output(job)
    job = submit_unconfined(cluster, ["sleep", "600"])
    eventually(lambda: cluster.job(job)["state"] == "running")
    beside = cluster.run("exec", job, "--", sys.executable, "-c", JOIN, status=137)
    assert ("refuses" in beside.stderr, cluster.job(job)["state"]) == (True, "running")
    cluster.wait(cluster.submit_command([sys.executable, "-c", JOIN], ray=True, gpu=1))
    cluster.env["WORD"] = "mine"
    assert cluster.run("run", "printenv", "WORD").stdout == "mine\n"
    assert cluster.run("run", "--no-export", "printenv", "WORD", status=1).stdout == ""
