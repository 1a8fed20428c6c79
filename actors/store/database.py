"""What the journal needs of a database. Its queries are plain SQL, with `?` for each parameter."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from raykorn.actors.store.records import Job, Task
from raykorn.actors.store.tables import Row, Table
from raykorn.protocol.errors import Unavailable


class JournalError(Unavailable):
    """The journal could not be read or written. Whatever was committed before is safe."""


class Dialect(NamedTuple):
    """The pieces of SQL that differ between the databases."""

    position: str  # the function that gives the place of its second text in its first, or 0
    # Subqueries, each with a JSON array as its parameter.
    integers: str
    texts: str
    pairs: str  # of integers
    # For the table `jobs`.
    job_is_named: str
    job_uploads: str  # a JSON array: its working directory, call, environment and Ray's modules
    name_matches: str  # its parameter is what `name_pattern` makes of a name with wildcards
    name_pattern: Callable[[str], str]
    # For the table `tasks`.
    live_tasks: str  # that table, for a query with `live` among its conditions
    task_stage: str
    task_outcome: str
    task_pod: str
    task_has_started: str
    task_is_on_node: str  # its parameter is the node's name


class Database(Protocol):
    """For one thread at a time. Each failure is raised as a `JournalError`."""

    sql: Dialect

    def reading(self) -> AbstractContextManager[None]:
        """A transaction in which all reads see the same commit."""

    def writing(self) -> AbstractContextManager[None]:
        """A transaction that no other writer overlaps, and that is durable once it has ended."""

    def rows(self, query: str, *values: object) -> list[Any]: ...

    def version(self) -> int:
        """A number that changes when another connection commits."""

    def last_id(self, table: Table) -> int:
        """The highest id that `append` has given, even if that row has been deleted."""

    def close(self) -> None: ...

    # These are only for within `writing`.

    def run(self, statement: str, *values: object) -> None: ...

    def delete(self, statement: str, *values: object) -> int:
        """`run`, which returns how many rows went."""

    def put(self, table: Table, rows: Sequence[Row]) -> None:
        """Insert the rows, or update those with the same keys. No two of them have one key."""

    def put_jobs(self, jobs: Sequence[Job]) -> None: ...

    def put_tasks(self, tasks: Sequence[Task]) -> None: ...

    def append(self, table: Table, rows: Sequence[Row]) -> None:
        """Insert rows that lack their first column, and give them the next ids."""

    def set_last_id(self, table: Table, id: int) -> None: ...
