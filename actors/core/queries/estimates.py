"""When a job will start, found by running a copy of the partition ahead on a virtual clock.

In the copy every task runs to its time limit, or as long as is predicted, and nothing new arrives.
The copy runs the same policies as the original, so an estimate allows for every one of them.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from math import inf

from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.pending.obstacles.never_fits import could_ever_fit
from raykorn.actors.core.policies.backfill.policy import Backfill
from raykorn.actors.core.policies.runtimes.policy import LearnedRuntimes
from raykorn.protocol import messages as m
from raykorn.protocol.views import Estimate

MAX_SIZE = 5000  # nodes, applications and asks together


def look_ahead(
    partition: Partition, app: str, now: float, arrivals: Sequence[m.Message] = ()
) -> Iterator[Estimate | None]:
    """Yields None after each pass, so that the caller can pause or give up, and then the estimate.

    `arrivals` are the messages of a job that has not been submitted.
    """
    state, reservations = partition.state, partition.policies[Backfill].reservations
    planned = reservations.planned
    if planned and planned.holder.app.id != app:
        planned = None
    size = len(state.nodes.by_name) + len(state.apps) + len(state.requests) + len(arrivals)
    if planned and (size > MAX_SIZE or not planned.forecast.is_guess):
        # A guessed plan has a margin in it, so looking ahead is better where that is possible.
        is_guess = planned.forecast.is_guess
        yield Estimate(max(planned.plan.start, now), booked=not is_guess, guess=is_guess)
    elif size > MAX_SIZE:
        yield Estimate(None, "the cluster is too large or busy to look ahead")
    else:
        yield from _run_until_granted(_copy(partition, now, arrivals), app, now)


def admission(partition: Partition, app: m.AddApp) -> m.Accepted | m.Rejected:
    """What the core would answer to a new application, with nothing changed."""
    state = partition.state
    copy = Partition(state.config)
    for message in (*_node_messages(state), app):
        copy.handle(message, state.now)
    (answer,) = copy.state.outbox
    assert isinstance(answer, m.Accepted | m.Rejected)
    return answer


def _copy(original: Partition, now: float, arrivals: Sequence[m.Message]) -> Partition:
    copy = Partition(original.state.config, explains=False)
    for message in (*_snapshot(original.state), m.SnapshotEnd(), *arrivals):
        copy.handle(message, now)
    for policy in copy.policies:
        policy.copy_from(original.policies[type(policy)])
    return copy


def _run_until_granted(copy: Partition, app: str, now: float) -> Iterator[Estimate | None]:
    state, requests = copy.state, copy.state.requests
    groups = copy.backlog.groups_of(state.apps[app])
    if not any(could_ever_fit(state, group.ask_class.shape) for group in groups):
        yield Estimate(None, "the present nodes could never hold it")
        return
    # A heap of when each allocation ends.
    predicted_end, is_guess = copy.policies[LearnedRuntimes].predicted_end, False
    ends = sorted(
        (max(predicted_end(r, now), now), key) for key, r in requests.items() if r.granted
    )
    while True:
        yield None
        for decision in copy.schedule(now):
            for grant in decision.members if isinstance(decision, m.GangGranted) else [decision]:
                if isinstance(grant, m.Granted) and grant.key in requests:
                    if requests[grant.key].app.id == app:
                        yield Estimate(now, guess=is_guess)
                        return
                    heappush(ends, (predicted_end(requests[grant.key], now), grant.key))
            if isinstance(decision, m.Evict):
                heappush(ends, (now, decision.key))
        now = max(now, copy.next_event_time(ends[0][0] if ends else inf))
        if now == inf:
            if ends:
                yield Estimate(None, "it waits for tasks that have no time limit")
            else:
                yield Estimate(None, "it would still be blocked after every other task had ended")
            return
        while ends and ends[0][0] <= now:
            _, key = heappop(ends)
            is_guess |= key in requests and now < requests[key].ends_by
            copy.handle(m.Release(key), now)


def _node_messages(state: PartitionState) -> Iterator[m.Message]:
    for node in state.nodes.by_name.values():
        yield m.SetNode(
            node.name, node.capacity, node.labels, node.drained, "", node.taints, node.drain_at
        )
        if node.volumes.limits:
            yield m.SetVolumeLimits(node.name, dict(node.volumes.limits))
        for key, (shape, _, _) in node.foreign.items():
            yield m.SetForeign(key, node.name, shape.resources, shape.tags, shape.volumes)


def _snapshot(state: PartitionState) -> Iterator[m.Message]:
    """The messages that would give a new partition the same nodes, applications and requests."""
    yield from _node_messages(state)
    for app in state.apps.values():
        yield m.AddApp(
            app.id,
            app.user,
            app.groups,
            app.queue.path,
            placed=True,
            keep=True,
            since=app.submitted_at,
            programs=app.programs,
        )
        for request in app.requests.values():
            if (gang := request.pending_gang) is None:
                yield _as_ask(request)
            elif gang.members[0] is request:
                members = list(map(_as_ask, gang.members))
                shape = gang.shape
                yield m.AskGang(members, shape.same_label, shape.same_required, shape.prefers_even)


def _as_ask(request: Request) -> m.Ask:
    shape, node = request.shape, request.node.name if request.node else ""
    return m.Ask(
        request.key,
        request.app.id,
        shape.resources,
        priority=request.priority,
        since=request.since,
        selector=shape.selector,
        required_node=shape.required_node,
        preemptible=request.preemptible,
        may_preempt=request.may_preempt,
        node=node if request.granted else "",
        nominated_node="" if request.granted else node,
        devices=request.devices,
        stopping=request.stopping,
        filter=shape.filter,
        tags=shape.tags,
        volumes=shape.volumes,
        max_runtime=request.max_runtime,
        gang_id=request.gang_id,
    )
