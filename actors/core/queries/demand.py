"""What waits for room alone, for an autoscaler."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice

from raykorn.actors.core.lines import Line
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.queries.explain.explainer import Explainer
from raykorn.actors.core.state import State
from raykorn.protocol.messages import Demand, Explained

MOST_WAITING = 1000  # the rest are asked for when these have started


def wanted(state: State) -> list[Demand]:
    """Nothing, or else what waits for room alone, with all that holds room now."""
    shapes = Counter(line.shape for line, _ in islice(within_quotas(state), MOST_WAITING))
    if not shapes:
        return []
    foreign = []
    for node in state.nodes.by_name.values():
        shapes.update(request.shape for request in node.requests.values())
        foreign += [demand for shape, _ in node.foreign.values() for demand in shape.demands()]
    return [demand for shape, n in shapes.items() for demand in shape.demands(n)] + foreign


def explained(state: State, keys: list[str]) -> Iterator[Explained]:
    explainer, allowed = Explainer(state), {request.key for _, request in within_quotas(state)}
    for key in keys:
        request = state.requests.get(key)
        if request and request.lane and (reason := explainer.summary(request.lane.line)):
            if key not in allowed and not request.lane.line.blocker():
                reason += "; the asks before it would use up its quota"
            yield Explained(key, reason, key not in allowed)


def within_quotas(state: State) -> Iterator[tuple[Line, Request]]:
    """In policy order, the asks that quotas would let run together if there were room."""
    promised: dict[Quota, Counter[str]] = defaultdict(Counter)
    admitted: dict[Quota, set[str]] = defaultdict(set)

    def allows(quota: Quota, line: Line, app: str) -> bool:
        if line.needs_slot and 0 < quota.max_apps <= quota.running + len(admitted[quota] - {app}):
            return False
        bounded = ((name, amount) for name, amount in line.shape.items if name in quota.max)
        return all(quota.used[n] + promised[quota][n] + more <= quota.max[n] for n, more in bounded)

    for line in state.backlog.all_lines():
        for lane in line.lanes:
            for request in lane:
                if not all(allows(quota, line, lane.app.id) for quota in line.limits):
                    break
                for quota in line.limits:
                    promised[quota].update(line.shape.resources)
                    admitted[quota].update([lane.app.id] * bool(line.needs_slot and quota.max_apps))
                yield line, request
