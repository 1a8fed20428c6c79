"""What is particular to the journal in SQLite: its file, and the checks that `up` makes on it."""

import fcntl
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from raykorn.actors.store.journal import Filter, Journal, JournalError
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.records import Changes
from raykorn.actors.store.sqlite import database, files
from raykorn.actors.store.sqlite.migrations import FORMAT
from raykorn.protocol.errors import BadInput
from tests.actors.store.test_journal import job


@pytest.fixture
def journal(path):
    with closing(Journal.open(path)) as journal:
        yield journal


def test_a_commit_that_does_not_fit_changes_nothing(journal):
    journal.commit(0, Changes([job(1)]))
    journal._db.connection.execute("PRAGMA max_page_count = 12")
    with pytest.raises(JournalError, match=r"cannot write the journal .* disk is full"):
        journal.commit(0, Changes([job(2), job(3, name="x" * 200_000)]))
    assert [job.number for job in journal.load().jobs] == [1]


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
    journal._db.connection.set_trace_callback(queries.append)
    journal.count(Filter(finished=True))
    (step,) = journal._db.connection.execute(f"EXPLAIN QUERY PLAN {queries[0]}")
    assert "COVERING INDEX jobs_by_state" in step[-1]


def test_no_write_begins_while_another_writer_may_be_checkpointing(journal, path, monkeypatch):
    monkeypatch.setattr(database, "LOCK_TIMEOUT", 0.01)
    journal.commit(0, Changes([job(1)]))
    with files.writers_lock(path).open() as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(JournalError, match="database is locked"):
            journal.commit(0, Changes([job(2)]))

    def is_locked(statement):
        with files.writers_lock(path).open() as other, pytest.raises(BlockingIOError):
            fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        locked_during.append(statement)

    locked_during = []
    journal._db.connection.set_trace_callback(is_locked)
    journal.commit(0, Changes([job(2)]))
    assert (locked_during[0], locked_during[-1]) == ("BEGIN IMMEDIATE", "COMMIT")


def test_on_a_network_filesystem_it_has_no_write_ahead_log(path, monkeypatch):
    def mode():
        with closing(sqlite3.connect(path)) as db:
            return db.execute("PRAGMA journal_mode").fetchone()[0]

    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    mounts.append(SimpleNamespace(mountpoint=str(path.parent.parent), fstype="nfs4"))
    (warning,) = prepare_journal(path)
    assert ("is on nfs4" in warning, mode()) == (True, "delete")
    mounts.append(SimpleNamespace(mountpoint=str(path.parent), fstype="xfs"))
    assert (prepare_journal(path), mode()) == ([], "wal")
