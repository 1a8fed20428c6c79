"""The recommended policies, which `up` uses when it is given no queues."""

import json
import threading
import time

import pytest

from raykorn.actors.store.journal import Journal
from raykorn.cluster.client.api import Api
from tests.cluster.live import Cluster, eventually

pytestmark = pytest.mark.ray

NODES = """[{name: a, resources: {cpu: 2}, labels: {rack: r1}},
            {name: b, resources: {cpu: 2}, labels: {rack: r2}}]"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("policies")) as cluster:
        (cluster.folder / "ray-config.yaml").write_text(
            f"ray: {{nodes: {NODES}}}\napi: {{port: 0}}"
        )
        cluster.up()
        yield cluster


def test_under_an_endless_stream_of_small_jobs_a_large_gang_starts_by_its_estimate(running):
    over = threading.Event()

    def stream():
        small = {"command": ["sleep", "1"], "time_limit": "3s", "grace": "0s"}
        with Api.at(running.state) as api:
            while not over.wait(0.1):
                if api.call("GET", "/counts").get("pending", 0) < 6:
                    api.submit(small)

    long = running.submit("sleep 11", "--time-limit", "12s", "--grace", "0s")
    (feeder := threading.Thread(target=stream)).start()
    try:
        eventually(lambda: running.get("/counts").get("succeeded"))
        gang = running.submit("true", "--gang", "--count", 4)
        estimate = eventually(
            lambda: (e := running.get(f"/jobs/{gang}/why")["estimate"])["booked"] and e
        )
        booked = time.time()
        assert "Estimated start: by " in running.run("why", gang).stdout
        running.run("wait", "--timeout", 60, gang)
    finally:
        over.set()
        feeder.join()
    started = running.json("job", gang)["started"]
    assert running.json("job", long)["finished"] <= started <= estimate["start"]
    passers = [
        job for job in running.get("/jobs?all=1") if booked < (job["started"] or 0) < started
    ]
    assert passers, "nothing was backfilled"


def test_a_dry_run_estimates_and_refuses_but_submits_nothing(running):
    assert "start: now" in running.run("submit", "--dry-run", "--", "true").stdout
    running.hold("full", "--gang", "--count", 4, "--time-limit", "1h", "--grace", 0)
    answer = running.json("submit", "--dry-run", "--queue", "root.new", "--", "true")
    assert answer["queue"] == "root.new"
    assert answer["estimate"]["start"] - time.time() == pytest.approx(3600, abs=100)
    assert "job-999" in running.refuses("submit", "--dry-run", "--after", 999, "--", "true")
    assert len(running.get("/jobs")) == 1


def test_a_gang_keeps_to_one_rack(running):
    job = running.submit("true", "--gang", "--count", 2, "--same", "rack")
    running.run("wait", job)
    assert len({task["node"] for task in running.json("job", job)["tasks"]}) == 1


def test_a_team_that_has_run_goes_second_even_after_a_restart(running):
    def remembered():
        journal = Journal.open(running.state.journal, writable=False)
        try:
            return any(
                p.queue == "root.busy" and any(p.average.values()) for p in journal.load().past
            )
        finally:
            journal.close()

    running.run("run", "--queue", "root.busy", "--count", 4, "--", "sleep", 1)
    blocker, _ = running.hold("blocker", "--gang", "--count", 4)
    busy, idle = (
        running.submit("true", "--gang", "--count", 4, "--queue", q)
        for q in ("root.busy", "root.idle")
    )
    eventually(remembered)
    running.kill("shim")
    running.kill("core")
    running.finish("blocker", blocker, busy, idle)
    assert running.json("job", idle)["started"] < running.json("job", busy)["started"]


def test_the_clusters_own_history_can_be_simulated(running):
    running.run("run", "--count", 3, "--queue", "root.mine", "--", "sh", "-c", "sleep 0.2 # secret")
    history = running.run("export").stdout
    assert "secret" not in history
    (running.folder / "history.jsonl").write_text(history)
    result = running.json("simulate", "history.jsonl", "--policy", "easy")
    ran = [e for e in map(json.loads, history.splitlines()[1:]) if e["tasks"][0]["runs"]]
    assert (result["jobs"], result["queues"]["root.mine"]["jobs"]) == (len(ran), 1)
