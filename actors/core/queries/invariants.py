"""Recounts a partition from its records, for tests and for `raykorn audit`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Meter, Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.partition import Partition
from raykorn.protocol.resources import MILLI, exceeding, nonzero


def violations(partition: Partition) -> list[str]:
    state = partition.state
    of_policies = (found for policy in partition.policies for found in policy.violations())
    return [*_quota_usage(state), *_node_usage(state), *_requests(partition), *of_policies]


def overgrants(partition: Partition, keys: Iterable[str]) -> list[str]:
    """Which of these grants, all from the latest pass, left something above its limit."""
    state = partition.state
    with state.ledger.trial() as trial:
        # A nomination is charged beyond the limits until its victims have stopped.
        trial.release(partition.nominations.nodes)
        return [found for key in keys for found in _overgrants(state.requests[key])]


def _overgrants(request: Request) -> Iterator[str]:
    key, node = request.key, request.node
    assert node
    for name, _ in request.shape.items:
        for quota in request.app.limits:
            if name in exceeding(quota.used, quota.max):
                yield f"the grant of {key} took {quota.title} over its {name}"
        if node.free[name] < 0:
            yield f"the grant of {key} took node {node.name} over its {name}"
    if any(node.gpu_use[device] > MILLI for device in request.devices):
        yield f"the grant of {key} overfilled a GPU of node {node.name}"
    if not node.suits(request.shape):
        yield f"node {node.name} does not suit {key}"


def _compare(owner: str, charged: Mapping[str, int], counted: Mapping[str, int]) -> Iterator[str]:
    if nonzero(charged) != nonzero(counted):
        yield f"{owner} is charged {nonzero(charged)}, but holds {nonzero(counted)}"


def _quota_usage(state: PartitionState) -> Iterator[str]:
    """Each application's, quota's and meter's usage is the sum of its requests."""
    used: dict[Quota, Counter[str]] = defaultdict(Counter)
    running: Counter[Quota] = Counter()
    metered: dict[Meter, Counter[str]] = defaultdict(Counter)
    for app in state.apps.values():
        own: Counter[str] = Counter()
        for request in app.requests.values():
            if request.node:
                own.update(request.shape.resources)
        yield from _compare(f"application {app.id}", app.used, own)
        if own and not app.counts_as_running:
            yield f"application {app.id} holds resources, but does not count as running"
        for meter in app.meters:
            metered[meter].update(own)
        for quota in app.quotas:
            used[quota].update(own)
            running[quota] += int(app.counts_as_running)
    for meter, counted in metered.items():
        yield from _compare("a policy's meter", meter.used, counted)
    for queue in state.tree.by_path.values():
        for quota in (queue, *queue.user_quotas.values()):
            yield from _compare(quota.title, quota.used, used[quota])
            if (count := quota.running_apps) != running[quota]:
                yield f"{quota.title} counts {count} running jobs, not {running[quota]}"


def _node_usage(state: PartitionState) -> Iterator[str]:
    """Each node's and GPU's usage is the sum of what is on it."""
    for node in state.nodes.by_name.values():
        used: Counter[str] = Counter()
        gpus: Counter[str] = Counter()
        requests = state.ledger.requests_on(node)
        ours = [(request.shape, request.devices) for request in requests]
        for shape, devices in [*ours, *(foreign[:2] for foreign in node.foreign.values())]:
            used.update(shape.resources)
            gpus.update({str(device): min(shape.gpu, MILLI) for device in devices})
        charged = {name: node.capacity.get(name, 0) - free for name, free in node.free.items()}
        yield from _compare(f"node {node.name}", charged, used)
        by_device = {str(device): use for device, use in node.gpu_use.items()}
        yield from _compare(f"the GPU use of node {node.name}", by_device, gpus)
        for request in requests:
            if state.requests.get(request.key) is not request:
                yield f"node {node.name} holds {request.key}, which has ended"


def _requests(partition: Partition) -> Iterator[str]:
    """Each request is in exactly one state, and nothing refers to one that has ended."""
    state, backlog, nominated = partition.state, partition.backlog, partition.nominations.nodes
    if len(state.requests) != sum(len(app.requests) for app in state.apps.values()):
        yield "the applications do not hold exactly the partition's asks"
    for key, request in state.requests.items():
        node, waits = request.node, request in backlog
        if node and (waits or state.nodes.by_name.get(node.name) is not node):
            yield f"{key} is charged to {node.name}, but still waits or the node is gone"
        if bool(node) != (request.granted or request in nominated):
            yield f"{key} is charged without a grant or a nomination, or the reverse"
        in_a_slot = request in partition.successors
        if waits and in_a_slot:
            yield f"{key} is a successor, but still waits"
        if not (node or waits or in_a_slot or request.pending_gang or request.task_group):
            yield f"{key} neither waits nor runs"
    for key in [*state.stopping, *(request.key for request in nominated)]:
        if key not in state.requests:
            yield f"{key} has ended, but is still stopping or nominated"
    for request in backlog.requests():
        if request.key not in state.requests:
            yield f"{request.key} has ended, but still waits"
    for app in state.apps.values():
        for gang in app.running_gangs.values():
            for member in gang.members:
                if member.stopping or not member.node:
                    yield f"{member.key} no longer runs, but counts as one of its gang"
