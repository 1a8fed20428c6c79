"""The core's decisions as parts of tasks' traces."""

from collections import defaultdict
from collections.abc import Iterator

from raykorn.protocol import messages as m
from raykorn.tracing.spans import ALLOCATE, PREEMPTED, PREEMPTING, Attributes, SpanRecord, task_of


def spans_of(decisions: list[m.Message], now: float) -> Iterator[SpanRecord]:
    victims: dict[str, list[str]] = defaultdict(list)  # their keys, by what evicted them
    for message in decisions:
        match message:
            case m.Inherited():
                yield _allocation(message, message.named_at, successor=True)
            case m.Granted():
                yield _allocation(message, now)
            case m.GangGranted():
                yield from (_allocation(member, now) for member in message.members)
            case m.Evict(cause=m.Cause.PREEMPTED):
                victims[message.by].append(message.key)
            case m.Nominated() if evicted := victims.pop(message.key, None):
                attributes: Attributes = {
                    "victims": ", ".join(map(task_of, evicted)),
                    "node": message.node,
                }
                yield SpanRecord(
                    message.key, PREEMPTING, now, None, attributes, links=tuple(evicted)
                )
                by: Attributes = {"by": task_of(message.key), "node": message.node}
                yield from (
                    SpanRecord(key, PREEMPTED, now, None, by, links=(message.key,))
                    for key in evicted
                )
    for cause, evicted in victims.items():  # these were evicted for a lowered maximum
        yield from (SpanRecord(key, PREEMPTED, now, None, {"by": cause}) for key in evicted)


def _allocation(grant: m.Granted, at: float, successor: bool = False) -> SpanRecord:
    attributes: Attributes = {"node": grant.node}
    if grant.devices:
        attributes["gpus"] = ",".join(map(str, grant.devices))
    if successor:
        attributes["successor"] = True
    return SpanRecord(grant.key, ALLOCATE, at, at if successor else None, attributes)
