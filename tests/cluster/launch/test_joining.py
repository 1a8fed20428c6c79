"""On a cluster that Raykorn did not start, whose nodes cannot import it."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest

from examples.plain_ray import PlainRay
from tests.cluster.live import UP, Cluster
from tests.cluster.ray_observer import RayObserver
from tests.cluster.terminal import terminal
from tests.support import alive, eventually, read

pytestmark = pytest.mark.ray

DRAIN = "ray._raylet.GcsClient(address=ray.get_runtime_context().gcs_address).drain_node"
PRIVATE = "__import__('raykorn.cluster.node.private', fromlist='*')"
REQUESTED = f"sorted(bundle['CPU'] for bundle, _ in {PRIVATE}.requested_resources())"
SELECTORS = f"sorted(labels.get('pool', '') for _, labels in {PRIVATE}.requested_resources())"


@pytest.fixture(scope="session")
def plain_ray():
    quick = {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
    with PlainRay(RAY_enable_autoscaler_v2="1", **quick) as plain_ray:
        plain_ray.add("head", 0)
        plain_ray.add("first", 2, num_gpus=1, labels={"pool": "first"})
        yield plain_ray


@pytest.fixture(scope="session")
def ray(plain_ray):
    with RayObserver(address=plain_ray.address, env=plain_ray.env) as observer:
        yield observer


@pytest.fixture
def cluster(plain_ray, ray, tmp_path):
    """A scheduler that is not up yet, and will join that Ray. It must leave nothing there."""
    with Cluster(tmp_path) as cluster:
        cluster.env |= plain_ray.env
        config = f"ray: {{address: '{plain_ray.address}', fence_after: 15s}}\n"
        config += "queues: queues.yaml\napi: {port: 0}"
        (tmp_path / "ray-config.yaml").write_text(config)
        yield cluster
    assert [name for name in ray.groups() + ray.actors() if "raykorn" in str(name)] == []
    assert [p for p in plain_ray.processes() if "RAYKORN_OWNER" in p.info["environ"]] == []


def node(cluster, prefix):
    return next((n for n in cluster.get("/nodes") if n["name"].startswith(prefix)), None)


@pytest.mark.long
def test_waiting_work_is_shown_to_the_autoscaler_and_nodes_come_drain_and_go(
    cluster, plain_ray, ray
):
    ray("__import__('ray.autoscaler.sdk').autoscaler.sdk.request_resources(bundles=[{'CPU': 0.5}])")
    cluster.up()
    other = cluster.submit("true", count=2, selector={"pool": "other"})
    eventually(lambda: ray(SELECTORS) == ["", "in(other)", "in(other)"])
    cluster.cancel(other)
    script = "echo attempt $RAYKORN_ATTEMPT; until [ -e over ]; do sleep 0.1; done"
    job = cluster.submit(script, queue="root.two", count=5, selector={"pool": "new"})
    eventually(lambda: ray(SELECTORS) == ["", "in(new)", "in(new)"])
    assert ray(REQUESTED) == [0.5, 1, 1]

    plain_ray.add("second", 2, labels={"pool": "new"})
    eventually(lambda: cluster.output(f"{job}.0") == "attempt 1\n")
    eventually(lambda: ray(REQUESTED) == [0.5])

    id = ray("next(n['NodeID'] for n in ray.nodes() if n['NodeName'] == 'second')")
    assert ray(f"{DRAIN}({id!r}, 2, 'the spot instance is reclaimed', 0)[0]")
    eventually(lambda: node(cluster, "second")["drained"])
    plain_ray.kill("second")
    eventually(lambda: node(cluster, "second") is None)
    assert cluster.output(f"{job}.0") == "attempt 1\n"

    plain_ray.add("third", 1, labels={"pool": "new"})
    (cluster.folder / "over").touch()
    cluster.wait(job)
    assert cluster.json("audit")["clean"]

    # Ray itself says whether the node may be scaled down: it refuses while an actor is there.
    id = ray("next(n['NodeID'] for n in ray.nodes() if n['NodeName'] == 'third')")
    eventually(lambda: ray(f"{DRAIN}({id!r}, 1, 'idle', 0)[0]"))
    eventually(lambda: node(cluster, "third") is None)


def test_others_work_counts_as_foreign_and_outlasts_down(cluster, plain_ray, ray):
    ray("bool(ray.get(ray.util.placement_group([{'CPU': 1}], name='theirs').ready()))")
    cluster.up()
    _, pid = cluster.hold("ours", gpu=1)
    waiting = cluster.submit("true")
    eventually(lambda: "less than 1 CPU" in cluster.job(waiting)["reason"])
    first = node(cluster, "first")
    assert (first["foreign"], first["used"]["vcore"]) == ({"vcore": 1}, 1)
    cluster.run("down")
    assert (alive(pid), ray.groups(), list(plain_ray.folder.glob("first/raykorn-*"))) == (
        False,
        ["theirs"],
        [],
    )
    ray("ray.util.remove_placement_group(ray.util.get_placement_group('theirs'))")


@pytest.mark.long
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


@pytest.mark.long
def test_an_agent_that_the_shim_starts_runs_on_the_nodes_own_python(cluster, plain_ray, ray):
    def agents():
        return [actor for actor in ray.actors() if "-agent-first" in actor["name"]]

    cluster.up()
    eventually(lambda: not agents())  # the supervisor's has been idle, and has exited
    cluster.hold("ours", gpu=1, selector={"pool": "first"})
    (agent,) = agents()
    python = f"ray.get_actor(**{agent}).__ray_call__.remote(lambda _: sys.executable)"
    assert ray(f"ray.get({python})") == str(plain_ray.python)


@pytest.mark.long
def test_tasks_outlive_the_supervisor_and_down_still_finds_them(cluster, ray):
    cluster.up()
    job = cluster.submit("trap 'echo >asked; exit' TERM; echo $$ >pid; while :; do sleep 0.1; done")
    (pid,) = eventually(lambda: cluster.words("pid"))
    cluster.run("down", "--keep-tasks")
    (cluster.folder / "local.yaml").write_text("{queues: queues.yaml, api: {port: 0}}")
    assert "run `raykorn down` first" in cluster.refuses("up", "--config", "local.yaml")
    cluster.up()
    assert cluster.job(job)["tasks"][0]["attempt"] == 1
    os.kill(cluster.get("/status")["supervisor_pid"], signal.SIGKILL)
    eventually(lambda: not cluster.state.is_locked())
    assert (alive(pid), bool(ray.groups())) == (True, True)
    cluster.run("down")
    assert (alive(pid), (cluster.folder / "asked").exists(), ray.groups()) == (False, True, [])


@pytest.mark.long
def test_a_lost_state_folder_is_reported_and_cleaned_up_but_never_a_live_schedulers(cluster, ray):
    cluster.up()
    old, (_, pid) = cluster.get("/status")["cluster"], cluster.hold("old")
    clean_up = ("clean-up", old, "--config", "ray-config.yaml")
    assert "own cluster" in cluster.refuses(*clean_up)
    stranger = cluster.in_folder(cluster.folder / "state/uploads")
    stranger.env["RAYKORN_STATE_DIR"] = str(cluster.folder / "elsewhere")
    assert f"{old} is up" in stranger.refuses(*clean_up, status=1)

    cluster.run("down", "--keep-tasks")
    shutil.rmtree(cluster.state.path)
    assert f"`raykorn clean-up {old}`" in cluster.up().stderr
    assert (alive(pid), node(cluster, "first")["foreign"]["vcore"] >= 1) == (True, True)
    _, new_pid = cluster.hold("new")
    cluster.run("clean-up", old)
    eventually(lambda: node(cluster, "first")["foreign"] == {})
    assert (alive(pid), alive(new_pid)) == (False, True)
    assert "has nothing of" in cluster.refuses(*clean_up)


@pytest.mark.long
def test_up_and_audit_succeed_with_a_draining_node_whose_deadline_is_reported(
    cluster, plain_ray, ray
):
    plain_ray.add("spot", 1)
    id = ray("next(n['NodeID'] for n in ray.nodes() if n['NodeName'] == 'spot')")
    # Ray removes a draining node as soon as it is idle.
    pinned = f"bundle_label_selector=[{{'ray.io/node-id': {id!r}}}]"
    assert ray(f"(busy := ray.util.placement_group([{{'CPU': 1}}], {pinned})).wait(120)")
    deadline = int(time.time()) + 3600
    assert ray(f"{DRAIN}({id!r}, 2, 'the spot instance is reclaimed', {1000 * deadline})[0]")
    try:
        cluster.up()
        assert node(cluster, "spot")["drained"]
        cluster.audit()
        assert ray(f"{PRIVATE}.draining_nodes()") == {id: deadline}
    finally:
        ray("ray.util.remove_placement_group(busy)")
        plain_ray.kill("spot")


@pytest.mark.long
def test_a_task_has_its_grace_before_a_spot_node_goes_and_then_waits_for_no_fence(
    cluster, plain_ray, ray
):
    plain_ray.add("reclaimed", 1, labels={"pool": "spot"})
    cluster.up()
    script = "trap 'date +%s.%N >term; exit' TERM; echo $$ >pid; while :; do sleep 0.1; done"
    job = cluster.submit(script, selector={"pool": "spot"}, grace=10)
    eventually(lambda: cluster.words("pid"))
    id = ray("next(n['NodeID'] for n in ray.nodes() if n['NodeName'] == 'reclaimed')")
    deadline = int(time.time()) + 20
    assert ray(f"{DRAIN}({id!r}, 2, 'the spot instance is reclaimed', {1000 * deadline})[0]")
    (signalled,) = eventually(lambda: cluster.words("term"))
    assert deadline - 15 < float(signalled) < deadline - 10
    eventually(lambda: cluster.job(job)["tasks"][0]["attempt"] == 2)
    plain_ray.kill("reclaimed")
    eventually(lambda: node(cluster, "reclaimed") is None)
    reason = cluster.job(job)["reason"]
    assert ("about to remove its node" in reason, "may still run" in reason) == (True, False)


def test_a_cluster_that_cannot_be_joined_is_refused_by_name(cluster, plain_ray, ray):
    def refusal(status=2):
        return cluster.refuses(*UP, status=status)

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
        config.write_text(
            read(config).replace(plain_ray.address, "{}:{}".format(*other.getsockname()))
        )
        assert "this machine is no node" in refusal()
    assert "cannot reach Ray" in refusal(status=1)


@pytest.mark.long
def test_sessions_exports_and_a_forgotten_ray_flag_on_a_node_without_raykorn(cluster, plain_ray):
    cluster.up()
    with terminal(cluster, "run", "--pty", "--", "sh") as user:
        user.type("echo re$((1))\r", until="re1")
        (job,) = cluster.get("/jobs")
        assert cluster.run("exec", job["id"], "printenv", "RAYKORN_CPUS").stdout == "1\n"
        user.type("exit\r")
        assert user.process.wait() == 0
    assert "re1" in cluster.output(job["id"])
    cluster.env["WORD"] = "mine"
    with cluster.spawn(
        "run", "--export", "sh", "-c", "cat; echo $WORD", stdin=subprocess.PIPE
    ) as run:
        assert run.communicate("piped ")[0] == "piped mine\n"
    join = f"import ray; ray.init({plain_ray.address!r})"
    env = {name: value for name, value in plain_ray.env.items() if name.startswith("RAY_")}
    (warning,) = cluster.wait(cluster.submit_command([sys.executable, "-c", join], env=env))[
        "warnings"
    ]
    assert "without --ray" in warning
