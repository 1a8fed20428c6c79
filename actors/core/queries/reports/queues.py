from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.queries.reports.common import amounts, percentages, present, queue_at
from raykorn.actors.core.queries.views import by_queue
from raykorn.actors.core.recorded_partition import RecordedPartition
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.resources import Resources, nonzero


def queue(source: RecordedPartition, path: str, subtree: bool) -> Json:
    state = source.state
    used = by_queue(request for request in state.requests.values() if request.granted)
    pending = by_queue(request for request in state.requests.values() if not request.granted)
    leaving = by_queue(state.leaving.values())

    def maximum(queue: Queue) -> Resources:
        return queue.max if queue.parent else nonzero(state.nodes.capacity)

    def describe(queue: Queue) -> Json:
        policy, template = queue.policy, queue.template
        room: Resources = {}
        for above in queue.chain:
            for name, most in maximum(above).items():
                room[name] = min(room.get(name, most), most - used[above][name])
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
            "preemptingResource": amounts(leaving[queue]),
            "headroom": amounts(room, zeros=True),
            "absUsedCapacity": percentages(used[queue], maximum(queue)),
            "properties": queue.config.properties,
            "maxRunningApps": queue.max_apps or None,
            "runningApps": queue.running,
            "currentPriority": -(2**31) if queue.priority is None else queue.priority,
            "sortingPolicy": policy.app_order if queue.leaf else "fair",
            "prioritySorting": policy.by_priority,
            "preemptionEnabled": policy.preemption != "disabled",
            "isPreemptionFence": policy.preemption == "fence",
            "preemptionDelay": _go_duration(policy.preemption_delay),
            "quotaPreemptionDelay": _go_duration(policy.quota_delay),
            "isPriorityFence": policy.priority_fence,
            "priorityOffset": policy.priority_offset,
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
    return f"{hours}h" * bool(hours) + f"{minutes}m" * bool(hours or minutes) + f"{rest:g}s"
