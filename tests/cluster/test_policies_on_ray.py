"""The recommended policies, which `up` uses when it is given no queues.

These tests check order. tests/actors/test_timing_promises.py checks times, on a virtual clock.
"""

import json
import time

import pytest

from raykorn.actors.store.journal import Journal
from tests.cluster.live import Cluster
from tests.support import eventually

pytestmark = pytest.mark.ray

NODES = """[{name: a, resources: {cpu: 2}, labels: {rack: r1}},
            {name: b, resources: {cpu: 2}, labels: {rack: r2}}]"""


@pytest.fixture(scope="session")
def with_recommended_queues(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("policies")) as cluster:
        (cluster.folder / "ray-config.yaml").write_text(
            f"ray: {{nodes: {NODES}}}\napi: {{port: 0}}"
        )
        cluster.up()
        yield cluster


@pytest.fixture
def running(with_recommended_queues, tmp_path):
    yield with_recommended_queues.in_folder(tmp_path)
    with_recommended_queues.cancel_all()
    with_recommended_queues.audit()


def test_small_jobs_backfill_around_a_large_gang_and_one_that_would_delay_it_waits(running):
    long, _ = running.hold("long", time_limit="1h", grace=0)
    gang = running.submit("true", gang=True, count=4)

    def reserved_start():
        estimate = running.get(f"/jobs/{gang}/why")["estimate"]
        return estimate and estimate["booked"] and estimate

    estimate = eventually(reserved_start)
    assert "Estimated start: by " in running.run("why", gang).stdout
    too_long = running.submit("true", time_limit="2h", grace=0)
    small = [running.submit("true", time_limit="5m", grace=0) for _ in range(6)]
    running.wait(*small)
    running.finish("long", long, gang, too_long)

    started = running.job(gang)["started"]
    assert running.job(long)["finished"] <= started <= estimate["start"]
    assert all(running.job(job)["started"] < started for job in small), "nothing was backfilled"
    assert started < running.job(too_long)["started"]


def test_a_dry_run_estimates_and_refuses_but_submits_nothing(running):
    # The core gives up on an estimate that takes it too long, so a busy machine may need two tries.
    eventually(lambda: "start: now" in running.run("submit", "--dry-run", "--", "true").stdout)
    before = time.time()
    # No earlier job has had this time limit, so nothing is predicted for it.
    running.hold("full", "--gang", "--count", 4, "--time-limit", "3h", "--grace", 0)
    after = time.time()

    def with_estimate():
        answer = running.json("submit", "--dry-run", "--queue", "root.new", "--", "true")
        return answer["estimate"]["start"] and answer

    answer = eventually(with_estimate)
    assert answer["queue"] == "root.new"
    assert before + 3 * 3600 <= answer["estimate"]["start"] <= after + 3 * 3600 + 10
    assert "job-999" in running.refuses("submit", "--dry-run", "--after", 999, "--", "true")
    assert len(running.get("/jobs")) == 1


def test_a_gang_keeps_to_one_rack(running):
    job = running.submit("true", "--gang", "--count", 2, "--same", "rack")
    running.wait(job)
    assert len({task["node"] for task in running.job(job)["tasks"]}) == 1


def test_a_team_that_has_run_goes_second_even_after_a_restart(running):
    def usage_is_journalled():
        journal = Journal.open(running.state.journal, writable=False)
        try:
            return any(
                p.queue == "root.busy" and any(p.average.values()) for p in journal.load().past
            )
        finally:
            journal.close()

    running.wait(running.submit("sleep 1", queue="root.busy", count=4))
    blocker, _ = running.hold("blocker", gang=True, count=4)
    busy = running.submit("true", gang=True, count=4, queue="root.busy")
    idle = running.submit("true", gang=True, count=4, queue="root.idle")
    eventually(usage_is_journalled)
    running.kill("shim")
    running.kill("core")
    running.finish("blocker", blocker, busy, idle)
    assert running.job(idle)["started"] < running.job(busy)["started"]


def test_why_says_when_its_estimate_is_a_guess(running):
    def submit():
        return running.hold("daily", gang=True, count=4)[0]

    running.finish("daily", submit())
    for file in ("daily", "daily.over"):
        (running.folder / file).unlink()
    submit()
    waiting = running.submit("true")
    assert eventually(lambda: running.get(f"/jobs/{waiting}/why")["estimate"])["guess"]
    assert "this is a guess" in running.run("why", waiting).stdout


def test_the_clusters_own_history_can_be_simulated(running):
    running.wait(running.submit("sleep 0.2 # secret", count=3, queue="root.mine"))
    history = running.run("export").stdout
    assert "secret" not in history
    (running.folder / "history.jsonl").write_text(history)
    result = running.json("simulate", "history.jsonl", "--policy", "easy")
    ran = [e for e in map(json.loads, history.splitlines()[1:]) if e["tasks"][0]["runs"]]
    assert (result["jobs"], result["queues"]["root.mine"]["jobs"]) == (len(ran), 1)
