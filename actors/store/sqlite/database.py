"""`Database` on SQLite. Queries look into the records' JSON for what has no column."""

import fcntl
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from raykorn.actors.store.database import Database, Dialect, JournalError
from raykorn.actors.store.records import Job, Task
from raykorn.actors.store.sqlite.files import LOCK_TIMEOUT, as_journal_error, writers_lock
from raykorn.actors.store.tables import JOBS, TASKS, Row, Table, job_row, task_row

_JSON = "CAST(body AS TEXT)"
_TASK_JSON = "CAST(tasks.body AS TEXT)"

SQLITE = Dialect(
    position="instr",
    integers="SELECT value FROM json_each(?)",
    texts="SELECT value FROM json_each(?)",
    pairs="SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(?)",
    job_is_named=f"json_extract({_JSON}, '$.spec.name') != ''",
    job_uploads=f"""json_extract({_JSON}, '$.spec.working_dir', '$.spec.call',
        '$.spec.environment', '$.spec.ray_job.py_modules')""",
    name_matches="name GLOB ?",
    name_pattern=str,
    live_tasks="tasks INDEXED BY live_tasks",
    task_stage=f"json_extract({_JSON}, '$.stage')",
    task_outcome=f"json_extract({_JSON}, '$.outcome')",
    task_pod=f"json_extract({_JSON}, '$.pod')",
    task_has_started=f"json_extract({_JSON}, '$.started') IS NOT NULL",
    task_is_on_node=f"""? IN (SELECT json_extract({_TASK_JSON}, '$.node') UNION ALL
        SELECT json_extract(value, '$[0]') FROM json_each({_TASK_JSON}, '$.more_bundles'))""",
)


class SqliteDatabase(Database):
    sql = SQLITE

    def __init__(self, connection: sqlite3.Connection, path: Path | None) -> None:
        """The path is None if no other connection can write to it."""
        self.connection = connection
        self._path = path
        self._name = str(path or "in memory")  # for error messages
        self._lock: int | None = None  # the descriptor of `writers_lock`, from the first write on

    def close(self) -> None:
        self.connection.close()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    @contextmanager
    def reading(self) -> Iterator[None]:
        with as_journal_error(f"cannot read the journal {self._name}"), self.connection:
            self.connection.execute("BEGIN")
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        failure = f"cannot write the journal {self._name}"
        with as_journal_error(failure), self._only_writer(), self.connection:
            self.connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def _only_writer(self) -> Iterator[None]:
        """A commit may end with a checkpoint, which SQLite's own write lock does not cover.

        Before SQLite 3.51.3, a write that coincides with one can, rarely, corrupt the file.
        """
        if self._path is None:
            yield
            return
        if self._lock is None:
            self._lock = os.open(writers_lock(self._path), os.O_RDONLY | os.O_CREAT, 0o600)
        deadline = time.monotonic() + LOCK_TIMEOUT
        while True:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise sqlite3.OperationalError("database is locked") from None
                time.sleep(0.001)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def rows(self, query: str, *values: object) -> list[Any]:
        try:
            return self.connection.execute(query, values).fetchall()
        except sqlite3.Error as error:
            raise JournalError(f"cannot read the journal {self._name}: {error}") from error

    def version(self) -> int:
        return int(self.rows("PRAGMA data_version")[0][0])

    def last_id(self, table: Table) -> int:
        """Only `events` has a sequence. The admin log's newest row is never deleted."""
        sequence = "SELECT seq FROM sqlite_sequence WHERE name = ?"
        query = f"SELECT coalesce(({sequence}), (SELECT max(id) FROM {table.name}), 0)"
        return int(self.rows(query, table.name)[0][0])

    def run(self, statement: str, *values: object) -> None:
        self.connection.execute(statement, values)

    def delete(self, statement: str, *values: object) -> int:
        return self.connection.execute(statement, values).rowcount

    def put(self, table: Table, rows: Sequence[Row]) -> None:
        if rows:
            self.connection.executemany(_upsert(table), rows)

    def put_jobs(self, jobs: Sequence[Job]) -> None:
        self.put(JOBS, [*map(job_row, jobs)])

    def put_tasks(self, tasks: Sequence[Task]) -> None:
        self.put(TASKS, [*map(task_row, tasks)])

    def append(self, table: Table, rows: Sequence[Row]) -> None:
        if rows:
            marks = ", ".join("?" * len(table.others))
            self.connection.executemany(f"INSERT INTO {table.name} VALUES (NULL, {marks})", rows)

    def set_last_id(self, table: Table, id: int) -> None:
        if id > self.last_id(table):
            self.run(f"INSERT INTO {table.name} (id) VALUES (?)", id)
            self.run(f"DELETE FROM {table.name} WHERE id = ?", id)


@cache
def _upsert(table: Table) -> str:
    marks = ", ".join("?" * len(table.columns))
    return f"INSERT INTO {table.name} VALUES ({marks}) {table.on_conflict()}"
