"""The history that `raykorn export` writes: a JSON line of nodes, and then one for each job."""

import math
from collections.abc import Iterator
from typing import Annotated, TypeVar

import msgspec

from raykorn.cluster.tools.whatif.workload import MAX_SECONDS, Job, Line, Task, Workload
from raykorn.protocol.errors import BadInput
from raykorn.protocol.messages import SetNode
from raykorn.protocol.programs import program_digests
from raykorn.protocol.resources import GPU, from_units, in_units, nonzero
from raykorn.protocol.views import JobView, NodeView

FORMAT = 1
MAX_GPUS = 1024  # of a node
T = TypeVar("T")
Seconds = Annotated[float, msgspec.Meta(ge=0, lt=MAX_SECONDS)]
Amounts = dict[str, Annotated[float, msgspec.Meta(ge=0, le=2**50)]]


class NodeEntry(msgspec.Struct):
    name: str
    capacity: Amounts
    labels: dict[str, str] = {}


class Header(msgspec.Struct):
    raykorn_history: int  # the format's version
    nodes: list[NodeEntry] = []


class GroupEntry(msgspec.Struct, omit_defaults=True):
    """Identical tasks of one job."""

    resources: Amounts  # of each task
    runs: list[Seconds]  # how long the last attempt of each task ran
    selector: dict[str, str] = {}


class JobEntry(msgspec.Struct, omit_defaults=True):
    id: str
    submitted: Seconds
    queue: str
    user: str
    tasks: list[GroupEntry]
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] = 0
    time_limit: Seconds | None = None
    gang: bool = False
    same: str = ""
    prefer_same: str = ""
    user_groups: list[str] = []
    programs: Annotated[list[str], msgspec.Meta(max_length=8)] = []  # see `program_digests`


def write(nodes: list[NodeView], jobs: Iterator[JobView]) -> Iterator[str]:
    """The lines of a history. They hold no commands and no environment variables."""
    header = Header(FORMAT, [NodeEntry(node.name, node.capacity, node.labels) for node in nodes])
    yield msgspec.json.encode(header).decode()
    for job in jobs:
        yield msgspec.json.encode(_job_entry(job)).decode()


def _job_entry(job: JobView) -> JobEntry:
    groups = [_group_entry(job, g.name, g.resources, g.selector) for g in job.groups]
    return JobEntry(
        id=job.id,
        submitted=job.submitted,
        queue=job.queue,
        user=job.user,
        tasks=groups or [_group_entry(job, "", job.resources, job.selector)],
        priority=job.priority,
        time_limit=job.time_limit,
        # A Ray program's bundles are granted together, so it is simulated as a gang of them.
        gang=job.gang or (job.bundles > 1 and job.count == 1),
        same=job.same,
        prefer_same=job.prefer_same,
        user_groups=job.user_groups,
        programs=program_digests(job.name, job.command, job.count if job.gang else job.bundles),
    )


def _group_entry(
    job: JobView, group: str, resources: dict[str, float], selector: dict[str, str]
) -> GroupEntry:
    runs = [
        round(max(task.finished - task.started, 0), 3)
        for task in job.tasks
        if task.group == group and task.started and task.finished
    ]
    return GroupEntry(
        resources=in_units(from_units(resources)),  # bytes and counts are written as integers
        runs=runs * max(job.bundles, 1),
        selector=selector,
    )


def read(lines: Iterator[Line]) -> Workload:
    workload = Workload(_read_nodes(next(lines)))
    for line in lines:
        job = _job(str(len(workload.jobs)), _decode(line, JobEntry))
        if job.tasks:
            workload.add(job, line.place)
        else:
            workload.skipped["no task that ran"] += 1
    return workload


def _read_nodes(line: Line) -> list[SetNode]:
    header = _decode(line, Header)
    if header.raykorn_history > FORMAT:
        raise BadInput(f"{line.place}: it has format {header.raykorn_history}; upgrade Raykorn")
    if not header.nodes or any(node.capacity.get(GPU, 0) > MAX_GPUS for node in header.nodes):
        raise BadInput(f"{line.place}: it needs nodes, each with at most {MAX_GPUS} GPUs")
    if len({node.name for node in header.nodes} - {""}) < len(header.nodes):
        raise BadInput(f"{line.place}: each node needs a name of its own")
    return [SetNode(node.name, from_units(node.capacity), node.labels) for node in header.nodes]


def _job(id: str, entry: JobEntry) -> Job:
    max_runtime = entry.time_limit or math.inf
    tasks = []
    for group in entry.tasks:
        if resources := nonzero(from_units(group.resources)):
            tasks += [Task(resources, min(run, max_runtime), group.selector) for run in group.runs]
    return Job(
        id=id,
        submitted=entry.submitted,
        user=entry.user,
        tasks=tasks,
        max_runtime=max_runtime,
        groups=entry.user_groups,
        queue=entry.queue,
        priority=entry.priority,
        gang=entry.gang,
        same=entry.same or entry.prefer_same,
        same_required=bool(entry.same),
        programs=entry.programs,
    )


def _decode(line: Line, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(line.text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{line.place}: {error}") from None
