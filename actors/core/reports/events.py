from raykorn.actors.core.desk import Desk
from raykorn.actors.core.history import Event
from raykorn.actors.core.reports.common import Json, amounts, nanoseconds, present


def batch(source: Desk, start: int | None, count: int) -> Json:
    """With no start, from the oldest that is kept."""
    history = source.history
    events = history.events(history.lowest_id if start is None else start, count)
    return {
        "LowestID": history.lowest_id,
        "HighestID": max(history.next_id - 1, 0),
        "EventRecords": list(map(_record, events)),
    }


def _record(event: Event) -> Json:
    moment, subject, id, change, detail, reference, resources, text = event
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
