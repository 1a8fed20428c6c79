"""Reads tasks' logs in order, across attempts, until they end."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from raykorn.cluster.client.api import PAGE, Api, Json, is_task
from raykorn.protocol.errors import NotFound, Unavailable
from raykorn.protocol.jobs import FINAL

STREAMS = ("stdout", "stderr")
OUTAGE = 60.0  # how long a follower waits for an actor to come back


class LogChunk(NamedTuple):
    task: str
    attempt: int
    stream: str
    data: bytes
    dropped: int  # bytes before these that the size cap took


class Reader:
    def __init__(
        self,
        api: Api,
        id: str,
        attempt: int | None = None,
        on_look: Callable[[Json], None] = lambda job: None,
    ) -> None:
        self._api = api
        self._id = id
        self._attempt = attempt
        self._on_look = on_look
        self._offsets: dict[tuple[str, int, str], int] = defaultdict(int)
        self._current: dict[str, int] = {}  # the attempt that each task's output is at
        self._done: set[str] = set()
        self._first_open = 0

    def so_far(self) -> Iterator[LogChunk]:
        self._on_look(job := self._api.whole_job(self._id))
        attempts = {attempt for task in job["tasks"] for attempt, _ in task["runs"]}
        if self._attempt and self._attempt not in attempts:
            raise NotFound(f"attempt {self._attempt} of {self._id} has no log")
        for task in job["tasks"]:
            yield from self._read(task, final=True)

    def follow(self) -> Iterator[LogChunk]:
        """Until the job, or the task, has ended. One chunk from each stream in turn."""
        pause, working = 0.0, time.monotonic()
        while True:
            try:
                job, tasks = self._look(pause)
                pause = min(pause + 0.05, 0.5)
                for task in tasks:
                    for chunk in self._read(task, task["state"] in FINAL):
                        pause = 0.0
                        yield chunk
            except Unavailable:
                if time.monotonic() - working > OUTAGE or not self._is_up():
                    raise
                time.sleep(0.5)
                continue
            working = time.monotonic()
            self._first_open += sum(1 for _ in takewhile(lambda t: t["id"] in self._done, tasks))
            if len(self._done) == (1 if is_task(self._id) else job["count"]):
                return

    def _look(self, pause: float) -> tuple[Json, list[Json]]:
        self._on_look(job := self._api.job(self._id, offset=self._first_open, wait=pause))
        tasks = page = job["tasks"]
        # Tasks start in order, so after a page of which none has, there is nothing to find.
        while len(page) == PAGE and any(t["state"] != "pending" or t["runs"] for t in page):
            page = self._api.job(self._id, offset=self._first_open + len(tasks))["tasks"]
            tasks = tasks + page
        return job, tasks

    def _is_up(self) -> bool:
        try:
            self._api.call("GET", "/status")
        except Unavailable:
            return False
        return True

    def _read(self, task: Json, final: bool) -> Iterator[LogChunk]:
        id = task["id"]
        attempts = [n for n, _ in task["runs"] if self._attempt in (None, n)]
        for attempt in [] if id in self._done else attempts:
            if attempt >= self._current.setdefault(id, attempts[-1]):
                self._current[id] = attempt
                for stream in STREAMS:
                    yield from self._read_stream(
                        id, attempt, stream, final or attempt < attempts[-1]
                    )
        if final:
            self._done.add(id)

    def _read_stream(self, id: str, attempt: int, stream: str, whole: bool) -> Iterator[LogChunk]:
        while True:
            offset = self._offsets[id, attempt, stream]
            start, data = self._api.log(id, attempt, stream, offset)
            if data:
                self._offsets[id, attempt, stream] = start + len(data)
                yield LogChunk(id, attempt, stream, data, start - offset)
            if not (data and whole):
                return
