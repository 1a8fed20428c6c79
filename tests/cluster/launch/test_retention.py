"""Which logs and uploads are removed, with a real journal, real files and the real writers."""

import fcntl
import os
import shutil
import time
from contextlib import closing

import pytest

from raykorn.actors.store.journal import Journal
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.records import Changes, Job
from raykorn.cluster.api import log_text
from raykorn.cluster.launch import log_files, log_retention, maintenance
from raykorn.cluster.node.runner import logs
from raykorn.cluster.node.runner.log_quota import QUOTA, LogQuota
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.jobs import CANCELLED, FAILED, SUCCEEDED, Spec
from raykorn.protocol.launch import Retention
from tests.cluster.node.local_node import local_node
from tests.support import eventually

KIB, MIB, HOUR, DAY = 2**10, 2**20, 3600, 86400


class Scheduler:
    """A state folder whose logs are capped at 1 MiB."""

    def __init__(self, path):
        self.state = StateDir(path)
        self.state.create()
        prepare_journal(self.state.journal)
        self.folder = self.state.output / "cluster"
        self.quota = LogQuota(self.folder)
        self.restart()

    def restart(self):
        retention = Retention(total_log_size=MIB)
        self.check = log_retention.LogRetention(
            self.state, self.state.journal, "cluster", retention
        ).check
        self.check()

    def add_job(self, number, ended_ago=None, state=SUCCEEDED, **spec):
        job = Job(number, str(number), Spec(["true"], {"vcore": 1}, **spec), "ines", [], 0.0, "q")
        if ended_ago is not None:
            job.state, job.finished = state, time.time() - ended_ago
        with closing(Journal.open(self.state.journal)) as journal:
            journal.commit(0, Changes([job]))

    def write(self, job, size, task=0, stream="stdout", offset=0):
        self.quota.write(f"job-{job}.{task}.1", stream, offset, b"x" * size, 64 * MIB)

    def kept(self, job, task=0, stream="stdout"):
        log = logs.Log(self.folder, f"job-{job}.{task}.1", stream)
        return len(log.read(0, 64 * MIB)[1])

    def loss(self, job):
        return log_text.loss(self.folder, f"job-{job}")

    def space(self):
        return sum(log_files.measure(str(path)).total for path in self.folder.glob("job-*"))


@pytest.fixture
def scheduler(tmp_path):
    return Scheduler(tmp_path)


def test_the_jobs_that_finished_first_lose_their_logs_and_say_why(scheduler):
    for job, ended_ago in {1: None, 2: HOUR, 3: 3 * HOUR, 4: 2 * HOUR, 5: 1}.items():
        scheduler.add_job(job, ended_ago)
        scheduler.write(job, 256 * KIB)
    scheduler.check()
    assert [job for job in range(1, 6) if scheduler.kept(job)] == [1, 2, 5]
    assert [job for job in range(1, 6) if "total_log_size" in scheduler.loss(job)] == [3, 4]
    assert scheduler.quota.balance().used == scheduler.space()


def test_a_running_job_of_many_tasks_loses_its_oldest_logs_and_small_jobs_none(scheduler):
    for job, ended_ago in {1: None, 2: 1, 3: None}.items():
        scheduler.add_job(job, ended_ago)
        scheduler.write(job, 10)
    for task in range(1, 600):
        scheduler.write(3, 10, task)
        if task % 20 == 0:
            scheduler.check()
            assert scheduler.space() <= MIB
    kept = [(1, 0), (2, 0), (3, 0), (3, 599)]
    assert [scheduler.kept(job, task) for job, task in kept] == [10, 10, 0, 10]
    assert [bool(scheduler.loss(job)) for job in (1, 2, 3)] == [False, False, True]


def test_a_result_is_written_beyond_the_limit_and_kept_until_its_job_is_old(scheduler):
    for job, ended_ago in {1: None, 2: 1, 3: HOUR}.items():
        scheduler.add_job(job, ended_ago)
        scheduler.write(job, 100 * KIB)
    for job in (1, 2, 3):
        scheduler.write(job, 10 * MIB, stream="result")
    assert scheduler.kept(3, stream="result") == 10 * MIB
    scheduler.check()
    assert [scheduler.kept(job, stream="result") for job in (1, 2, 3)] == [10 * MIB, 10 * MIB, 0]
    assert [scheduler.kept(job) for job in (1, 2, 3)] == [0, 0, 0]


def test_floods_stop_at_the_overshoot_with_no_supervisor_and_their_tasks_succeed(
    scheduler, tmp_path, monkeypatch
):
    scheduler.add_job(1)
    with local_node(tmp_path, monkeypatch) as node:
        node.log_folder, node.log_size = str(scheduler.folder), 8 * MIB
        for task in range(4):
            node.start(f"head -c {20 * MIB} /dev/zero", f"job-1.{task}.1")
        assert [node.wait_for_exit(f"job-1.{task}.1")["code"] for task in range(4)] == [0] * 4
        assert 8 * MIB < scheduler.space() <= MIB + log_retention.LEAST_OVERSHOOT
        assert scheduler.quota.balance().used == scheduler.space()
        assert "total_log_size" in scheduler.loss(1)
        node.start("echo quiet", "job-2.0.1")
        node.wait_for_exit("job-2.0.1")
    assert (scheduler.kept(2), scheduler.loss(2)) == (6, "")


def test_a_joined_nodes_flood_is_held_to_the_same_limit(scheduler, tmp_path, monkeypatch):
    scheduler.quota.set_limit(6 * MIB, is_set_by_disk=False)
    with local_node(tmp_path, monkeypatch) as node:
        node.state.output, node.log_size = scheduler.folder, 64 * MIB
        node.start(f"head -c {8 * MIB} /dev/zero; touch over")
        eventually((tmp_path / "over").exists)
        assert node.wait_for_exit()["code"] == 0
    assert 0 < scheduler.space() <= 6 * MIB
    assert "total_log_size" in scheduler.loss(1)


def test_a_log_that_is_removed_in_the_middle_of_a_write_goes_on_after_a_gap(tmp_path, monkeypatch):
    log, write_at = logs.Log(tmp_path, "job-1.0.1", "stdout"), logs._write_at
    log.write(0, b"old", MIB)

    def remove_first(*arguments):
        monkeypatch.undo()
        shutil.rmtree(tmp_path / "job-1")
        return write_at(*arguments)

    monkeypatch.setattr(logs, "_write_at", remove_first)
    log.write(3, b"new", MIB)
    assert log.read(0, 99) == (3, b"new")


def test_a_writer_does_not_wait_for_the_count_and_adds_to_it_later(scheduler):
    with (scheduler.folder / QUOTA).open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        scheduler.write(1, 10)
    scheduler.write(1, 10, offset=10)
    assert LogQuota(scheduler.folder).balance().used == scheduler.space() == 2 * logs.BLOCK


def test_logs_that_were_deleted_by_hand_cost_no_running_job_its_own(scheduler):
    for job in (1, 2):
        scheduler.add_job(job)
        scheduler.write(job, 600 * KIB)
    shutil.rmtree(scheduler.folder / "job-1")
    scheduler.check()
    assert scheduler.kept(2) == 600 * KIB
    (scheduler.folder / QUOTA).unlink()
    scheduler.check()
    assert scheduler.quota.balance().used == scheduler.space()


def test_on_a_nearly_full_disk_finished_logs_go_and_new_output_is_dropped(scheduler, monkeypatch):
    for job, ended_ago in {1: HOUR, 2: None}.items():
        scheduler.add_job(job, ended_ago)
        scheduler.write(job, 100 * KIB)
    nearly_full = shutil.disk_usage("/")._replace(total=100_000 * MIB, free=100 * MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    scheduler.check()
    scheduler.write(2, 10, offset=100 * KIB)
    assert [scheduler.kept(job) for job in (1, 2)] == [0, 100 * KIB]
    assert all("disk was nearly full" in scheduler.loss(job) for job in (1, 2))


def test_logs_expire_by_their_jobs_end_and_say_so_for_as_long_as_the_job_is_kept(scheduler):
    for job, ended_ago in {1: 15 * DAY, 2: 13 * DAY, 3: None}.items():
        scheduler.add_job(job, ended_ago)
        scheduler.write(job, 10)
        os.utime(scheduler.folder / f"job-{job}", (0, 0))
    (of_earlier_cluster := scheduler.state.output / "earlier/job-3").mkdir(parents=True)
    os.utime(of_earlier_cluster, (0, 0))
    scheduler.restart()
    assert [scheduler.kept(job) for job in (1, 2, 3)] == [0, 10, 10]
    assert ("retention.logs" in scheduler.loss(1), of_earlier_cluster.exists()) == (True, False)
    with closing(Journal.open(scheduler.state.journal)) as journal:
        journal.prune(kept=1)
    scheduler.restart()
    assert scheduler.loss(1) == ""


def test_the_uploads_of_unsuccessful_jobs_are_kept_for_a_rerun(scheduler):
    jobs = {
        "running": (None, None),
        "succeeded": (2 * HOUR, SUCCEEDED),
        "failed": (2 * DAY, FAILED),
        "cancelled": (2 * DAY, CANCELLED),
        "failed long ago": (3 * DAY + 60, FAILED),
    }
    for number, (name, (ended_ago, state)) in enumerate(jobs.items(), 1):
        scheduler.add_job(number, ended_ago, state, working_dir=name)
        (scheduler.state.uploads / name).touch()
        os.utime(scheduler.state.uploads / name, (0, 0))
    maintenance.expire_uploads(scheduler.state, scheduler.state.journal, Retention().failed_uploads)
    assert sorted(os.listdir(scheduler.state.uploads)) == ["cancelled", "failed", "running"]
