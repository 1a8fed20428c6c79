"""Ray's Jobs API, through Ray's own client and command, on two nodes."""

import asyncio
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from ray.job_submission import JobStatus, JobSubmissionClient

from tests.cluster.live import QUEUES
from tests.support import HANG_TIMEOUT, eventually

pytestmark = pytest.mark.ray

SMALL = {"raykorn.cpu": "1"}  # the default grant is larger than these nodes
PROGRAM = """
import json, os, ray
ray.init()

def seen():
    import {module}
    return [{module}.WORD, os.environ["WORD"], open("data").read(), os.stat("data").st_mode & 0o777]

assert not ray.get(ray.remote(lambda: os.path.exists("made")).remote())
print(json.dumps([seen(), ray.get(ray.remote(seen).remote()), ray.cluster_resources()["CPU"]]))
"""


def ray_client(cluster, token=None):
    headers = {"Authorization": f"Bearer {token or cluster.state.token.read_text()}"}
    return JobSubmissionClient(cluster.state.api_url.read_text(), headers=headers)


@pytest.fixture
def client(running, monkeypatch):
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # they would override the address
        monkeypatch.delenv(name, raising=False)
    return ray_client(running)


def submit(client, entrypoint, metadata=(), **fields):
    return client.submit_job(entrypoint=entrypoint, metadata=SMALL | dict(metadata), **fields)


def follow(client, id, on_text=lambda text: None):
    async def collect():
        return "".join([on_text(text) or text async for text in client.tail_job_logs(id)])

    return asyncio.run(collect())


def ray_job(cluster, *arguments, status=0):
    """The stock command, with Ray's own way of giving a token."""
    env = cluster.env | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": cluster.state.token.read_text(),
    }
    verb, *rest = arguments
    address = ("--address", cluster.state.api_url.read_text())
    command = [Path(sys.executable).with_name("ray"), "job", verb, *address, *rest]
    done = subprocess.run(command, env=env, text=True, capture_output=True, timeout=HANG_TIMEOUT)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def write_project(folder, module):
    (folder / "project").mkdir()
    (folder / "project/main.py").write_text(PROGRAM.format(module=module))
    (folder / "project/data").write_text("rows")
    (folder / "project/data").chmod(0o640)
    return str(folder / "project")


def write_wheel(folder, name):
    path = folder / f"{name}-1.0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", "WORD = 'from a wheel'")
        info = f"{name}-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return str(path)


@pytest.mark.parametrize(
    "source",
    ["module", *(pytest.param(name, marks=pytest.mark.long) for name in ("wheel", "pip", "uv"))],
)
def test_a_job_runs_confined_in_its_runtime_env_at_the_driver_and_the_workers(
    running, client, source
):
    env = {
        "working_dir": write_project(running.folder, "helper"),
        "env_vars": {"WORD": "é ${HOME}"},
    }
    if source == "module":
        (running.folder / "helper").mkdir()
        (running.folder / "helper/__init__.py").write_text("WORD = 'from a module'")
        env["py_modules"] = [str(running.folder / "helper")]
    elif source == "wheel":
        env["py_modules"] = [write_wheel(running.folder, "helper")]
    else:
        options = f"{'uv_pip' if source == 'uv' else 'pip'}_install_options"
        env[source] = {"packages": [write_wheel(running.folder, "helper")], options: ["--no-index"]}
    # As with the usual `PYTHONPATH=. python`, this drops the first entry, which is confinement's.
    entrypoint = 'touch made; PYTHONPATH="${PYTHONPATH#*:}" python main.py'
    id = submit(client, entrypoint, {"raykorn.bundles": "4"}, runtime_env=env)
    log = follow(client, id)
    assert client.get_job_status(id) == JobStatus.SUCCEEDED, log
    word = "from a module" if source == "module" else "from a wheel"
    expected = [word, f"é {os.environ['HOME']}", "rows", 0o640]
    assert json.loads(re.search(r"(?m)^\[\[.*", log)[0]) == [expected, expected, 4]
    job = running.job(client.get_job_info(id).job_id)
    assert (set(job["tasks"][0]["bundles"]), job["warnings"]) == ({"a", "b"}, [])


def test_a_job_waits_with_whys_reason_is_stopped_and_deleted_and_its_id_is_free_again(
    running, client
):
    holder, _ = running.hold("holder", queue="root.two", cpu=2)
    metadata = {"raykorn.queue": "root.two", "raykorn.time_limit": "01:00:00", "team": "ml"}
    id = submit(client, "echo é; exec sleep 600", metadata, submission_id="my job")
    info = client.get_job_info(id)
    assert (id, info.status, info.metadata) == ("my job", JobStatus.PENDING, SMALL | metadata)
    assert "root.two is at 2 of 2 CPU" in info.message
    assert info.message == running.get(f"/jobs/{info.job_id}/why")["summary"]
    with pytest.raises(RuntimeError, match="already exists"):
        submit(client, "true", submission_id=id)
    running.finish("holder", holder)
    eventually(lambda: client.get_job_logs(id) == "é\n")
    with pytest.raises(RuntimeError, match="is RUNNING; stop it first"):
        client.delete_job(id)
    assert (client.stop_job(id), follow(client, id), client.stop_job(id)) == (True, "é\n", False)
    assert client.get_job_status(id) == JobStatus.STOPPED
    assert client.delete_job(id)
    assert id not in [job.submission_id for job in client.list_jobs()]
    with pytest.raises(RuntimeError, match="Job my job does not exist"):
        client.get_job_info(id)
    assert follow(client, submit(client, "echo again", submission_id=id)) == "again\n"
    assert running.job(info.job_id)["time_limit"] == 3600


def test_a_failure_has_its_code_and_its_last_output_and_the_entrypoint_its_resources(
    running, client
):
    script = "echo GPUs $CUDA_VISIBLE_DEVICES; ls /proc/$$/fd; yes | head -0; exit 3"
    resources = {"entrypoint_num_cpus": 2, "entrypoint_num_gpus": 2, "entrypoint_memory": 2**30}
    id = submit(client, script, **resources)
    assert follow(client, id) == "GPUs 0,1\n0\n1\n2\n"
    info = client.get_job_info(id)
    assert (info.status, info.driver_exit_code) == (JobStatus.FAILED, 3)
    assert info.message == "exit status 3; its log ends with:\nGPUs 0,1\n0\n1\n2\n"
    assert running.job(info.job_id)["resources"] == {
        "vcore": 2,
        "nvidia.com/gpu": 2,
        "memory": 2**30,
    }
    hog = "python -c 'import time; x = b\"x\" * 200_000_000; time.sleep(0.5)'"
    id = submit(client, hog, entrypoint_resources={"licence": 1}, entrypoint_memory=2**27 + 1)
    assert running.wait(client.get_job_info(id).job_id)["tasks"][0]["node"] == "b"


def test_a_job_whose_metadata_names_no_grant_gets_the_default(running, client):
    id = client.submit_job(entrypoint="true")
    assert running.job(client.get_job_info(id).job_id)["resources"]["vcore"] == 4


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"runtime_env": {"conda": "base"}}, "runtime_env: 'conda' is not supported"),
        ({"runtime_env": {"image_uri": "x"}}, "runtime_env: 'image_uri' is not supported"),
        (
            {"runtime_env": {"working_dir": "s3://b/x.zip"}},
            "working_dir: 's3://b/x.zip' is not supp",
        ),
        ({"runtime_env": {"py_modules": ["gcs://x.zip"]}}, "has not been uploaded"),
        ({"runtime_env": {"env_vars": {"A": "x" * 40_000}}}, "at most 32 KiB"),
        ({"metadata": {"raykorn.gpus": "1"}}, "'raykorn.gpus' is not supported"),
        ({"metadata": {"raykorn.cpu": "many"}}, "metadata raykorn.cpu: 'many' is not an amount"),
        ({"metadata": {"raykorn.queue": "root.too"}}, "did you mean root.two"),
        ({"entrypoint_num_gpus": 1.5}, "entrypoint_num_gpus: ask for whole GPUs"),
        ({"entrypoint_resources": {"x": 0.5}}, "entrypoint_resources: '0.5' is too fine"),
        ({"entrypoint_label_selector": {"rack": "!r1"}}, "'!r1' for 'rack' is not supported"),
        ({"submission_id": "a/b"}, "submission_id: 'a/b' must be"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(running, fields, refusal):
    status, _, body = running.http(
        "POST", "/api/jobs/", json.dumps({"entrypoint": "true"} | fields)
    )
    assert (status, refusal in body.decode(), running.get("/jobs")) == (400, True, []), body


def test_users_see_only_their_own_jobs_and_packages(running, client):
    ines, omar = (running.create_token(user) for user in ("ines", "omar"))
    project = write_project(running.folder, "os")
    id = submit(ray_client(running, ines), "sleep 600", runtime_env={"working_dir": project})
    package = client.get_job_info(id).runtime_env["working_dir"].removeprefix("gcs://")
    assert running.http("GET", f"/api/packages/gcs/{package}", token=ines)[0] == 200
    assert running.http("GET", f"/api/packages/gcs/{package}", token=omar)[0] == 404
    assert ray_client(running, omar).list_jobs() == []
    for method, route in (("GET", ""), ("GET", "/logs"), ("POST", "/stop"), ("DELETE", "")):
        assert running.http(method, f"/api/jobs/{id}{route}", token=omar)[0] == 403
        assert running.http(method, f"/api/jobs/{id}{route}", token="wrong")[0] == 401
    with pytest.raises(Exception, match="403"):
        follow(ray_client(running, omar), id)


def test_a_log_stream_that_breaks_is_not_taken_for_the_jobs_end(running, client):
    id = submit(client, "echo ready; sleep 600")
    api = running.get("/status")["api_pid"]
    with pytest.raises(RuntimeError, match="WebSocket"):
        follow(client, id, on_text=lambda _: os.kill(api, signal.SIGKILL))
    eventually(lambda: running.get("/status")["api_pid"] != api)


@pytest.mark.parametrize("count", [3, pytest.param(20, marks=pytest.mark.long)])
def test_rays_own_command_submits_to_a_queue_that_allows_two_at_once(running, client, count):
    running.apply_queues(QUEUES.replace("resources: {max: {vcore: 2}}", "maxapplications: 2"))
    metadata = json.dumps(SMALL | {"raykorn.queue": "root.two"})
    folder = shlex.quote(str(running.folder))
    wait = "until [ -e go ]; do sleep 0.1; done"
    script = f"cd {folder}; echo + >>diary; {wait}; echo - >>diary; echo done"
    ids = [f"{running.folder.name}-{n}" for n in range(count)]
    (running.folder / "job.sh").write_text(script)
    for id in ids:
        flags = ("--no-wait", "--submission-id", id, "--metadata-json", metadata)
        ray_job(running, "submit", *flags, "--", "sh", running.folder / "job.sh")
    eventually(lambda: running.words("diary") == ["+", "+"])
    reason = running.get(f"/jobs/{client.get_job_info(ids[-1]).job_id}/why")["summary"]
    assert reason.startswith("queue root.two")
    assert f"Status message: {reason}" in ray_job(running, "status", ids[-1])
    (running.folder / "go").touch()
    assert "done\n" in ray_job(running, "logs", "-f", ids[-1])
    running.wait(*(client.get_job_info(id).job_id for id in ids))
    diary = running.words("diary")
    at_once = [diary[:n].count("+") - diary[:n].count("-") for n in range(len(diary))]
    assert (diary.count("-"), max(at_once)) == (count, 2)


@pytest.mark.long
def test_rays_own_command_lists_stops_deletes_and_gives_a_failures_status(running, client):
    id = submit(client, "sleep 600")
    assert id in ray_job(running, "list")
    assert "was stopped" in ray_job(running, "stop", id)
    assert "deleted successfully" in ray_job(running, "delete", id)
    assert "exit status 1" in ray_job(
        running, "submit", "--metadata-json", json.dumps(SMALL), "--", "false", status=1
    )
