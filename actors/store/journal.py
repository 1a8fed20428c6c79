"""Reads and writes the journal, which is one SQLite file. `migrations` defines its tables."""

import math
import sqlite3
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from typing_extensions import Self

from raykorn.actors.store import migrations
from raykorn.actors.store.database import JournalError, as_journal_error, connect
from raykorn.actors.store.event_tables import EventTables
from raykorn.actors.store.records import (
    AdminEntry,
    Block,
    Changes,
    Counters,
    Job,
    Settings,
    Stage,
    Task,
)
from raykorn.actors.store.usage import END_OF_TIME, TOTALLED, Step, periods_covering, steps
from raykorn.protocol.jobs import DELETED_REQUEST, RAY_REQUEST, RUNNING, SUCCEEDED, job_id
from raykorn.protocol.messages import SHIM, PastUse
from raykorn.protocol.resources import CPU, GPU

__all__ = ["Filter", "Journal", "JournalError"]

_JSON = "CAST(body AS TEXT)"
# Tasks start in order, so with the limit this seldom reads any that wait.
_RUNNING_TASKS = f"""tasks INDEXED BY live_tasks WHERE live AND job = ?
    AND json_extract({_JSON}, '$.started') IS NOT NULL
    AND json_extract({_JSON}, '$.stage') != ? LIMIT ?"""
_IS_ON_NODE = """(json_extract(CAST(tasks.body AS TEXT), '$.node') = ? OR EXISTS (
    SELECT 1 FROM json_each(CAST(tasks.body AS TEXT), '$.more_bundles')
    WHERE json_extract(value, '$[0]') = ?))"""

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode


class Filter(NamedTuple):
    """Selects jobs. A field that is empty matches every job."""

    finished: bool  # whether finished jobs are included
    state: str = ""  # the state that users are shown
    queue: str = ""  # this queue, or any below it
    user: str = ""  # the submitter
    search: str = ""  # part of the id or the name; a job with no name is matched by its program
    searcher: str = ""  # if set, only this user's jobs are matched by their program
    from_ray: bool = False  # only those that Ray's Jobs API lists
    name: str = ""  # the job's name, in which * ? and [] are wildcards
    node: str = ""  # it has a task there or, with finished jobs, had one at its end

    def sql(self) -> tuple[str, list[str]]:
        """A WHERE clause, and the values of its parameters."""
        terms = {
            "state = ?": self.state,
            "instr(queue || '.', ? || '.') = 1": self.queue,
            "user = ?": self.user,
            "instr(request, ?) = 1": RAY_REQUEST if self.from_ray else "",
            "instr(lower('job-' || number || ' ' || name), lower(?))": self.search,
        }
        used = {term: [value] for term, value in terms.items() if value}
        named = f"json_extract({_JSON}, '$.spec.name') != ''"
        if self.search and self.searcher:
            by_id = "instr('job-' || number, lower(?))"
            used[f"(user = ? OR {by_id} OR {named})"] = [self.searcher, self.search]
        if self.name:
            used[f"{named} AND (name = ? OR name GLOB ?)"] = [self.name, self.name]
        if self.node:
            tasks = "tasks WHERE" if self.finished else "tasks INDEXED BY live_tasks WHERE live AND"
            used[f"EXISTS (SELECT 1 FROM {tasks} job = number AND {_IS_ON_NODE})"] = [self.node] * 2
        where = " AND ".join(["1" if self.finished else "finished IS NULL", *used])
        return where, [value for values in used.values() for value in values]


class Journal:
    """One connection to the journal."""

    def __init__(self, db: sqlite3.Connection, name: str) -> None:
        self._db = db
        self._name = name  # for error messages
        self.events = EventTables(db)

    @classmethod
    def open(cls, path: Path, writable: bool = True) -> Self:
        """Open a journal as it is. This never migrates: an older release may still be using it.

        A writer needs the current format. A reader accepts any format that it can understand.
        """
        with as_journal_error(f"cannot open the journal {path}"), ExitStack() as on_error:
            db = connect(path, writable)
            on_error.callback(db.close)
            found = migrations.format_of(db, path)
            if found < migrations.FORMAT and (writable or not migrations.is_readable(found)):
                raise JournalError(
                    f"the journal {path} has format {found}, and this release needs"
                    f" {migrations.FORMAT}; `raykorn up` migrates it"
                )
            on_error.pop_all()
        return cls(db, str(path))

    @classmethod
    def in_memory(cls) -> Self:
        db = sqlite3.connect(":memory:", isolation_level=None)
        migrations.create_schema(db)
        return cls(db, "in memory")

    def close(self) -> None:
        self._db.close()

    # Writing

    def next_epoch(self, actor: str) -> int:
        """Give an actor's next incarnation its epoch. Commits by older shims are then refused."""
        with self._writing():
            self._db.execute(
                "INSERT OR REPLACE INTO epochs VALUES (?, ?)", (actor, self.epoch(actor) + 1)
            )
            return self.epoch(actor)

    def commit(self, epoch: int, changes: Changes) -> None:
        """Write all the changes or none, on behalf of the shim of this epoch."""
        with self._writing():
            if self.epoch(SHIM) != epoch:
                raise JournalError(f"the shim of epoch {epoch} has been replaced")
            for name in ("settings", "counters", "past"):
                if record := getattr(changes, name):
                    self._db.execute(
                        "INSERT OR REPLACE INTO meta VALUES (?, ?)", (name, _encode(record))
                    )
            self._db.executemany(
                "INSERT INTO jobs VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (number) DO UPDATE"
                " SET finished = excluded.finished, state = excluded.state,"
                " queue = excluded.queue, body = excluded.body",
                map(_job_row, changes.jobs),
            )
            for job in changes.jobs:
                if job.request.startswith(DELETED_REQUEST):
                    rename = "UPDATE jobs SET request = ? WHERE number = ?"
                    self._db.execute(rename, (job.request, job.number))
            self._db.executemany(
                "INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?)",
                [(t.job, t.index, t.stage is not Stage.DONE, _encode(t)) for t in changes.tasks],
            )
            self._add_usage(list(steps(changes.uses)))
            self.events.add(changes.events, changes.admin_log)
            for id, block in changes.blocks.items():
                if block is None:
                    self._db.execute("DELETE FROM blocks WHERE id = ?", (id,))
                else:
                    self._db.execute("REPLACE INTO blocks VALUES (?, ?)", (id, _encode(block)))

    def add_to_admin_log(self, entry: AdminEntry) -> None:
        """For a change that does not pass through the shim, such as that of a token."""
        with self._writing():
            self.events.add([], [entry])

    def set_webhooks(self, webhooks: Iterable[str]) -> None:
        """A new one begins at the present, and so does one that was removed and comes back."""
        with self._writing():
            last = self.events.last_id()
            saved = {key: self.notified(key) for key in webhooks}
            self._db.execute("DELETE FROM meta WHERE name LIKE 'notified %'")
            self._db.executemany(
                "INSERT INTO meta VALUES (?, ?)",
                [(f"notified {k}", _encode(last if id is None else id)) for k, id in saved.items()],
            )

    def set_notified(self, webhook: str, event: int) -> None:
        """Remember the id of the last event that a webhook is done with."""
        with self._writing():
            row = (f"notified {webhook}", _encode(event))
            self._db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", row)

    def prune(self, kept: int, rows: int = 2000) -> bool:
        """Delete up to `rows` rows of old finished jobs, keeping the newest `kept` jobs.

        Returns whether nothing is left to delete.
        """
        old = self._db.execute(
            "SELECT number FROM jobs WHERE finished IS NOT NULL ORDER BY finished DESC"
            " LIMIT ? OFFSET ?",
            (rows, kept),
        ).fetchall()
        if not old:
            return True
        with self._writing():
            for (number,) in reversed(old):
                rows -= self._db.execute(
                    "DELETE FROM tasks WHERE job = :job"
                    " AND idx IN (SELECT idx FROM tasks WHERE job = :job LIMIT :rows)",
                    {"job": number, "rows": rows},
                ).rowcount
                rows -= self.events.delete_of_job(number, rows)
                if rows > 0:
                    rows -= self._db.execute(
                        "DELETE FROM jobs WHERE number = ?", (number,)
                    ).rowcount
                if rows <= 0:
                    return False
        return True

    def _add_usage(self, new: list[Step]) -> None:
        add = "DO UPDATE SET rise = rise + excluded.rise, lateness = lateness + excluded.lateness"
        self._db.executemany(f"INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT {add}", new)
        self._db.executemany(
            f"INSERT INTO usage_totals VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT {add}",
            [(length, *step.in_period(length)) for step in new for length in TOTALLED],
        )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with as_journal_error(f"cannot write the journal {self._name}"), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    # Reading

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """All reads inside this block see the same commit."""
        with as_journal_error(f"cannot read the journal {self._name}"), self._db:
            self._db.execute("BEGIN")
            yield

    def load(self, with_tasks: bool = True, with_jobs: bool = True) -> Changes:
        """What a new shim recovers. One that reads jobs or tasks in pages leaves those out."""
        with self.snapshot():
            return Changes(
                self.jobs(finished=False) if with_jobs else [],
                self.live_tasks() if with_tasks else [],
                self.settings(),
                self._one(Counters, "meta WHERE name = 'counters'"),
                past=self._one(list[PastUse], "meta WHERE name = 'past'") or [],
            )

    def blocks(self) -> list[Block]:
        return self._all(Block, "blocks ORDER BY id")

    def cluster(self) -> str:
        """The cluster's id."""
        return self._all(str, "meta WHERE name = 'cluster'")[0]

    def epoch(self, actor: str) -> int:
        row = self._db.execute("SELECT epoch FROM epochs WHERE actor = ?", (actor,)).fetchone()
        return int(row[0]) if row else 0

    def settings(self) -> Settings | None:
        return self._one(Settings, "meta WHERE name = 'settings'")

    def notified(self, webhook: str) -> int | None:
        """See `set_notified`. None if the webhook is new."""
        return self._one(int, "meta WHERE name = ?", f"notified {webhook}")

    def job(self, number: int) -> Job | None:
        return self._one(Job, "jobs WHERE number = ?", number)

    def named(self, name: str) -> tuple[int, int | None] | None:
        """Find the latest application with this id, or else the latest pod with this name.

        Returns the job's number and, for a pod, the task's index.
        """
        pods = """SELECT job, idx FROM tasks WHERE json_extract(CAST(body AS TEXT), '$.pod') = ?
                  ORDER BY job DESC, idx DESC"""
        for query in ("SELECT number, NULL FROM jobs WHERE name = ? ORDER BY number DESC", pods):
            if row := self._db.execute(query, (name,)).fetchone():
                return row[0], row[1]
        return None

    def job_for(self, request: str) -> Job | None:
        """The job that was submitted with this idempotency key."""
        return self._one(Job, "jobs WHERE request = ?", request)

    def jobs(self, finished: bool) -> list[Job]:
        return self.page(Filter(finished), 0, -1, newest_first=False)

    def unfinished_jobs(self, after: int, limit: int) -> list[Job]:
        """The next jobs by number, for a recovery."""
        where = "finished IS NULL AND number > ? ORDER BY number LIMIT ?"
        return self._all(Job, f"jobs WHERE {where}", after, limit)

    def page(self, filter: Filter, after: int, limit: int, newest_first: bool) -> list[Job]:
        """The jobs that follow job number `after` in the given order. Zero starts at the first."""
        return [job for job, _ in self.scan(filter, after, limit, newest_first)]

    def scan(
        self, filter: Filter, after: int, limit: int, newest_first: bool
    ) -> Generator[tuple[Job, int], None, None]:
        """As `page`, but read only as far as the caller goes. Each job has its size in bytes."""
        where, values = filter.sql()
        order = "< ? ORDER BY number DESC" if newest_first else "> ? ORDER BY number"
        after = after or (2**62 if newest_first else 0)
        query = f"SELECT body FROM jobs WHERE {where} AND number {order} LIMIT ?"
        with closing(self._db.execute(query, (*values, after, limit))) as rows:
            for (body,) in rows:
                yield msgspec.json.decode(body, type=Job), len(body)

    def states(self, jobs: Iterable[int]) -> dict[int, str]:
        """The state that users are shown, for each of these jobs that is kept."""
        query = "SELECT number, state FROM json_each(?) CROSS JOIN jobs ON number = value"
        return dict(self._db.execute(query, (_json_list(jobs),)))

    def ended(self, subjects: Sequence[tuple[int, int | None]]) -> list[tuple[int, int | None]]:
        """Of these jobs, or tasks of jobs, those that have ended or are no longer kept."""
        rows = self._db.execute(
            """SELECT key FROM json_each(?)
               LEFT JOIN jobs ON number = json_extract(value, '$[0]')
               LEFT JOIN tasks ON job = number AND idx = json_extract(value, '$[1]')
               WHERE number IS NULL OR finished IS NOT NULL OR NOT live""",
            (_json_list(subjects),),
        )
        return [subjects[position] for (position,) in rows]

    def version(self) -> int:
        """A number that changes when another connection commits."""
        return int(self._db.execute("PRAGMA data_version").fetchone()[0])

    def queues_in_use(self) -> list[str]:
        """Those that have unfinished jobs."""
        rows = self._db.execute("SELECT DISTINCT queue FROM jobs WHERE finished IS NULL")
        return [queue for (queue,) in rows]

    def files_in_use(self, failed_since: float = math.inf) -> set[str]:
        """The ids of the unfinished jobs, which name their logs, and their uploads' digests.

        It also has the uploads of the jobs that have ended without success since that time.
        """
        rows = self._db.execute(
            f"""SELECT number, finished, json_extract({_JSON}, '$.spec.working_dir', '$.spec.call',
                '$.spec.environment', '$.spec.ray_job.py_modules')
                FROM jobs WHERE finished IS NULL OR (finished > ? AND state != ?)""",
            (failed_since, SUCCEEDED),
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
        where, values = filter.sql()
        return dict(
            self._db.execute(
                f"SELECT state, count(*) FROM jobs WHERE {where} GROUP BY state", values
            )
        )

    def tasks(self, job: int, indexes: range) -> list[Task]:
        where = "job = ? AND idx >= ? AND idx < ?"
        return self._all(
            Task, f"tasks WHERE {where} ORDER BY idx", job, indexes.start, indexes.stop
        )

    def succeeded_indexes(self, job: int) -> Iterator[int]:
        """In order."""
        where = f"job = ? AND NOT live AND json_extract({_JSON}, '$.outcome') = ?"
        rows = self._db.execute(
            f"SELECT idx FROM tasks WHERE {where} ORDER BY idx", (job, SUCCEEDED)
        )
        return (index for (index,) in rows)

    def tasks_by_index(self, job: int, indexes: Sequence[int]) -> dict[int, Task]:
        """The indexes are in order, and the job has no others between them."""
        found = self.tasks(job, range(indexes[0], indexes[-1] + 1)) if indexes else []
        return {task.index: task for task in found}

    def live_tasks(self) -> list[Task]:
        return self._all(Task, "tasks INDEXED BY live_tasks WHERE live ORDER BY job, idx")

    def live_tasks_of(self, job: int) -> list[Task]:
        return self._all(
            Task, "tasks INDEXED BY live_tasks WHERE live AND job = ? ORDER BY idx", job
        )

    def last_finished_jobs(self, limit: int) -> list[Job]:
        """The latest first."""
        return self._all(
            Job, "jobs WHERE finished IS NOT NULL ORDER BY finished DESC LIMIT ?", limit
        )

    def last_done_tasks(self, job: int, limit: int) -> list[Task]:
        """The highest index first."""
        return self._all(
            Task, "tasks WHERE job = ? AND NOT live ORDER BY idx DESC LIMIT ?", job, limit
        )

    def pending_tasks(self, job: int, limit: int, include_waiting: bool = True) -> list[Task]:
        """A job's first tasks that have not started.

        Unless `include_waiting` is set, those that wait for a grant from the core are left out.
        """
        where = f"""live AND job = ? AND json_extract({_JSON}, '$.started') IS NULL
                    AND json_extract({_JSON}, '$.stage') NOT IN (?, ?)"""
        left_out = (Stage.ENDED, "" if include_waiting else Stage.WAITING)
        return self._all(
            Task, f"tasks INDEXED BY live_tasks WHERE {where} LIMIT ?", job, *left_out, limit
        )

    def first_running_task(self, job: int) -> Task | None:
        return self._one(Task, _RUNNING_TASKS, job, Stage.ENDED, 1)

    def running_tasks(self) -> Iterator[tuple[Job, Task]]:
        """Those that have started and not ended, each with its job."""
        for job, _ in self.scan(Filter(finished=True, state=RUNNING), 0, -1, newest_first=False):
            for task in self._all(Task, _RUNNING_TASKS, job.number, Stage.ENDED, job.running):
                yield job, task

    def usage(self, since: int, until: int) -> list[Step]:
        """The steps before minute `until`, merged as far as a period from `since` allows."""
        return self._merged_steps([*periods_covering(0, since), *periods_covering(since, until)])

    def usage_from(self, minute: int) -> list[Step]:
        """The steps of CPUs and GPUs from then on, merged over time and over users."""
        periods = periods_covering(minute, END_OF_TIME)
        return self._merged_steps(periods, "''", f"AND resource IN ('{CPU}', '{GPU}')")

    def steps_of(self, queues: Iterable[str], minute: int, length: int) -> list[Step]:
        """These queues' steps of CPUs and GPUs from then on, by periods of so many minutes."""
        rows = self._db.execute(
            f"""SELECT minute, queue, '', resource, sum(rise), sum(lateness)
                FROM {_usage_by(length)} minute >= ? AND resource IN (?, ?)
                AND +queue IN (SELECT value FROM json_each(?)) GROUP BY minute, queue, resource""",
            (minute, CPU, GPU, _json_list(queues)),
        )
        return [Step(*row) for row in rows]

    def _merged_steps(
        self, periods: Iterable[tuple[int, int, int]], user: str = "user", only: str = ""
    ) -> list[Step]:
        found = []
        for length, first, stop in periods:
            rows = self._db.execute(
                f"""SELECT :first, queue, {user}, resource, sum(rise),
                    sum(lateness + rise * 60 * (minute - :first))
                    FROM {_usage_by(length)} minute >= :first AND minute < :stop {only}
                    GROUP BY 2, 3, 4""",
                {"first": first, "stop": stop},
            )
            found += [Step(*row) for row in rows]
        return found

    def check_live_records(self) -> None:
        """Decode each unfinished job and task, and keep none."""
        for kind, source in ((Job, "jobs WHERE finished IS NULL"), (Task, "tasks WHERE live")):
            decode = msgspec.json.Decoder(kind).decode
            for (body,) in self._db.execute(f"SELECT body FROM {source}"):
                decode(body)

    def _all(self, kind: type[T], source: str, *values: object) -> list[T]:
        rows = self._db.execute(f"SELECT body FROM {source}", values).fetchall()
        return [msgspec.json.decode(body, type=kind) for (body,) in rows]

    def _one(self, kind: type[T], source: str, *values: object) -> T | None:
        return next(iter(self._all(kind, source, *values)), None)


def _usage_by(length: int) -> str:
    """The table with periods of so many minutes, and the start of a WHERE clause."""
    return "usage WHERE" if length == 1 else f"usage_totals WHERE length = {length} AND"


def _json_list(items: Iterable[object]) -> str:
    return _encode(list(items)).decode()


def _job_row(job: Job) -> tuple[object, ...]:
    searchable = (job.shown_state, job.queue, job.user, job.spec.name or job.spec.command[0][:256])
    return (job.number, job.request, job.finished, *searchable, _encode(job))
