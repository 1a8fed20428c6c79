"""Among siblings, the queue that has the least of its share goes first."""

from raykorn.actors.core.queues import Queue
from raykorn.actors.core.ranking import Key
from raykorn.protocol.resources import Resources


def fair_share(queue: Queue, cluster: Resources) -> Resources:
    """For each resource the guarantee, else the nearest maximum, else the whole cluster."""
    share = dict(cluster)
    for above in reversed(queue.chain):
        share |= above.max
    return share | queue.guaranteed


def dominant_share(used: Resources, share: Resources) -> float:
    largest = 0.0
    for name, amount in used.items():
        if amount and name in share:
            part = amount / share[name] if share[name] else 1.0
            if part > largest:
                largest = part
    return largest


def rank(queue: Queue, by_priority: bool) -> Key:
    share, urgency = dominant_share(queue.used, queue.fair_share), -(queue.priority or 0)
    first, second = (urgency, share) if by_priority else (share, urgency)
    return (first, second, -queue.pending, queue.serial)
