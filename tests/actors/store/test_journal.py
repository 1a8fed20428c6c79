"""Commits, pruning and the checks that `up` makes on a journal."""

import sqlite3
from contextlib import closing

import pytest

from raykorn.actors.store.journal import Filter, Journal, JournalError
from raykorn.actors.store.migrations import FORMAT
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.records import Changes, Job, Stage, Task
from raykorn.protocol.errors import BadInput
from raykorn.protocol.jobs import Spec


def job(number, finished=None, name=""):
    spec = Spec(["true"], {"vcore": 1}, name=name)
    return Job(number, f"request-{number}", spec, "ines", [], 0.0, "root.q", finished=finished)


@pytest.fixture
def path(tmp_path):
    prepare_journal(path := tmp_path / "odd ?#% name.db")
    return path


@pytest.fixture
def journal(path):
    with closing(Journal.open(path)) as journal:
        yield journal


def test_a_replaced_shim_cannot_write(journal):
    old = journal.next_epoch("shim")
    journal.commit(old, Changes([job(1)]))
    assert journal.next_epoch("shim") == old + 1
    with pytest.raises(JournalError, match="has been replaced"):
        journal.commit(old, Changes([job(2)]))
    assert [job.number for job in journal.load().jobs] == [1]


def test_a_commit_that_does_not_fit_changes_nothing(journal):
    journal.commit(0, Changes([job(1)]))
    journal._db.execute("PRAGMA max_page_count = 12")
    with pytest.raises(JournalError, match=r"cannot write the journal .* disk is full"):
        journal.commit(0, Changes([job(2), job(3, name="x" * 200_000)]))
    assert [job.number for job in journal.load().jobs] == [1]


def test_only_the_oldest_finished_jobs_are_pruned_and_a_little_at_a_time(journal):
    tasks = [Task(2, index, 1, Stage.DONE, 0.0) for index in range(25)]
    journal.commit(0, Changes([job(1), job(2, 10.0), job(3, 30.0), job(4, 20.0)], tasks))
    assert [journal.prune(kept=1, rows=10) for _ in range(3)] == [False, False, True]
    assert [job.number for job in journal.jobs(finished=True)] == [1, 3]
    assert journal.tasks(2, range(25)) == []


def test_only_unfinished_jobs_keep_their_logs_uploads_and_queues_in_use(journal):
    jobs = [job(1), job(2), job(3, finished=10.0)]
    jobs[1].spec = Spec(["true"], {}, working_dir="folder", call="call")
    jobs[2].spec, jobs[2].queue = Spec(["true"], {}, working_dir="old"), "root.old"
    journal.commit(0, Changes(jobs))
    assert journal.files_in_use() == {"job-1", "job-2", "folder", "call"}
    assert journal.queues_in_use() == ["root.q"]


def sql(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


DAMAGE = {
    "newer": (lambda path: sql(path, f"PRAGMA user_version = {FORMAT + 1}"), "Upgrade Raykorn"),
    "empty": (lambda path: path.write_bytes(b""), "not a Raykorn journal"),
    "garbage": (lambda path: path.write_bytes(b"garbage" * 999), "is damaged"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
    "a bad page": (
        lambda path: path.write_bytes(path.read_bytes()[:-4096] + b"\1" * 4096),
        "is damaged",
    ),
    "no format": (lambda path: sql(path, "PRAGMA user_version = 0"), "not a Raykorn journal"),
    "no cluster id": (lambda path: sql(path, "DELETE FROM meta"), "it has no cluster id"),
    "a bad record": (lambda path: sql(path, "UPDATE jobs SET body = '{'"), "is damaged"),
    "a bad task": (lambda path: sql(path, "INSERT INTO tasks VALUES (1, 0, 1, '{')"), "is damaged"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_or_newer_journal_is_refused_by_name_and_left_untouched(path, damage):
    with closing(Journal.open(path)) as journal:
        journal.commit(0, Changes([job(1)]))
    spoil, message = DAMAGE[damage]
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(BadInput, match=message) as refusal:
        prepare_journal(path)
    assert str(path) in str(refusal.value)
    assert path.read_bytes() == before


def test_counting_jobs_by_state_reads_no_job(journal):
    queries = []
    journal._db.set_trace_callback(queries.append)
    journal.count(Filter(finished=True))
    (step,) = journal._db.execute(f"EXPLAIN QUERY PLAN {queries[0]}")
    assert "COVERING INDEX jobs_by_state" in step[-1]
