"""Copies a whole journal from one database to another."""

from collections.abc import Iterator
from typing import Any

import msgspec

from raykorn.actors.store import tables
from raykorn.actors.store.database import Database
from raykorn.actors.store.records import Job, Task
from raykorn.actors.store.tables import Table

PAGE_ROWS = 500


def copy_journal(source: Database, target: Database) -> dict[str, int]:
    """The target is empty, and the caller has a transaction of each. Returns the rows by table."""
    counts = {table.name: 0 for table in tables.ALL}
    for table in tables.ALL:
        for rows in _pages(source, table):
            _put(target, table, rows)
            counts[table.name] += len(rows)
    for table in (tables.EVENTS, tables.ADMIN_LOG):
        target.set_last_id(table, source.last_id(table))
    return counts


def _pages(source: Database, table: Table) -> Iterator[list[Any]]:
    key, marks = ", ".join(table.key), ", ".join("?" * len(table.key))
    select = f"SELECT {', '.join(table.columns)} FROM {table.name}"
    rows = source.rows(f"{select} ORDER BY {key} LIMIT {PAGE_ROWS}")
    following = f"{select} WHERE ({key}) > ({marks}) ORDER BY {key} LIMIT {PAGE_ROWS}"
    while rows:
        yield rows
        rows = source.rows(following, *rows[-1][: len(table.key)])


def _put(target: Database, table: Table, rows: list[Any]) -> None:
    """Jobs and tasks go as records, from which each database fills columns of its own."""
    if table is tables.JOBS:
        target.put_jobs([msgspec.json.decode(row[-1], type=Job) for row in rows])
    elif table is tables.TASKS:
        target.put_tasks([msgspec.json.decode(row[-1], type=Task) for row in rows])
    else:
        target.put(table, rows)
