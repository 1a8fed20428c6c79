"""Recounts a partition from its records, for tests and for `raykorn audit`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from raykorn.actors.core.model.ledger import book
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.policies.fair_share import Trail
from raykorn.actors.core.state import State
from raykorn.protocol.resources import MILLI, exceeding, nonzero


def violations(partition: Partition) -> list[str]:
    state = partition.state
    return [*_usage(state), *_nodes(state), *_records(partition)]


def _differ(owner: str, kept: Mapping[str, int], counted: Mapping[str, int]) -> Iterator[str]:
    if nonzero(kept) != nonzero(counted):
        yield f"{owner} is booked at {nonzero(kept)}, but holds {nonzero(counted)}"


def _usage(state: State) -> Iterator[str]:
    used: dict[Quota, Counter[str]] = defaultdict(Counter)
    running: Counter[Quota] = Counter()
    remembered: dict[Trail, Counter[str]] = defaultdict(Counter)
    for app in state.apps.values():
        own: Counter[str] = Counter()
        for request in app.requests.values():
            if request.node:
                own.update(request.shape.resources)
        yield from _differ(f"application {app.id}", app.used, own)
        if own and not app.has_slot:
            yield f"application {app.id} runs without a slot"
        for trail in app.trails:
            remembered[trail].update(own)
        for quota in app.quotas:
            used[quota].update(own)
            running[quota] += app.has_slot
    for trail, counted in remembered.items():
        yield from _differ("a fair share's memory", trail.used, counted)
    for queue in state.tree.by_path.values():
        for quota in (queue, *queue.accounts.values()):
            yield from _differ(quota.title, quota.used, used[quota])
            if quota.running != running[quota]:
                yield f"{quota.title} counts {quota.running} running jobs, not {running[quota]}"


def _nodes(state: State) -> Iterator[str]:
    for node in state.nodes.by_name.values():
        used: Counter[str] = Counter()
        gpus: Counter[str] = Counter()
        ours = [(request.shape, request.devices) for request in node.requests.values()]
        for shape, devices in [*ours, *node.foreign.values()]:
            used.update(shape.resources)
            gpus.update({str(device): min(shape.gpu, MILLI) for device in devices})
        booked = {name: node.capacity.get(name, 0) - free for name, free in node.free.items()}
        yield from _differ(f"node {node.name}", booked, used)
        by_device = {str(device): use for device, use in node.gpu_use.items()}
        yield from _differ(f"the GPU use of node {node.name}", by_device, gpus)
        for key, request in node.requests.items():
            if state.requests.get(key) is not request:
                yield f"node {node.name} holds {key}, which has ended"
        if (holder := node.reserved_for) and state.reservations.get(holder.key) is not node:
            yield f"node {node.name} is reserved for {holder.key}, which does not know it"


def _records(partition: Partition) -> Iterator[str]:
    state, claims = partition.state, partition.preemption.claims.held
    if len(state.requests) != sum(len(app.requests) for app in state.apps.values()):
        yield "the applications do not hold exactly the partition's asks"
    for key, request in state.requests.items():
        node = request.node
        if node and (request.lane or state.nodes.by_name.get(node.name) is not node):
            yield f"{key} holds room on {node.name}, but still waits or the node is gone"
        if bool(node) != (request.granted or request in claims):
            yield f"{key} holds room without a grant or a claim, or the reverse"
        if not (node or request.lane or request.gang or request.task_group):
            yield f"{key} neither waits nor runs"
    for key in [*state.leaving, *state.reservations, *(request.key for request in claims)]:
        if key not in state.requests:
            yield f"{key} has ended, but is still leaving, reserving or claiming"
    for booking in state.bookings:
        if not booking.request.lane:
            yield f"{booking.request.key} no longer waits, but has a booking"
    for app in state.apps.values():
        for member in (member for unit in app.units.values() for member in unit.members):
            if member.leaving or not member.node:
                yield f"{member.key} no longer runs, but counts as one of its gang"
    for queue in state.tree.by_path.values():
        waiting = (r.key for line in queue.lines.values() for lane in line.lanes for r in lane)
        yield from (
            f"{key} has ended, but still waits" for key in waiting if key not in state.requests
        )


def overgrants(partition: Partition, keys: Iterable[str]) -> list[str]:
    """Of the grants of the latest pass, those that left something above its limit."""
    claims, found = partition.preemption.claims.held, []
    for claim in claims:  # a claim is charged beyond the limits until its victims have left
        book(claim, -1)
    for key in keys:
        request = partition.state.requests[key]
        node = request.node
        assert node
        for name, _ in request.shape.items:
            over = [q.title for q in request.app.limits if name in exceeding(q.used, q.max)]
            over += [f"node {node.name}"] * (node.free[name] < 0)
            found += [f"the grant of {key} took {title} over its {name}" for title in over]
        if any(node.gpu_use[device] > MILLI for device in request.devices):
            found.append(f"the grant of {key} overfilled a GPU of node {node.name}")
        if not node.suits(request.shape):
            found.append(f"node {node.name} does not suit {key}")
    for claim in claims:
        book(claim, +1)
    return found
