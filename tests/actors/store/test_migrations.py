"""A journal of an older format is migrated whole or not at all, and a copy of it is kept."""

import shutil
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from raykorn.actors.store.journal import Filter, Journal, JournalError
from raykorn.actors.store.prepare import prepare_journal
from raykorn.actors.store.sqlite import migrations
from raykorn.actors.store.sqlite.migrations import FORMAT, Migration, copy_path
from raykorn.protocol.errors import BadInput
from tests.actors.store import upgrade

# Written by the first release. It must never be edited.
FORMAT_1_DUMP = Path(__file__).parent / "journal-format-1.sql"


@pytest.fixture
def old(tmp_path):
    """A format 1 journal as a killed scheduler leaves it: its records are all still in the log."""
    (live := tmp_path / "live").mkdir()
    with closing(sqlite3.connect(live / "journal.db")) as db:
        db.execute("PRAGMA journal_mode = WAL")
        db.executescript(FORMAT_1_DUMP.read_text())
        folder = shutil.copytree(live, tmp_path / "state")
    shutil.rmtree(live)
    return folder / "journal.db"


@pytest.fixture
def original():
    """The contents of `old`, found without opening it."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(FORMAT_1_DUMP.read_text())
        return 1, sorted(db.iterdump())


def query(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchall()


def contents(path):
    """The format, and every table, index and row."""
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return db.execute("PRAGMA user_version").fetchone()[0], sorted(db.iterdump())


def files_beside(path):
    """All but the journal's own."""
    return sorted(file.name for file in path.parent.iterdir() if path.name not in file.name)


def add_migration(monkeypatch, migration):
    monkeypatch.setattr(migrations, "MIGRATIONS", (*migrations.MIGRATIONS, migration))
    monkeypatch.setattr(migrations, "FORMAT", migrations.FORMAT + 1)


def prepare_under(fault, *arguments):
    """Returns the error message, which is empty on success."""
    command = [sys.executable, upgrade.__file__, fault, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True).stderr


def test_a_journal_of_format_1_opens_whole(old):
    prepare_journal(old)
    with closing(Journal.open(old)) as journal:
        live = journal.load()
        assert [(job.id, job.state) for job in journal.jobs(finished=True)] == [
            ("job-1", "succeeded"), ("job-2", "pending"), ("job-3", "pending")
        ]  # fmt: skip
        assert journal.count(Filter(True)) == {"pending": 1, "running": 1, "succeeded": 1}
        assert (journal.cluster(), len(journal.usage(0, 2**40))) == ("868520d8182d", 1)
    assert [(task.key, task.stage, task.devices) for task in live.tasks] == [
        ("job-2.0.1", "running", (0,)), ("job-2.1.1", "running", (0,))
    ]  # fmt: skip
    assert [task.placement_group for task in live.tasks] == [2, 3]
    assert live.jobs[1].waiting_for == ["job-2"]
    assert live.settings.config.queues[1].max == {"vcore": 6000, "nvidia.com/gpu": 0}
    assert (live.settings.drained, live.counters.job) == (["b"], 3)


def test_a_migrated_job_is_searched_as_a_new_one_is(old):
    prepare_journal(old)
    with closing(Journal.open(old, writable=False)) as journal:
        jobs = journal.jobs(finished=True)
    assert any(not job.spec.name and len(job.spec.command) > 1 for job in jobs)
    names = query(old, "SELECT name FROM jobs ORDER BY number")
    assert names == [(job.spec.name or " ".join(job.spec.command),) for job in jobs]


def test_a_migrated_journal_has_the_schema_of_a_new_one(old, tmp_path):
    new = tmp_path / "new.db"
    prepare_journal(old)
    assert prepare_journal(new) == []
    for statement in (
        "SELECT type, name, sql FROM sqlite_master ORDER BY name",
        "PRAGMA application_id",
        "PRAGMA user_version",
        "PRAGMA journal_mode",
    ):
        assert query(old, statement) == query(new, statement)
    assert contents(old)[0] == FORMAT > 1


def test_the_old_file_is_kept_whole_and_as_private_as_it_was(old, original):
    old.chmod(0o600)
    (note,) = prepare_journal(old)
    copy = old.with_name("journal.format-1.db")
    assert f"from format 1 to {FORMAT}" in note
    assert str(copy) in note
    assert (files_beside(old), stat.S_IMODE(copy.stat().st_mode)) == ([copy.name], 0o600)
    assert prepare_journal(old) == []
    assert contents(copy) == original
    assert query(copy, "PRAGMA journal_mode") == [("wal",)]


def test_what_an_earlier_try_left_is_replaced(old):
    copy = copy_path(old, 1)
    for suffix in ("", "-wal"):
        shutil.copy(f"{old}{suffix}", f"{copy}{suffix}")
    copy.with_suffix(".new").write_bytes(b"half a copy")
    query(old, "DELETE FROM jobs WHERE number = 1")  # the older release ran on after that try
    latest = contents(old)
    prepare_journal(old)
    assert (files_beside(old), contents(copy)) == ([copy.name], latest)


def test_a_kill_at_any_step_leaves_one_whole_format_and_the_next_up_finishes(old, monkeypatch):
    assert prepare_under("kill", old) == ""
    add_migration(monkeypatch, upgrade.ADD_NOTES)
    prepare_journal(old)
    formats = range(1, migrations.FORMAT + 1)
    copies = [copy_path(old, format) for format in formats[:-1]]
    whole = dict(contents(path) for path in [*copies, old])

    survivors, drafts = set(), 0
    for path in old.parent.parent.glob("[0-9]*/journal.db"):
        drafts += any(path.parent.glob("*.new"))
        format, dump = contents(path)
        assert dump == whole[format]
        for older in range(1, format):
            assert copy_path(path, older).exists()
        survivors.add(format)
        prepare_journal(path)
        assert files_beside(path) == [copy.name for copy in copies]
        assert dict(contents(path.with_name(file.name)) for file in [*copies, old]) == whole
    assert (survivors, drafts > 0) == (set(formats), True)


def test_a_migration_that_fails_midway_changes_nothing(old, monkeypatch):
    prepare_journal(old)
    before = contents(old)
    statements = ("CREATE TABLE notes (body)", "DELETE FROM jobs", "DROP TABLE missing")
    add_migration(monkeypatch, Migration(statements, needed_for_reading=True))
    with pytest.raises(JournalError, match=r"cannot migrate .* unchanged: no such table: missing"):
        prepare_journal(old)
    assert contents(old) == before


def test_a_disk_too_full_for_the_copy_loses_nothing(old):
    query(old, "UPDATE jobs SET name = hex(zeroblob(50000))")
    before = contents(old)
    refusal = prepare_under("full", old, 100_000)
    assert f"so it is unchanged: cannot write its copy {copy_path(old, 1)}: disk" in refusal
    assert (contents(old), files_beside(old)) == (before, [])
    prepare_journal(old)
    assert contents(copy_path(old, 1)) == before


def test_a_disk_too_full_for_the_commit_loses_nothing(old, original):
    log_size = Path(f"{old}-wal").stat().st_size  # the copy is smaller, and the log cannot grow
    assert "so it is unchanged: disk" in prepare_under("full", old, log_size)
    assert contents(old) == contents(copy_path(old, 1)) == original


def test_a_disk_too_full_to_read_the_journal_is_not_taken_for_damage(old):
    before = contents(old)
    assert prepare_under("full", old, 1).startswith(f"cannot open the journal {old}: disk")
    assert contents(old) == before


def test_a_folder_that_cannot_be_written_loses_nothing(old, original):
    old.parent.chmod(0o500)
    refusal = prepare_under("unprivileged", old)
    old.parent.chmod(0o700)
    assert refusal == f"cannot open the journal {old}: its folder is not writable\n"
    assert (contents(old), files_beside(old)) == (original, [])


def test_a_damaged_journal_is_not_migrated(old):
    query(old, "UPDATE jobs SET body = '{'")
    before = old.read_bytes()
    with pytest.raises(BadInput, match="is damaged"):
        prepare_journal(old)
    assert (old.read_bytes(), files_beside(old)) == (before, [])


def test_an_older_shim_commits_nothing_during_or_after_a_migration(old, monkeypatch):
    copy, refusals = migrations._copy, []

    def copy_then_write(*paths):
        copy(*paths)
        with closing(sqlite3.connect(old, timeout=0)) as shim:
            with pytest.raises(sqlite3.OperationalError) as refusal:
                shim.execute("DELETE FROM jobs")
            refusals.append(str(refusal.value))

    monkeypatch.setattr(migrations, "_copy", copy_then_write)
    ((epoch,),) = query(old, "SELECT epoch FROM epochs WHERE actor = 'shim'")
    prepare_journal(old)
    assert set(refusals) == {"database is locked"}
    with closing(Journal.open(old)) as journal, pytest.raises(JournalError, match="replaced"):
        journal.commit(epoch, journal.load())


def test_only_up_migrates_and_other_commands_read_an_older_journal_as_it_is(old, original):
    with closing(Journal.open(old, writable=False)) as journal:
        assert [job.id for job in journal.load().jobs] == ["job-2", "job-3"]
        assert sum(journal.count(Filter(True)).values()) == 3
    with pytest.raises(JournalError, match=r"has format 1, .* `raykorn up` migrates it"):
        Journal.open(old)
    assert (contents(old), files_beside(old)) == (original, [])


def test_a_reader_refuses_a_format_that_it_would_misread(old, monkeypatch):
    add_migration(monkeypatch, upgrade.ADD_NOTES)
    with pytest.raises(JournalError, match="`raykorn up` migrates it"):
        Journal.open(old, writable=False)
    query(old, f"PRAGMA user_version = {migrations.FORMAT + 1}")
    with pytest.raises(BadInput, match="Upgrade Raykorn"):
        Journal.open(old, writable=False)
