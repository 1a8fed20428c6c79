"""However far a start got, and however it ends, nothing is left."""

import os
import re
import signal
import socket
import subprocess

import pytest

from raykorn.actors.runtime.actor import Failpoint
from raykorn.cluster.launch.failpoints import set_failpoint
from tests.actors.in_process import KINDS
from tests.cluster.live import Cluster, RayObserver, alive, eventually, need, read

pytestmark = pytest.mark.ray

ACQUIRES = {"tracing": "tracer", "journal": "journal", "backend": "backend", "links": "links"}
UP = ("up", "--config", "ray-config.yaml")


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    """Ray and one task, with no scheduler: a quick start, and work that must not be harmed."""
    with Cluster(tmp_path_factory.mktemp("kept")) as cluster:
        cluster.up()
        job, pid = cluster.hold("kept")
        url = cluster.state.api_url.read_text()
        cluster.run("down", "--keep-tasks")
        cluster.configure(port=url.rpartition(":")[2])
        with RayObserver(cluster) as ray:
            yield cluster, ray, pid, int(url.rpartition(":")[2])
        cluster.up()
        cluster.finish("kept", job)
        assert read(cluster.folder / "kept").split() == [pid]


@pytest.mark.parametrize("ending", ["failure", "stop"])
@pytest.mark.parametrize(
    ("kind", "step"),
    [(kind, step) for kind in KINDS for step in kind.steps],
    ids=lambda v: getattr(v, "name", v),
)
def test_a_failure_or_a_stop_at_each_start_step_leaves_nothing(kept, kind, step, ending):
    cluster, ray, task, port = kept
    groups, logs = ray.groups(), cluster.state.logs
    for log in logs.glob("*.log"):
        log.write_text("")
    set_failpoint(
        cluster.state.failpoints,
        kind.name,
        Failpoint(step, "fail" if ending == "failure" else "pause"),
    )
    if ending == "failure":
        assert f"the {kind.name} failed to start at the step {step}" in cluster.refuses(
            *UP, status=1
        )
    else:
        up = cluster.spawn(*UP)
        eventually(lambda: f"paused at {step}" in read(logs / f"{kind.name}.log"))
        up.terminate()
        up.communicate()
        assert up.returncode == 143

    reached = kind.steps[: kind.steps.index(step) + 1]
    released = [ACQUIRES[name] for name in reversed(reached) if name in ACQUIRES]
    assert f"the {kind.name} stopped: StopReport(released={released}, failed={{}})" in read(
        logs / "supervisor.log"
    )
    ours = re.compile("ray::(Shim|Core|Dispatcher|Placeholder|Agent)|launch.supervisor")
    eventually(
        lambda: (
            not [p for p in cluster.processes() if ours.search(" ".join(p.info["cmdline"] or []))]
        )
    )
    assert (ray.actors(), ray.groups(), len(groups), alive(task)) == ([], groups, 1, True)
    assert not cluster.state.is_locked()
    socket.create_server(("127.0.0.1", port)).close()


def test_a_failed_first_start_takes_its_ray_cluster_down_too(cluster):
    set_failpoint(cluster.state.failpoints, "shim", Failpoint("snapshot", "fail"))
    cluster.up(status=1)
    cluster.assert_nothing_is_left()
    assert "a fault was injected" in cluster.run("trace", "shim").stdout


MOMENTS = {
    "as the supervisor loads": lambda names: any("launch.supervisor" in name for name in names),
    "as Ray loads": lambda names: any("launch.ray_node" in name for name in names),
    "with only the GCS": lambda names: any("gcs_server" in name for name in names),
    "with the raylets": lambda names: any("raylet/raylet" in name for name in names),
    "as the actors load": lambda names: any(
        "default_worker" in name or "ray::IDLE" in name for name in names
    ),
    "as the actors start": lambda names: any(name.startswith("ray::ShimActor") for name in names),
}


@pytest.mark.parametrize(
    ("moment", "number"), list(zip(MOMENTS, [signal.SIGINT, signal.SIGTERM] * 3, strict=True))
)
def test_ctrl_c_or_sigterm_at_any_moment_of_up_leaves_nothing(cluster, moment, number):
    set_failpoint(
        cluster.state.failpoints, "core", Failpoint("snapshot", "pause")
    )  # so that it cannot finish first
    up = cluster.spawn(*UP, start_new_session=True)
    eventually(
        lambda: MOMENTS[moment]([" ".join(p.info["cmdline"] or []) for p in cluster.processes()])
    )
    os.killpg(up.pid, number)
    _, stderr = up.communicate()
    assert (up.returncode, stderr.splitlines()[-1][:29]) == (
        128 + number,
        "error: stopped while starting",
    )
    cluster.assert_nothing_is_left()


@pytest.mark.parametrize("how", ["down", "SIGKILL of up"])
def test_a_start_can_be_ended_from_elsewhere(cluster, how):
    set_failpoint(cluster.state.failpoints, "core", Failpoint("links", "pause"))
    up = cluster.spawn(*UP)
    eventually(lambda: "paused" in read(cluster.state.logs / "core.log"))
    cluster.run("down") if how == "down" else up.kill()
    up.communicate()
    # A process that exits loses its environment, by which it is found, before its lock.
    eventually(lambda: not cluster.processes() and not cluster.state.is_locked())
    cluster.assert_nothing_is_left()


def test_a_local_cluster_calls_nobody_and_stops_with_its_foreground_command(cluster):
    need("strace")
    calls = cluster.folder / "calls"
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg,bind",
        "-e",
        "signal=none",
        "-s0",
        "-o",
        calls,
    ]
    with subprocess.Popen(
        [*trace, cluster.program, "up", "--foreground"],
        env=cluster.env,
        stdout=subprocess.PIPE,
        text=True,
    ) as up:
        assert up.stdout.readline().startswith("Raykorn is up")
        cluster.run("run", "--queue", "anything", "true")
        cluster.run("down")
    assert up.returncode == 0
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls.read_text()))
    assert {"127.0.0.1"} <= addresses | {a.removeprefix("::ffff:") for a in addresses}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
