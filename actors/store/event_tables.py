"""The journal's two tables that are only appended to: events, and the admin log."""

import sqlite3
from collections.abc import Collection, Sequence

from raykorn.actors.store.records import AdminEntry, Event, EventKind

ADMIN_ENTRIES_KEPT = 1_000_000
NEWS_KEPT = 10_000  # events of queues and nodes; those of a job go when the job does

_EVENT = ", ".join(Event._fields)
_ENTRY = ", ".join(AdminEntry._fields)


class EventTables:
    """The methods that write must be called within a transaction of the journal."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    # Writing

    def add(self, events: Sequence[Event], admin_log: Sequence[AdminEntry]) -> None:
        if events:
            self._db.executemany("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", events)
        if not all(event.job for event in events):
            newest = "SELECT id FROM events WHERE job = 0 ORDER BY id DESC LIMIT 1 OFFSET ?"
            self._db.execute(f"DELETE FROM events WHERE job = 0 AND id <= ({newest})", (NEWS_KEPT,))
        if admin_log:
            self._db.executemany("INSERT INTO admin_log VALUES (NULL, ?, ?, ?, ?, ?)", admin_log)
            self._db.execute(
                "DELETE FROM admin_log WHERE id <= last_insert_rowid() - ?", (ADMIN_ENTRIES_KEPT,)
            )

    def delete_of_job(self, job: int, limit: int) -> int:
        """Delete up to so many of a job's events, and return how many that was."""
        some = "SELECT id FROM events WHERE job = ? LIMIT ?"
        return self._db.execute(f"DELETE FROM events WHERE id IN ({some})", (job, limit)).rowcount

    # Reading

    def latest_of(self, job: int, task: int | None, limit: int) -> list[tuple[int, Event]]:
        """The latest events of one task or, with None, of the job itself. Each has its id."""
        return self._events("job = ? AND task IS ? ORDER BY id DESC LIMIT ?", job, task, limit)

    def of_tasks(self, job: int, limit: int) -> list[tuple[int, Event]]:
        """The events of a job's first tasks that have any."""
        return self._events("job = ? AND task >= 0 ORDER BY task, id LIMIT ?", job, limit)

    def for_webhooks(self, ids: range, kinds: Collection[str]) -> list[tuple[int, Event]]:
        """Those of these kinds, oldest first. Of a task's events, only its preemptions count."""
        marks = ", ".join("?" * len(kinds))
        where = f"id >= ? AND id < ? AND kind IN ({marks}) AND (task IS NULL OR kind = ?)"
        return self._events(
            f"{where} ORDER BY id", ids.start, ids.stop, *kinds, EventKind.PREEMPTED
        )

    def last_id(self) -> int:
        row = self._db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'events'").fetchone()
        return int(row[0]) if row else 0

    def admin_log(self, since: float, after: int, limit: int) -> list[tuple[int, AdminEntry]]:
        """The entries from this time on that follow the one with the id `after`, oldest first."""
        rows = self._db.execute(
            f"SELECT id, {_ENTRY} FROM admin_log WHERE id > ? AND at >= ? ORDER BY id LIMIT ?",
            (after, since, limit),
        )
        return [(id, AdminEntry(*fields)) for id, *fields in rows]

    def _events(self, where: str, *values: object) -> list[tuple[int, Event]]:
        rows = self._db.execute(f"SELECT id, {_EVENT} FROM events WHERE {where}", values)
        return [(id, Event(*fields)) for id, *fields in rows]
