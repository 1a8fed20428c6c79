"""Among siblings, the queue that has the least of its share goes first."""

from collections.abc import Mapping

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.policies.fair_share import Trail
from raykorn.actors.core.ranking import Key
from raykorn.protocol.resources import Resources


def fair_share(queue: Queue, cluster: Resources) -> Resources:
    """For each resource the guarantee, else the nearest maximum, else the whole cluster."""
    share = dict(cluster)
    for above in reversed(queue.chain):
        share |= above.max
    return share | queue.guaranteed


def dominant_share(used: Mapping[str, float], share: Resources) -> float:
    largest = 0.0
    for name, amount in used.items():
        if amount and name in share:
            part = amount / share[name] if share[name] else 1.0
            if part > largest:
                largest = part
    return largest


def share_over_time(trail: Trail, share: Resources) -> float:
    """The past and the present weigh alike, so the order also answers to each grant."""
    return dominant_share(trail.average, share) + dominant_share(trail.used, share)


def rank(queue: Queue, by_priority: bool) -> Key:
    if queue.trail:
        share = share_over_time(queue.trail, queue.fair_share)
    else:
        share = dominant_share(queue.used, queue.fair_share)
    urgency = -(queue.priority or 0)
    first, second = (urgency, share) if by_priority else (share, urgency)
    return (first, second, -queue.pending, queue.serial)
