"""The Standard Workload Format of the Parallel Workloads Archive. The machine is one node."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from raykorn.cluster.tools.whatif.workload import MAX_SECONDS, Job, Line, Task, Workload
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.messages import SetNode
from raykorn.protocol.resources import CPU, MILLI

_SIZE_HEADER = re.compile(r";\s*Max(Procs|Nodes)\s*:\s*([0-9]{1,9})\b", re.IGNORECASE)


class Record(NamedTuple):
    """The fields of one job's line. Times are in seconds, and -1 means unknown."""

    job_number: float
    submit_time: float
    wait_time: float
    run_time: float
    allocated_processors: float
    average_cpu_time: float
    used_memory: float
    requested_processors: float
    requested_time: float
    requested_memory: float
    status: float
    user: float
    group: float
    executable: float
    queue: float
    partition: float
    preceding_job: float
    think_time: float

    @property
    def processors(self) -> float:
        if self.requested_processors > 0:
            return self.requested_processors
        return self.allocated_processors


def read(lines: Iterator[Line], source: str, processors: int, use_queues: bool) -> Workload:
    """Without `use_queues` the trace's queues are ignored, as they are in published results."""
    workload = Workload()
    header_sizes: dict[str, int] = {}
    for line in lines:
        if line.text.startswith(";"):
            if header := _SIZE_HEADER.match(line.text):
                header_sizes[header[1].lower()] = int(header[2])
            continue
        processors = processors or header_sizes.get("procs") or header_sizes.get("nodes", 0)
        record = _parse_record(line)
        if not processors:
            raise BadInput(f"{source}: its header has no MaxProcs or MaxNodes; give --processors")
        if cause := _cause_to_skip(record, processors):
            workload.skipped[cause] += 1
        else:
            workload.add(_job(str(len(workload.jobs)), record, use_queues), line.place)
    workload.nodes = [SetNode("machine", {CPU: processors * MILLI})]
    return workload


def _parse_record(line: Line) -> Record:
    words = line.text.partition(";")[0].split()
    if len(words) != len(Record._fields):
        raise BadInput(
            f"{line.place}: a job has {len(Record._fields)} fields, and this line has {len(words)}"
        )
    for number, word in enumerate(words, start=1):
        if not _is_bounded_number(word):
            raise BadInput(
                f"{line.place}: field {number}, {quote(word)}, is not a number below 1e12"
            )
    return Record(*map(float, words))


def _is_bounded_number(word: str) -> bool:
    try:
        return abs(float(word)) < MAX_SECONDS  # false for NaN too
    except ValueError:
        return False


def _cause_to_skip(record: Record, machine_size: int) -> str:
    """What the job has that keeps it from being simulated, or nothing."""
    if record.submit_time < 0:
        return "no submit time"
    if record.run_time <= 0:
        return "no run time"
    if record.processors <= 0:
        return "no size"
    if record.processors > machine_size:
        return "more processors than the machine has"
    return ""


def _job(id: str, record: Record, use_queues: bool) -> Job:
    max_runtime = record.requested_time if record.requested_time > 0 else math.inf
    resources = {CPU: math.ceil(record.processors) * MILLI}
    return Job(
        id=id,
        submitted=record.submit_time,
        user=_name("u", record.user),
        tasks=[Task(resources, runtime=min(record.run_time, max_runtime))],
        max_runtime=max_runtime,
        groups=[_name("g", record.group)],
        queue=f"root.q{record.queue:.0f}" if use_queues and record.queue >= 0 else "",
        programs=[_name("e", record.executable)] if record.executable >= 0 else [],
    )


def _name(prefix: str, number: float) -> str:
    return f"{prefix}{number:.0f}" if number >= 0 else "nobody"
