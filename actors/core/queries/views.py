"""The partition as Raykorn's own API and CLI show it."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from raykorn.actors.core.model.nodes import Node
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.protocol.resources import MILLI, Resources, in_units, nonzero, total
from raykorn.protocol.views import NodeView, QueueView, Sample

ByQueue = dict[Queue, Counter[str]]


def queue_views(state: PartitionState) -> list[QueueView]:
    """Depth first, each parent before its children."""
    used, pending = allocated_and_pending(state)
    return [
        QueueView(
            name=queue.path,
            leaf=queue.leaf,
            dynamic=queue.dynamic,
            draining=queue.draining,
            guaranteed=in_units(queue.guaranteed),
            max=in_units(queue.max if queue.parent else nonzero(state.nodes.capacity)),
            used=in_units(used[queue]),
            pending=in_units(pending[queue]),
            running_jobs=queue.running_apps,
            waiting_jobs=queue.total_apps - queue.running_apps,
            max_jobs=queue.max_apps or None,
        )
        for queue in sorted(state.tree.by_path.values(), key=lambda queue: queue.path.split("."))
    ]


def node_views(state: PartitionState, offset: int, limit: int) -> list[NodeView]:
    by_name = state.nodes.by_name
    return [node_view(state, by_name[name]) for name in sorted(by_name)[offset : offset + limit]]


def node_view(state: PartitionState, node: Node) -> NodeView:
    granted, holder = granted_on(state, node), state.nodes.reserved_for(node)
    on_device: dict[int, dict[str, None]] = defaultdict(dict)  # each is an ordered set of job ids
    for request in granted:
        for device in request.devices:
            on_device[device][job_of(request)] = None
    return NodeView(
        name=node.name,
        drained=not node.schedulable,
        labels=node.labels,
        capacity=in_units(node.capacity),
        used=in_units(held(granted)),
        foreign=in_units(total(one.shape.resources for one in node.foreign.values())),
        gpus=[min(node.gpu_use[device] / MILLI, 1.0) for device in node.gpus],
        tasks=len(granted),
        reserved_for=holder.app.id if holder else None,
        queues={q.path: in_units(n) for q, n in by_queue(granted).items() if q.leaf},
        gpu_jobs=[list(on_device[device]) for device in node.gpus],
    )


def granted_on(state: PartitionState, node: Node) -> list[Request]:
    return [request for request in state.ledger.requests_on(node) if request.granted]


def job_of(request: Request) -> str:
    """On Kubernetes this differs from its application's id."""
    return request.key.partition(".")[0]


def sample(state: PartitionState, now: float) -> Sample:
    """It looks at no ask, so it is cheap enough to take often."""
    leaves = sorted(state.ledger.busy_leaves(), key=lambda leaf: leaf.serial)
    return Sample(
        now,
        len(state.apps),
        sum(len(state.ledger.requests_on(node)) for node in state.nodes.by_name.values()),
        in_units(nonzero(state.nodes.capacity)),
        {leaf.path: in_units(nonzero(leaf.used)) for leaf in leaves},
    )


def allocated_and_pending(state: PartitionState) -> tuple[ByQueue, ByQueue]:
    """What has been granted in each queue, and what has not. It looks at no ask that waits."""
    nominated = by_queue(state.nominated)
    allocated: ByQueue = {}
    requested: ByQueue = defaultdict(Counter)
    for queue in reversed(state.tree.by_path.values()):  # children before their parents
        own = requested[queue]
        for size, count in queue.requested.items():
            for name, amount in size:
                own[name] += count * amount
        if queue.parent:
            requested[queue.parent].update(own)
        allocated[queue] = Counter(nonzero(queue.used))
        if queue in nominated:
            allocated[queue] -= nominated[queue]
        own -= allocated[queue]
    return allocated, requested


def held(requests: Iterable[Request]) -> Resources:
    return total(request.shape.resources for request in requests)


def by_queue(requests: Iterable[Request]) -> ByQueue:
    """The resources of these requests in each queue. A request counts in its leaf and all above."""
    sums: ByQueue = defaultdict(Counter)
    for (leaf, shape), count in Counter((r.app.queue, r.shape) for r in requests).items():
        for queue in leaf.chain:
            for name, amount in shape.items:
                sums[queue][name] += count * amount
    return sums
