"""The newest spans of each actor on disk, so that `raykorn trace` needs no collector.

Theory of operation
-------------------
Every task writes about a dozen spans, and hardly any is ever read. So the reader does the work. A
task's spans are stored as the `SpanRecord`s that the state machine made, up to a thousand in a row
of `batches`, without ids and without an index. A reader searches each batch's list of keys, decodes
the records of the tasks that it wants, and gives them their ids.

The table `spans` holds whole `Span`s by trace id. They are the actors' starts and stops, which a
flood of tasks therefore cannot push out, and all the spans that earlier releases stored.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from os.path import commonprefix
from pathlib import Path

import msgspec

from raykorn.tracing.spans import Span, SpanRecord, span_of, task_of, trace_id
from raykorn.tracing.spool import spooled

MAX_SPANS = 200_000  # for each actor

# A batch's `last` counts all the records so far, its own included. `keys` has a line for each.
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS spans (
    trace_id TEXT, span_id TEXT, body BLOB, UNIQUE (trace_id, span_id)
);
CREATE TABLE IF NOT EXISTS batches (
    last INTEGER PRIMARY KEY, cluster TEXT, keys TEXT, records BLOB
);
"""
_ADD_SPAN = "INSERT OR IGNORE INTO spans VALUES (?, ?, ?)"
_ADD_BATCH = (
    "INSERT INTO batches VALUES (coalesce((SELECT max(last) FROM batches), 0) + ?, ?, ?, ?)"
)

_encode = msgspec.msgpack.encode
_split_batch = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode
_decode_record = msgspec.msgpack.Decoder(SpanRecord).decode
_decode_span = msgspec.msgpack.Decoder(Span).decode


class SpanStore:
    """Each actor writes a file of its own, so none waits for another."""

    def __init__(self, folder: Path, cluster: str, actor: str, kept: int = MAX_SPANS) -> None:
        self._path = folder / f"{actor}.db"
        self._cluster = cluster
        self._kept = kept
        self._db: sqlite3.Connection | None = None

    def write_records(self, records: list[SpanRecord]) -> None:
        keys = "\n".join([record.key for record in records])
        self._write("batches", _ADD_BATCH, [(len(records), self._cluster, keys, _encode(records))])

    def write_spans(self, spans: list[Span]) -> None:
        rows = [(span.trace_id, span.span_id, _encode(span)) for span in spans]
        self._write("spans", _ADD_SPAN, rows)

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _write(self, table: str, insert: str, rows: Sequence[tuple[object, ...]]) -> None:
        try:
            self._insert_and_prune(table, insert, rows)
        except sqlite3.OperationalError:  # a full disk or a lock, which a new file would not cure
            raise
        except sqlite3.DatabaseError:  # the file is damaged, so start a new one
            self.close()
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            self._insert_and_prune(table, insert, rows)

    def _insert_and_prune(
        self, table: str, insert: str, rows: Sequence[tuple[object, ...]]
    ) -> None:
        if self._db is None:
            self._path.parent.mkdir(exist_ok=True)
            db = sqlite3.connect(self._path)
            db.executescript(_SCHEMA)
            self._db = db
        with self._db as db:
            db.executemany(insert, rows)
            newest = f"(SELECT max(rowid) FROM {table})"  # in both tables, the rowid counts spans
            db.execute(f"DELETE FROM {table} WHERE rowid <= {newest} - ?", (self._kept,))


def read_traces(folder: Path, cluster: str, tasks: Sequence[str]) -> list[list[Span]]:
    """Each task's trace from all the actors' files: the root first, then by time.

    One call costs about the same for a hundred tasks of a job as for one. A job's id, or the
    `task_of` a start's or a stop's key, will do for a task.
    """
    traces: dict[str, dict[str, Span]] = {trace_id(cluster, task): {} for task in tasks}
    found = [span for path in folder.glob("*.db") for span in _spans_in(path, cluster, tasks)]
    for span in found:  # after a kill a span may be recorded again, and then the later one holds
        traces[span.trace_id][span.span_id] = span
    return [sorted(traces[trace_id(cluster, t)].values(), key=_display_order) for t in tasks]


def read_lifecycle_traces(folder: Path, cluster: str, subjects: Sequence[str]) -> list[list[Span]]:
    """As `read_traces`, with the last steps of an actor that was killed and has no successor."""
    left = [span for segment in spooled(folder, cluster) for span in segment.spans]
    traces = []
    for subject, stored in zip(subjects, read_traces(folder, cluster, subjects), strict=True):
        id = trace_id(cluster, subject)
        by_id = {span.span_id: span for span in (*left, *stored) if span.trace_id == id}
        traces.append(sorted(by_id.values(), key=_display_order))
    return traces


def records_since(folder: Path, cluster: str, actor: str, since: float) -> list[SpanRecord]:
    """Those of one actor that ended at this time or later, in the order of their ends."""
    found = [record for segment in spooled(folder, cluster, actor) for record in segment.records]
    query = "SELECT records FROM batches WHERE cluster = ? ORDER BY last DESC"
    with _reading(folder / f"{actor}.db") as db:
        for (batch,) in db.execute(query, [cluster]):
            records = map(_decode_record, _split_batch(batch))
            if not (late := [record for record in records if (record.end or 0) >= since]):
                break
            found += late
    unique = {(one.key, one.name, one.tag): one for one in found if (one.end or 0) >= since}
    return sorted(unique.values(), key=lambda record: record.end or 0)


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection]:
    """A file may be damaged, or lack a table. The read then ends with what it has found."""
    with suppress(sqlite3.DatabaseError, msgspec.DecodeError), closing(sqlite3.connect(path)) as db:
        yield db


def _spans_in(path: Path, cluster: str, tasks: Sequence[str]) -> Iterator[Span]:
    """Oldest first."""
    wanted = set(tasks)
    prefix = commonprefix([f"{task}." for task in tasks])  # noqa: RUF071 (these are not paths)
    with _reading(path) as db:
        for task in wanted:
            query = "SELECT body FROM spans WHERE trace_id = ?"
            yield from (
                _decode_span(row[0]) for row in db.execute(query, [trace_id(cluster, task)])
            )
        query = "SELECT keys, records FROM batches WHERE cluster = ? AND instr(keys, ?)"
        for keys, records in db.execute(query, (cluster, prefix)):
            for key, record in zip(keys.split("\n"), _split_batch(records), strict=False):
                if task_of(key) in wanted:
                    yield span_of(cluster, path.stem, _decode_record(record), now=0.0)


def _display_order(span: Span) -> tuple[bool, float, float]:
    return span.parent_id is not None, span.start, span.end
