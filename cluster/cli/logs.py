"""Copies tasks' output to ours: standard output to standard output, errors to errors."""

import sys
import time
from collections.abc import Iterator

from raykorn.cluster.cli.output import note
from raykorn.cluster.client.api import Api, Json, is_task
from raykorn.cluster.client.follow import LogChunk, Reader

LONGEST_LINE = 2**16


class Printer:
    def __init__(self, api: Api, id: str, attempt: int | None = None) -> None:
        self._id = id
        self._reader = Reader(api, id, attempt, self._see)
        self._job: Json = {}
        self._attempts: dict[str, int] = {}
        self._unfinished_lines: dict[tuple[str, str], bytes] = {}
        self._reason = ""
        self._quiet_until = time.monotonic() + 1

    def print_once(self) -> None:
        self._quiet_until = float("inf")
        self._print(self._reader.so_far())
        if not any(task["runs"] for task in self._job["tasks"]):
            note(f"{self._id} has not started: {self._job['reason'] or self._job['state']}")

    def follow(self) -> None:
        self._print(self._reader.follow())

    def _see(self, job: Json) -> None:
        self._job, reason = job, job["reason"]
        is_news = reason != self._reason and not reason.startswith("starting")
        if job["state"] == "pending" and is_news and time.monotonic() > self._quiet_until:
            self._reason = reason
            note(f"{job['id']} is pending: {reason}".removesuffix(": "))

    def _print(self, chunks: Iterator[LogChunk]) -> None:
        for id, attempt, stream, data, dropped in chunks:
            if self._attempts.setdefault(id, attempt) != attempt:
                self._attempts[id] = attempt
                self._end_lines(id)
                note(f"{id} starts again, as attempt {attempt}")
            if dropped:
                self._end_lines(id)
                note(f"{id}: {dropped:,} bytes of {stream} were dropped here, for the size cap")
            self._write(id, stream, data)
        self._end_lines()

    def _write(self, id: str, stream: str, chunk: bytes) -> None:
        if self._job["count"] > 1 and not is_task(self._id):
            *lines, rest = (self._unfinished_lines.pop((id, stream), b"") + chunk).split(b"\n")
            if len(rest) > LONGEST_LINE:
                lines.append(rest)
            elif rest:
                self._unfinished_lines[id, stream] = rest
            chunk = b"".join(b"[%s] %s\n" % (id.encode(), line) for line in lines)
        target = getattr(sys, stream).buffer
        target.write(chunk)
        target.flush()

    def _end_lines(self, only: str = "") -> None:
        for id, stream in list(self._unfinished_lines):
            if only in ("", id):
                self._write(id, stream, b"\n")
