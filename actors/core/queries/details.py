"""One queue or one node in full. Neither looks at an ask that waits."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import asdict

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.queries.views import granted_on, held, job_of, node_view, queue_views
from raykorn.protocol.errors import NotFound, quote
from raykorn.protocol.queues.properties import PROPERTIES
from raykorn.protocol.resources import in_units
from raykorn.protocol.views import (
    Allocation,
    NodeDetails,
    QueueAcl,
    QueueDetails,
    QueueLimit,
    QueueProperty,
)
from raykorn.tracing.spans import task_of

MAX_LISTED = 1000


def of_node(state: PartitionState, name: str) -> NodeDetails:
    if (node := state.nodes.by_name.get(name)) is None:
        raise NotFound(f"no node {quote(name)}")
    granted = sorted(granted_on(state, node), key=lambda request: not request.devices)
    return NodeDetails(node_view(state, node), list(map(_allocation, granted[:MAX_LISTED])))


def _allocation(request: Request) -> Allocation:
    state = "placeholder" if request.placeholder else "granted"
    return Allocation(
        task=task_of(request.key),
        job=job_of(request),
        user=request.app.user,
        queue=request.app.queue.path,
        resources=in_units(request.shape.resources),
        gpus=request.devices,
        since=request.since,
        state="stopping" if request.stopping else state,
    )


def of_queue(state: PartitionState, path: str) -> QueueDetails:
    if (queue := state.tree.by_path.get(path)) is None:
        raise NotFound(f"no queue {quote(path)}")
    views = {view.name: view for view in queue_views(state)}
    chain = queue.chain[::-1]
    return QueueDetails(
        queue=views[path],
        above=[views[above.path] for above in chain[:-1]],
        children=[views[child] for child in sorted(queue.children)[:MAX_LISTED]],
        child_count=len(queue.children),
        policies=asdict(queue.properties),
        properties=list(_properties(queue)),
        limits=[limit for one in chain for limit in _limits(one)],
        acls=[acl for one in chain for acl in _acls(one)],
        users={user: in_units(held(own)) for user, own in _by_user(state, queue).items()},
    )


def _properties(queue: Queue) -> Iterator[QueueProperty]:
    """Some are not inherited, so one from above counts only if it has the same effect here."""
    for name, (field, _) in PROPERTIES.items():
        source = next((one for one in queue.chain if name in one.config.properties), None)
        if source and getattr(source.properties, field) == getattr(queue.properties, field):
            yield QueueProperty(name, source.config.properties[name], source.path)


def _limits(queue: Queue) -> Iterator[QueueLimit]:
    for kind, limits in (("user", queue.config.user_limits), ("group", queue.config.group_limits)):
        for name, limit in limits.items():
            yield QueueLimit(queue.path, kind, name, in_units(limit.max), limit.max_apps or None)


def _acls(queue: Queue) -> Iterator[QueueAcl]:
    for kind, acl in (("submit", queue.config.submit_acl), ("admin", queue.config.admin_acl)):
        if acl.everyone or acl.users or acl.groups:
            yield QueueAcl(queue.path, kind, acl.everyone, acl.users, acl.groups)


def _by_user(state: PartitionState, queue: Queue) -> dict[str, list[Request]]:
    found, leaves = defaultdict(list), set(queue.leaves())
    for node in state.nodes.by_name.values():
        for request in granted_on(state, node):
            if request.app.queue in leaves:
                found[request.app.user].append(request)
    return found
