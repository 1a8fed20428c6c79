"""A cluster's own history, as `raykorn export` writes it: JSON lines, the nodes and then jobs."""

import math
from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import msgspec

from raykorn.cluster.tools.whatif.workload import LATEST, Job, Lines, Task, Workload
from raykorn.protocol.errors import BadInput
from raykorn.protocol.messages import SetNode
from raykorn.protocol.resources import GPU, from_units, nonzero

FORMAT = 1
MAX_GPUS = 1024  # of a node
T = TypeVar("T")
Seconds = Annotated[float, msgspec.Meta(ge=0, lt=LATEST)]
Amounts = dict[str, Annotated[float, msgspec.Meta(ge=0, le=2**50)]]


class NodeEntry(msgspec.Struct):
    name: str
    capacity: Amounts
    labels: dict[str, str] = {}


class Header(msgspec.Struct):
    raykorn_history: int
    nodes: list[NodeEntry] = []


class Tasks(msgspec.Struct, omit_defaults=True):
    resources: Amounts
    runs: list[Seconds]
    selector: dict[str, str] = {}


class JobEntry(msgspec.Struct, omit_defaults=True):
    id: str
    submitted: Seconds
    queue: str
    user: str
    tasks: list[Tasks]
    priority: Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)] = 0
    time_limit: Seconds | None = None
    gang: bool = False
    same: str = ""
    prefer_same: str = ""
    user_groups: list[str] = []


def write(nodes: list[dict[str, Any]], jobs: Iterator[dict[str, Any]]) -> Iterator[str]:
    """From the API's views. No command or variable is in it."""
    yield msgspec.json.encode(Header(FORMAT, msgspec.convert(nodes, list[NodeEntry]))).decode()
    for job in jobs:
        kinds = job["groups"] or [job | {"name": ""}]
        tasks = [
            Tasks(kind["resources"], _runs(job, kind["name"]), kind["selector"]) for kind in kinds
        ]
        entry: dict[str, Any] = job | {
            "tasks": [],
            "gang": job["gang"] or (job["bundles"] > 1 and job["count"] == 1),
        }
        found = msgspec.convert(entry, JobEntry)
        found.tasks = tasks
        yield msgspec.json.encode(found).decode()


def _runs(job: dict[str, Any], group: str) -> list[float]:
    ran = (t for t in job["tasks"] if t["group"] == group and t["started"] and t["finished"])
    runs = [round(max(task["finished"] - task["started"], 0), 3) for task in ran]
    return runs * max(job["bundles"], 1)


def read(lines: Lines) -> Workload:
    place, line = next(lines)
    if (header := _decode(place, line, Header)).raykorn_history > FORMAT:
        raise BadInput(f"{place}: it has format {header.raykorn_history}; upgrade Raykorn")
    if not header.nodes or any(node.capacity.get(GPU, 0) > MAX_GPUS for node in header.nodes):
        raise BadInput(f"{place}: it needs nodes, each with at most {MAX_GPUS} GPUs")
    if len({node.name for node in header.nodes} - {""}) < len(header.nodes):
        raise BadInput(f"{place}: each node needs a name of its own")
    workload = Workload([SetNode(n.name, from_units(n.capacity), n.labels) for n in header.nodes])
    for place, line in lines:
        entry = _decode(place, line, JobEntry)
        limit = entry.time_limit or math.inf
        tasks = [
            Task(resources, min(run, limit), kind.selector)
            for kind in entry.tasks
            if (resources := nonzero(from_units(kind.resources)))
            for run in kind.runs
        ]
        if not tasks:
            workload.skipped["no task that ran"] += 1
            continue
        job = Job(
            str(len(workload.jobs)), entry.submitted, entry.user, tasks, limit, entry.user_groups
        )
        job.queue, job.priority, job.gang = entry.queue, entry.priority, entry.gang
        job.same, job.same_required = entry.same or entry.prefer_same, bool(entry.same)
        workload.add(job, place)
    return workload


def _decode(place: str, line: str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(line, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadInput(f"{place}: {error}") from None
