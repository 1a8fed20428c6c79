"""On a cluster that Raykorn did not start, whose nodes cannot import it."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from examples.plain_ray import PlainRay
from tests.cluster.live import Cluster, RayObserver, alive, eventually, read

pytestmark = pytest.mark.ray

DRAIN = "ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address).drain_node"
PRIVATE = "__import__('raykorn.cluster.node.private', fromlist='*')"
REQUESTED = f"sorted(bundle['CPU'] for bundle, _ in {PRIVATE}.requested_resources())"


def joining(plain, folder):
    cluster = Cluster(folder)
    cluster.env |= plain.env
    config = f"ray: {{address: '{plain.address}'}}\nqueues: queues.yaml\napi: {{port: 0}}\n"
    (folder / "ray-config.yaml").write_text(config)
    return cluster


@pytest.fixture(scope="module")
def plain():
    quick = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
    with PlainRay(RAY_enable_autoscaler_v2="1", **quick) as plain:
        plain.add("head", 0)
        plain.add("first", 2, num_gpus=1, labels={"pool": "first"})
        yield plain


@pytest.fixture(scope="module")
def ray(plain):
    with RayObserver(address=plain.address, env=plain.env) as observer:
        yield observer


@pytest.fixture
def cluster(plain, ray, tmp_path):
    with joining(plain, tmp_path) as cluster:
        yield cluster
    assert [name for name in ray.groups() + ray.actors() if "raykorn" in str(name)] == []
    assert [p for p in plain.processes() if "RAYKORN_OWNER" in p.info["environ"]] == []


def node(cluster, prefix):
    return next((n for n in cluster.get("/nodes") if n["name"].startswith(prefix)), None)


def test_waiting_work_is_shown_to_the_autoscaler_and_nodes_come_drain_and_go(cluster, plain, ray):
    ray("__import__('ray.autoscaler.sdk').autoscaler.sdk.request_resources(bundles=[{'CPU': 0.5}])")
    cluster.up()
    script = "echo attempt $RAYKORN_ATTEMPT; until [ -e over ]; do sleep 0.1; done"
    job = cluster.submit(script, "--queue", "root.two", "--count", 5, "--selector", "pool=new")
    eventually(lambda: ray(REQUESTED) == [0.5, 1, 1])

    plain.add("second", 2, labels={"pool": "new"})
    eventually(lambda: cluster.run("logs", f"{job}.0").stdout == "attempt 1\n")
    eventually(lambda: ray(REQUESTED) == [0.5])

    id = ray("next(n['NodeID'] for n in ray.nodes() if n['NodeName'] == 'second')")
    assert ray(f"{DRAIN}({id!r}, 2, 'the spot is over', 0)[0]")
    eventually(lambda: node(cluster, "second")["drained"])
    plain.kill("second")
    eventually(lambda: node(cluster, "second") is None)
    assert cluster.run("logs", f"{job}.0").stdout == "attempt 1\n"

    plain.add("third", 1, labels={"pool": "new"})
    (cluster.folder / "over").touch()
    cluster.run("wait", job)
    assert cluster.json("audit")["clean"]

    # Ray itself says whether the node may be scaled down: it refuses while an actor is there.
    id = ray("next(n['NodeID'] for n in ray.nodes() if n['NodeName'] == 'third')")
    eventually(lambda: ray(f"{DRAIN}({id!r}, 1, 'idle', 0)[0]"))
    eventually(lambda: node(cluster, "third") is None)


def test_others_work_counts_as_foreign_and_outlasts_down(cluster, plain, ray):
    ray("bool(ray.get(ray.util.placement_group([{'CPU': 1}], name='theirs').ready()))")
    cluster.up()
    _, pid = cluster.hold("ours", "--gpu", 1)
    waiting = cluster.submit("true")
    eventually(lambda: "less than 1 CPU" in cluster.json("job", waiting)["reason"])
    first = node(cluster, "first")
    assert (first["foreign"], first["used"]["vcore"]) == ({"vcore": 1}, 1)
    cluster.run("down")
    assert (alive(pid), ray.groups(), list(plain.folder.glob("first/raykorn-*"))) == (
        False,
        ["theirs"],
        [],
    )
    ray("ray.util.remove_placement_group(ray.util.get_placement_group('theirs'))")


def test_a_ray_program_and_a_call_need_no_raykorn_on_the_nodes(cluster):
    cluster.up()
    script = (
        "import ray; print(ray.get(ray.remote(lambda: ray.cluster_resources()).remote())['CPU'])"
    )
    assert cluster.run("run", "--ray", "--", "python", "-c", script).stdout == "1.0\n"
    call = (
        "from raykorn.cluster import *; print(Client().executor().submit(lambda: 6 * 7).result())"
    )
    assert subprocess.check_output([sys.executable, "-c", call], env=cluster.env) == b"42\n"


def test_tasks_outlive_the_supervisor_and_down_still_finds_them(cluster, ray):
    cluster.up()
    job = cluster.submit("trap 'echo >asked; exit' TERM; echo $$ >pid; while :; do sleep 0.1; done")
    (pid,) = eventually(lambda: read(cluster.folder / "pid").split())
    cluster.run("down", "--keep-tasks")
    (cluster.folder / "local.yaml").write_text("{queues: queues.yaml, api: {port: 0}}")
    assert "run `raykorn down` first" in cluster.refuses("up", "--config", "local.yaml")
    cluster.up()
    assert cluster.json("job", job)["tasks"][0]["attempt"] == 1
    os.kill(cluster.get("/status")["supervisor_pid"], signal.SIGKILL)
    eventually(lambda: not cluster.state.is_locked())
    assert (alive(pid), len(ray.groups())) == (True, 1)
    cluster.run("down")
    assert (alive(pid), (cluster.folder / "asked").exists(), ray.groups()) == (False, True, [])


def test_a_cluster_that_cannot_be_joined_is_refused_by_name(cluster, plain, ray):
    def refusal(status=2):
        return cluster.refuses("up", "--config", "ray-config.yaml", status=status)

    store = (
        "ray.experimental.internal_kv._internal_kv_{}('CLUSTER_METADATA', {} namespace='cluster')"
    )
    about = ray(store.format("get", "") + ".decode()")
    ray(store.format("put", repr(about.replace(ray("ray.__version__"), "2.40.0")) + ","))
    try:
        assert "runs Ray 2.40.0 on Python" in refusal()
    finally:
        ray(store.format("put", f"{about!r},"))
    (cluster.folder / "token").write_text("0" * 32)
    cluster.env["RAY_AUTH_TOKEN_PATH"] = str(cluster.folder / "token")
    assert "refused our token" in refusal()
    with socket.create_server(("127.0.0.1", 0)) as other:
        config = cluster.folder / "ray-config.yaml"
        config.write_text(read(config).replace(plain.address, "{}:{}".format(*other.getsockname())))
        assert "this machine is no node" in refusal()
    assert "cannot reach Ray" in refusal(status=1)
