"""The journal's format: the tables of format 1, and the migrations that lead from there.

To change the format, append to `MIGRATIONS`. Never edit `FORMAT_1` or a migration that has been
released. A new journal is format 1 with every migration applied, so it has the same schema as a
migrated one. PostgreSQL has the same tables, in `postgres/schema.py`, and needs the change too.

A migration takes these steps:

1. Begin a transaction. This takes the write lock, so nothing is committed between 2 and 4.
2. Copy the database to `journal.format-N.db`, where N is the old format.
3. Run the migration's statements, and set the new format.
4. Commit.

A process that is killed before step 4 leaves the journal in the old format, and the next `up`
starts again from step 1. A journal in the new format therefore always has a whole copy beside it.
"""

import sqlite3
import stat
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from raykorn.actors.store.database import JournalError
from raykorn.actors.store.sqlite.database import SqliteDatabase
from raykorn.actors.store.sqlite.files import as_journal_error, connect, written_atomically
from raykorn.actors.store.tables import SEARCHED_LENGTH
from raykorn.protocol.errors import BadInput
from raykorn.protocol.messages import SHIM

APPLICATION_ID = int.from_bytes(b"RKRN", "big")  # marks an SQLite file as a Raykorn journal

FORMAT_1 = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = 1;
CREATE TABLE meta (name TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;
CREATE TABLE epochs (actor TEXT PRIMARY KEY, epoch INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, request TEXT NOT NULL UNIQUE, finished REAL,
    state TEXT, queue TEXT, user TEXT, name TEXT, body BLOB NOT NULL
);
CREATE INDEX jobs_by_end ON jobs (finished);
CREATE TABLE tasks (
    job INTEGER, idx INTEGER, live INTEGER NOT NULL, body BLOB NOT NULL, PRIMARY KEY (job, idx)
) WITHOUT ROWID;
CREATE INDEX live_tasks ON tasks (job, idx) WHERE live;
CREATE TABLE usage (
    minute INTEGER, queue TEXT, user TEXT, resource TEXT, rise REAL, lateness REAL,
    PRIMARY KEY (minute, queue, user, resource)
) WITHOUT ROWID;
"""


class Migration(NamedTuple):
    """The change from one format to the next."""

    # One SQL statement each. They are not a script, because `executescript` commits first.
    statements: tuple[str, ...]
    # Whether this release's queries fail, or are wrong, on a journal without the change. Only `up`
    # migrates, so this decides whether other commands can read such a journal meanwhile.
    needed_for_reading: bool


MIGRATIONS = (
    # To format 2.
    Migration(
        (
            # The console and /metrics count jobs by state, which read every job's whole row.
            "CREATE INDEX jobs_by_state ON jobs (state)",
            # A job with no name is searched by its command, and not just by its program.
            f"""UPDATE jobs SET name = (
                SELECT substr(group_concat(value, ' '), 1, {SEARCHED_LENGTH})
                FROM json_each(CAST(body AS TEXT), '$.spec.command')
            ) WHERE json_valid(CAST(body AS TEXT))
                AND coalesce(length(json_extract(CAST(body AS TEXT), '$.spec.name')), 0) = 0""",
            # The shim holds capacity in blocks, which outlive the tasks that use them.
            "CREATE TABLE blocks (id INTEGER PRIMARY KEY, body BLOB NOT NULL)",
            # Usage by the hour and by the day. Only the API reads it, and so only after `up`.
            """CREATE TABLE usage_totals (
                length INTEGER, minute INTEGER, queue TEXT, user TEXT, resource TEXT,
                rise REAL, lateness REAL, PRIMARY KEY (length, minute, queue, user, resource)
            ) WITHOUT ROWID""",
            """INSERT INTO usage_totals
               SELECT 60, minute / 60 * 60 AS hour, queue, user, resource,
                   sum(rise), sum(lateness + rise * 60 * (minute % 60))
               FROM usage GROUP BY hour, queue, user, resource""",
            """INSERT INTO usage_totals
               SELECT 1440, minute / 1440 * 1440 AS day, queue, user, resource,
                   sum(rise), sum(lateness + rise * 60 * (minute % 1440))
               FROM usage_totals GROUP BY day, queue, user, resource""",
            # Jobs' histories, and the news for webhooks. A webhook remembers the id of the last
            # one that it was sent, so an id is never used again.
            """CREATE TABLE events (
                id INTEGER PRIMARY KEY AUTOINCREMENT, at REAL, kind TEXT, text TEXT,
                job INTEGER, task INTEGER, attempt INTEGER, queue TEXT, node TEXT
            )""",
            "CREATE INDEX events_by_job ON events (job, task)",
            """CREATE TABLE admin_log (
                id INTEGER PRIMARY KEY, at REAL, user TEXT, action TEXT, subject TEXT, text TEXT
            )""",
        ),
        needed_for_reading=False,
    ),
)

FORMAT = 1 + len(MIGRATIONS)


def format_of(db: sqlite3.Connection, path: Path) -> int:
    """The format of an open journal. Raises `BadInput` unless this release knows that format."""
    found: int = db.execute("PRAGMA user_version").fetchone()[0]
    if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID or found < 1:
        raise damaged(path, "it is not a Raykorn journal")
    if found > FORMAT:
        raise BadInput(
            f"the journal {path} has format {found}, and this release reads up to {FORMAT};"
            " it was left as it is. Upgrade Raykorn."
        )
    return found


def open_as_it_is(path: Path, writable: bool) -> SqliteDatabase:
    """A writer needs the current format. A reader accepts any format that it can understand."""
    with as_journal_error(f"cannot open the journal {path}"), ExitStack() as on_error:
        db = connect(path, writable)
        on_error.callback(db.close)
        found = format_of(db, path)
        if found < FORMAT and (writable or not is_readable(found)):
            raise JournalError(
                f"the journal {path} has format {found}, and this release needs"
                f" {FORMAT}; `raykorn up` migrates it"
            )
        on_error.pop_all()
    return SqliteDatabase(db, path)


def in_memory() -> SqliteDatabase:
    db = sqlite3.connect(":memory:", isolation_level=None)
    create_schema(db)
    return SqliteDatabase(db, None)


def damaged(path: Path, cause: object) -> BadInput:
    return BadInput(f"the journal {path} is damaged, and was left as it is: {cause}")


def is_readable(format: int) -> bool:
    """Whether this release can read a journal of this format without migrating it."""
    return not any(migration.needed_for_reading for migration in MIGRATIONS[format - 1 :])


def create_schema(db: sqlite3.Connection) -> None:
    """Give an empty database the tables of the current format."""
    db.executescript(FORMAT_1)
    for old_format in range(1, FORMAT):
        _apply(db, old_format)


def copy_path(path: Path, format: int) -> Path:
    """Where the journal is kept as it was before its migration from this format."""
    return path.with_suffix(f".format-{format}{path.suffix}")


def migrate(path: Path, old_format: int) -> None:
    """Bring a journal from this format to the next. The caller holds the state folder's lock."""
    failure = f"cannot migrate the journal {path} to format {old_format + 1}, so it is unchanged"
    with as_journal_error(failure), closing(connect(path, writable=True)) as db, db:
        db.execute("BEGIN IMMEDIATE")
        copy = copy_path(path, old_format)
        with as_journal_error(f"{failure}: cannot write its copy {copy}"):
            _copy(path, copy)
        _apply(db, old_format)
        # An older release's shim may have outlived its supervisor. Advancing the epoch makes the
        # journal refuse that shim's commits, which would be in the old format.
        db.execute("UPDATE epochs SET epoch = epoch + 1 WHERE actor = ?", (SHIM,))


def _apply(db: sqlite3.Connection, old_format: int) -> None:
    for statement in MIGRATIONS[old_format - 1].statements:
        db.execute(statement)
    db.execute(f"PRAGMA user_version = {old_format + 1}")


def _copy(path: Path, copy: Path) -> None:
    """Copy all that is committed, which includes what is still in the write-ahead log.

    A copy from an earlier try is replaced, since the older release may have run since then.
    """
    # SQLite cannot back up through a connection that is writing, so this opens one of its own.
    with (
        written_atomically(copy, stat.S_IMODE(path.stat().st_mode)) as draft,
        closing(connect(path, writable=False)) as source,
        closing(connect(draft, writable=True)) as target,
    ):
        source.backup(target)
