"""Applications, in the JSON of YuniKorn's REST API."""

from collections.abc import Mapping

from raykorn.actors.core.history.applications import AppHistory
from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.model.records import App
from raykorn.actors.core.policies.node_reservations import NodeReservations
from raykorn.actors.core.queries.reports.common import (
    PAGE_SIZE,
    amounts,
    nanoseconds,
    present,
    queue_at,
    request_info,
)
from raykorn.actors.core.queries.views import held
from raykorn.actors.core.queries.why import Explainer
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.errors import NotFound, quote


def one(source: RecordedPartition, id: str, queue: str) -> Json:
    history, leaf = source.history, queue_at(source, queue).path if queue else ""
    record = history.active.get(id) or history.ended.get(id) or history.rejected.get(id)
    if record is None or leaf not in ("", record.queue):
        raise NotFound(f"no application {quote(id)}")
    return _describe(source, record, Explainer(source.partition))


def ids(source: RecordedPartition, state: str, queue: str, status: str) -> list[str]:
    leaf = queue_at(source, queue).path if queue else ""
    return [
        id
        for id, record in _records(source, state).items()
        if leaf in ("", record.queue) and status in ("", record.states[-1][1].lower())
    ]


def page(source: RecordedPartition, state: str, ids: list[str]) -> tuple[list[Json], int]:
    """The first of these that are still in that state, and how many of the ids that took."""
    explainer, records, apps = (
        Explainer(source.partition),
        _records(source, state),
        source.state.apps,
    )
    described: list[Json] = []
    size = 0
    for taken, id in enumerate(ids):
        if size >= PAGE_SIZE:
            return described, taken
        if record := records.get(id):
            described.append(_describe(source, record, explainer))
            size += 1 + (len(apps[id].requests) if id in apps else 0)
    return described, len(ids)


def _records(source: RecordedPartition, state: str) -> Mapping[str, AppHistory]:
    history = source.history
    return {"active": history.active, "completed": history.ended, "rejected": history.rejected}[
        state
    ]


def _describe(source: RecordedPartition, record: AppHistory, explainer: Explainer) -> Json:
    request, (last_change, state) = record.request, record.states[-1]
    is_active = source.history.active.get(request.id) is record
    if app := source.state.apps[request.id] if is_active else None:
        record.note_usage(app)
    fields: Json = {
        "applicationID": request.id,
        "partition": source.state.config.name,
        "queueName": record.queue,
        "user": request.user,
        "groups": request.groups or [request.user],
        "submissionTime": nanoseconds(record.states[0][0]),
        "applicationState": state,
        "rejectedMessage": record.rejection,
        "stateLog": [
            {"time": nanoseconds(at), "applicationState": s} for at, s in record.states[1:]
        ],
        "maxUsedResource": amounts(record.peak),
        "placeholderData": [
            {
                "taskGroupName": one.group,
                "count": one.count,
                "minResource": amounts(one.size),
                "replaced": one.replaced,
                "timedout": one.timed_out,
            }
            for one in record.placeholders.values()
        ],
    }
    if app:
        return present(fields | _holdings(source, app, explainer))
    return present(fields | {"finishedTime": nanoseconds(last_change)})


def _holdings(source: RecordedPartition, app: App, explainer: Explainer) -> Json:
    granted = [request for request in app.requests.values() if request.granted]
    waiting = [request for request in app.requests.values() if not request.granted]
    backlog, reserved_nodes = (
        source.partition.backlog,
        source.partition.policies[NodeReservations].nodes,
    )
    reserved = [request for request in waiting if request.key in reserved_nodes]
    asks = list(map(request_info, waiting))
    for ask, request in zip(asks, waiting, strict=True):
        if request in backlog and (reason := explainer.summary(backlog.class_of(request))):
            ask["allocationLog"] = [{"message": reason, "count": 1}]
    return {
        "usedResource": amounts(held(granted)),
        "pendingResource": amounts(held(waiting)),
        "requests": asks,
        "allocations": list(map(request_info, granted)),
        "hasReserved": bool(reserved),
        "reservations": [request.key for request in reserved],
        "maxRequestPriority": backlog.pending_app(app).priority,
    }
