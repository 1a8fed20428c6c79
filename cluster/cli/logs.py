"""Copies tasks' standard output and standard error to ours."""

import sys
import time
from collections.abc import Callable, Iterator

from raykorn.cluster.cli.output import note
from raykorn.cluster.client.api import Api, is_task
from raykorn.cluster.client.follow import LogChunk, LogReader
from raykorn.cluster.client.outage import OUTAGE_TIMEOUT
from raykorn.protocol.jobs import PENDING
from raykorn.protocol.units import show_duration
from raykorn.protocol.views import JobView

MAX_LINE = 2**16  # a longer line is printed in pieces


def say_outage() -> None:
    note(f"the scheduler does not answer; waiting up to {show_duration(OUTAGE_TIMEOUT)} for it")


class LogPrinter:
    """Prints the logs of one job or task. With several tasks, it labels each line with its task."""

    _job: JobView  # as the reader last fetched it, which it does before it yields anything

    def __init__(
        self,
        api: Api,
        id: str,
        attempt: int | None = None,
        on_poll: Callable[[JobView], None] = lambda job: None,
    ) -> None:
        self._id = id
        self._reader = LogReader(api, id, attempt, self.on_poll, say_outage, note)
        self._also_on_poll = on_poll
        self._attempts: dict[str, int] = {}  # by task: the attempt that was printed last
        self._partial_lines: dict[tuple[str, str], bytes] = {}  # by task and stream
        self._pending_reason = ""  # the reason for waiting that was printed last
        self._quiet_until = time.monotonic() + 1  # a short wait is not worth reporting

    def print_once(self) -> None:
        self._quiet_until = float("inf")
        self._print(self._reader.so_far())
        if not self._reader.has_runs:
            note(f"{self._id} has not started: {self._job.reason or self._job.state}")

    def follow(self) -> None:
        self._print(self._reader.follow())

    def on_poll(self, job: JobView) -> None:
        """Say why the job is pending, each time that the reason changes."""
        self._job = job
        self._also_on_poll(job)
        has_new_reason = job.reason != self._pending_reason
        is_waiting = job.state == PENDING and not job.reason.startswith("starting")
        if is_waiting and has_new_reason and time.monotonic() > self._quiet_until:
            self._pending_reason = job.reason
            note(f"{job.id} is pending: {job.reason}".removesuffix(": "))

    def _print(self, chunks: Iterator[LogChunk]) -> None:
        for task, attempt, stream, data, dropped in chunks:
            if self._attempts.setdefault(task, attempt) != attempt:
                self._attempts[task] = attempt
                self._end_partial_lines(task)
                note(f"{task} starts again, as attempt {attempt}")
            if dropped:
                self._end_partial_lines(task)
                note(f"{task}: {dropped:,} bytes of {stream} were dropped here, for the size cap")
            self._write(task, stream, data)
        self._end_partial_lines()

    def _write(self, task: str, stream: str, data: bytes) -> None:
        if self._job.count > 1 and not is_task(self._id):
            *lines, rest = (self._partial_lines.pop((task, stream), b"") + data).split(b"\n")
            if len(rest) > MAX_LINE:
                lines.append(rest)
            elif rest:
                self._partial_lines[task, stream] = rest
            data = b"".join(b"[%s] %s\n" % (task.encode(), line) for line in lines)
        target = sys.stdout.buffer if stream == "stdout" else sys.stderr.buffer
        target.write(data)
        target.flush()

    def _end_partial_lines(self, only_task: str | None = None) -> None:
        for task, stream in list(self._partial_lines):
            if only_task in (None, task):
                self._write(task, stream, b"\n")
