"""The Standard Workload Format of the Parallel Workloads Archive. The machine is one node."""

import math
import re

from raykorn.cluster.tools.whatif.workload import LATEST, Job, Lines, Task, Workload
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.messages import SetNode
from raykorn.protocol.resources import CPU, MILLI

FIELDS = 18
_SIZE = re.compile(r";\s*Max(Procs|Nodes)\s*:\s*([0-9]{1,9})\b", re.IGNORECASE)


def read(lines: Lines, source: str, processors: int, own_queues: bool) -> Workload:
    """Without `own_queues`, the trace's queues are ignored, as published results do."""
    workload, sizes = Workload(), {}
    for place, line in lines:
        if line.startswith(";"):
            if header := _SIZE.match(line):
                sizes[header[1].lower()] = int(header[2])
            continue
        processors = processors or sizes.get("procs") or sizes.get("nodes", 0)
        values = _numbers(place, line)
        if not processors:
            raise BadInput(f"{source}: its header has no MaxProcs or MaxNodes; give --processors")
        _, submitted, _, run, used, _, _, asked, limit, _, _, user, group, _, queue, *_ = values
        size, limit = asked if asked > 0 else used, limit if limit > 0 else math.inf
        if cause := _unusable(submitted, run, size, processors):
            workload.skipped[cause] += 1
            continue
        tasks = [Task({CPU: math.ceil(size) * MILLI}, min(run, limit))]
        job = Job(str(len(workload.jobs)), submitted, _name("u", user), tasks, limit)
        job.groups, job.queue = (
            [_name("g", group)],
            f"root.q{queue:.0f}" * (own_queues and queue >= 0),
        )
        workload.add(job, place)
    workload.nodes = [SetNode("machine", {CPU: processors * MILLI})]
    return workload


def _numbers(place: str, line: str) -> list[float]:
    if len(words := line.partition(";")[0].split()) != FIELDS:
        raise BadInput(f"{place}: a job has {FIELDS} fields, and this line has {len(words)}")
    for number, word in enumerate(words, start=1):
        try:
            if not abs(float(word)) < LATEST:
                raise ValueError
        except ValueError:
            raise BadInput(
                f"{place}: field {number}, {quote(word)}, is not a number below 1e12"
            ) from None
    return list(map(float, words))


def _unusable(submitted: float, run: float, size: float, processors: int) -> str:
    faults = {
        "no submit time": submitted < 0,
        "no run time": run <= 0,
        "no size": size <= 0,
        "more processors than the machine has": size > processors,
    }
    return next((cause for cause, present in faults.items() if present), "")


def _name(prefix: str, number: float) -> str:
    return f"{prefix}{number:.0f}" if number >= 0 else "nobody"
