"""Reads tasks' logs in order, across attempts, until the tasks end."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from raykorn.cluster.client.api import PAGE, Api, is_task
from raykorn.protocol.errors import NotFound, Unavailable
from raykorn.protocol.jobs import FINAL, PENDING
from raykorn.protocol.views import JobView, TaskView

STREAMS = ("stdout", "stderr")
OUTAGE_TIMEOUT = 60.0  # how many seconds `follow` waits for an actor to come back


class LogChunk(NamedTuple):
    task: str
    attempt: int
    stream: str
    data: bytes
    dropped: int  # how many bytes before these were dropped because of the size cap


class LogReader:
    """Reads the logs of one job or task. It never yields the same bytes twice."""

    def __init__(
        self,
        api: Api,
        id: str,
        attempt: int | None = None,
        on_poll: Callable[[JobView], None] = lambda job: None,
    ) -> None:
        self._api = api
        self._id = id
        self._only_attempt = attempt  # None means each task's latest attempt, and any after it
        self._on_poll = on_poll  # is called with the job each time that it is fetched
        # The next byte to read, by task, attempt and stream.
        self._offsets: dict[tuple[str, int, str], int] = defaultdict(int)
        self._current_attempt: dict[str, int] = {}  # by task: the attempt that is being read
        self._fully_read: set[str] = set()  # tasks that have ended, and have nothing left to read
        self._first_unread = 0  # every task below this index is fully read

    def so_far(self) -> Iterator[LogChunk]:
        """What has been written until now."""
        job = self._api.whole_job_view(self._id)
        self._on_poll(job)
        attempts = {attempt for task in job.tasks for attempt, _node in task.runs}
        if self._only_attempt and self._only_attempt not in attempts:
            raise NotFound(f"attempt {self._only_attempt} of {self._id} has no log")
        for task in job.tasks:
            yield from self._read_task(task, to_end=True)

    def follow(self) -> Iterator[LogChunk]:
        """Until the job, or the task, has ended. It takes one chunk from each stream in turn."""
        pause, last_reply = 0.0, time.monotonic()
        while True:
            try:
                job, tasks = self._poll(pause)
                pause = min(pause + 0.05, 0.5)
                for task in tasks:
                    for chunk in self._read_task(task, to_end=task.state in FINAL):
                        pause = 0.0
                        yield chunk
            except Unavailable:
                if time.monotonic() - last_reply > OUTAGE_TIMEOUT or not self._api_is_up():
                    raise
                time.sleep(0.5)
                continue
            last_reply = time.monotonic()
            for task in tasks:
                if task.id not in self._fully_read:
                    break
                self._first_unread += 1
            if len(self._fully_read) == (1 if is_task(self._id) else job.count):
                return

    def _poll(self, pause: float) -> tuple[JobView, list[TaskView]]:
        """The job, and those of its tasks that may have output to read."""
        job = self._api.job_view(self._id, offset=self._first_unread, wait=pause)
        self._on_poll(job)
        tasks = page = job.tasks
        # Tasks start in order, so after a page in which none has started, no later one has.
        while len(page) == PAGE and any(task.state != PENDING or task.runs for task in page):
            page = self._api.job_view(self._id, offset=self._first_unread + len(tasks)).tasks
            tasks = tasks + page
        return job, tasks

    def _api_is_up(self) -> bool:
        try:
            self._api.status()
        except Unavailable:
            return False
        return True

    def _read_task(self, task: TaskView, to_end: bool) -> Iterator[LogChunk]:
        if task.id in self._fully_read:
            return
        attempts = [number for number, _node in task.runs if self._only_attempt in (None, number)]
        for attempt in attempts:
            if attempt >= self._current_attempt.setdefault(task.id, attempts[-1]):
                self._current_attempt[task.id] = attempt
                is_replaced = attempt < attempts[-1]
                for stream in STREAMS:
                    yield from self._read_stream(task.id, attempt, stream, to_end or is_replaced)
        if to_end:
            self._fully_read.add(task.id)

    def _read_stream(self, id: str, attempt: int, stream: str, to_end: bool) -> Iterator[LogChunk]:
        """The next chunk or, with `to_end`, all that are left."""
        while True:
            offset = self._offsets[id, attempt, stream]
            start, data = self._api.log(id, attempt, stream, offset)
            if data:
                self._offsets[id, attempt, stream] = start + len(data)
                yield LogChunk(id, attempt, stream, data, dropped=start - offset)
            if not (data and to_end):
                return
