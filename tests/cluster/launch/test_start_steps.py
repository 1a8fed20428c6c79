"""An actor fails or is stopped at one of its start steps, and all that it acquired is released."""

import re
import socket

import pytest

from raykorn.actors.runtime.actor import Failpoint
from raykorn.cluster.launch.failpoints import set_failpoint
from tests.actors.in_process import KINDS
from tests.cluster.live import UP
from tests.cluster.ray_observer import RayObserver
from tests.support import alive, eventually, read

pytestmark = pytest.mark.ray

ACQUIRES = {"tracing": "tracer", "journal": "journal", "backend": "backend", "links": "links"}
SCHEDULER_PROCESS = re.compile(
    r"ray::(Shim|Core|Dispatcher|Placeholder|Agent)|cluster\.(supervisor|api)"
)

# `make test` runs one failure and one stop, and `make test-long` the rest of the matrix.
SAMPLE = [("shim", "links", "failure"), ("placeholder-manager", "backend", "stop")]
MATRIX = [
    pytest.param(
        kind,
        step,
        ending,
        id=f"{kind.name}-{step}-{ending}",
        marks=() if (kind.name, step, ending) in SAMPLE else pytest.mark.long,
    )
    for kind in KINDS
    for step in kind.steps
    for ending in ("failure", "stop")
]


@pytest.fixture(scope="module")
def kept(one_node, tmp_path_factory):
    """Ray and one task, with no scheduler. So each `up` is quick, and has work to leave alone."""
    cluster = one_node.in_folder(tmp_path_factory.mktemp("kept"))
    if not cluster.state.is_locked():
        cluster.up()
    cluster.cancel_all()
    port = int(cluster.state.api_url.read_text().rpartition(":")[2])
    with RayObserver(cluster) as ray:
        eventually(lambda: ray.groups() == [])  # or the task could take parts of several
        job, pid = cluster.hold("kept")
        cluster.run("down", "--keep-tasks")
        cluster.configure(port=port)
        yield cluster, ray, pid, port
    cluster.up()
    cluster.finish("kept", job)
    assert cluster.words("kept") == [pid]


@pytest.mark.parametrize(("kind", "step", "ending"), MATRIX)
def test_a_failure_or_a_stop_at_each_start_step_leaves_nothing(kept, kind, step, ending):
    cluster, ray, task, port = kept
    groups, logs = ray.groups(), cluster.state.logs
    for log in logs.glob("*.log"):
        log.write_text("")
    action = "fail" if ending == "failure" else "pause"
    set_failpoint(cluster.state.failpoints, kind.name, Failpoint(step, action))
    if ending == "failure":
        message = cluster.refuses(*UP, status=1)
        assert f"the {kind.name} failed to start at the step {step}" in message
    else:
        up = cluster.spawn(*UP)
        eventually(lambda: f"paused at {step}" in read(logs / f"{kind.name}.log"))
        up.terminate()
        up.communicate()
        assert up.returncode == 143

    reached = kind.steps[: kind.steps.index(step) + 1]
    released = [ACQUIRES[name] for name in reversed(reached) if name in ACQUIRES]
    report = f"the {kind.name} stopped: StopReport(released={released}, failed={{}})"
    assert report in read(logs / "supervisor.log")
    eventually(lambda: not any(map(SCHEDULER_PROCESS.search, cluster.command_lines())))
    assert (ray.actors(), ray.groups(), len(groups), alive(task)) == ([], groups, 1, True)
    assert not cluster.state.is_locked()
    socket.create_server(("127.0.0.1", port)).close()
