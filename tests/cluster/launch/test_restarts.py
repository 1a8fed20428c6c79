"""Jobs across `down`, `up`, crashes, hangs and a full disk."""

import os
import resource
import signal
import subprocess
import termios
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from raykorn.actors.runtime.actor import Failpoint
from raykorn.cluster.launch import processes
from raykorn.cluster.launch.failpoints import set_failpoint
from tests.cluster.live import QUEUES, Cluster
from tests.cluster.terminal import terminal
from tests.support import alive, eventually, read

pytestmark = pytest.mark.ray


def test_jobs_and_applied_queues_survive_down_and_up(restartable):
    cluster = restartable
    (cluster.state.logs / "supervisor.log").write_text("")
    finished = cluster.wait(cluster.submit("echo before"))["id"]
    script = """trap 'echo term >>a; exit 1' TERM; echo $RAYKORN_ATTEMPT >>a
                until [ -e a.over ]; do sleep 0.1; done"""
    running = cluster.submit(script, cpu=4)
    waiting = cluster.submit("true")
    cluster.apply_queues(QUEUES + "          - {name: extra}\n")
    eventually(lambda: cluster.words("a"))
    cluster.run("down")
    cluster.assert_nothing_is_left()
    assert "Traceback" not in read(cluster.state.logs / "supervisor.log")
    assert "not running" in cluster.refuses("jobs", status=3)

    assert "`config apply` is newer" in cluster.up().stderr
    assert "root.extra" in cluster.run("queues").stdout
    cluster.finish("a", running, waiting)
    assert cluster.words("a") == ["1", "term", "2"]
    assert cluster.run("logs", finished).stdout == "before\n"

    drained, pid = cluster.hold("b")
    down = cluster.spawn("down", "--drain")
    eventually(lambda: cluster.get("/status")["stopping"])
    assert "stopping" in cluster.refuses("submit", "true", status=3)
    assert alive(pid)
    (cluster.folder / "b.over").touch()
    down.communicate()
    (cluster.folder / "queues.yaml").write_text(QUEUES + "# edited, so it is the newer\n")
    cluster.up()
    assert cluster.job(drained)["tasks"][0]["attempt"] == 1
    assert "root.extra" not in cluster.run("queues").stdout


def test_kept_tasks_are_adopted_and_what_ended_meanwhile_is_collected(restartable):
    cluster = restartable
    long, pid = cluster.hold("long")
    short, short_pid = cluster.hold("short")
    cluster.run("down", "--keep-tasks")
    (cluster.folder / "short.over").touch()
    eventually(lambda: not alive(short_pid))
    cluster.up()
    cluster.audit()
    cluster.finish("long", long, short)
    assert [cluster.words(name) for name in ("long", "short")] == [[pid], [short_pid]]


def test_after_sigkill_of_everything_up_resumes_and_signals_no_reused_pid(restartable):
    cluster = restartable
    job, pid = cluster.hold("a")
    (record,) = cluster.state.nodes.glob("*/a/records")
    eventually(lambda: f'"pid": {pid}' in record.read_text())
    cluster.kill_everything()
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as stranger:
        try:
            record.write_text(record.read_text().replace(f'"pid": {pid}', f'"pid": {stranger.pid}'))
            assert str(stranger.pid) in record.read_text()
            eventually(lambda: not cluster.state.is_locked())
            cluster.up()
            eventually(lambda: len(cluster.words("a")) == 2)
            cluster.finish("a", job)
            assert stranger.poll() is None
        finally:
            stranger.kill()


@pytest.mark.long  # Ray takes more than half a minute to give up on a node that does not answer
def test_a_node_that_hangs_loses_its_task(restartable):
    cluster = restartable
    _, pid = cluster.hold("a")
    processes.named(cluster.state, "ray/node/a/", "raylet").suspend()
    eventually(lambda: len(cluster.words("a")) == 2)
    assert not alive(pid)


def test_a_killed_api_comes_back_on_its_ports_and_no_actor_notices(restartable):
    cluster = restartable
    job, pid = cluster.hold("a")
    before = cluster.get("/status")
    os.kill(before["api_pid"], signal.SIGKILL)
    after = cluster.get("/status")  # it waits for the next process
    assert after == before | {"api_pid": after["api_pid"], "api_restarts": after["api_restarts"]}
    assert (after["api_restarts"], alive(before["api_pid"])) == (before["api_restarts"] + 1, False)
    cluster.finish("a", job)
    assert cluster.words("a") == [pid]


def test_a_hung_actor_or_api_is_replaced(restartable):
    cluster = restartable
    job, pid = cluster.hold("a")
    # The timeout is short only for this test, so that a stall of the machine cannot fail others.
    cluster.run("down", "--keep-tasks")
    cluster.configure(extra="supervisor: {hang_timeout: 10s}")
    cluster.up()
    hung, api = cluster.actor("shim"), cluster.get("/status")["api_pid"]
    os.kill(hung["pid"], signal.SIGSTOP)
    os.kill(api, signal.SIGSTOP)
    assert eventually(lambda: cluster.replaced(hung))["last_error"] == "it hung for 10s"
    assert not alive(hung["pid"])
    assert not alive(api)
    cluster.finish("a", job)
    assert cluster.words("a") == [pid]
    cluster.run("down", "--keep-tasks")


@pytest.mark.long
def test_a_supervisor_that_was_suspended_replaces_nobody(cluster):
    cluster.configure(extra="backend: simulated\nsupervisor: {hang_timeout: 3s}")
    cluster.up()
    before = cluster.get("/status")
    supervisor = psutil.Process(before["supervisor_pid"])
    supervisor.suspend()
    time.sleep(6)  # this is the fault, and not a wait
    supervisor.resume()
    cluster.wait(cluster.submit_command(["sleep", 2]))
    assert cluster.get("/status") == before


@pytest.mark.long
def test_a_core_with_a_long_queue_of_calls_is_not_replaced(cluster):
    cluster.configure(extra="backend: simulated\nsupervisor: {hang_timeout: 2s}")
    cluster.up()
    job, before = cluster.submit_command(["sleep", 3600], count=1000), cluster.get("/status")
    path = f"/ws/v1/partition/default/application/{job}"  # it describes each of the job's asks
    with ThreadPoolExecutor(400) as threads:
        statuses = set(threads.map(lambda _: cluster.http("GET", path)[0], range(400)))
    assert (statuses, cluster.get("/status")) == ({200}, before)


def test_a_crash_loop_is_slowed_and_shown(restartable):
    cluster, failpoints = restartable, 20  # enough to fail each start until the loop has been seen
    job, pid = cluster.hold("a")
    core = cluster.actor("core")
    for _ in range(failpoints):
        set_failpoint(cluster.state.failpoints, "core", Failpoint("links", "fail"))
    os.kill(core["pid"], signal.SIGKILL)

    def in_crash_loop():
        now = cluster.actor("core")
        return now["state"] == "crash-loop" and now

    looping = eventually(in_crash_loop)
    unused = (cluster.state.failpoints / "core").rename(cluster.folder / "unused")
    failed_starts = failpoints - len(unused.read_text().splitlines())
    assert looping["last_error"] == "a fault was injected at links"
    restarts = eventually(lambda: cluster.replaced(core))["restarts"] - core["restarts"]
    assert restarts == failed_starts + 1
    cluster.finish("a", job)
    assert cluster.words("a") == [pid]


def test_a_full_disk_refuses_new_jobs_and_loses_none(restartable):
    cluster = restartable
    earlier = len(cluster.get("/jobs?all=1"))
    running, pid = cluster.hold("a", cpu=4)
    waiting = cluster.submit("true")
    # A limit on the size of files fails SQLite's writes as a full disk does, and needs no root.
    writers = [cluster.get("/status")["supervisor_pid"], cluster.actor("shim")["pid"]]
    for writer in writers:
        psutil.Process(writer).rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    assert "cannot write the journal" in cluster.refuses("submit", "true", status=3)
    assert [job["id"] for job in cluster.json("jobs")] == [running, waiting]
    psutil.Process(writers[0]).rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    cluster.finish("a", running, waiting)
    assert (len(cluster.json("jobs", "--all")) - earlier, cluster.words("a")) == (2, [pid])


@pytest.mark.long
@pytest.mark.two_clusters
def test_a_simulated_cluster_runs_beside_another_and_outlives_its_shim(cluster, tmp_path_factory):
    cluster.configure(extra="backend: simulated")
    cluster.up()
    with Cluster(tmp_path_factory.mktemp("beside")) as other:
        other.up()
        other.run("run", "true")
    endless = cluster.submit_command(["sleep", 3600])  # so that a task surely runs at the kill
    eventually(lambda: cluster.job(endless)["state"] == "running")
    job = cluster.submit_command(["sleep", 0.1], count=120)
    cluster.kill("shim")
    cluster.wait(job)
    assert {task["attempt"] for task in cluster.job(job)["tasks"]} == {1}
    assert [(t["state"], t["attempt"]) for t in cluster.job(endless)["tasks"]] == [("running", 1)]
    cluster.run("audit")


def test_a_followed_log_piped_input_and_a_terminal_ride_out_a_restart_on_another_port(restartable):
    cluster = restartable
    job = cluster.submit("echo before; until [ -e over ]; do sleep 0.1; done; echo after")
    with (
        cluster.spawn("logs", "-f", job) as follower,
        cluster.spawn("run", "--", "cat", stdin=subprocess.PIPE, bufsize=1) as piped,
        terminal(cluster, "run", "--pty", "--", "sh") as user,
    ):
        user.type("kept=4; echo re$((1))\r", until="re1")
        piped.stdin.write("before\n")
        assert (follower.stdout.readline(), piped.stdout.readline()) == ("before\n",) * 2
        cluster.run("down", "--keep-tasks")
        assert "the scheduler does not answer; waiting" in follower.stderr.readline()
        user.type("", until="the scheduler does not answer")
        assert termios.tcgetattr(user.slave) == user.settings  # so Ctrl-C would end the wait
        (cluster.folder / "over").touch()
        cluster.state.api_port.unlink()
        cluster.up()
        user.type("", until="the scheduler is back")
        user.type("echo re$kept; exit\r", until="re4")
        assert user.process.wait() == 0
        assert (follower.communicate()[0], follower.returncode) == ("after\n", 0)
        assert (piped.communicate("after\n")[0], piped.returncode) == ("after\n", 0)
