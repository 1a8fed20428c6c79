"""What an autoscaler should provide for: the asks that more nodes would let start."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.scheduling.reasons import Reasons
from raykorn.protocol.messages import Demand, Explained

MAX_WAITING = 1000  # the rest are asked for when these have started


def wanted(partition: Partition) -> list[Demand]:
    """All that runs, and all that lacks only a node. Nothing, if no ask lacks only a node."""
    state, waiting = partition.state, islice(_lacking_only_nodes(partition.backlog), MAX_WAITING)
    shapes = Counter(request.full_shape for request in waiting)
    if not shapes:
        return []
    foreign = []
    for node in state.nodes.by_name.values():
        shapes.update(request.shape for request in state.ledger.requests_on(node))
        foreign += [demand for shape, _ in node.foreign.values() for demand in shape.demands()]
    return [demand for shape, n in shapes.items() for demand in shape.demands(n)] + foreign


def explained(partition: Partition, keys: list[str]) -> Iterator[Explained]:
    """Why each of these asks waits, and whether more nodes would help it."""
    backlog, reasons = partition.backlog, Reasons(partition.policies)
    nodes_would_help = set(_lacking_only_nodes(backlog))
    for key in keys:
        request = partition.state.requests.get(key)
        if request is None or request not in backlog:
            continue
        ask_class, over_quota = backlog.class_of(request), request not in nodes_would_help
        if reason := reasons.summary(ask_class):
            if over_quota and not backlog.is_blocked(ask_class):
                reason += "; the asks before it would use up its quota"
            yield Explained(key, reason, over_quota)


def _lacking_only_nodes(backlog: Backlog) -> Iterator[Request]:
    """In the order of service, the asks that quotas and policies would let run together."""
    # What the asks yielded so far would add to each quota: resources, and running applications.
    added: dict[Quota, Counter[str]] = defaultdict(Counter)
    started: dict[Quota, set[str]] = defaultdict(set)

    def allows(quota: Quota, ask_class: EquivalenceClass, app: str) -> bool:
        if ask_class.starts_app and quota.max_apps:
            others_running = quota.running_apps + len(started[quota] - {app})
            if others_running >= quota.max_apps:
                return False
        return all(
            quota.used[name] + added[quota][name] + amount <= quota.max[name]
            for name, amount in ask_class.shape.items
            if name in quota.max
        )

    for ask_class in backlog.all_classes():
        if backlog.policy_obstacle(ask_class):
            continue
        for group in ask_class.groups:
            for request in group:
                if not all(allows(quota, ask_class, request.app.id) for quota in ask_class.limits):
                    break
                for quota in ask_class.limits:
                    added[quota].update(ask_class.shape.resources)
                    if ask_class.starts_app and quota.max_apps:
                        started[quota].add(request.app.id)
                yield request
