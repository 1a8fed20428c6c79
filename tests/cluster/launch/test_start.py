"""However far a first start got, and however it ends, nothing is left."""

import os
import re
import signal
import subprocess

import pytest

from raykorn.actors.runtime.actor import Failpoint
from raykorn.cluster.launch.failpoints import set_failpoint
from tests.cluster.backends.kubernetes.harness import configure
from tests.cluster.live import UP
from tests.support import eventually, need, read

pytestmark = pytest.mark.ray

# The stages of `up` in order, each with a pattern for the command line of a process that marks it.
STAGES = {
    "as the supervisor loads": r"cluster\.supervisor",
    "as Ray loads": r"launch\.ray_node",
    "with only the GCS": "gcs_server",
    "with the raylets": "raylet/raylet",
    "as the actors load": r"^\S+ \S+default_worker|ray::IDLE",
    "as the actors start": "^ray::ShimActor",
}


def has_reached(cluster, stage):
    """A later stage counts too, because a poll may miss a process that soon exits."""
    patterns = list(STAGES.values())[list(STAGES).index(stage) :]
    return any(re.search("|".join(patterns), line) for line in cluster.command_lines())


@pytest.mark.long
def test_a_failed_first_start_takes_its_ray_cluster_down_too(cluster):
    set_failpoint(cluster.state.failpoints, "shim", Failpoint("snapshot", "fail"))
    cluster.up(status=1)
    cluster.assert_nothing_is_left()
    assert "a fault was injected" in cluster.run("trace", "shim").stdout


@pytest.mark.parametrize(
    ("stage", "number"),
    [
        ("as the supervisor loads", signal.SIGINT),
        pytest.param("as Ray loads", signal.SIGTERM, marks=pytest.mark.long),
        pytest.param("with only the GCS", signal.SIGINT, marks=pytest.mark.long),
        ("with the raylets", signal.SIGTERM),
        pytest.param("as the actors load", signal.SIGINT, marks=pytest.mark.long),
        pytest.param("as the actors start", signal.SIGTERM, marks=pytest.mark.long),
    ],
)
def test_ctrl_c_or_sigterm_at_any_moment_of_up_leaves_nothing(cluster, stage, number):
    # The core pauses, so the start cannot finish before the signal comes.
    set_failpoint(cluster.state.failpoints, "core", Failpoint("snapshot", "pause"))
    up = cluster.spawn(*UP, start_new_session=True)
    eventually(lambda: has_reached(cluster, stage))
    os.killpg(up.pid, number)
    _, stderr = up.communicate()
    assert (up.returncode, stderr.splitlines()[-1][:29]) == (
        128 + number,
        "error: stopped while starting",
    )
    cluster.assert_nothing_is_left()


@pytest.mark.long
@pytest.mark.parametrize("how", ["down", "SIGKILL of up"])
def test_a_start_can_be_ended_from_elsewhere(cluster, how):
    set_failpoint(cluster.state.failpoints, "core", Failpoint("links", "pause"))
    up = cluster.spawn(*UP)
    eventually(lambda: "paused" in read(cluster.state.logs / "core.log"))
    if how == "down":
        cluster.run("down")
    else:
        up.kill()
    up.communicate()
    # A process that exits loses its environment, by which it is found, before its lock.
    eventually(lambda: not cluster.processes() and not cluster.state.is_locked())
    cluster.assert_nothing_is_left()


@pytest.mark.long
def test_a_kubeconfig_that_does_not_work_is_named(cluster):
    configure(cluster, "missing.kubeconfig")
    assert "missing.kubeconfig" in cluster.refuses(*UP)


def test_a_local_cluster_calls_nobody_and_stops_with_its_foreground_command(cluster):
    need("strace")
    calls = cluster.folder / "calls"
    traced = "trace=connect,sendto,sendmsg,sendmmsg,bind"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", traced, "-e", "signal=none", "-s0"]
    command = [*strace, "-o", calls, cluster.program, "up", "--foreground"]
    with subprocess.Popen(command, env=cluster.env, stdout=subprocess.PIPE, text=True) as up:
        try:
            assert up.stdout.readline().startswith("Raykorn is up")
            cluster.run("run", "--queue", "anything", "true")
        finally:
            cluster.run("down")
    assert up.returncode == 0
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', calls.read_text()))
    assert {"127.0.0.1"} <= addresses | {a.removeprefix("::ffff:") for a in addresses}
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
