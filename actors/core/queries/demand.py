"""What an autoscaler should provide for: the asks that more nodes would let start."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from math import ceil, inf

from msgspec.structs import replace

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.shapes import Shape
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.pending.records import AskGroup, EquivalenceClass
from raykorn.actors.core.scheduling.reasons import Reasons
from raykorn.protocol.messages import Demand, Explained
from raykorn.protocol.resources import nonzero

# These count tasks, and a gang is never cut. The rest are asked for when these have started.
MAX_WAITING = 4000
MAX_OF_ONE_SHAPE = 1000  # so that one large job which can never fit does not hide the others

LONG_WALK = 2000  # asks; the result of a longer walk of the backlog is used again
REUSED_FOR = 2.0  # seconds


def wanted(partition: Partition) -> list[Demand]:
    """All that lacks only a node, and what each node has in use. Nothing, if no ask lacks one."""
    shapes: Counter[Shape] = Counter()
    gangs: list[Demand] = []
    left = MAX_WAITING

    def is_wanted(ask_class: EquivalenceClass) -> bool:
        return shapes[ask_class.shape] * _tasks_in(ask_class.shape) < MAX_OF_ONE_SHAPE

    for group, count in _lacking_only_nodes(partition.backlog, is_wanted):
        shape = group.ask_class.shape
        size = _tasks_in(shape)
        count = min(count, ceil(min(MAX_OF_ONE_SHAPE - shapes[shape] * size, left) / size))
        shapes[shape] += count
        if shape.members:
            gangs += [one for first in islice(group, count) for one in _of_gang(first)]
        if (left := left - count * size) <= 0:
            break
    if not shapes:
        return []
    single = [one for shape, n in shapes.items() if not shape.members for one in shape.demands(n)]
    in_use = (
        nonzero({name: node.capacity.get(name, 0) - free for name, free in node.free.items()})
        for node in partition.state.nodes.by_name.values()
    )
    return [*single, *gangs, *(Demand(used, 1, {}, running=True) for used in in_use if used)]


def _tasks_in(shape: Shape) -> int:
    return len(shape.members) or 1


def _of_gang(first: Request) -> list[Demand]:
    return [replace(demand, gang=first.key) for demand in first.full_shape.demands()]


class Explanations:
    """Answers `Explain`. A shim asks about a long backlog in parts, and those share one walk."""

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._within_quotas: set[Request] = set()  # of the asks that have quotas, at the last walk
        self._walked_at = -inf  # -inf if that was so short that it is simply done again

    def of(self, keys: list[str]) -> Iterator[Explained]:
        """Why each of these asks waits, and whether more nodes would help it."""
        backlog, requests = self._partition.backlog, self._partition.state.requests
        reasons = Reasons(self._partition.policies)
        waiting = [request for key in keys if (request := requests.get(key)) and request in backlog]
        if bounded := [request for request in waiting if request.app.limits]:
            self._walk_unless_recent(max(request.since for request in bounded))
        for request in waiting:
            ask_class = backlog.class_of(request)
            is_blocked = backlog.is_blocked(ask_class)
            is_too_late = bool(ask_class.limits) and request not in self._within_quotas
            if reason := reasons.summary(ask_class):
                if is_too_late and not is_blocked:
                    reason += "; the asks before it would use up its quota"
                yield Explained(request.key, reason, is_blocked or is_too_late)

    def _walk_unless_recent(self, newest_ask: float) -> None:
        backlog, now = self._partition.backlog, self._partition.state.now
        if newest_ask < self._walked_at and now < self._walked_at + REUSED_FOR:
            return
        allowed = _lacking_only_nodes(backlog, lambda ask_class: bool(ask_class.limits))
        self._within_quotas = {one for group, count in allowed for one in islice(group, count)}
        is_long = len(self._within_quotas) + len(backlog.classes()) > LONG_WALK
        self._walked_at = now if is_long else -inf


def _lacking_only_nodes(
    backlog: Backlog, is_wanted: Callable[[EquivalenceClass], bool]
) -> Iterator[tuple[AskGroup, int]]:
    """In the order of service, how many asks of each group quotas and policies would let run."""
    # What the asks yielded so far would add to each quota: resources, and running applications.
    added: dict[Quota, Counter[str]] = defaultdict(Counter)
    started: dict[Quota, set[str]] = defaultdict(set)

    def count_fitting(ask_class: EquivalenceClass) -> float:
        return min(
            (
                (quota.max[name] - quota.used[name] - added[quota][name]) // amount
                for quota in ask_class.limits
                for name, amount in ask_class.amounts
                if name in quota.max
            ),
            default=inf,
        )

    def may_start(quota: Quota, app: str) -> bool:
        others = len(started[quota]) - (app in started[quota])
        return quota.running_apps + others < quota.max_apps

    for ask_class in backlog.all_classes():
        if backlog.policy_obstacle(ask_class):
            continue
        counting_apps = [q for q in ask_class.limits if q.max_apps and ask_class.starts_app]
        for group in ask_class.groups:
            if not is_wanted(ask_class) or (most := count_fitting(ask_class)) <= 0:
                break
            app = group.owner.app.id
            if not all(may_start(quota, app) for quota in counting_apps):
                continue
            count = int(min(group.count(), most))
            for quota in ask_class.limits:
                for name, amount in ask_class.amounts:
                    added[quota][name] += count * amount
            for quota in counting_apps:
                started[quota].add(app)
            yield group, count
