"""A workload, and the lines of the file that it comes from."""

import gzip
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
MAX_BYTES = 2**30  # unpacked
LATEST = 1e12  # seconds

Lines = Iterator[tuple[str, str]]  # each with its place


class Task(NamedTuple):
    resources: Resources
    run: float  # the core is never told
    selector: dict[str, str] = {}


@dataclass(slots=True, eq=False)
class Job:
    id: str
    submitted: float
    user: str
    tasks: list[Task]
    limit: float = math.inf
    groups: list[str] = field(default_factory=list)
    queue: str = ""
    priority: int = 0
    gang: bool = False
    same: str = ""
    same_required: bool = False


@dataclass
class Workload:
    nodes: list[SetNode] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # by cause
    tasks: int = 0

    def add(self, job: Job, place: str) -> None:
        self.jobs.append(job)
        self.tasks += len(job.tasks)
        if self.tasks > MAX_TASKS:
            raise BadInput(f"{place}: a workload has at most {MAX_TASKS:,} tasks")


def lines_of(path: Path) -> Lines:
    """Those that are not blank, from a plain file or a gzipped one."""
    number = size = 0
    try:
        with path.open("rb") as raw:
            file = gzip.open(raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            while line := file.readline(MAX_LINE + 1):
                number, size = number + 1, size + max(len(line), 64)
                if len(line) > MAX_LINE or size > MAX_BYTES:
                    raise BadInput(f"{path}:{number}: a line has at most 16 MiB, and a file 1 GiB")
                if text := line.decode(errors="replace").strip().removeprefix("\ufeff").strip():
                    yield f"{path}:{number}", text
    except (OSError, EOFError, zlib.error) as error:
        place = f"{path}:{number + 1}" if number else path
        raise BadInput(f"{place}: {getattr(error, 'strerror', None) or error}") from None
