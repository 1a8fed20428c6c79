"""The partition as users see it."""

from collections import Counter, defaultdict

from raykorn.actors.core.queues import Queue
from raykorn.actors.core.records import Request
from raykorn.actors.core.state import State
from raykorn.protocol.resources import MILLI, Resources, in_units, nonzero, total
from raykorn.protocol.views import NodeView, QueueView


def queue_views(state: State) -> list[QueueView]:
    """Depth first, each parent before its children."""
    used: dict[Queue, Counter[str]] = defaultdict(Counter)
    pending: dict[Queue, Counter[str]] = defaultdict(Counter)
    for app in state.apps.values():
        for books, granted in ((used, True), (pending, False)):
            amounts = _sum(app.requests, granted)
            for queue in app.queue.chain:
                books[queue].update(amounts)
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
            running_jobs=queue.running,
            waiting_jobs=queue.apps - queue.running,
            max_jobs=queue.max_apps or None,
        )
        for queue in sorted(state.tree.by_path.values(), key=lambda queue: queue.path.split("."))
    ]


def node_views(state: State) -> list[NodeView]:
    return [
        NodeView(
            name=name,
            drained=node.drained,
            labels=node.labels,
            capacity=in_units(node.capacity),
            used=in_units(_sum(node.requests, granted=True)),
            foreign=in_units(total(shape.resources for shape, _ in node.foreign.values())),
            gpus=[min(node.gpu_use[device] / MILLI, 1.0) for device in node.gpus],
            tasks=sum(request.granted for request in node.requests.values()),
            reserved_for=node.reserved_for.app.id if node.reserved_for else None,
        )
        for name, node in sorted(state.nodes.by_name.items())
    ]


def _sum(requests: dict[str, Request], granted: bool) -> Resources:
    return total(r.shape.resources for r in requests.values() if r.granted == granted)
