"""A partition's figures for Prometheus."""

from collections import Counter

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.history.recorder import WAIT_BUCKETS
from raykorn.actors.core.queries.reports.common import amounts
from raykorn.actors.core.queries.reports.nodes import deciles
from raykorn.actors.core.queries.views import allocated_and_pending, by_queue
from raykorn.protocol.metrics import Count, Histogram, PartitionMetrics, QueueResources
from raykorn.protocol.resources import nonzero


def partition_metrics(source: RecordedPartition) -> PartitionMetrics:
    state, history = source.state, source.history
    apps = Counter((str(app.state).lower(), app.queue.path) for app in state.apps.values())
    active = sum(node.schedulable for node in state.nodes.by_name.values())
    return PartitionMetrics(
        queues=_queue_resources(source),
        applications=[Count(*key, value) for key, value in apps.items()],
        totals=[Count(*key, value) for key, value in history.counts.items()],
        active_nodes=active,
        draining_nodes=len(state.nodes.by_name) - active,
        node_usage={name: list(map(len, nodes)) for name, nodes in deciles(source).items()},
        waits=Histogram(list(WAIT_BUCKETS), history.waits, history.waited),
        latencies={
            "scheduling": history.latencies.passes.histogram(),
            "trynode": history.latencies.node_searches.histogram(),
            "trypreemption": history.latencies.preemption_plans.histogram(),
        },
    )


def _queue_resources(source: RecordedPartition) -> list[QueueResources]:
    state = source.state
    allocated, pending = allocated_and_pending(state)
    preempting = by_queue(state.stopping.values())
    queues = [state.tree.root]
    for queue in queues:
        queues += queue.children.values()
    return [
        QueueResources(
            path=queue.path,
            guaranteed=amounts(queue.guaranteed),
            max=amounts(queue.max if queue.parent else nonzero(state.nodes.capacity), zeros=True),
            allocated=amounts(allocated[queue]),
            pending=amounts(pending[queue]),
            preempting=amounts(preempting[queue]),
            max_apps=queue.max_apps,
        )
        for queue in queues
    ]
