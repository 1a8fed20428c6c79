"""`raykorn.order: smallest-first`: the application that waits for the least first."""

from math import inf

from raykorn.actors.core.model.records import App
from raykorn.actors.core.policies.ordering.queues_fair import dominant_share


def standing(app: App) -> tuple[float, float]:
    """Its share of the queue, times its time limit. Without limits, the share alone."""
    area = breadth = 0.0
    for lane in () if app.aged else app.lanes.values():
        if share := len(lane) * dominant_share(lane.line.shape.resources, app.queue.fair_share):
            area, breadth = area + share * lane.line.limit, breadth + share
    return (inf, breadth) if area == inf else (round(area, 6), 0.0)
