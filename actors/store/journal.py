"""The shim's journal: one SQLite file. docs/architecture.md describes its format."""

import os
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import msgspec

from raykorn.actors.store.records import Changes, Counters, Job, Settings, Stage, Task
from raykorn.actors.store.usage import Step, steps
from raykorn.protocol.errors import BadInput, Unavailable
from raykorn.protocol.messages import SHIM, PastUse

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"RKRN")

_SCHEMA = f"""
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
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

_JSON = "CAST(body AS TEXT)"

T = TypeVar("T")
_encode = msgspec.json.Encoder().encode


class JournalError(Unavailable):
    """A write did not happen. Whatever was committed before is safe."""


class Filter(NamedTuple):
    """Which jobs. An empty field admits all."""

    finished: bool  # those too
    state: str = ""
    queue: str = ""  # or any below it
    user: str = ""
    search: str = ""  # in the name or the id; a job with no name goes by its program
    searcher: str = ""  # if set, others' programs are not searched

    def sql(self) -> tuple[str, list[str]]:
        terms = {
            "state = ?": self.state,
            "instr(queue || '.', ? || '.') = 1": self.queue,
            "user = ?": self.user,
            "instr(lower('job-' || number || ' ' || name), lower(?))": self.search,
        }
        used = {term: [value] for term, value in terms.items() if value}
        if self.search and self.searcher:
            named = f"json_extract({_JSON}, '$.spec.name') != ''"
            by_id = "instr('job-' || number, lower(?))"
            used[f"(user = ? OR {by_id} OR {named})"] = [self.searcher, self.search]
        where = " AND ".join(["1" if self.finished else "finished IS NULL", *used])
        return where, [value for values in used.values() for value in values]


class Journal:
    def __init__(self, db: sqlite3.Connection, name: str) -> None:
        self._db = db
        self._name = name

    @classmethod
    def open(cls, path: Path, writable: bool = True) -> Self:
        uri = f"{path.absolute().as_uri()}?mode={'rw' if writable else 'ro'}"
        with _as(JournalError, f"cannot open the journal {path}"):
            db = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=10)
            if writable:
                db.executescript("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608")
        return cls(db, str(path))

    @classmethod
    def in_memory(cls) -> Self:
        db = sqlite3.connect(":memory:", isolation_level=None)
        db.executescript(_SCHEMA)
        return cls(db, "in memory")

    def close(self) -> None:
        self._db.close()

    # Writing

    def next_epoch(self, actor: str) -> int:
        """From this moment the journal refuses the shim of the epoch before."""
        with self._writing():
            self._db.execute(
                "INSERT OR REPLACE INTO epochs VALUES (?, ?)", (actor, self.epoch(actor) + 1)
            )
            return self.epoch(actor)

    def commit(self, epoch: int, changes: Changes) -> None:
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
            self._db.executemany(
                "INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?)",
                [(t.job, t.index, t.stage is not Stage.DONE, _encode(t)) for t in changes.tasks],
            )
            self._db.executemany(
                "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE"
                " SET rise = rise + excluded.rise, lateness = lateness + excluded.lateness",
                steps(changes.uses),
            )

    def prune(self, kept: int, rows: int = 20_000) -> bool:
        """Delete the finished jobs beyond the newest `kept`, some rows at a time. True if done."""
        old = self._db.execute(
            "SELECT number FROM jobs WHERE finished IS NOT NULL ORDER BY finished DESC"
            " LIMIT ? OFFSET ?",
            (rows, kept),
        ).fetchall()
        with self._writing():
            for (number,) in reversed(old):
                rows -= self._db.execute(
                    "DELETE FROM tasks WHERE job = :job"
                    " AND idx IN (SELECT idx FROM tasks WHERE job = :job LIMIT :rows)",
                    {"job": number, "rows": rows},
                ).rowcount
                if rows > 0:
                    rows -= self._db.execute(
                        "DELETE FROM jobs WHERE number = ?", (number,)
                    ).rowcount
                if rows <= 0:
                    return False
        return True

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with _as(JournalError, f"cannot write the journal {self._name}"), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    # Reading

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        """All reads within see one commit."""
        with _as(JournalError, f"cannot read the journal {self._name}"), self._db:
            self._db.execute("BEGIN")
            yield

    def load(self) -> Changes:
        """The unfinished work."""
        with self.snapshot():
            return Changes(
                self.jobs(finished=False),
                self.live_tasks(),
                self.settings(),
                self._one(Counters, "meta WHERE name = 'counters'"),
                past=self._one(list[PastUse], "meta WHERE name = 'past'") or [],
            )

    def cluster(self) -> str:
        return self._all(str, "meta WHERE name = 'cluster'")[0]

    def epoch(self, actor: str) -> int:
        row = self._db.execute("SELECT epoch FROM epochs WHERE actor = ?", (actor,)).fetchone()
        return int(row[0]) if row else 0

    def settings(self) -> Settings | None:
        return self._one(Settings, "meta WHERE name = 'settings'")

    def job(self, number: int) -> Job | None:
        return self._one(Job, "jobs WHERE number = ?", number)

    def named(self, name: str) -> tuple[int, int | None] | None:
        """The latest application of this id, or else the latest pod of this name."""
        pods = """SELECT job, idx FROM tasks WHERE json_extract(CAST(body AS TEXT), '$.pod') = ?
                  ORDER BY job DESC, idx DESC"""
        for query in ("SELECT number, NULL FROM jobs WHERE name = ? ORDER BY number DESC", pods):
            if row := self._db.execute(query, (name,)).fetchone():
                return row[0], row[1]
        return None

    def job_for(self, request: str) -> Job | None:
        return self._one(Job, "jobs WHERE request = ?", request)

    def jobs(self, finished: bool) -> list[Job]:
        return self.page(Filter(finished), 0, -1, newest_first=False)

    def page(self, filter: Filter, after: int, limit: int, newest_first: bool) -> list[Job]:
        """The jobs that follow this number in the order given. Zero comes before all."""
        where, values = filter.sql()
        order = "< ? ORDER BY number DESC" if newest_first else "> ? ORDER BY number"
        after = after or (2**62 if newest_first else 0)
        return self._all(
            Job, f"jobs WHERE {where} AND number {order} LIMIT ?", *values, after, limit
        )

    def count(self, filter: Filter) -> dict[str, int]:
        """By state."""
        where, values = filter.sql()
        return dict(
            self._db.execute(
                f"SELECT state, count(*) FROM jobs WHERE {where} GROUP BY state", values
            )
        )

    def last_touched(self, seconds: float = 10.0, most: int = 2000) -> list[tuple[Job, Task]]:
        """The tasks that changed within moments of the last change, as far as is quick to find."""
        jobs = self._all(
            Job, "jobs WHERE finished IS NOT NULL ORDER BY finished DESC LIMIT ?", most
        )
        live = {job.number: job for job in self.jobs(finished=False)}
        found = [(live[task.job], task) for task in self.live_tasks()]
        times = [task.since for _, task in found if task.stage is not Stage.DELAYED]
        since = max([*times, *(job.finished or 0 for job in jobs[:1])], default=0) - seconds
        for job in [*(j for j in jobs if (j.finished or 0) >= since), *live.values()]:
            if job.results:
                done = "tasks WHERE job = ? AND NOT live ORDER BY idx DESC LIMIT ?"
                found += [(job, task) for task in self._all(Task, done, job.number, most)]
        return [(job, task) for job, task in found if task.since >= since]

    def tasks(self, job: int, indexes: range) -> list[Task]:
        where = "job = ? AND idx >= ? AND idx < ?"
        return self._all(
            Task, f"tasks WHERE {where} ORDER BY idx", job, indexes.start, indexes.stop
        )

    def live_tasks(self) -> list[Task]:
        return self._all(Task, "tasks INDEXED BY live_tasks WHERE live ORDER BY job, idx")

    def pending_tasks(self, job: int, limit: int, in_line: bool = True) -> list[Task]:
        """The first that have no process yet. Those `in_line` wait for the core's grant."""
        where = f"""live AND job = ? AND json_extract({_JSON}, '$.started') IS NULL
                    AND json_extract({_JSON}, '$.stage') NOT IN (?, ?)"""
        left_out = (Stage.ENDED, "" if in_line else Stage.WAITING)
        return self._all(
            Task, f"tasks INDEXED BY live_tasks WHERE {where} LIMIT ?", job, *left_out, limit
        )

    def usage(self, since: int, until: int) -> list[Step]:
        """The steps of these minutes, after one for each holder that sums up all before."""
        rows = self._db.execute(
            "SELECT max(minute, ? - 1) AS at, queue, user, resource, sum(rise), sum(lateness)"
            " FROM usage WHERE minute < ? GROUP BY at, queue, user, resource",
            (since, until),
        )
        return [Step(*row) for row in rows]

    def _all(self, kind: type[T], source: str, *values: object) -> list[T]:
        rows = self._db.execute(f"SELECT body FROM {source}", values).fetchall()
        return [msgspec.json.decode(body, type=kind) for (body,) in rows]

    def _one(self, kind: type[T], source: str, *values: object) -> T | None:
        return next(iter(self._all(kind, source, *values)), None)


def _job_row(job: Job) -> tuple[object, ...]:
    searchable = (job.shown_state, job.queue, job.user, job.spec.name or job.spec.command[0][:256])
    return (job.number, job.request, job.finished, *searchable, _encode(job))


def prepare_journal(path: Path) -> None:
    """Create the journal, or check one that exists without writing to it."""
    if not path.exists():
        _create(path)
    damaged = f"the journal {path} is damaged, and was left as it is"
    with _as(BadInput, damaged), closing(Journal.open(path, writable=False)) as journal:
        found, version, verdict = (
            journal._db.execute(f"PRAGMA {pragma}").fetchone()[0]
            for pragma in ("application_id", "user_version", "quick_check")
        )
        if found != APPLICATION_ID:
            raise BadInput(f"{damaged}: it is not a Raykorn journal")
        if version > FORMAT:
            raise BadInput(
                f"the journal {path} has format {version}, and this release reads up to {FORMAT};"
                " it was left as it is. Upgrade Raykorn."
            )
        if verdict != "ok":
            raise BadInput(f"{damaged}: {verdict.splitlines()[-1]}")
        try:
            journal.load()
            journal.cluster()
        except (JournalError, IndexError) as error:
            raise BadInput(f"{damaged}: {error.__cause__ or 'it has no cluster id'}") from None


def _create(path: Path) -> None:
    # Made aside and moved into place, so that a journal which is empty is one that is damaged.
    draft = path.with_suffix(".new")
    for leftover in path.parent.glob(f"{path.stem}.*"):
        if leftover.name.startswith((draft.name, f"{path.name}-")):
            leftover.unlink()
    with (
        _as(JournalError, f"cannot create the journal {path}"),
        closing(sqlite3.connect(draft)) as db,
    ):
        db.executescript(_SCHEMA)
        with db:
            db.execute("INSERT INTO meta VALUES ('cluster', ?)", (_encode(uuid.uuid4().hex[:12]),))
        db.execute("PRAGMA journal_mode = WAL")
    draft.rename(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextmanager
def _as(kind: type[Exception], what: str) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, msgspec.DecodeError, UnicodeError) as error:
        raise kind(f"{what}: {error}") from error
