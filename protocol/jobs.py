"""A job after validation, and the names of its parts."""

import re

from msgspec import Struct

from raykorn.protocol.errors import NotFound, quote
from raykorn.protocol.resources import Resources

PENDING, RUNNING = "pending", "running"
SUCCEEDED, FAILED, CANCELLED = "succeeded", "failed", "cancelled"
FINAL = (SUCCEEDED, FAILED, CANCELLED)


class Group(Struct, frozen=True, omit_defaults=True):
    """Like tasks. The journal stores this and `Spec`, so a new field needs a default."""

    command: list[str]
    resources: Resources
    name: str = ""
    count: int = 1
    env: dict[str, str] = {}
    selector: dict[str, str] = {}
    limit_memory: bool = False  # the memory was asked for, and is no mere default
    leader: bool = False  # its success is the job's, and ends the other groups


class Spec(Group, frozen=True):
    """What to run. A job is its own one group, or sums up its `groups`."""

    groups: list[Group] = []
    queue: str = ""
    gang: bool = False
    bundles: int = 0  # a Ray program gets this many times its resources
    same: str = ""  # a node label, of which a gang's nodes must have one value
    prefer_same: str = ""
    priority: int = 0
    grace: float = 30.0
    time_limit: float | None = None
    retries: int = 0
    after: list[str] = []
    tags: dict[str, str] = {}
    cwd: str = ""
    submitted_from: str = ""  # the folder to use where it exists, if there is no `cwd`
    working_dir: str = ""  # the digest of an upload
    call: str = ""  # likewise: a pickled call, which runs in place of the command
    caller: str = ""  # the submitter's W3C trace context

    def group(self, index: int) -> Group:
        return self.locate(index)[0] if self.groups else self

    def locate(self, index: int) -> tuple[Group, int]:
        """A task's group, and its index within that."""
        for group in self.groups:
            if index < group.count:
                return group, index
            index -= group.count
        return self, index


def job_id(number: int) -> str:
    return f"job-{number}"


def task_id(job: str, index: int) -> str:
    return f"{job}.{index}"


def attempt_key(job: str, index: int, attempt: int) -> str:
    """The one name of an attempt: its ask, its allocation, its process and its logs."""
    return f"{job}.{index}.{attempt}"


def bundle_key(attempt: str, number: int) -> str:
    """A Ray program has an ask for each bundle. The first bears the attempt's own key."""
    return f"{attempt}+{number}" if number else attempt


def attempt_of(key: str) -> str:
    return key.partition("+")[0]


def parse_id(text: str) -> tuple[int, int | None]:
    """The job's number and, for a task, its index. `7` will do for `job-7`."""
    if not (
        match := re.fullmatch(r"(?:job-)?([0-9]{1,18})(?:\.([0-9]{1,18}))?", str(text).strip())
    ):
        raise NotFound(f"no job {quote(text)}; ids look like job-7, or job-7.0 for a task")
    return int(match[1]), int(match[2]) if match[2] else None
