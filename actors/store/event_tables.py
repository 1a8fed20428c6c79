"""The journal's two tables that are only appended to: events, and the admin log."""

from collections.abc import Collection, Sequence

from raykorn.actors.store.database import Database
from raykorn.actors.store.records import AdminEntry, Event, EventKind
from raykorn.actors.store.tables import ADMIN_LOG, EVENTS

ADMIN_ENTRIES_KEPT = 1_000_000
NEWS_KEPT = 10_000  # events of queues and nodes; those of a job go when the job does

_EVENT = ", ".join(EVENTS.columns)
_ENTRY = ", ".join(ADMIN_LOG.columns)


class EventTables:
    """The methods that write must be called within a transaction of the journal."""

    def __init__(self, db: Database) -> None:
        self._db = db

    # Writing

    def add(self, events: Sequence[Event], admin_log: Sequence[AdminEntry]) -> None:
        self._db.append(EVENTS, events)
        if not all(event.job for event in events):
            newest = "SELECT id FROM events WHERE job = 0 ORDER BY id DESC LIMIT 1 OFFSET ?"
            self._db.run(f"DELETE FROM events WHERE job = 0 AND id <= ({newest})", NEWS_KEPT)
        if admin_log:
            self._db.append(ADMIN_LOG, admin_log)
            last = "SELECT max(id) FROM admin_log"
            self._db.run(f"DELETE FROM admin_log WHERE id <= ({last}) - ?", ADMIN_ENTRIES_KEPT)

    def delete_of_jobs(self, jobs: str, limit: int) -> int:
        """Delete up to so many events of a JSON array of jobs, and return how many that was."""
        some = f"SELECT id FROM events WHERE job IN ({self._db.sql.integers}) LIMIT ?"
        return self._db.delete(f"DELETE FROM events WHERE id IN ({some})", jobs, limit)

    # Reading

    def latest_of(self, job: int, task: int | None, limit: int) -> list[tuple[int, Event]]:
        """The latest events of one task or, with None, of the job itself. Each has its id."""
        if task is None:
            return self._events("job = ? AND task IS NULL ORDER BY id DESC LIMIT ?", job, limit)
        return self._events("job = ? AND task = ? ORDER BY id DESC LIMIT ?", job, task, limit)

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
        return self._db.last_id(EVENTS)

    def admin_log(self, since: float, after: int, limit: int) -> list[tuple[int, AdminEntry]]:
        """The entries from this time on that follow the one with the id `after`, oldest first."""
        query = f"SELECT {_ENTRY} FROM admin_log WHERE id > ? AND at >= ? ORDER BY id LIMIT ?"
        rows = self._db.rows(query, after, since, limit)
        return [(id, AdminEntry(*fields)) for id, *fields in rows]

    def _events(self, where: str, *values: object) -> list[tuple[int, Event]]:
        rows = self._db.rows(f"SELECT {_EVENT} FROM events WHERE {where}", *values)
        return [(id, Event(*fields)) for id, *fields in rows]
