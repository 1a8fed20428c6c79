"""`Database` on PostgreSQL.

Every call is a trip over the network, so a commit makes few. Its statements go out together, in a
pipeline, and all the rows of one table travel in one statement, as an array for each column.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import msgspec
import psycopg

from raykorn.actors.store.database import Database, Dialect, JournalError
from raykorn.actors.store.postgres.connections import Connection, connected
from raykorn.actors.store.postgres.schema import USAGE_NAMES
from raykorn.actors.store.records import Job, Task
from raykorn.actors.store.tables import (
    JOBS,
    TASKS,
    USAGE,
    USAGE_TOTALS,
    Row,
    Table,
    encode,
    job_row,
    task_row,
)
from raykorn.protocol.journal_url import PostgresAddress

ROWS_PER_STATEMENT = 5000  # so that the server answers each well within the timeout

_JOBS = JOBS._replace(others=(*JOBS.others, "named", "uploads"))
_TASKS = TASKS._replace(others=(*TASKS.others, "stage", "outcome", "pod", "started", "nodes"))
_INDEXES = {USAGE: f"minute, {USAGE_NAMES}", USAGE_TOTALS: f"length, minute, {USAGE_NAMES}"}
_TYPES = {  # of the columns that are not text
    **dict.fromkeys(("id", "number", "job", "idx", "task", "attempt"), "bigint"),
    **dict.fromkeys(("epoch", "minute", "length"), "bigint"),
    **dict.fromkeys(("at", "finished", "rise", "lateness"), "float8"),
    **dict.fromkeys(("live", "named", "started"), "boolean"),
    **dict.fromkeys(("body", "uploads"), "bytea"),
}
# The timeout frees the lock of a writer that is frozen.
_BEGIN_WRITING = """
    UPDATE journal SET commits = commits + 1
    RETURNING term, set_config('idle_in_transaction_session_timeout', '20s', true)
"""
_WILDCARD = re.compile(r"\[(\^|(?!\^))(.[^\]]*)\]|.", re.DOTALL)


def _glob_to_regex(pattern: str) -> str:
    """It matches as SQLite's GLOB does."""

    def translate(match: re.Match[str]) -> str:
        if (members := match[2]) is None:
            return {"*": ".*", "?": ".", "[": "(?!)"}.get(match[0]) or _literal(match[0])
        ranges = re.findall(r"(.)(?:(?<!^\])-(.))?", members, re.DOTALL)
        inner = (f"{_literal(low)}-{_literal(max(low, high))}" for low, high in ranges)
        return f"[{match[1]}{''.join(inner)}]"

    return f"^{_WILDCARD.sub(translate, pattern)}$"


def _literal(character: str) -> str:
    return f"\\U{ord(character):08x}"


POSTGRES = Dialect(
    position="strpos",
    integers="SELECT value::bigint FROM json_array_elements_text(?::json)",
    texts="SELECT value FROM json_array_elements_text(?::json)",
    pairs="SELECT (value->>0)::bigint, (value->>1)::bigint FROM json_array_elements(?::json)",
    job_is_named="named",
    job_uploads="uploads",
    name_matches="name ~ ?",
    name_pattern=_glob_to_regex,
    live_tasks="tasks",
    task_stage="stage",
    task_outcome="outcome",
    task_pod="pod",
    task_has_started="started",
    task_is_on_node="? = ANY(string_to_array(nodes, ' '))",
)


class PostgresDatabase(Database):
    """It holds a connection only during a call or a transaction."""

    sql = POSTGRES

    def __init__(self, address: PostgresAddress) -> None:
        self._address = address
        self._connection: Connection | None = None  # during a transaction
        self._pipeline: psycopg.Pipeline | None = None  # during one that writes

    def close(self) -> None:
        """The connections belong to the process."""

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._transaction("read") as connection:
            connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield
            connection.execute("COMMIT")

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self._transaction("write") as connection, connection.pipeline() as self._pipeline:
            connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            if connection.execute(_BEGIN_WRITING).fetchall()[0][0] != self._address.term:
                raise JournalError(f"another scheduler has taken over the journal {self._address}")
            yield
            connection.execute("COMMIT")

    @contextmanager
    def _transaction(self, action: str) -> Iterator[Connection]:
        """One that is left unfinished is rolled back."""
        try:
            with connected(self._address, action) as self._connection:
                yield self._connection
        except (msgspec.DecodeError, UnicodeError) as error:
            raise JournalError(f"cannot {action} the journal {self._address}: {error}") from error
        finally:
            self._connection = self._pipeline = None

    def rows(self, query: str, *values: object) -> list[Any]:
        if self._connection:
            return _execute(self._connection, query, values).fetchall()
        with connected(self._address, "read") as connection:
            return _execute(connection, query, values).fetchall()

    def version(self) -> int:
        return int(self.rows("SELECT commits FROM journal")[0][0])

    def last_id(self, table: Table) -> int:
        """A sequence would show ids that are not committed yet, and webhooks would skip those."""
        return int(self.rows("SELECT id FROM last_ids WHERE name = ?", table.name)[0][0])

    def run(self, statement: str, *values: object) -> None:
        assert self._connection
        _execute(self._connection, statement, values)

    def delete(self, statement: str, *values: object) -> int:
        return len(self.rows(f"{statement} RETURNING 1", *values))

    def put(self, table: Table, rows: Sequence[Row]) -> None:
        insert = f"INSERT INTO {table.name} SELECT * FROM {_unnest(table.columns)}"
        self._send(f"{insert} {table.on_conflict(_INDEXES.get(table, ''))}", table.columns, rows)

    def put_jobs(self, jobs: Sequence[Job]) -> None:
        self.put(_JOBS, [(*job_row(job), bool(job.spec.name), _uploads(job)) for job in jobs])

    def put_tasks(self, tasks: Sequence[Task]) -> None:
        rows = [
            (*task_row(t), t.stage, t.outcome, t.pod, t.started is not None, " ".join(t.nodes))
            for t in tasks
        ]
        self.put(_TASKS, rows)

    def append(self, table: Table, rows: Sequence[Row]) -> None:
        columns = ", ".join(table.others)
        statement = f"""
            WITH new AS (SELECT * FROM {_unnest(table.others)} WITH ORDINALITY AS _({columns}, n)),
            counter AS (
                UPDATE last_ids SET id = id + (SELECT count(*) FROM new) WHERE name = '{table.name}'
                RETURNING id - (SELECT count(*) FROM new) AS before
            )
            INSERT INTO {table.name} SELECT before + n, {columns} FROM counter, new"""
        self._send(statement, table.others, rows)

    def set_last_id(self, table: Table, id: int) -> None:
        self.run("UPDATE last_ids SET id = ? WHERE name = ?", id, table.name)

    def _send(self, statement: str, columns: tuple[str, ...], rows: Sequence[Row]) -> None:
        assert self._connection
        assert self._pipeline
        for first in range(0, len(rows), ROWS_PER_STATEMENT):
            if first:
                self._pipeline.sync()
            values = zip(*rows[first : first + ROWS_PER_STATEMENT], strict=True)
            self._connection.execute(statement, [*map(_array, columns, values)])


def _unnest(columns: tuple[str, ...]) -> str:
    arrays = (f"%s::{_TYPES.get(column, 'text')}[]" for column in columns)
    return f"unnest({', '.join(arrays)})"


def _array(column: str, values: Sequence[Any]) -> str:
    """An array's literal. psycopg takes ten times as long to make one, as it checks each item."""
    match _TYPES.get(column):
        case "bytea":
            items = [f"\\\\x{value.hex()}" for value in values]
        case None:
            quoted = {value: _quoted(value) for value in set(values)}
            items = [quoted[value] for value in values]
        case _:
            items = ["NULL" if value is None else str(value) for value in values]
    return f"{{{','.join(items)}}}"


def _quoted(text: str | None) -> str:
    if text is None:
        return "NULL"
    escaped = _without_nul(text).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{escaped}"'


def _execute(connection: Connection, query: str, values: Sequence[object]) -> psycopg.Cursor[Any]:
    values = [_without_nul(value) if isinstance(value, str) else value for value in values]
    return connection.execute(_with_psycopg_marks(query), values, binary=True)


@lru_cache(maxsize=1024)
def _with_psycopg_marks(query: str) -> str:
    return query.replace("%", "%%").replace("?", "%s")


def _without_nul(text: str) -> str:
    """PostgreSQL's text cannot hold one. The records themselves are bytes, and so are exact."""
    return str(text).replace("\0", "\N{REPLACEMENT CHARACTER}")


def _uploads(job: Job) -> bytes:
    spec = job.spec
    modules = spec.ray_job and spec.ray_job.py_modules
    return encode([spec.working_dir, spec.call, spec.environment, modules])
