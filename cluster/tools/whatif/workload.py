"""A workload to simulate, and the reading of the lines of its file."""

import gzip
import io
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from raykorn.protocol.errors import BadInput
from raykorn.protocol.messages import SetNode
from raykorn.protocol.resources import Resources

MAX_TASKS = 2_000_000
MAX_LINE = 16 * 2**20
MAX_BYTES = 2**30  # after decompression
MAX_SECONDS = 1e12  # the bound on every time in a file


class Line(NamedTuple):
    place: str  # FILE:NUMBER, for messages
    text: str


class Task(NamedTuple):
    resources: Resources
    runtime: float  # how many seconds it really runs; the core is told only when it has ended
    selector: dict[str, str] = {}


@dataclass(slots=True, eq=False)
class Job:
    id: str
    submitted: float  # in seconds
    user: str
    tasks: list[Task]
    max_runtime: float = math.inf  # its time limit
    groups: list[str] = field(default_factory=list)  # the user's
    queue: str = ""  # the queue that it asks for
    priority: int = 0
    gang: bool = False
    same: str = ""  # a node label whose value should be the same on all of a gang's nodes
    same_required: bool = False  # otherwise `same` is only a preference
    programs: list[str] = field(default_factory=list)  # as in `AddApp`


@dataclass
class Workload:
    nodes: list[SetNode] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # how many jobs, by cause
    task_count: int = 0

    def add(self, job: Job, place: str) -> None:
        self.jobs.append(job)
        self.task_count += len(job.tasks)
        if self.task_count > MAX_TASKS:
            raise BadInput(f"{place}: a workload has at most {MAX_TASKS:,} tasks")


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank, from a plain file or a gzipped one."""
    number = size = 0
    try:
        with path.open("rb") as raw:
            data = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            file = io.TextIOWrapper(data, encoding="utf-8-sig", errors="replace")
            while line := file.readline(MAX_LINE + 1):
                number += 1
                size += max(len(line), 64)  # so that the limit also bounds the number of lines
                if len(line) > MAX_LINE or size > MAX_BYTES:
                    raise BadInput(f"{path}:{number}: a line has at most 16 MiB, and a file 1 GiB")
                if text := line.strip():
                    yield Line(f"{path}:{number}", text)
    except (OSError, EOFError, zlib.error) as error:
        place = f"{path}:{number + 1}" if number else path
        raise BadInput(f"{place}: {getattr(error, 'strerror', None) or error}") from None
