"""The journal's tables, as both databases have them. Each database's schema has the details."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from raykorn.actors.store.records import Job, Stage, Task

Row = tuple[object, ...]

encode = msgspec.json.Encoder().encode


class Table(NamedTuple):
    name: str
    key: tuple[str, ...]
    others: tuple[str, ...]
    adds: bool = False  # a row with a key that is there already is added to the old one

    @property
    def columns(self) -> tuple[str, ...]:
        return self.key + self.others

    def on_conflict(self, index: str = "") -> str:
        """The end of an INSERT that updates the rows which its key, or this index, has already."""
        new = f"{self.name}.{{0}} + excluded.{{0}}" if self.adds else "excluded.{0}"
        changes = ", ".join(f"{column} = {new.format(column)}" for column in self.others)
        return f"ON CONFLICT ({index or ', '.join(self.key)}) DO UPDATE SET {changes}"


USER = '"user"'  # a reserved word in PostgreSQL

META = Table("meta", ("name",), ("body",))
EPOCHS = Table("epochs", ("actor",), ("epoch",))
JOBS = Table("jobs", ("number",), ("request", "finished", "state", "queue", USER, "name", "body"))
TASKS = Table("tasks", ("job", "idx"), ("live", "body"))
BLOCKS = Table("blocks", ("id",), ("body",))
USAGE = Table("usage", ("minute", "queue", USER, "resource"), ("rise", "lateness"), adds=True)
USAGE_TOTALS = Table("usage_totals", ("length", *USAGE.key), USAGE.others, adds=True)
EVENTS = Table("events", ("id",), ("at", "kind", "text", "job", "task", "attempt", "queue", "node"))
ADMIN_LOG = Table("admin_log", ("id",), ("at", USER, "action", "subject", "text"))

SEARCHED_LENGTH = 1000  # the column `name` has so much of the command of a job with no name

TOKENS = "tokens"  # the row of `meta` that has, in PostgreSQL, what tokens.json would

ALL = (META, EPOCHS, JOBS, TASKS, BLOCKS, USAGE, USAGE_TOTALS, EVENTS, ADMIN_LOG)


def json_list(items: Iterable[object]) -> str:
    """The parameter of one of `Dialect`'s subqueries."""
    return encode(list(items)).decode()


def job_row(job: Job) -> Row:
    name = job.spec.name or " ".join(job.spec.command[:SEARCHED_LENGTH])[:SEARCHED_LENGTH]
    searchable = (job.shown_state, job.queue, job.user, name)
    return (job.number, job.request, job.finished, *searchable, encode(job))


def task_row(task: Task) -> Row:
    return (task.job, task.index, task.stage is not Stage.DONE, encode(task))
