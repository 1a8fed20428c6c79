"""A job after validation, and the names of its parts."""

import re

from msgspec import Struct

from raykorn.protocol.errors import NotFound, quote
from raykorn.protocol.resources import Resources

PENDING, RUNNING = "pending", "running"
SUCCEEDED, FAILED, CANCELLED = "succeeded", "failed", "cancelled"
FINAL = (SUCCEEDED, FAILED, CANCELLED)


class Spec(Struct, frozen=True, omit_defaults=True):
    """What to run. The journal stores this, so a new field needs a default."""

    command: list[str]
    resources: Resources
    name: str = ""
    queue: str = ""
    count: int = 1
    gang: bool = False
    priority: int = 0
    grace: float = 30.0
    time_limit: float | None = None
    retries: int = 0
    after: list[str] = []
    env: dict[str, str] = {}
    selector: dict[str, str] = {}
    tags: dict[str, str] = {}
    cwd: str = ""
    submitted_from: str = ""  # the folder to use where it exists, if there is no `cwd`


def job_id(number: int) -> str:
    return f"job-{number}"


def task_id(job: str, index: int) -> str:
    return f"{job}.{index}"


def attempt_key(job: str, index: int, attempt: int) -> str:
    """The one name of an attempt: its ask, its allocation, its process and its logs."""
    return f"{job}.{index}.{attempt}"


def parse_id(text: str) -> tuple[int, int | None]:
    """The job's number and, for a task, its index. `7` will do for `job-7`."""
    if not (match := re.fullmatch(r"(?:job-)?([0-9]{1,18})(?:\.([0-9]{1,18}))?", text.strip())):
        raise NotFound(f"no job {quote(text)}; ids look like job-7, or job-7.0 for a task")
    return int(match[1]), int(match[2]) if match[2] else None
