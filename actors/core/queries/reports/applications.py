from collections import Counter

from raykorn.actors.core.history import Story
from raykorn.actors.core.model.records import App
from raykorn.actors.core.queries.explain.explainer import Explainer
from raykorn.actors.core.queries.reports.common import (
    amounts,
    nanoseconds,
    present,
    queue_at,
    request_info,
)
from raykorn.actors.core.queries.views import held
from raykorn.actors.core.recorded_partition import RecordedPartition
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.errors import NotFound, quote


def one(source: RecordedPartition, id: str, queue: str) -> Json:
    history, leaf = source.history, queue_at(source, queue).path if queue else ""
    story = history.stories.get(id) or history.ended.get(id) or history.rejected.get(id)
    if story is None or leaf not in ("", story.queue):
        raise NotFound(f"no application {quote(id)}")
    return _describe(source, story, Explainer(source.state))


def several(source: RecordedPartition, state: str, queue: str, status: str) -> list[Json]:
    history, leaf = source.history, queue_at(source, queue).path if queue else ""
    stories = {"active": history.stories, "completed": history.ended, "rejected": history.rejected}
    explainer = Explainer(source.state)
    return [
        _describe(source, story, explainer)
        for story in stories[state].values()
        if leaf in ("", story.queue) and status in ("", story.states[-1][1].lower())
    ]


def _describe(source: RecordedPartition, story: Story, explainer: Explainer) -> Json:
    request, (last_change, state) = story.request, story.states[-1]
    fields: Json = {
        "applicationID": request.id,
        "partition": source.state.config.name,
        "queueName": story.queue,
        "user": request.user,
        "groups": request.groups or [request.user],
        "submissionTime": nanoseconds(story.states[0][0]),
        "applicationState": state,
        "rejectedMessage": story.rejection,
        "stateLog": [
            {"time": nanoseconds(at), "applicationState": s} for at, s in story.states[1:]
        ],
    }
    if source.history.stories.get(request.id) is story:
        return present(fields | _holdings(source, source.state.apps[request.id], explainer))
    return present(fields | {"finishedTime": nanoseconds(last_change)})


def _holdings(source: RecordedPartition, app: App, explainer: Explainer) -> Json:
    granted = [request for request in app.requests.values() if request.granted]
    waiting = [request for request in app.requests.values() if not request.granted]
    reserved = [request for request in waiting if request.key in source.state.reservations]
    placeholders = Counter((r.task_group, r.shape) for r in app.requests.values() if r.placeholder)
    asks = list(map(request_info, waiting))
    for ask, request in zip(asks, waiting, strict=True):
        if request.lane and (reason := explainer.summary(request.lane.line)):
            ask["allocationLog"] = [{"message": reason, "count": 1}]
    return {
        "usedResource": amounts(held(granted)),
        "pendingResource": amounts(held(waiting)),
        "requests": asks,
        "allocations": list(map(request_info, granted)),
        "hasReserved": bool(reserved),
        "reservations": [request.key for request in reserved],
        "maxRequestPriority": app.priority,
        "placeholderData": [
            {"taskGroupName": group, "count": count, "minResource": amounts(shape.resources)}
            for (group, shape), count in placeholders.items()
        ],
    }
