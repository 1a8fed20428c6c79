"""Events, in the JSON of YuniKorn's REST API."""

from raykorn.actors.core.history.events import Event
from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.queries.reports.common import amounts, nanoseconds, present
from raykorn.protocol.actor_calls import Json


def batch(source: RecordedPartition, start: int | None, count: int) -> Json:
    """With no start, from the oldest that is kept."""
    kept = source.history.events
    events = kept.since(kept.lowest_id if start is None else start, count)
    return {
        "LowestID": kept.lowest_id,
        "HighestID": max(kept.next_id - 1, 0),
        "EventRecords": list(map(_record, events)),
    }


def _record(event: Event) -> Json:
    moment, (subject, change, detail), id, reference, resources, text = event
    quantities = {name: {"value": n} for name, n in amounts(resources or {}).items()}
    fields = {
        "type": int(subject),
        "objectID": id,
        "message": text,
        "timestampNano": nanoseconds(moment),
        "eventChangeType": int(change),
        "eventChangeDetail": int(detail) or None,
        "referenceID": reference,
    }
    return present(fields) | {"resource": present({"resources": quantities})}
