"""Queues, in the JSON of YuniKorn's REST API."""

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.queries.reports.common import amounts, percentages, present, queue_at
from raykorn.actors.core.queries.views import allocated_and_pending, by_queue
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.resources import Resources, nonzero


def queue(source: RecordedPartition, path: str, subtree: bool) -> Json:
    state = source.state
    used, pending = allocated_and_pending(state)
    stopping = by_queue(state.stopping.values())

    def maximum(queue: Queue) -> Resources:
        return queue.max if queue.parent else nonzero(state.nodes.capacity)

    def describe(queue: Queue) -> Json:
        properties, template = queue.properties, queue.template
        priority = source.partition.backlog.priority_of(queue)
        headroom: Resources = {}
        for above in queue.chain:
            for name, most in maximum(above).items():
                headroom[name] = min(headroom.get(name, most), most - used[above][name])
        fields = {
            "queuename": queue.path,
            "status": "Draining" if queue.draining else "Active",
            "partition": state.config.name,
            "parent": queue.parent.path if queue.parent else "",
            "isLeaf": queue.leaf,
            "isManaged": not queue.dynamic,
            "maxResource": amounts(maximum(queue), zeros=True),
            "guaranteedResource": amounts(queue.guaranteed),
            "allocatedResource": amounts(used[queue]),
            "pendingResource": amounts(pending[queue]),
            "preemptingResource": amounts(stopping[queue]),
            "headroom": amounts(headroom, zeros=True),
            "absUsedCapacity": percentages(used[queue], maximum(queue)),
            "properties": queue.config.properties,
            "maxRunningApps": queue.max_apps or None,
            "runningApps": queue.running_apps,
            "currentPriority": -(2**31) if priority is None else priority,
            "sortingPolicy": properties.app_order if queue.leaf else "fair",
            "prioritySorting": properties.by_priority,
            "preemptionEnabled": properties.preemption != "disabled",
            "isPreemptionFence": properties.preemption == "fence",
            "preemptionDelay": _go_duration(properties.preemption_delay),
            "quotaPreemptionDelay": _go_duration(properties.quota_preemption_delay),
            "isPriorityFence": properties.priority_fence,
            "priorityOffset": properties.priority_offset,
            "childNames": list(queue.children),
            "children": [describe(child) for child in queue.children.values() if subtree],
        }
        if template and not queue.leaf:
            fields["template"] = present(
                {
                    "maxApplications": template.max_apps or None,
                    "maxResource": amounts(template.max, zeros=True),
                    "guaranteedResource": amounts(template.guaranteed),
                    "properties": template.properties,
                }
            )
        return present(fields)

    return describe(queue_at(source, path))


def _go_duration(seconds: float) -> str:
    minutes, rest = divmod(seconds, 60)
    hours, minutes = divmod(int(minutes), 60)
    if hours:
        return f"{hours}h{minutes}m{rest:g}s"
    return f"{minutes}m{rest:g}s" if minutes else f"{rest:g}s"
