"""When a job will start, found by running a copy of the partition ahead on a virtual clock.

In the copy every task runs to its limit, and nothing new arrives.
"""

from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from math import inf

from raykorn.actors.core.model.records import Request
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.queries.explain.room import could_ever_fit
from raykorn.actors.core.state import State
from raykorn.protocol import messages as m
from raykorn.protocol.views import Estimate

MAX_SIZE = 5000  # nodes, applications and asks together


def look_ahead(
    state: State, app: str, now: float, arrivals: Sequence[m.Message] = ()
) -> Iterator[Estimate | None]:
    """None after each pass, so that its caller can pause or give up. Then the estimate.

    `arrivals` are those of a job that has not been submitted.
    """
    if (first := state.bookings.promised) and first.request.app.id == app:
        yield Estimate(max(first.plan.start, now), booked=True)
    elif (
        len(state.nodes.by_name) + len(state.apps) + len(state.requests) + len(arrivals) > MAX_SIZE
    ):
        yield Estimate(None, "the cluster is too large or busy to look ahead")
    else:
        yield from _run(_copy(state, now, arrivals), app, now)


def _copy(state: State, now: float, arrivals: Sequence[m.Message]) -> Partition:
    copy = Partition(state.config, explains=False)
    for message in (*_snapshot(state), m.SnapshotEnd(), *arrivals):
        copy.handle(message, now)
    for booking in state.bookings.on_nodes.values():
        if (holder := copy.state.requests.get(booking.request.key)) and holder.lane:
            copy.backfill.book(holder, None, booking.made)
    return copy


def _run(copy: Partition, app: str, now: float) -> Iterator[Estimate | None]:
    shapes = [lane.line.shape for lane in copy.state.apps[app].lanes.values()]
    if not any(could_ever_fit(shape, copy.state.nodes) for shape in shapes):
        yield Estimate(None, "the present nodes could never hold it")
        return
    requests = copy.state.requests
    ends = sorted((max(r.ends, now), key) for key, r in requests.items() if r.granted)
    while True:
        yield None
        for said in copy.schedule(now):
            for grant in said.members if isinstance(said, m.GangGranted) else [said]:
                if isinstance(grant, m.Granted) and grant.key in requests:
                    if requests[grant.key].app.id == app:
                        yield Estimate(now)
                        return
                    heappush(ends, (requests[grant.key].ends, grant.key))
            if isinstance(said, m.Evict):
                heappush(ends, (now, said.key))
        due = copy.deadline()
        if (now := max(now, min(inf if due is None else due, ends[0][0] if ends else inf))) == inf:
            cause = "tasks that have no time limit" if ends else "more than other tasks' ends"
            yield Estimate(None, f"it waits for {cause}")
            return
        while ends and ends[0][0] <= now:
            copy.handle(m.Release(heappop(ends)[1]), now)


def admission(state: State, app: m.AddApp) -> m.Accepted | m.Rejected:
    """What the core would answer, with nothing changed."""
    copy = Partition(state.config)
    for message in (*_nodes(state), app):
        copy.handle(message, state.now)
    (answer,) = copy.state.out
    assert isinstance(answer, m.Accepted | m.Rejected)
    return answer


def _nodes(state: State) -> Iterator[m.Message]:
    for node in state.nodes.by_name.values():
        yield m.SetNode(node.name, node.capacity, node.labels, node.drained, "", node.taints)
        for key, (shape, _) in node.foreign.items():
            yield m.SetForeign(key, node.name, shape.resources, shape.tags)


def _snapshot(state: State) -> Iterator[m.Message]:
    yield m.UsageCheckpoint(state.trails.copy())
    yield from _nodes(state)
    for app in state.apps.values():
        yield m.AddApp(
            app.id, app.user, app.groups, app.queue.path, placed=True, keep=True, since=app.since
        )
        for request in app.requests.values():
            if (gang := request.gang) is None:
                yield _ask(request)
            elif gang.members[0] is request:
                yield m.AskGang(
                    list(map(_ask, gang.members)), gang.shape.same, gang.shape.same_required
                )


def _ask(request: Request) -> m.Ask:
    shape, node = request.shape, request.node.name if request.node else ""
    ask = m.Ask(request.key, request.app.id, shape.resources, request.priority, request.since)
    ask.selector, ask.required_node = shape.selector, shape.required_node
    ask.filter, ask.tags, ask.max_runtime, ask.gang_id = (
        shape.filter,
        shape.tags,
        request.limit,
        request.unit,
    )
    ask.preemptible, ask.may_preempt = request.preemptible, request.may_preempt
    ask.node, ask.nominated_node = (node, "") if request.granted else ("", node)
    ask.devices, ask.leaving = request.devices, request.leaving
    return ask
