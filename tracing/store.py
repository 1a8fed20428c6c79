"""The newest spans of each actor on disk, so that `raykorn trace` needs no collector."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from raykorn.tracing.spans import Span

MAX_SPANS = 200_000  # for each actor

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS spans (
    trace_id TEXT, span_id TEXT, body BLOB, UNIQUE (trace_id, span_id)
);
"""


class SpanStore:
    """Each actor writes a file of its own, so none waits for another."""

    def __init__(self, folder: Path, actor: str, kept: int = MAX_SPANS) -> None:
        self._path = folder / f"{actor}.db"
        self._kept = kept
        self._db: sqlite3.Connection | None = None

    def write(self, spans: list[Span]) -> None:
        rows = [(span.trace_id, span.span_id, msgspec.msgpack.encode(span)) for span in spans]
        try:
            self._insert(rows)
        except sqlite3.OperationalError:  # a full disk or a lock, which a new file would not cure
            raise
        except sqlite3.DatabaseError:  # the file is damaged, so start a new one
            self.close()
            for suffix in ("", "-wal", "-shm"):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            self._insert(rows)

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _insert(self, rows: list[tuple[str, str, bytes]]) -> None:
        if self._db is None:
            self._path.parent.mkdir(exist_ok=True)
            db = sqlite3.connect(self._path)
            db.executescript(_SCHEMA)
            self._db = db
        with self._db as db:
            db.executemany("INSERT OR IGNORE INTO spans VALUES (?, ?, ?)", rows)
            db.execute(
                "DELETE FROM spans WHERE rowid <= (SELECT max(rowid) FROM spans) - ?", (self._kept,)
            )


def read_trace(folder: Path, trace_id: str) -> list[Span]:
    """One trace from all the actors' files: the root first, then by time."""
    spans = []
    for path in folder.glob("*.db"):
        with suppress(sqlite3.DatabaseError), closing(sqlite3.connect(path)) as db:
            rows = db.execute("SELECT body FROM spans WHERE trace_id = ?", (trace_id,))
            spans += [msgspec.msgpack.decode(body, type=Span) for (body,) in rows]
    return sorted(spans, key=lambda span: (span.parent_id is not None, span.start, span.end))
