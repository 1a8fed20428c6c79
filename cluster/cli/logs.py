"""Copies tasks' output to ours: standard output to standard output, errors to errors."""

import sys
import time
from collections import defaultdict
from itertools import takewhile

from raykorn.cluster.cli.output import note, warn
from raykorn.cluster.client import PAGE, Api, Json, is_task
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
        self._first_open = 0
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
        pause, reason = 0.0, ""
        began = working = time.monotonic()
        while True:
            try:
                job, copied = self._take_turns(pause)
            except Unavailable:
                if time.monotonic() - working > OUTAGE or not self._is_up():
                    raise
                time.sleep(0.5)
                continue
            working = time.monotonic()
            if len(self._done) == (1 if is_task(self._id) else job["count"]):
                return
            waits = job["state"] == "pending" and job["reason"] != reason
            if waits and working - began > 1 and not job["reason"].startswith("starting"):
                note(f"{job['id']} is pending: {(reason := job['reason'])}".removesuffix(": "))
            pause = 0.0 if copied else min(pause + 0.05, 0.5)

    def _take_turns(self, pause: float) -> tuple[Json, bool]:
        """One chunk from each stream, so that a chatty one does not starve the others."""
        job = self._api.job(self._id, offset=self._first_open, wait=pause)
        self._labelled = job["count"] > 1 and not is_task(self._id)
        tasks = page = job["tasks"]
        # Tasks start in order, so after a page of which none has, there is nothing to find.
        while len(page) == PAGE and any(
            task["state"] != "pending" or task["runs"] for task in page
        ):
            page = self._api.job(self._id, offset=self._first_open + len(tasks))["tasks"]
            tasks = tasks + page
        copied = [self._copy(task, task["state"] in FINAL) for task in tasks]
        self._first_open += sum(1 for _ in takewhile(lambda task: task["id"] in self._done, tasks))
        return job, any(copied)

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
                copied |= self._copy_stream(id, attempt, stream, final or attempt < attempts[-1])
        if final:
            self._done.add(id)
            self._end_lines(id)
        return copied

    def _copy_stream(self, id: str, attempt: int, stream: str, to_its_end: bool) -> bool:
        key, copied = (id, attempt, stream), False
        try:
            while self._offsets[key] >= 0 and (to_its_end or not copied):
                if not (chunk := self._api.log(id, attempt, stream, self._offsets[key])):
                    break
                self._offsets[key] += len(chunk)
                self._write(id, stream, chunk)
                copied = True
        except NotFound as error:
            self._offsets |= {(id, attempt, other): -1 for other in STREAMS}
            self.complete = False
            warn(str(error))
        return copied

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
