"""The journal in a real PostgreSQL, under local clusters: outages, takeovers and moves."""

import json
import os
import shutil
import signal
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

from raykorn.cluster import Client
from raykorn.cluster.client.api import Api
from raykorn.protocol.errors import Unavailable
from tests.cluster.diary import Diary
from tests.cluster.launch.hosts import delete_folder, wait_until_leading
from tests.cluster.live import UP, Cluster
from tests.postgres import PASSWORD, with_password
from tests.support import eventually, read, reserved_port

pytestmark = pytest.mark.ray


def configure(cluster, journal, fence_after="60s"):
    cluster.configure(extra=f"journal: {journal}", port=(port := reserved_port()))
    path = cluster.folder / "ray-config.yaml"
    path.write_text(path.read_text().replace("ray: {", f"ray: {{fence_after: {fence_after}, "))
    cluster.url = f"http://127.0.0.1:{port}"


@contextmanager
def load(url, token):
    """Yields the ids of the jobs that have been acknowledged."""
    acknowledged, is_over = [], threading.Event()

    def submit():
        with Client(url, token) as client:
            while not is_over.wait(0.05):
                with suppress(Unavailable):
                    acknowledged.append(client.submit(["sleep", "0.1"], cpu=0.1, count=2))

    thread = threading.Thread(target=submit)
    thread.start()
    try:
        yield acknowledged
    finally:
        is_over.set()
        thread.join()


def wait_for_more(acknowledged):
    before = len(acknowledged)
    eventually(lambda: len(acknowledged) >= before + 10)


def test_an_outage_of_the_database_refuses_jobs_loses_none_and_shows_no_password(postgres, cluster):
    url = postgres.new_database()
    configure(cluster, url)
    cluster.env["PGPASSWORD"] = PASSWORD
    cluster.up()
    diary = Diary(cluster)
    with load(cluster.url, cluster.state.token.read_text()) as acknowledged:
        wait_for_more(acknowledged)
        postgres.crash()
        try:
            eventually(lambda: "refused" in cluster.get("/status")["journal_error"])
            refusal = cluster.refuses("submit", "true", status=3)
            assert f"the job was not submitted: cannot reach the journal {url}" in refusal
            assert cluster.http("GET", "/healthz")[0] == 503
            eventually(lambda: cluster.actor("core")["state"] != "running")
        finally:
            postgres.start()
        wait_for_more(acknowledged)
    cluster.wait(*acknowledged)
    assert diary.finish() == [[1]]
    cluster.audit()

    shown = [cluster.run("run", *flags, "env").stdout for flags in ([], ["--export"], ["--ray"])]
    assert all("RAYKORN_JOB_ID=" in text for text in shown)
    shown += [cluster.run("status", "--json").stdout, *cluster.command_lines()]
    assert [text for text in shown if PASSWORD in text] == []
    files = [path for path in cluster.state.path.rglob("*") if path.is_file()]
    assert {cluster.state.uploads, cluster.state.logs} <= {path.parent for path in files}
    for path in files:
        with suppress(FileNotFoundError):  # the cluster is still running
            assert PASSWORD.encode() not in path.read_bytes(), path


@pytest.mark.long
def test_a_frozen_database_is_ridden_out(postgres, cluster):
    configure(cluster, with_password(postgres.new_database()))
    cluster.up()
    diary = Diary(cluster)
    with load(cluster.url, cluster.state.token.read_text()) as acknowledged:
        wait_for_more(acknowledged)
        with postgres.frozen():
            assert "the journal postgresql://" in cluster.refuses("submit", "true", status=3)
            eventually(lambda: cluster.actor("core")["state"] != "running")
        wait_for_more(acknowledged)
    cluster.wait(*acknowledged)
    assert diary.finish() == [[1]]
    cluster.audit()


@pytest.mark.long
@pytest.mark.two_clusters
def test_a_standby_with_its_own_ray_takes_over_all_and_overlaps_nothing(postgres, tmp_path):
    url = with_password(postgres.new_database())
    with Cluster(tmp_path) as leader, Cluster(tmp_path, tmp_path / "standby") as standby:
        configure(leader, url, fence_after="10s")
        leader.up()
        configure(standby, url, fence_after="10s")
        assert "leads this cluster" in standby.refuses(*UP)
        assert standby.json(*UP, "--standby") == {"standby": True, "api_url": standby.url}
        assert "is a standby" in standby.refuses("jobs", status=3)
        status = leader.get("/status")
        assert status["standbys"] == [standby.state.identity]

        leader.apply_queues(read(tmp_path / "queues.yaml").replace("two", "applied"))
        owner, ines = leader.state.token.read_text(), leader.create_token("ines")
        (tmp_path / "shipped").mkdir()
        (tmp_path / "shipped" / "file").write_text("from the upload")
        held = leader.submit("cat file", "--hold", "--working-dir", "shipped")
        diary = Diary(leader)
        with load(f"{leader.url},{standby.url}", ines) as acknowledged:
            wait_for_more(acknowledged)
            os.kill(status["supervisor_pid"], signal.SIGKILL)  # its Ray and its tasks go on
            delete_folder(leader)
            wait_until_leading(standby)
            wait_for_more(acknowledged)
        standby.wait(*acknowledged)
        diary.wait_for_attempt(2)
        assert diary.finish(standby) == [[1, 2]]
        with Client(f"{leader.url},{standby.url}", owner) as client:
            client.release(held)
        standby.wait(held)
        assert standby.output(f"{held}.0") == "from the upload"
        assert "root.applied" in [queue["name"] for queue in standby.get("/queues")]
        assert standby.get("/status")["cluster"] == status["cluster"]
        standby.audit()
        for path in tmp_path.glob("*/logs/*"):
            assert "word" not in read(path).replace("no word", "")


@pytest.mark.long
@pytest.mark.two_clusters
def test_a_standby_with_its_own_ray_waits_for_a_task_that_has_no_fence(postgres, tmp_path):
    url = with_password(postgres.new_database())
    with Cluster(tmp_path) as leader, Cluster(tmp_path, tmp_path / "standby") as standby:
        leader.configure()
        leader.up()
        diary = Diary(leader)
        leader.run("down", "--keep-tasks")
        leader.run("journal", "move", url)
        configure(leader, url)
        leader.up()
        configure(standby, url)
        assert f"{diary.job} started with no fence" in standby.run(*UP, "--standby").stderr
        os.kill(leader.get("/status")["supervisor_pid"], signal.SIGKILL)
        eventually(lambda: "tasks may still run" in read(standby.state.logs / "supervisor.log"))
        assert "cannot take over now" in standby.refuses("jobs", status=3)
        diary.wait_for_more()
        leader.run("down")
        wait_until_leading(standby)
        diary.wait_for_attempt(2)
        assert diary.finish(standby) == [[1, 2]]
        standby.audit()


@pytest.mark.long
def test_a_journal_that_moves_to_sqlite_unties_its_tasks_from_the_lease(postgres, tmp_path):
    url = with_password(postgres.new_database())
    with Cluster(tmp_path) as leader, Cluster(tmp_path, tmp_path / "standby") as standby:
        configure(leader, url)
        leader.up()
        configure(standby, url)
        standby.run(*UP, "--standby")
        standby.kill_everything()
        leader.run("down", "--keep-tasks")
        leader.env["PGPASSWORD"] = PASSWORD
        leader.run("journal", "move", "sqlite")
        configure(leader, "sqlite", fence_after="10s")
        leader.up()
        leader.wait(job := leader.submit("sleep 12"))
        assert leader.job(job)["tasks"][0]["attempt"] == 1


WORKERS_PASSWORD = """
import os, ray
print("the worker has", repr(ray.get(ray.remote(lambda: os.getenv("PGPASSWORD")).remote())))
"""


def test_a_journal_moves_there_and_back_with_its_tokens_uploads_and_running_tasks(
    postgres, cluster
):
    url = postgres.new_database()
    cluster.env["PGPASSWORD"] = PASSWORD
    cluster.up()
    diary, token = Diary(cluster), cluster.create_token("ines")
    (cluster.folder / "shipped").mkdir()
    (cluster.folder / "shipped" / "file").write_text("from the upload")
    held = cluster.submit("cat file", "--hold", "--working-dir", "shipped")
    assert "the scheduler is running" in cluster.refuses("journal", "move", url)
    cluster.run("down", "--keep-tasks")
    configure(cluster, url)
    assert f"`raykorn journal move {url}`" in cluster.refuses(*UP)
    assert json.loads(cluster.run("journal", "move", url, "--json").stdout)["jobs"] == 2
    assert not cluster.state.journal.exists()
    cluster.up()
    with Api.at(cluster.state, token) as api:
        later = api.submit({"command": ["true"]})["id"]
    cluster.wait(later)
    # Ray was started with the password, when it was not yet the journal's.
    for flags, password in (([], ""), (["--env", "PGPASSWORD"], PASSWORD)):
        done = cluster.run("run", "--ray", *flags, "--", sys.executable, "-c", WORKERS_PASSWORD)
        assert f"the worker has {password!r}" in done.stdout
    cluster.run("down", "--keep-tasks")

    shutil.rmtree(cluster.state.uploads)
    cluster.configure()
    assert f"journal is at {url}" in cluster.refuses(*UP)
    cluster.run("journal", "move", "sqlite")
    cluster.up()
    with Api.at(cluster.state, token) as api:
        assert api.job(later)["state"] == "succeeded"
    cluster.run("release", held)
    cluster.wait(held)
    assert (cluster.output(f"{held}.0"), diary.finish()) == ("from the upload", [[1]])
    cluster.audit()

    with Cluster(cluster.folder, cluster.folder / "other") as other:
        configure(other, with_password(url))
        assert "has been moved away" in other.refuses(*UP)
