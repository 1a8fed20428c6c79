"""A job as it is stored after validation, and the ids of jobs, tasks and attempts."""

import re
from bisect import bisect_right
from operator import itemgetter
from typing import Any

from msgspec import Struct

from raykorn.protocol.errors import NotFound, quote
from raykorn.protocol.resources import Resources

PENDING, RUNNING = "pending", "running"
SUCCEEDED, FAILED, CANCELLED = "succeeded", "failed", "cancelled"
FINAL = (SUCCEEDED, FAILED, CANCELLED)
CLIENT_GONE = "the client has disconnected"  # why an interactive job was cancelled

# A job's idempotency key is `USER/KEY`. For Ray's Jobs API it is one of these, and then its
# submission id, or the job's number once it has been deleted there.
RAY_REQUEST, DELETED_REQUEST = "/ray/", "/deleted/"

Window = tuple[int, int]  # a terminal's rows and columns
DEFAULT_WINDOW = (24, 80)


class RayJob(Struct, frozen=True):
    """What only a job from Ray's Jobs API has. Its entrypoint is the command's last word."""

    submission_id: str
    metadata: dict[str, str] = {}
    runtime_env: dict[str, Any] = {}  # as it was submitted
    py_modules: dict[str, str] = {}  # each one's digest, by its package's file name


class Requester(Struct, frozen=True):
    """Who asks for a job or for a change."""

    user: str
    groups: list[str] = []
    is_admin: bool = False  # of the whole cluster


class Subset(Struct, frozen=True):
    """The tasks of an earlier job that a rerun has. They keep their indexes."""

    of: int  # how many tasks the first job had
    # For each range of consecutive indexes: the position of its first task, and that task's index.
    ranges: list[tuple[int, int]]


class Used(Struct, frozen=True, gc=False):
    """What an attempt has really used so far. None means that it was not measured."""

    cpu_seconds: float | None = None  # user and system time, of all its processes
    peak_memory: int | None = None  # in bytes
    gpu_utilization: float | None = None  # in percent, averaged over its run and its GPUs


class Group(Struct, frozen=True, omit_defaults=True):
    """Identical tasks of one job.

    The journal stores this and `Spec` by field name, and leaves out values that equal the default.
    So a new field needs a default, and neither a name nor a default may ever change.
    """

    command: list[str]  # the program and its arguments
    resources: Resources  # what each task asks for
    name: str = ""  # the group's name; in a `Spec`, the job's
    count: int = 1  # how many tasks
    env: dict[str, str] = {}  # environment variables to set
    selector: dict[str, str] = {}  # labels that a task's node must have
    limit_memory: bool = False  # the user asked for the memory, so it is enforced
    leader: bool = False  # when it succeeds, the other groups are stopped and the job succeeds


class Spec(Group, frozen=True):
    """What to run. `JobFile.spec` fills each field from the option of the same name.

    A job without `groups` is itself its only group. With them, `count` is their total, and
    `command`, `resources` and `limit_memory` are the first group's.
    """

    groups: list[Group] = []  # tasks are numbered through these in order
    queue: str = ""  # the queue that was asked for; placement rules may choose another
    gang: bool = False  # all tasks start together, or none
    bundles: int = 0  # above zero for a Ray program, which gets this many times `resources`
    same: str = ""  # a node label whose value must be the same on all of a gang's nodes
    prefer_same: str = ""  # like `same`, but only if capacity allows
    priority: int = 0  # higher goes first
    grace: float = 30.0  # seconds from SIGTERM to SIGKILL
    time_limit: float | None = None  # seconds that each attempt may run
    retries: int = 0  # how many times a failed task runs again
    after: list[str] = []  # the ids of jobs that must succeed first
    tags: dict[str, str] = {}  # for the tag placement rule
    cwd: str = ""  # the folder to run in, on the node
    submitted_from: str = ""  # the submitter's folder; the default `cwd` on nodes that have it
    working_dir: str = ""  # the digest of an uploaded folder, to run in a copy of
    call: str = ""  # the digest of an uploaded Python call, which runs in place of the command
    caller: str = ""  # the submitter's W3C trace context
    torch: bool = False  # its members see what torchrun gives its workers
    environment: str = ""  # the digest of the submitter's exported environment
    # With either of these, a client is connected to its first task, and it ends if that goes.
    pty: Window | None = None  # that task has a terminal, which starts at this size
    input: bool = False  # that task's standard input is a pipe, which the client fills
    ray_job: RayJob | None = None
    hold: bool = False  # it is held from its submission
    max_running: int | None = None  # how many of its tasks may run at once
    after_any: list[str] = []  # the ids of jobs that must end first, in any way
    after_failure: list[str] = []  # the ids of jobs that must fail first
    exclude: list[str] = []  # the nodes that its tasks must not run on
    rerun_of: str = ""  # the id of the job that it runs again
    only_failed: bool = False  # it was a `rerun --failed`
    first_run: str = ""  # for a rerun, the id of the job that was no rerun
    subset: Subset | None = None  # with one, `count` is the size of that

    @property
    def dependencies(self) -> list[str]:
        return list(dict.fromkeys([*self.after, *self.after_any, *self.after_failure]))

    @property
    def first_index(self) -> int:
        return self.subset.ranges[0][1] if self.subset else 0

    def awaited(self, ids: list[str]) -> dict[str, str]:
        """For messages: these dependencies, by what each must do."""
        by_verb: dict[str, list[str]] = {}
        for id in ids:
            verb = "succeed" if id in self.after else "fail" if id in self.after_failure else "end"
            by_verb.setdefault(verb, []).append(id)
        return {verb: ", ".join(found) for verb, found in by_verb.items()}

    def may_follow(self, id: str, state: str) -> bool:
        """Whether it can still run, now that this dependency has ended in that state."""
        return not (id in self.after and state != SUCCEEDED) and not (
            id in self.after_failure and state != FAILED
        )

    def indexes(self, positions: range) -> list[int]:
        """The indexes of the tasks at these positions. Only in a subset do the two differ."""
        positions = range(positions.start, min(positions.stop, self.count))
        if self.subset is None:
            return list(positions)
        ranges, found = self.subset.ranges, []
        for position in positions:
            start, index = ranges[bisect_right(ranges, position, key=itemgetter(0)) - 1]
            found.append(index + position - start)
        return found

    def position(self, index: int) -> int | None:
        """Where the task with this index is among the job's tasks, or None if it has none."""
        if self.subset is None:
            return index if index < self.count else None
        ranges = self.subset.ranges
        start, first = ranges[max(bisect_right(ranges, index, key=itemgetter(1)) - 1, 0)]
        position = start + index - first
        is_there = index >= first and self.indexes(range(position, position + 1)) == [index]
        return position if is_there else None

    def group(self, index: int) -> Group:
        """The group of the task with this index."""
        return self.locate(index)[0] if self.groups else self

    def locate(self, index: int) -> tuple[Group, int]:
        """A task's group, and its index within that group."""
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
    """The key of an attempt, which also names its ask, allocation, process and logs."""
    return f"{job}.{index}.{attempt}"


def bundle_key(attempt: str, number: int) -> str:
    """A Ray program has an ask for each bundle. The first has the attempt's own key."""
    return f"{attempt}+{number}" if number else attempt


def attempt_of(key: str) -> str:
    """The key of the attempt that a bundle's ask belongs to."""
    return key.partition("+")[0]


def parse_id(text: str) -> tuple[int, int | None]:
    """The job's number and, for a task, its index. `7` is short for `job-7`."""
    match = re.fullmatch(r"(?:job-)?([0-9]{1,18})(?:\.([0-9]{1,18}))?", str(text).strip())
    if not match:
        raise NotFound(f"no job {quote(text)}; ids look like job-7, or job-7.0 for a task")
    return int(match[1]), int(match[2]) if match[2] else None
