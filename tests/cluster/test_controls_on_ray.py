"""Holds, updates, reruns, filters, drains, budgets and measured use, with real processes."""

import json
import subprocess
import time
from itertools import accumulate

import pytest

from raykorn.cluster import BadInput, Client, Forbidden
from tests.cluster.live import QUEUES, eventually
from tests.nvml import StandInNvml

pytestmark = pytest.mark.ray


def client_of(cluster, user=None, **fields):
    token = cluster.create_token(user, **fields) if user else cluster.state.token.read_text()
    return Client(cluster.state.api_url.read_text(), token)


def test_a_sweep_of_100_never_passes_its_max_running_of_4(running):
    script = "echo 1 >>changes; sleep 0.05; echo -1 >>changes"
    job = running.submit(script, "--count", 100, "--max-running", 4, "--cpu", "0.1")
    eventually(lambda: len(running.words("changes")) > 40)
    running.kill("shim")
    running.wait(job)
    changes = list(map(int, running.words("changes")))
    assert (len(changes), max(accumulate(changes))) == (200, 4)


def test_a_rerun_of_the_failed_tasks_runs_exactly_their_indexes(running):
    script = """echo $RAYKORN_TASK_INDEX/$RAYKORN_TASK_COUNT | tee -a $RAYKORN_JOB_ID
                ! grep -qx $RAYKORN_TASK_INDEX broken"""
    (running.folder / "broken").write_text("2\n3\n7\n")
    first = running.submit(script, count=9)
    running.wait(first, state="failed")
    (running.folder / "broken").write_text("7\n")
    second = running.run("rerun", first, "--failed").stdout.strip()
    job = running.wait(second, state="failed")
    assert sorted(running.words(second)) == ["2/9", "3/9", "7/9"]
    assert [task["id"] for task in job["tasks"]] == [f"{second}.{index}" for index in (2, 3, 7)]
    assert running.run("logs", second, "-f").stdout.count("/9") == 3
    assert f"{second}.7 " in running.run("trace", second).stdout
    assert "reruns only some" in running.refuses("job", f"{second}.0")

    (running.folder / "broken").write_text("")
    with client_of(running) as client:
        third = client.wait(client.rerun(second, failed=True))
        assert (third.state, third.rerun_of, running.words(third.id)) == (
            "succeeded",
            second,
            ["7/9"],
        )
        with pytest.raises(BadInput, match=r"every task of .* has succeeded"):
            client.rerun(third.id, failed=True)
        assert client.wait(client.rerun(first)).counts["succeeded"] == 9


def test_an_extended_time_limit_holds_across_a_shim_kill_and_a_cut_one_too(running):
    extended, pid = running.hold("extended", time_limit="1h")
    cut, _ = running.hold("cut")
    # Its limit is first brought near. The other job's, which ends later, shows that it has passed.
    limit = time.time() - running.job(extended)["started"] + 6
    with client_of(running) as client:
        client.update(extended, time_limit=limit)
        client.update(extended, time_limit="2h")
        running.kill("shim")
        client.update(cut, time_limit=limit + 1)
    assert "reached its time limit" in running.wait(cut, state="failed")["reason"]
    running.finish("extended", extended)
    assert running.words("extended") == [pid]


def test_a_held_job_says_so_in_why_its_history_and_its_trace(running):
    job, pid = running.hold("first")
    running.run("hold", job)
    running.run("requeue", job)
    eventually(lambda: running.job(job)["tasks"][0]["attempt"] == 2)
    assert running.run("update", job, "--priority", 3, "--queue", "two").stdout == (
        f"{job}: queue root.default -> root.two, priority 0 -> 3\n"
    )
    why = running.run("why", job).stdout
    assert f"{job} is pending:\n  * held by " in why
    assert "priority 0 -> 3, by " in why
    assert running.json("release", job) == [{"id": job, "changed": True}]
    running.finish("first", job)
    assert running.words("first")[0] == pid != running.words("first")[1]
    history = running.json("job", job)["history"]
    assert {tuple(entry) for entry in history} == {("at", "task", "attempt", "event", "text")}
    assert [entry["event"] for entry in history] == [
        *("submitted", "started", "held", "requeued", "interrupted", "updated", "released"),
        *("started", "succeeded", "succeeded"),
    ]
    assert "requeued by" in running.run("job", job).stdout
    names = [span["name"] for span in running.get(f"/jobs/{job}/trace")]
    assert (names.count("change"), names.count("held")) == (4, 1)


def test_a_user_can_change_no_other_users_job_but_a_queues_admin_can(running):
    with (
        client_of(running, "ines") as ines,
        client_of(running, "omar") as omar,
        client_of(running, "mei", groups=["leads"]) as mei,
        client_of(running) as owner,
    ):
        since = time.time()
        job = ines.submit(["true"], queue="two", hold=True)
        for change in (omar.hold, omar.release, omar.requeue, omar.cancel, omar.rerun):
            with pytest.raises(Forbidden, match="belongs to ines"):
                change(job)
        for refused in (lambda: omar.update(job, priority=1), lambda: omar.drain("a")):
            with pytest.raises(Forbidden):
                refused()
        body = json.dumps({"action": "cancel", "ids": [job]})
        _, _, reply = running.http("POST", "/v1/controls", body, running.create_token("omar"))
        assert json.loads(reply) == [
            {"id": job, "changed": False, "error": f"{job} belongs to ines"}
        ]

        assert mei.hold(job)
        with pytest.raises(Forbidden, match="only an admin can release it"):
            ines.release(job)
        assert mei.release(job)
        assert ines.wait(mei.rerun(job)).user == "ines"
        entries = [(e.action, e.subject) for e in owner.admin_log(since) if e.user == "mei"]
        assert entries == [("hold", job), ("release", job), ("rerun", job)]


def test_filters_select_jobs_and_acting_on_them_needs_a_yes(running):
    on_b, _ = running.hold("b", selector={"rack": "r2"})
    sweeps = [running.submit("true", name=f"sweep-{n}", hold=True, queue="two") for n in (1, 2)]
    running.env["RAYKORN_TOKEN"] = running.create_token("ines")
    own = running.submit("true", "--hold", "--name", "sweep-3")
    with client_of(running) as client:
        for filters, expected in [
            ({"mine": True}, [on_b, *sweeps]),
            ({"user": "ines"}, [own]),
            ({"queue": "two"}, sweeps),
            ({"state": "running"}, [on_b]),
            ({"name": "sweep-*"}, [*sweeps, own]),
            ({"name": "sweep"}, []),
            ({"node": "b"}, [on_b]),
            ({"node": "a"}, []),
        ]:
            assert [job.id for job in client.jobs(**filters)] == expected, filters
    assert "none that you may change" in running.refuses("cancel", "--queue", "two", "--yes")
    assert "--yes" in running.run("cancel", "--mine", status=2).stderr
    for answer, status, state in (("n", 1, "pending"), ("y", 0, "cancelled")):
        asking = running.spawn("cancel", "--name", "sweep-*", stdin=subprocess.PIPE)
        _, asked = asking.communicate(f"{answer}\n")
        assert ("Cancel 1 job? [y/N]" in asked, asking.returncode) == (True, status)
        assert running.job(own)["state"] == state
    del running.env["RAYKORN_TOKEN"]
    assert [one["id"] for one in running.json("release", "--mine", "--yes")] == sweeps
    running.wait(*sweeps)
    assert running.json("requeue", "--node", "b", "--yes") == [{"id": on_b, "changed": True}]
    eventually(lambda: len(running.words("b")) == 2)


def test_a_drain_at_a_set_time_admits_only_short_tasks_and_wait_waits_for_the_last(running):
    try:
        done = running.run("drain", "nope", "a", "--at", "1h", "--reason", "new fans", status=2)
        assert (done.stdout[:23], done.stderr) == (
            "node a takes only tasks",
            "error: no node 'nope'\n",
        )
        on_a = {"selector": {"rack": "r1"}}
        endless = running.submit("true", **on_a)
        short, _ = running.hold("short", time_limit="30m", **on_a)
        assert "before its time limit would end: new fans" in running.run("why", endless).stdout
        assert ": new fans" in running.run("nodes").stdout
        waiting = running.spawn("drain", "a", "--wait")
        assert waiting.stdout.readline() == "node a takes no new tasks\n"
        assert waiting.stderr.readline() == "Waiting for 1 running...\n"
        running.finish("short", short)
        waiting.communicate()
        assert (waiting.returncode, running.job(endless)["state"]) == (0, "pending")
    finally:
        running.call("POST", "/nodes/a/undrain")
    running.wait(endless)


def test_a_node_that_fails_three_jobs_is_drained_with_the_reason(running):
    blocker, _ = running.hold("blocker", cpu=3, exclude=["a"])
    script = 'case $RAYKORN_OWNER in */task/a/*) exit 1;; esac; echo "$RAYKORN_JOB_ID"'
    try:
        jobs = [running.submit(script, retries=9, hold=True) for _ in range(3)]
        running.call("POST", "/controls", {"action": "release", "ids": jobs})
        eventually(lambda: all(running.job(job)["tasks"][0]["attempt"] > 1 for job in jobs))
        running.finish("blocker", blocker, *jobs)
        node = eventually(lambda: (a := running.get("/nodes")[0])["drained"] and a)
        assert node["drain_reason"].startswith(f"{', '.join(sorted(jobs, key=len))} failed there")
    finally:
        running.call("POST", "/nodes/a/undrain")


def test_a_key_that_is_used_again_with_another_body_is_refused(running):
    def post(word):
        body = json.dumps({"job": {"command": ["echo", word]}})
        status, _, reply = running.http("POST", "/v1/jobs", body, **{"Idempotency-Key": "reused"})
        return status, json.loads(reply)

    first = post("one")
    assert post("one") == first
    error = f"this Idempotency-Key has made {first[1]['id']}, from another request"
    assert post("two") == (409, {"error": error})

    def rerun(body):
        path, key = f"/v1/jobs/{source}/rerun", {"Idempotency-Key": "rerun"}
        return running.http("POST", path, body, **key)[::2]

    source = running.submit("true", hold=True)
    again = rerun("")
    running.call("POST", f"/jobs/{source}/update", {"priority": 1})
    assert (again[0], rerun("{}")) == (201, again)
    running.cancel(source)
    assert rerun('{"failed": true}')[0] == 409


def test_a_budget_holds_across_down_and_up_and_idle_gpus_are_listed(cluster, tmp_path):
    gpus = StandInNvml(tmp_path / "nvml", gpus=2)
    gpus.set(0, 80)
    cluster.env |= gpus.env
    cluster.configure("[{name: a, resources: {cpu: 4, gpu: 2}}]")
    budget = "properties: {raykorn.budget.gpu: 4s, raykorn.budget.period: 7d}"
    text = QUEUES.replace(
        "- name: default\n          ", f"- {{name: default, {budget}}}\n          "
    )
    (cluster.folder / "queues.yaml").write_text(text)
    cluster.up()
    job, _ = cluster.hold("first", gpu=1, count=2)
    (idle,) = eventually(lambda: cluster.get("/idle-gpus"))
    assert idle["gpus"] == [1]
    assert idle["task"] in cluster.run("idle-gpus").stdout
    waiting = cluster.submit("true", gpu=1)
    cluster.finish("first", job)
    used = {task["gpus"][0]: task["used"] for task in cluster.job(job)["tasks"]}
    assert (round(used[0]["gpu_utilization"]), used[1]["gpu_utilization"]) == (80, 0)
    assert used[0]["cpu_seconds"] > 0 < used[0]["peak_memory"]
    assert "80% of 1" in cluster.run("job", job).stdout
    (row,) = cluster.json("usage")
    assert row["used"]["nvidia.com/gpu"] == pytest.approx(0.4 * row["hours"]["nvidia.com/gpu"], 0.2)

    cluster.run("down")
    cluster.up()
    cluster.wait(cluster.submit("true"))  # this one needs no GPU, and is behind the other
    assert cluster.job(waiting)["started"] is None
    assert "has spent its budget of 0.00111111 GPU-hours for any 7d; it renews at " in (
        cluster.run("why", waiting).stdout
    )
    assert "0 of 0.0011 GPU-hours, until " in cluster.run("queues").stdout
    cluster.apply_queues(QUEUES)
    cluster.wait(waiting)
