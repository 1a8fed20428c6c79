"""Real jobs through the four actors, on the shared two-node cluster."""

import ipaddress
import json
import os
import signal
import stat
import sys
from functools import partial
from itertools import accumulate
from pathlib import Path

import psutil
import pytest

from raykorn.cluster.launch import processes
from raykorn.protocol.messages import ACTORS
from tests.cluster.live import QUEUES
from tests.cluster.ray_observer import RayObserver
from tests.support import HANG_TIMEOUT, alive, eventually, read

pytestmark = pytest.mark.ray

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def cluster(running):
    return running


def test_run_streams_both_outputs_and_gives_the_tasks_status(cluster):
    result = cluster.run("run", "--", "sh", "-c", "echo out; echo err >&2; exit 7", status=7)
    assert (result.stdout, result.stderr.splitlines()[-2]) == ("out\n", "err")
    assert "killed by SIGKILL" in cluster.run("run", "sh", "-c", "kill -9 $$", status=137).stderr


def test_a_command_passes_through_no_shell_and_sees_its_variables(cluster):
    odd = ["$HOME", "a b", "*", "'", "", "--cpu", "é\n"]
    script = """import json, os, signal, sys
print(json.dumps([sys.argv[1:], dict(os.environ), os.getcwd(), [*signal.pthread_sigmask(0, [])]]))
"""
    out = cluster.run("run", "--env", "A=b=c", "--", sys.executable, "-c", script, *odd).stdout
    arguments, env, cwd, blocked = json.loads(out)
    assert (arguments, cwd, blocked) == (odd, str(cluster.folder), [])
    expected = {
        "A": "b=c",
        "RAYKORN_TASK_INDEX": "0",
        "RAYKORN_TASK_COUNT": "1",
        "RAYKORN_ATTEMPT": "1",
        "RAYKORN_CPUS": "1",
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1"),
    }
    assert expected.items() | {("CUDA_VISIBLE_DEVICES", "")} <= env.items()
    added = {name for name, value in env.items() if cluster.env.get(name) != value}
    assert added - {"PWD", "LC_CTYPE"} <= {
        *expected,
        "CUDA_VISIBLE_DEVICES",
        "RAYKORN_JOB_ID",
        "RAYKORN_JOB_USER",
        "RAYKORN_OWNER",
        "TRACEPARENT",
    }
    task = cluster.job(env["RAYKORN_JOB_ID"])["tasks"][0]
    assert env["TRACEPARENT"].split("-")[1] == task["trace_id"]


def test_six_tasks_in_a_queue_of_two_never_run_more_than_two_at_once(cluster):
    # Each task waits for a second one, so the maximum is always reached.
    script = """echo 1 >>six
        until [ $(grep -c '^1' six) -gt $((RAYKORN_TASK_INDEX | 1)) ]; do sleep 0.05; done
        sleep 0.3; echo -1 >>six"""
    cluster.wait(cluster.submit(script, queue="two", count=6))
    changes = [int(change) for change in cluster.words("six")]
    assert (len(changes), max(accumulate(changes))) == (12, 2)


def test_priority_then_age_decides_within_a_queue(cluster):
    blocker, _ = cluster.hold("blocker", queue="two", cpu=2)
    jobs = [
        cluster.submit(f"echo {name} >>order", "--queue", "two", "--cpu", 2, "--priority", priority)
        for name, priority in (("old", 0), ("young", 0), ("urgent", 5))
    ]
    assert "queue root.two is at 2 of 2 CPU" in cluster.run("jobs").stdout
    cluster.run("wait", "--timeout", "0.1", jobs[0], status=124)
    cluster.finish("blocker", blocker, *jobs)
    assert cluster.words("order") == ["urgent", "old", "young"]


def test_gpus_go_by_device_and_ray_counts_them_as_used(cluster):
    script = "echo $CUDA_VISIBLE_DEVICES >>gpus; until [ -e gpus.over ]; do sleep 0.1; done"
    job = cluster.submit(script, gpu=1, count=2)
    eventually(lambda: sorted(cluster.words("gpus")) == ["0", "1"])
    with RayObserver(cluster) as ray:
        eventually(
            lambda: ray("[ray.available_resources().get(n, 0) for n in ('CPU', 'GPU')]") == [4, 0]
        )
        cluster.finish("gpus", job)
        eventually(lambda: ray.groups() == [])


def test_a_native_task_gets_idle_capacity_within_15_s_even_beside_a_long_task_of_ours(cluster):
    on_b = {"selector": {"rack": "r2"}}
    task = "ray.remote(num_cpus={}, label_selector={{'rack': 'r2'}})(lambda: 'ran').remote()".format
    with RayObserver(cluster) as ray:
        burst, _ = cluster.hold("burst", count=3, **on_b)  # our blocks now hold all of b's CPUs
        eventually(lambda: len(cluster.words("burst")) == 3)
        ray(f"ray.get({task(0)})")  # so that the start of its worker is not timed
        script = "echo $$ >long; until [ -e long.over ]; do sleep 0.1; done"
        long_job = cluster.submit(script, **on_b)
        cluster.finish("burst", burst)
        assert ray(f"len(ray.wait([{task(2)}], timeout=15)[0])") == 1
        (pid,) = eventually(lambda: cluster.words("long"))
        assert alive(pid)
        cluster.finish("long", long_job)
        assert ray(f"len(ray.wait([{task(3)}], timeout=15)[0])") == 1


def test_selectors_and_named_resources_choose_the_node(cluster):
    for options, node in [(("--selector", "rack=r1"), "a"), (("--resource", "licence=1"), "b")]:
        assert cluster.json("run", *options, "true")["tasks"][0]["node"] == node


def test_a_gangs_members_meet_and_its_trace_crosses_all_four_actors(cluster, collector):
    job = cluster.json(
        "run", "--gang", "--count", 5, "--", sys.executable, EXAMPLES / "allreduce.py"
    )
    assert cluster.run("logs", job["id"]).stdout.count("the sum is 10") == 5
    assert {task["node"] for task in job["tasks"]} == {"a", "b"}
    services = {f"raykorn-{name}" for name in ACTORS}
    task = job["tasks"][3]
    trace = f"/jobs/{task['id']}/trace"
    eventually(lambda: "release" in [span["name"] for span in cluster.get(trace)])
    spans = cluster.json("trace", task["id"])
    assert {span["service"] for span in spans} == services
    assert {span["trace_id"] for span in spans} == {task["trace_id"]}
    assert {span["parent_id"] for span in spans[1:]} <= {span["span_id"] for span in spans}
    assert "placeholder-manager" in cluster.run("trace", job["id"]).stdout
    eventually(
        lambda: (
            {s for s, span in collector.spans if span.trace_id.hex() == task["trace_id"]}
            == services
        )
    )


def test_cancel_sends_one_sigterm_and_lets_the_task_use_its_grace(cluster):
    script = """trap 'echo term >>notes' TERM; echo $$ >>notes
                until [ -e notes.over ]; do sleep 0.1; done"""
    job = cluster.submit(script, grace="1h")
    (pid,) = eventually(lambda: cluster.words("notes"))
    cluster.run("cancel", job)
    eventually(lambda: "term" in cluster.words("notes"))
    assert alive(pid)
    (cluster.folder / "notes.over").touch()
    cluster.wait(job, state="cancelled")
    assert cluster.words("notes") == [pid, "term"]


def test_a_task_that_ignores_sigterm_is_killed_after_its_grace(cluster):
    job = cluster.submit("trap '' TERM; echo $$ >>pid; sleep 600", "--grace", "1s")
    (pid,) = eventually(lambda: cluster.words("pid"))
    cluster.cancel(job)
    cluster.run("wait", job, status=1)
    task = cluster.json("job", job)["tasks"][0]
    assert (task["state"], task["exit_code"], alive(pid)) == ("cancelled", 137, False)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_ctrl_c_or_a_closed_terminal_cancels_a_run(cluster, number):
    as_in_a_terminal = partial(signal.signal, number, signal.SIG_DFL)  # we may run under nohup
    run = cluster.spawn(
        "run", "sh", "-c", "echo $RAYKORN_JOB_ID; sleep 600", preexec_fn=as_in_a_terminal
    )
    job = run.stdout.readline().strip()
    run.send_signal(number)
    _, errors = run.communicate()
    assert (run.returncode, cluster.job(job)["state"]) == (128 + number, "cancelled"), errors


def test_a_chatty_task_does_not_starve_another_and_a_closed_pipe_cancels(cluster):
    script = (
        "[ $RAYKORN_TASK_INDEX = 1 ] && exec echo quiet; while :; do seq 30000; sleep 0.01; done"
    )
    with cluster.spawn("run", "--count", 2, "sh", "-c", script) as run:
        assert any(line.endswith("quiet\n") for line in run.stdout)
        run.stdout.close()
        assert run.wait() == 141


def test_a_team_borrows_the_cluster_and_gives_back_just_enough(cluster):
    script = """trap 'echo term >>borrowed; exit 0' TERM; echo start >>borrowed
                until [ -e borrowed.over ]; do sleep 0.1; done"""
    borrower = cluster.submit(script, count=6)
    eventually(lambda: read(cluster.folder / "borrowed").count("start") == 6)
    until_over = "echo $$ >>owner; until [ -e borrowed.over ]; do sleep 0.1; done"
    owner = cluster.submit(until_over, queue="owner", count=2)
    eventually(lambda: len(cluster.words("owner")) == 2)
    cluster.finish("borrowed", borrower, owner)
    assert read(cluster.folder / "borrowed").count("term") == 2
    assert sorted(task["attempt"] for task in cluster.job(borrower)["tasks"]) == [1] * 4 + [2] * 2
    assert f"by {owner}." in cluster.run("trace", borrower).stdout


def test_bad_requests_get_one_message_and_their_status(cluster):
    assert "queue root.nope does not exist" in cluster.refuses("submit", "--queue", "nope", "true")
    too_big = cluster.refuses("submit", "--queue", "two", "--cpu", 3, "true")
    assert "a task needs 3 CPU, but the maximum of queue root.two is 2" in too_big
    gang = cluster.refuses("submit", "--queue", "two", "--gang", "--count", 4, "true")
    assert "the gang of 4 needs 4 CPU" in gang
    assert "--memory: 'lots' is not an amount" in cluster.refuses(
        "submit", "--memory", "lots", "true"
    )
    assert "root.nope" in cluster.refuses("run", "--queue", "nope", "true", status=125)
    assert "no job job-9999" in cluster.refuses("logs", "job-9999")
    assert "already running" in cluster.refuses("up")
    missing = cluster.run("run", "no-such-program", status=127).stderr
    assert "cannot run 'no-such-program' on node" in missing
    assert "command not found" in missing


def test_a_job_that_fits_no_node_waits_with_a_warning(cluster):
    result = cluster.run("submit", "--name", "\x1b[2Jhuge\n", "--gpu", 8, "true")
    assert "warning: no node has 8 GPU; the largest has 2 GPU" in result.stderr
    assert cluster.json("job", result.stdout)["state"] == "pending"
    assert r"\x1b[2Jhuge\n" in cluster.run("jobs").stdout
    cluster.run("cancel", result.stdout)


def test_a_job_file_runs(cluster):
    job = cluster.run("submit", "-f", EXAMPLES / "job.yaml", "--queue", "default").stdout
    assert cluster.run("logs", "-f", job).stdout.count("pi is about") == 3


def test_config_apply_is_all_or_nothing_and_says_what_changed(cluster):
    new = cluster.folder / "new.yaml"
    new.write_text(QUEUES + "          - {name: extra}\n          - {name: bad name}\n")
    last = len(new.read_text().splitlines())
    assert f"new.yaml:{last}: queue root.bad name" in cluster.refuses("config", "apply", new.name)
    assert "root.extra" not in cluster.run("queues").stdout
    new.write_text(QUEUES + "          - {name: extra}\n")
    assert cluster.run("config", "apply", new).stdout == "root.extra: added\n"
    cluster.wait(cluster.submit("true", queue="extra"))


def test_a_drained_node_takes_no_new_task(cluster):
    cluster.run("drain", "a")
    job = cluster.wait(cluster.submit("true", count=4))
    assert {task["node"] for task in job["tasks"]} == {"b"}
    cluster.run("undrain", "a")
    assert [node["drained"] for node in cluster.json("nodes")] == [False, False]
    assert "no node 'z'" in cluster.refuses("drain", "z")


def test_audit_names_a_leak(cluster):
    name = f"raykorn-{cluster.get('/status')['cluster']}-shim-999999"
    with RayObserver(cluster) as ray:
        group = f"ray.util.placement_group([{{'CPU': 1}}], name={name!r}, lifetime='detached')"
        ray(f"{group}.wait({HANG_TIMEOUT})")
        assert "placement group 999999: the backend has it" in cluster.run("audit", status=1).stdout
        ray(f"ray.util.remove_placement_group(ray.util.get_placement_group({name!r}))")


def test_the_api_needs_its_token_and_no_malformed_request_gets_500(cluster):
    token = cluster.run("token").stdout.strip()
    assert stat.S_IMODE(cluster.state.token.stat().st_mode) == 0o600

    def request(method, path, body=None, token=token, **headers):
        status, _, answer = cluster.http(method, path, body, token, **headers)
        return status, json.loads(answer)

    assert request("GET", "/v1/jobs", token="wrong")[0] == 401
    assert request("GET", "/healthz", token="") == (200, {"healthy": True})
    assert request("POST", "/v1/jobs", **{"Content-Length": "99999999"})[0] == 413
    bodies = [
        b"",
        b"[",
        b"[" * 9999,
        b"null",
        b"\xff",
        b'{"job": {"command": ["\\ud800"]}}',
        b'{"job": {"command": ["x"], "cpu": [], "grace": NaN}}',
    ]
    assert {request("POST", "/v1/jobs", body)[0] for body in bodies} == {400}
    paths = [
        "/v1/jobs/%00",
        f"/v1/jobs/{'9' * 30}",
        "/v1/jobs?limit=-1",
        "/v1/jobs/1/log?stream=../x",
        "/v1/jobs/1?wait=nan",
        "/nope",
    ]
    assert {request("GET", path)[0] for path in paths} == {400, 404}

    body, key = json.dumps({"job": {"command": ["true"]}}), {"Idempotency-Key": "once"}
    assert request("POST", "/v1/jobs", body, **key) == request("POST", "/v1/jobs", body, **key)


def test_every_listener_is_on_loopback(cluster):
    sockets = [c for process in cluster.processes() for c in process.net_connections("inet")]
    hosts = {ipaddress.ip_address(c.laddr.ip) for c in sockets if c.status == psutil.CONN_LISTEN}
    assert hosts
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)


def test_four_actors_have_four_processes_and_a_killed_one_comes_back(cluster):
    job, pid = cluster.hold("survivor")
    assert len({actor["pid"] for actor in cluster.json("status")["actors"]}) == 4
    for name in ACTORS:
        before = cluster.actor(name)
        os.kill(before["pid"], signal.SIGKILL)
        cluster.wait(cluster.submit("true", gang=True, count=2))
        eventually(lambda before=before: cluster.replaced(before))
    cluster.finish("survivor", job)
    assert cluster.words("survivor") == [pid]


def test_a_gang_that_loses_a_node_starts_again_whole_and_uses_no_retry(cluster):
    job, _ = cluster.hold("pids", gang=True, count=2, cpu=3)  # a member on each node
    eventually(lambda: len(cluster.words("pids")) == 2)
    first = cluster.words("pids")
    processes.named(cluster.state, "ray/node/b/", "raylet").kill()
    eventually(lambda: len(cluster.words("pids")) == 4)
    assert not any(map(alive, first))
    cluster.finish("pids", job)
    cluster.run("audit")
