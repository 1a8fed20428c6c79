"""Gets an SQLite journal ready at the start of `up`: creates it, or checks and migrates it."""

import os
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from raykorn.actors.store.journal import Journal, JournalError
from raykorn.actors.store.sqlite import migrations
from raykorn.actors.store.sqlite.database import SqliteDatabase
from raykorn.actors.store.sqlite.files import (
    as_journal_error,
    connect,
    network_filesystem,
    writers_lock,
    written_atomically,
)

# SQLite's result codes that blame the disk, the permissions or another process, and not the file.
# SQLite's own texts, since Python 3.10 does not give the codes.
_ACCESS_ERRORS = (
    "access permission denied",
    "attempt to write a readonly database",
    "database is locked",
    "database or disk is full",
    "disk I/O error",
    "unable to open database file",
)


def prepare_journal(path: Path) -> list[str]:
    """Leave a sound journal of the current format at `path`, and return notes for the user.

    The caller holds the state folder's lock. A damaged or newer journal is never written to.
    """
    if not os.access(path.parent, os.W_OK):
        raise JournalError(f"cannot open the journal {path}: its folder is not writable")
    if not path.exists():
        _create(path)
    found = _check_file(path)
    if migrations.is_readable(found):
        _check_records(path)
    if found == migrations.FORMAT:
        return _choose_journal_mode(path)
    for old_format in range(found, migrations.FORMAT):
        migrations.migrate(path, old_format)
    _check_records(path)
    return [
        f"the journal was migrated from format {found} to {migrations.FORMAT}, which older releases"
        f" cannot open; the old file is kept as {migrations.copy_path(path, found)}",
        *_choose_journal_mode(path),
    ]


@contextmanager
def new_journal(path: Path) -> Iterator[SqliteDatabase]:
    """The file appears whole or not at all, so an empty journal can only be a damaged one."""
    with (
        as_journal_error(f"cannot create the journal {path}"),
        written_atomically(path, mode=0o644) as draft,  # SQLite's default; the folder is private
        closing(connect(draft, writable=True)) as db,
    ):
        migrations.create_schema(db)
        yield SqliteDatabase(db, None)


def make_one_file(path: Path) -> None:
    """Fold the write-ahead log in. This fails if another program has the journal open."""
    failure = f"cannot move the journal {path}"
    with as_journal_error(failure), closing(connect(path, writable=True)) as db:
        db.execute("PRAGMA journal_mode = DELETE")


def retire(path: Path) -> None:
    """Keep a journal that is one file, under a name that `up` does not look for."""
    with as_journal_error(f"cannot retire the journal {path}"):
        path.replace(path.with_suffix(".moved.db"))
        writers_lock(path).unlink(missing_ok=True)


def _create(path: Path) -> None:
    with new_journal(path) as db:
        Journal(db).set_value("cluster", uuid.uuid4().hex[:12])


def _choose_journal_mode(path: Path) -> list[str]:
    """A write-ahead log needs shared memory, which a network filesystem cannot be trusted with."""
    kind = network_filesystem(path)
    failure = f"cannot write the journal {path}"
    with as_journal_error(failure), closing(connect(path, writable=True)) as db:
        db.execute(f"PRAGMA journal_mode = {'DELETE' if kind else 'WAL'}")
    slow = (
        f"the journal {path} is on {kind}, so commits are slow and wait for readers; put"
        " RAYKORN_STATE_DIR on a local disk, or the journal in PostgreSQL"
    )
    return [slow] if kind else []


def _check_file(path: Path) -> int:
    """Check the file's pages, and return its format."""
    with _diagnosing(path), closing(connect(path, writable=False)) as db:
        found = migrations.format_of(db, path)
        verdict = db.execute("PRAGMA quick_check").fetchone()[0]
    if verdict != "ok":
        raise migrations.damaged(path, verdict.splitlines()[-1])
    return found


def _check_records(path: Path) -> None:
    """Read what the shim will read when it starts."""
    with _diagnosing(path), closing(Journal.open(path, writable=False)) as journal:
        journal.load(with_tasks=False, with_jobs=False)
        with journal.snapshot():
            journal.check_live_records()
        try:
            journal.cluster()
        except IndexError:
            raise migrations.damaged(path, "it has no cluster id") from None


@contextmanager
def _diagnosing(path: Path) -> Iterator[None]:
    """Report a failure to read as damage, unless the file could not be reached at all."""
    try:
        with as_journal_error(f"cannot open the journal {path}"):
            yield
    except JournalError as error:
        if str(error.__cause__).startswith(_ACCESS_ERRORS):
            raise
        raise migrations.damaged(path, error.__cause__) from None
