"""Copies tasks' output to ours: standard output to standard output, errors to errors."""

import sys
import time
from collections import defaultdict

from raykorn.cluster.cli.output import note, warn
from raykorn.cluster.client import Api, Json, is_task
from raykorn.protocol.errors import NotFound, Unavailable
from raykorn.protocol.jobs import FINAL

STREAMS = ("stdout", "stderr")
LONGEST_LINE = 2**16
OUTAGE = 60.0  # how long a follower waits for a node's agent or an actor to come back


class Printer:
    def __init__(self, api: Api, id: str, attempt: int | None = None) -> None:
        self._api = api
        self._id = id
        self._attempt = attempt
        self._offsets: dict[tuple[str, int, str], int] = defaultdict(int)
        self._unfinished_lines: dict[tuple[str, str], bytes] = {}
        self._current: dict[str, int] = {}  # the attempt that each task's output is at
        self._done: set[str] = set()
        self._labelled = False
        self.complete = True

    def print_once(self) -> None:
        job = self._api.whole_job(self._id)
        self._labelled = len(job["tasks"]) > 1
        attempts = {attempt for task in job["tasks"] for attempt, _ in task["runs"]}
        if self._attempt and self._attempt not in attempts:
            raise NotFound(f"attempt {self._attempt} of {self._id} has no log")
        if not attempts:
            note(f"{self._id} has not started: {job['reason'] or job['state']}")
        for task in job["tasks"]:
            self._copy(task, final=True)

    def follow(self) -> None:
        """Until the job, or the task, has ended."""
        first, pause, reason = 0, 0.0, ""
        began = working = time.monotonic()
        while True:
            try:
                job = self._api.job(self._id, offset=first, wait=pause)
                self._labelled = job["count"] > 1 and not is_task(self._id)
                copied = [self._copy(task, task["state"] in FINAL) for task in job["tasks"]]
            except Unavailable:
                if time.monotonic() - working > OUTAGE or not self._is_up():
                    raise
                time.sleep(0.5)
                continue
            working = time.monotonic()
            open_tasks = [n for n, task in enumerate(job["tasks"]) if task["id"] not in self._done]
            first += min(open_tasks, default=len(job["tasks"]))
            if not open_tasks and (is_task(self._id) or first >= job["count"]):
                return
            waits = job["state"] == "pending" and job["reason"] not in ("", reason)
            if waits and working - began > 1:
                note(f"{job['id']} is pending: {(reason := job['reason'])}")
            pause = 0.05 if any(copied) else min(pause + 0.05, 0.5)

    def _is_up(self) -> bool:
        try:
            self._api.call("GET", "/status")
        except Unavailable:
            return False
        return True

    def _copy(self, task: Json, final: bool) -> bool:
        id, copied = task["id"], False
        attempts = [attempt for attempt, _ in task["runs"]]
        if self._attempt:
            attempts = [attempt for attempt in attempts if attempt == self._attempt]
        for attempt in [] if id in self._done else attempts:
            if attempt < self._current.setdefault(id, attempts[-1]):
                continue
            if attempt > self._current[id]:
                self._current[id] = attempt
                self._end_lines(id)
                note(f"{id} starts again, as attempt {attempt}")
            for stream in STREAMS:
                copied |= self._copy_stream(id, attempt, stream)
        if final:
            self._done.add(id)
            self._end_lines(id)
        return copied

    def _copy_stream(self, id: str, attempt: int, stream: str) -> bool:
        key = (id, attempt, stream)
        before = self._offsets[key]
        try:
            while before >= 0 and (chunk := self._api.log(id, attempt, stream, self._offsets[key])):
                self._offsets[key] += len(chunk)
                self._write(id, stream, chunk)
        except NotFound as error:
            self._offsets |= {(id, attempt, other): -1 for other in STREAMS}
            self.complete = False
            warn(str(error))
        return self._offsets[key] > before

    def _write(self, id: str, stream: str, chunk: bytes) -> None:
        if self._labelled:
            *lines, rest = (self._unfinished_lines.pop((id, stream), b"") + chunk).split(b"\n")
            if len(rest) > LONGEST_LINE:
                lines.append(rest)
            elif rest:
                self._unfinished_lines[id, stream] = rest
            chunk = b"".join(b"[%s] %s\n" % (id.encode(), line) for line in lines)
        target = getattr(sys, stream).buffer
        target.write(chunk)
        target.flush()

    def _end_lines(self, id: str) -> None:
        for stream in STREAMS:
            if (id, stream) in self._unfinished_lines:
                self._write(id, stream, b"\n")
