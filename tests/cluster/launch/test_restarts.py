"""Jobs across `down`, `up`, crashes, hangs and a full disk."""

import os
import resource
import signal
import subprocess

import psutil
import pytest

from raykorn.actors.runtime.actor import Failpoint
from raykorn.cluster.launch import processes
from raykorn.cluster.launch.failpoints import set_failpoint
from tests.cluster.live import QUEUES, Cluster, alive, eventually, read

pytestmark = pytest.mark.ray


def test_jobs_and_applied_queues_survive_down_and_up(cluster):
    cluster.up()
    cluster.run("run", "echo", "before")
    script = """trap 'echo term >>a; exit 1' TERM; echo $RAYKORN_ATTEMPT >>a
                until [ -e a.over ]; do sleep 0.1; done"""
    running = cluster.submit(script, "--cpu", 4)
    waiting = cluster.submit("true")
    (cluster.folder / "new.yaml").write_text(QUEUES + "          - {name: extra}\n")
    cluster.run("config", "apply", "new.yaml")
    eventually(lambda: read(cluster.folder / "a"))
    cluster.run("down")
    cluster.assert_nothing_is_left()
    assert "Traceback" not in read(cluster.state.logs / "supervisor.log")
    assert "not running" in cluster.refuses("jobs", status=3)

    assert "`config apply` is newer" in cluster.up().stderr
    assert "root.extra" in cluster.run("queues").stdout
    cluster.finish("a", running, waiting)
    assert read(cluster.folder / "a").split() == ["1", "term", "2"]
    assert cluster.run("logs", "job-1").stdout == "before\n"

    drained, pid = cluster.hold("b")
    down = cluster.spawn("down", "--drain")
    eventually(lambda: cluster.get("/status")["stopping"])
    assert "stopping" in cluster.refuses("submit", "true", status=3)
    assert alive(pid)
    (cluster.folder / "b.over").touch()
    down.communicate()
    (cluster.folder / "queues.yaml").write_text(QUEUES + "# edited, so it is the newer\n")
    cluster.up()
    assert cluster.json("job", drained)["tasks"][0]["attempt"] == 1
    assert "root.extra" not in cluster.run("queues").stdout


def test_kept_tasks_are_adopted_and_what_ended_meanwhile_is_collected(cluster):
    cluster.up()
    (long, pid), (short, short_pid) = cluster.hold("long"), cluster.hold("short")
    cluster.run("down", "--keep-tasks")
    (cluster.folder / "short.over").touch()
    eventually(lambda: not alive(short_pid))
    cluster.up()
    cluster.run("audit")
    cluster.finish("long", long, short)
    assert [read(cluster.folder / name).split() for name in ("long", "short")] == [
        [pid],
        [short_pid],
    ]


def test_after_sigkill_of_everything_up_resumes_and_no_stranger_is_signalled(cluster):
    cluster.up()
    job, pid = cluster.hold("a")
    cluster.kill_everything()
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as stranger:
        (record,) = cluster.state.nodes.glob("*/a/attempts/*")
        record.write_text(record.read_text().replace(f'"pid": {pid}', f'"pid": {stranger.pid}'))
        assert str(stranger.pid) in record.read_text()
        cluster.up()
        eventually(lambda: len(read(cluster.folder / "a").split()) == 2)
        cluster.finish("a", job)
        assert stranger.poll() is None
        stranger.kill()


def test_down_ends_the_tasks_of_a_supervisor_that_was_killed(cluster):
    cluster.up()
    cluster.submit("trap 'echo term >>a; exit' TERM; echo up >>a; setsid sleep 600 & sleep 600")
    eventually(lambda: read(cluster.folder / "a"))
    os.kill(supervisor := cluster.get("/status")["supervisor_pid"], signal.SIGKILL)
    eventually(lambda: not alive(supervisor))
    cluster.run("down")
    assert read(cluster.folder / "a").split() == ["up", "term"]


def test_a_gang_that_loses_a_node_starts_again_whole_and_uses_no_retry(cluster):
    cluster.configure("[{name: a, resources: {cpu: 1}}, {name: b, resources: {cpu: 1}}]")
    cluster.up()
    job, _ = cluster.hold("a", "--gang", "--count", 2)
    first = eventually(lambda: len(pids := read(cluster.folder / "a").split()) == 2 and pids)
    processes.named(cluster.state, "ray/node/b/", "raylet").kill()
    eventually(lambda: len(read(cluster.folder / "a").split()) == 4)
    assert not any(map(alive, first))
    cluster.finish("a", job)
    cluster.run("audit")


def test_a_node_that_hangs_loses_its_task_and_a_dead_head_ends_the_scheduler(cluster):
    cluster.env["RAY_health_check_timeout_ms"] = "2000"
    up = cluster.spawn("up", "--config", "ray-config.yaml", "--foreground")
    assert up.stdout.readline().startswith("Raykorn is up")
    _, pid = cluster.hold("a")
    processes.named(cluster.state, "ray/node/a/", "raylet").suspend()
    eventually(lambda: len(read(cluster.folder / "a").split()) == 2)
    assert not alive(pid)

    processes.named(cluster.state, "ray/head", "gcs_server").kill()
    assert "Ray's head has died" in up.communicate()[1]
    cluster.assert_nothing_is_left()


def test_a_hung_actor_is_replaced_and_a_crash_loop_is_slowed_and_shown(cluster):
    cluster.configure(extra="supervisor: {hang_timeout: 4s}")
    cluster.up()
    job, pid = cluster.hold("a")
    hung = cluster.actor("shim")
    os.kill(hung["pid"], signal.SIGSTOP)
    assert eventually(lambda: cluster.replaced(hung))["last_error"] == "it hung for 4s"
    assert not alive(hung["pid"])

    core = cluster.actor("core")
    for _ in range(3):
        set_failpoint(cluster.state.failpoints, "core", Failpoint("links", "fail"))
    os.kill(core["pid"], signal.SIGKILL)
    looping = eventually(lambda: (now := cluster.actor("core"))["state"] == "crash-loop" and now)
    assert looping["last_error"] == "a fault was injected at links"
    assert eventually(lambda: cluster.replaced(core))["restarts"] == 4
    cluster.finish("a", job)
    assert read(cluster.folder / "a").split() == [pid]


def test_a_disk_that_takes_no_more_refuses_new_jobs_and_loses_none(cluster):
    cluster.up()
    running, pid = cluster.hold("a", "--cpu", 4)
    waiting = cluster.submit("true")
    # A limit on the size of files fails SQLite's writes as a full disk does, and needs no root.
    writers = [cluster.get("/status")["supervisor_pid"], cluster.actor("shim")["pid"]]
    for writer in writers:
        psutil.Process(writer).rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    assert "cannot write the journal" in cluster.refuses("submit", "true", status=3)
    assert [job["id"] for job in cluster.json("jobs")] == [running, waiting]
    psutil.Process(writers[0]).rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    cluster.finish("a", running, waiting)
    assert (len(cluster.json("jobs", "--all")), read(cluster.folder / "a").split()) == (2, [pid])


def test_a_simulated_cluster_runs_beside_another_and_outlives_its_shim(cluster, tmp_path_factory):
    cluster.configure(extra="backend: simulated")
    cluster.up()
    with Cluster(tmp_path_factory.mktemp("beside")) as other:
        other.up()
        other.run("run", "true")
    job = cluster.run("submit", "--count", 120, "sleep", "0.1").stdout
    os.kill(cluster.actor("shim")["pid"], signal.SIGKILL)
    cluster.run("wait", job)
    assert {task["attempt"] for task in cluster.json("job", job)["tasks"]} == {1}
    cluster.run("audit")
