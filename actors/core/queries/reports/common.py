"""What the reports share: YuniKorn's units, and its description of an allocation."""

from collections.abc import Mapping

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import Request
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.errors import NotFound, quote
from raykorn.protocol.resources import GPU, MILLI, Resources

PAGE_SIZE = 2000  # a page ends once it has so many applications or nodes, and requests of theirs


def queue_at(source: RecordedPartition, path: str) -> Queue:
    if (queue := source.state.tree.by_path.get(path.lower())) is None:
        raise NotFound(f"no queue {quote(path)}")
    return queue


def amounts(resources: Mapping[str, int], zeros: bool = False) -> Resources:
    """YuniKorn counts whole GPUs, so a share of one is rounded up."""
    return {
        name: -(-amount // MILLI) if name == GPU else amount
        for name, amount in resources.items()
        if amount or zeros
    }


def percentages(used: Mapping[str, int], whole: Mapping[str, int]) -> dict[str, int]:
    return {name: used[name] * 100 // n for name, n in whole.items() if n and used.get(name)}


def nanoseconds(moment: float) -> int:
    return round(moment * 1e6) * 1000


def present(fields: Json) -> Json:
    """As YuniKorn does, leave out what is empty."""
    return {name: value for name, value in fields.items() if value not in (None, "", {}, [])}


def request_info(request: Request) -> Json:
    fields = {
        "allocationKey": request.key,
        "allocationTags": request.allocation_tags,
        "originator": request.originator,
        "requestTime": nanoseconds(request.asked_at),
        "resource": amounts(request.shape.resources),
        "priority": str(request.priority),
        "applicationId": request.app.id,
        "placeholder": request.placeholder,
        "taskGroupName": request.task_group,
        "requiredNodeId": request.shape.required_node,
    }
    if request.granted and request.node:
        fields |= {
            "nodeId": request.node.name,
            "allocationTime": nanoseconds(request.since),
            "allocationDelay": nanoseconds(request.since) - nanoseconds(request.asked_at),
            "placeholderUsed": request.used_placeholder,
            "preempted": request.stopping,
        }
    return present(fields)
