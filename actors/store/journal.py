"""Reads and writes the journal, in either database. `tables` lists its tables."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal, TypeVar

import msgspec
from typing_extensions import Self

from raykorn.actors.store.address import JournalAddress, connect
from raykorn.actors.store.database import Database, JournalError
from raykorn.actors.store.event_tables import EventTables
from raykorn.actors.store.job_filter import Filter, JobSort
from raykorn.actors.store.records import (
    AdminEntry,
    Block,
    Changes,
    Counters,
    Job,
    Settings,
    Task,
)
from raykorn.actors.store.sqlite import migrations
from raykorn.actors.store.tables import BLOCKS, EPOCHS, META, encode, json_list
from raykorn.actors.store.task_table import TaskTable
from raykorn.actors.store.usage_tables import UsageTables
from raykorn.protocol.jobs import RUNNING, SUCCEEDED, job_id
from raykorn.protocol.messages import SHIM, PastUse, RuntimeCheckpoint

__all__ = ["Filter", "Journal", "JournalAddress", "JournalError"]

FIRST_PAGE_JOBS = 16  # a job may have megabytes, so their pages grow only while they are small
PAGE_BYTES = 2**20

T = TypeVar("T")


class Journal(TaskTable, UsageTables):
    """For one thread at a time."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._sql = db.sql
        self.events = EventTables(db)

    @classmethod
    def open(cls, address: JournalAddress, writable: bool = True) -> Self:
        """Open a journal as it is. This never migrates: an older release may still be using it."""
        return cls(connect(address, writable))

    @classmethod
    def in_memory(cls) -> Self:
        return cls(migrations.in_memory())

    def close(self) -> None:
        self._db.close()

    # Writing

    def next_epoch(self, actor: str) -> int:
        """Give an actor's next incarnation its epoch. Commits by older shims are then refused."""
        with self._db.writing():
            epoch = self.epoch(actor) + 1
            self._db.put(EPOCHS, [(actor, epoch)])
        return epoch

    def commit(self, epoch: int, changes: Changes) -> None:
        """Write all the changes or none, on behalf of the shim of this epoch."""
        db = self._db
        with db.writing():
            if self.epoch(SHIM) != epoch:
                raise JournalError(f"the shim of epoch {epoch} has been replaced")
            records = ((name, getattr(changes, name)) for name in ("settings", "counters", "past"))
            db.put(META, [(name, encode(record)) for name, record in records if record])
            if changes.runtimes:
                self._put_runtimes(changes.runtimes)
            db.put_jobs(changes.jobs)
            db.put_tasks(changes.tasks)
            if changes.uses:
                self._add_usage(changes.uses)
            self.events.add(changes.events, changes.admin_log)
            db.put(BLOCKS, [(id, encode(block)) for id, block in changes.blocks.items() if block])
            if gone := [id for id, block in changes.blocks.items() if block is None]:
                db.run(f"DELETE FROM blocks WHERE id IN ({self._sql.integers})", json_list(gone))

    def _put_runtimes(self, checkpoints: list[RuntimeCheckpoint]) -> None:
        latest = {f"runtimes {one.user}": one for one in checkpoints}
        self._db.put(META, [(name, encode(one)) for name, one in latest.items() if one.averages])
        for name, one in latest.items():
            if not one.averages:
                self._db.run("DELETE FROM meta WHERE name = ?", name)

    def add_to_admin_log(self, entry: AdminEntry) -> None:
        """For a change that does not pass through the shim, such as that of a token."""
        with self._db.writing():
            self.events.add([], [entry])

    def set_value(self, name: str, value: object) -> None:
        """Keep a small thing that is not the shim's."""
        with self._db.writing():
            self._db.put(META, [(name, encode(value))])

    def set_webhooks(self, webhooks: Iterable[str]) -> None:
        """A new one begins at the present, and so does one that was removed and comes back."""
        with self._db.writing():
            last = self.events.last_id()
            saved = {f"notified {key}": self.notified(key) for key in webhooks}
            self._db.run("DELETE FROM meta WHERE name LIKE 'notified %'")
            self._db.put(META, [(k, encode(last if id is None else id)) for k, id in saved.items()])

    def set_notified(self, webhook: str, event: int) -> None:
        """Remember the id of the last event that a webhook is done with."""
        self.set_value(f"notified {webhook}", event)

    def prune(self, kept: int, rows: int = 2000) -> bool:
        """Delete up to `rows` rows of old finished jobs, keeping the newest `kept` jobs.

        Returns whether nothing is left to delete.
        """
        db, among = self._db, self._sql.integers
        by_end = "SELECT number FROM jobs WHERE finished IS NOT NULL ORDER BY finished DESC"
        most_jobs = max(rows // 4, 1)  # even the smallest has a task and two events
        if not (old := db.rows(f"{by_end} LIMIT ? OFFSET ?", most_jobs, kept)):
            return True
        jobs = json_list(number for (number,) in old)
        with db.writing():
            some = f"SELECT job, idx FROM tasks WHERE job IN ({among}) LIMIT ?"
            rows -= db.delete(f"DELETE FROM tasks WHERE (job, idx) IN ({some})", jobs, rows)
            rows -= self.events.delete_of_jobs(jobs, rows)
            if rows:
                db.run(f"DELETE FROM jobs WHERE number IN ({among})", jobs)
        return bool(rows) and not db.rows(f"{by_end} LIMIT 1 OFFSET ?", kept)

    # Reading

    def snapshot(self) -> AbstractContextManager[None]:
        """All reads inside this block see the same commit."""
        return self._db.reading()

    def version(self) -> int:
        """A number that changes when another connection commits."""
        return self._db.version()

    def load(self, with_tasks: bool = True, with_jobs: bool = True) -> Changes:
        """What a new shim recovers. One that reads jobs or tasks in pages leaves those out."""
        with self.snapshot():
            runtimes = self._all(RuntimeCheckpoint, "meta WHERE name LIKE 'runtimes %'")
            return Changes(
                self.jobs(finished=False) if with_jobs else [],
                self.live_tasks() if with_tasks else [],
                self.settings(),
                self.value("counters", Counters),
                past=self.value("past", list[PastUse]) or [],
                runtimes=sorted(runtimes, key=lambda one: one.at),
            )

    def value(self, name: str, kind: type[T]) -> T | None:
        return self._one(kind, "meta WHERE name = ?", name)

    def blocks(self) -> list[Block]:
        return self._all(Block, "blocks ORDER BY id")

    def cluster(self) -> str:
        """The cluster's id."""
        return self._all(str, "meta WHERE name = 'cluster'")[0]

    def epoch(self, actor: str) -> int:
        rows = self._db.rows("SELECT epoch FROM epochs WHERE actor = ?", actor)
        return int(rows[0][0]) if rows else 0

    def settings(self) -> Settings | None:
        return self.value("settings", Settings)

    def notified(self, webhook: str) -> int | None:
        """See `set_notified`. None if the webhook is new."""
        return self.value(f"notified {webhook}", int)

    # Reading jobs

    def job(self, number: int) -> Job | None:
        return self._one(Job, "jobs WHERE number = ?", number)

    def named(self, name: str) -> tuple[int, int | None] | None:
        """Find the latest application with this id, or else the latest pod with this name.

        Returns the job's number and, for a pod, the task's index.
        """
        pods = f"job, idx FROM tasks WHERE {self._sql.task_pod} = ? ORDER BY job DESC, idx DESC"
        for query in ("number, NULL FROM jobs WHERE name = ? ORDER BY number DESC", pods):
            for number, index in self._db.rows(f"SELECT {query} LIMIT 1", name):
                return number, index
        return None

    def job_for(self, request: str) -> Job | None:
        """The job that was submitted with this idempotency key."""
        return self._one(Job, "jobs WHERE request = ?", request)

    def jobs(self, finished: bool) -> list[Job]:
        return self.page(Filter(finished), 0, -1, newest_first=False)

    def unfinished_jobs(self, after: int, limit: int) -> list[Job]:
        """The next jobs by number, for a recovery."""
        return self.page(Filter(finished=False), after, limit, newest_first=False)

    def page(self, filter: Filter, after: int, limit: int, newest_first: bool) -> list[Job]:
        """The jobs that follow job number `after` in the given order. Zero starts at the first."""
        return [job for job, _ in self.scan(filter, after, limit, newest_first)]

    def scan(
        self, filter: Filter, after: int, limit: int, newest_first: bool
    ) -> Generator[tuple[Job, int], None, None]:
        """As `page`, but read only as far as the caller goes. Each job has its size in bytes."""
        where, values = filter.where(self._sql)
        order = "< ? ORDER BY number DESC" if newest_first else "> ? ORDER BY number"
        query = f"SELECT number, body FROM jobs WHERE {where} AND number {order} LIMIT ?"
        after, size = after or (2**62 if newest_first else 0), FIRST_PAGE_JOBS
        left = limit if limit >= 0 else 2**62
        while size := min(size, left):
            rows = self._db.rows(query, *values, after, size)
            for _, body in rows:
                yield msgspec.json.decode(body, type=Job), len(body)
            if len(rows) < size:
                return
            after, left = rows[-1][0], left - size
            is_small = 4 * sum(len(body) for _, body in rows) <= PAGE_BYTES
            size = 4 * size if is_small else size

    def sorted_numbers(
        self, filter: Filter, sort: JobSort, descending: bool, offset: int, limit: int
    ) -> list[int]:
        """Those that are equal in that column are in the order of their numbers."""
        (where, values), (key, more) = filter.where(self._sql), filter.sort_key(self._sql, sort)
        way = "DESC" if descending else "ASC"
        query = f"SELECT number FROM jobs WHERE {where} ORDER BY {key} {way}, number {way}"
        rows = self._db.rows(f"{query} LIMIT ? OFFSET ?", *values, *more, limit, offset)
        return [number for (number,) in rows]

    def states(self, jobs: Iterable[int]) -> dict[int, str]:
        """The state that users are shown, for each of these jobs that is kept."""
        query = f"SELECT number, state FROM jobs WHERE number IN ({self._sql.integers})"
        return dict(self._db.rows(query, json_list(jobs)))

    def ended(self, subjects: Sequence[tuple[int, int | None]]) -> list[tuple[int, int | None]]:
        """Of these jobs, or tasks of jobs, those that have ended or are no longer kept."""
        query = f"SELECT number, finished FROM jobs WHERE number IN ({self._sql.integers})"
        jobs = self._db.rows(query, json_list({job for job, _ in subjects}))
        unfinished, done = {number for number, finished in jobs if finished is None}, set()
        if tasks := [subject for subject in subjects if subject[1] is not None]:
            query = (
                f"SELECT job, idx FROM tasks WHERE (job, idx) IN ({self._sql.pairs}) AND NOT live"
            )
            done = set(self._db.rows(query, json_list(tasks)))
        return [one for one in subjects if one[0] not in unfinished or one in done]

    def last_finished_jobs(self, limit: int) -> list[Job]:
        """The latest first."""
        return self._all(
            Job, "jobs WHERE finished IS NOT NULL ORDER BY finished DESC LIMIT ?", limit
        )

    def queues_in_use(self) -> list[str]:
        """Those that have unfinished jobs."""
        rows = self._db.rows("SELECT DISTINCT queue FROM jobs WHERE finished IS NULL")
        return [queue for (queue,) in rows]

    def files_in_use(self, failed_since: float = math.inf) -> set[str]:
        """The ids of the unfinished jobs, which name their logs, and their uploads' digests.

        It also has the uploads of the jobs that have ended without success since that time.
        """
        rows = self._db.rows(
            f"""SELECT number, finished, {self._sql.job_uploads}
                FROM jobs WHERE finished IS NULL OR (finished > ? AND state != ?)""",
            *(failed_since, SUCCEEDED),
        )
        names: set[str] = set()
        for number, finished, uploads in rows:
            *digests, modules = msgspec.json.decode(uploads)
            names.update(filter(None, [*digests, *(modules or {}).values()]))
            if finished is None:
                names.add(job_id(number))
        return names

    def count(self, filter: Filter) -> dict[str, int]:
        """How many jobs match, by state."""
        where, values = filter.where(self._sql)
        query = f"SELECT state, count(*) FROM jobs WHERE {where} GROUP BY state"
        return dict(self._db.rows(query, *values))

    def count_by(
        self, filter: Filter, column: Literal["queue", "user"]
    ) -> dict[str, dict[str, int]]:
        """As `count`, for each leaf queue or each user."""
        where, values = filter.where(self._sql)
        query = f'SELECT "{column}", state, count(*) FROM jobs WHERE {where} GROUP BY 1, 2'
        found: dict[str, dict[str, int]] = {}
        for name, state, count in self._db.rows(query, *values):
            found.setdefault(name, {})[state] = count
        return found

    def running_tasks(self) -> Iterator[tuple[Job, Task]]:
        """Those that have started and not ended, each with its job."""
        for job, _ in self.scan(Filter(finished=True, state=RUNNING), 0, -1, newest_first=False):
            for task in self._running_tasks(job.number, job.running):
                yield job, task

    def check_live_records(self) -> None:
        """Decode each unfinished job and task, and keep none."""
        for records in (self.scan(Filter(finished=False), 0, -1, False), self.scan_live_tasks()):
            for _ in records:
                pass
