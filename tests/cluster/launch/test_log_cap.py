"""The cap on all logs together, as a user sees it."""

import pytest

from raykorn.cluster.client.api import Api
from raykorn.cluster.client.follow import LogReader
from raykorn.cluster.node.runner.log_quota import FULL_DISK, LogQuota
from tests.support import eventually

pytestmark = pytest.mark.ray


def test_a_loss_is_told_once_for_all_of_a_jobs_streams(restartable):
    job = restartable.wait(restartable.submit("true", count=2))["id"]
    (folder,) = restartable.state.output.iterdir()
    LogQuota(folder).note_loss(job, FULL_DISK)
    assert restartable.run("logs", job).stderr.count("disk was nearly full") == 1
    with pytest.warns(UserWarning, match="disk was nearly full"), Api.at(restartable.state) as api:
        assert list(LogReader(api, job).so_far()) == []


@pytest.mark.long
def test_logs_says_what_the_total_cap_has_cost_a_finished_job_and_a_running_one(cluster):
    cluster.configure(extra="retention: {total_log_size: 1Mi}")
    cluster.up()
    old = cluster.wait(cluster.submit("yes | head -c 600000"))["id"]
    new = cluster.wait(cluster.submit("yes | head -c 600000"))["id"]
    eventually(lambda: not cluster.output(old))
    assert len(cluster.output(new)) == 600_000
    why = "was dropped or removed, because all logs together reached retention.total_log_size"
    assert cluster.run("logs", old).stderr.count(f"output of {old} {why}") == 1

    script = "yes | head -c 50000000; until [ -e over ]; do sleep 0.1; done"
    flood = cluster.submit(script, count=2)
    eventually(lambda: cluster.http("GET", f"/v1/jobs/{flood}/log")[1]["Log-Loss"])
    (cluster.folder / "over").touch()
    cluster.wait(flood)
    assert cluster.run("logs", flood).stderr.count(f"output of {flood} {why}") == 1
    eventually(lambda: not cluster.output(new))
