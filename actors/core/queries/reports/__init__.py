"""A partition in the JSON of YuniKorn's REST API, which the routes under /ws/v1 ask for by name."""

from collections.abc import Callable

from raykorn.actors.core.queries.reports import (
    applications,
    events,
    nodes,
    partition,
    queues,
    usage,
)

REPORTS: dict[str, Callable[..., object]] = {
    "partition": partition.summary,
    "rules": partition.rules,
    "health": partition.health,
    "metrics": partition.metrics,
    "queue": queues.queue,
    "application": applications.one,
    "applications": applications.several,
    "nodes": nodes.all_nodes,
    "node": nodes.one,
    "utilization": nodes.utilization,
    "usage": usage.usage,
    "events": events.batch,
}
