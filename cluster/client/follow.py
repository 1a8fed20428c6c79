"""Reads tasks' logs in order, across attempts, until the tasks end."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeVar

from raykorn.cluster.client.api import PAGE, Api, is_task
from raykorn.cluster.client.outage import despite_outage
from raykorn.protocol.errors import NotFound
from raykorn.protocol.jobs import FINAL, PENDING
from raykorn.protocol.views import JobView, TaskView

STREAMS = ("stdout", "stderr")

T = TypeVar("T")


class LogChunk(NamedTuple):
    task: str
    attempt: int
    stream: str
    data: bytes
    dropped: int  # how many bytes before these were dropped because of a size cap


class LogReader:
    """Reads the logs of one job or task. It never yields the same bytes twice."""

    def __init__(
        self,
        api: Api,
        id: str,
        attempt: int | None = None,
        on_poll: Callable[[JobView], None] = lambda job: None,
        on_outage: Callable[[], None] = lambda: None,
        on_loss: Callable[[str], None] = warnings.warn,
    ) -> None:
        self._api = api
        self._id = id
        self._only_attempt = attempt  # None means each task's latest attempt, and any after it
        self._on_poll = on_poll  # is called with the job each time that it is fetched
        self._on_outage = on_outage  # is called when `follow` has begun to wait for the scheduler
        self._on_loss = on_loss  # is told, once, why some of the job's output is missing
        self._loss = ""
        self._follows = False
        # The next byte to read, by task, and then by attempt and stream.
        self._offsets: dict[str, Counter[tuple[int, str]]] = defaultdict(Counter)
        self._current_attempt: dict[str, int] = {}  # by task: the attempt that is being read
        # By its position in the job, 1 for each task that has ended and has nothing left to read.
        self._fully_read = bytearray()
        self.has_runs = False  # whether any task that was read has ever reached a node

    def so_far(self) -> Iterator[LogChunk]:
        """What has been written until now."""
        job, has_attempt = self._fetch(0), False
        for offset in range(0, 1 if is_task(self._id) else job.count, PAGE):
            for position, task in enumerate((self._fetch(offset) if offset else job).tasks, offset):
                has_attempt |= any(attempt == self._only_attempt for attempt, _node in task.runs)
                yield from self._read_task(position, task, to_end=True)
        if self._only_attempt and not has_attempt:
            raise NotFound(f"attempt {self._only_attempt} of {self._id} has no log")

    def follow(self) -> Iterator[LogChunk]:
        """Until the job, or the task, has ended. It takes one chunk from each stream in turn."""
        pause = 0.0
        self._follows = True
        while True:
            tasks, pause = self._poll(pause), min(pause + 0.05, 0.5)
            for position, task in tasks:
                for chunk in self._read_task(position, task, to_end=task.state in FINAL):
                    pause = 0.0
                    yield chunk
            if self._fully_read.count(1) == (1 if is_task(self._id) else len(self._fully_read)):
                return

    def _poll(self, wait: float) -> Iterator[tuple[int, TaskView]]:
        """The tasks that may have output to read, with their positions, a page at a time."""
        offset = max(self._fully_read.find(0), 0)
        while offset >= 0:
            page, wait = self._fetch(offset, wait).tasks, 0
            yield from enumerate(page, offset)
            # Tasks start in order, so after a page in which none has started, no later one has.
            if len(page) < PAGE or all(task.state == PENDING and not task.runs for task in page):
                return
            offset = self._fully_read.find(0, offset + PAGE)

    def _fetch(self, offset: int, wait: float = 0) -> JobView:
        job = self._request(partial(self._api.job_view, self._id, offset=offset, wait=wait))
        self._fully_read += bytes(job.count - len(self._fully_read))  # an application gains pods
        self._on_poll(job)
        return job

    def _request(self, request: Callable[[], T]) -> T:
        """While following, a scheduler that has answered once is waited for."""
        if self._follows and self._fully_read:
            return despite_outage(self._api, request, self._on_outage)
        return request()

    def _read_task(self, position: int, task: TaskView, to_end: bool) -> Iterator[LogChunk]:
        if self._fully_read[position]:
            return
        self.has_runs |= bool(task.runs)
        attempts = [number for number, _node in task.runs if self._only_attempt in (None, number)]
        for attempt in attempts:
            if attempt >= self._current_attempt.setdefault(task.id, attempts[-1]):
                self._current_attempt[task.id] = attempt
                is_replaced = attempt < attempts[-1]
                for stream in STREAMS:
                    yield from self._read_stream(task.id, attempt, stream, to_end or is_replaced)
        if to_end:
            self._fully_read[position] = 1
            self._current_attempt.pop(task.id, None)
            self._offsets.pop(task.id, None)

    def _read_stream(self, id: str, attempt: int, stream: str, to_end: bool) -> Iterator[LogChunk]:
        """The next chunk or, with `to_end`, all that are left."""
        while True:
            offset = self._offsets[id][attempt, stream]
            start, data, loss = self._request(partial(self._api.log, id, attempt, stream, offset))
            if loss and loss != self._loss:
                self._loss = loss
                self._on_loss(loss)
            if data:
                self._offsets[id][attempt, stream] = start + len(data)
                yield LogChunk(id, attempt, stream, data, dropped=start - offset)
            if not (data and to_end):
                return
