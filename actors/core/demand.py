"""How large the cluster would have to be, for an autoscaler."""

from collections import Counter, defaultdict

from raykorn.actors.core.backlog import Line
from raykorn.actors.core.quota import Quota
from raykorn.actors.core.shapes import Shape
from raykorn.actors.core.state import State
from raykorn.protocol.messages import Demand

MOST_WAITING = 1000  # the rest are asked for when these have started


def wanted(state: State) -> list[Demand]:
    """Nothing, or else what waits for room alone, with all that holds room now."""
    promised: dict[Quota, Counter[str]] = defaultdict(Counter)
    admitted: dict[Quota, set[str]] = defaultdict(set)
    shapes: Counter[Shape] = Counter()
    for line in state.backlog.all_lines():
        for lane in line.lanes:
            for _ in lane:
                if shapes.total() >= MOST_WAITING or not _allows(
                    line, lane.app.id, promised, admitted
                ):
                    break
                shapes[line.shape] += 1
    if not shapes:
        return []
    foreign = []
    for node in state.nodes.by_name.values():
        shapes.update(request.shape for request in node.requests.values())
        foreign += [demand for shape, _ in node.foreign.values() for demand in shape.demands()]
    return [demand for shape, n in shapes.items() for demand in shape.demands(n)] + foreign


def _allows(
    line: Line, app: str, promised: dict[Quota, Counter[str]], admitted: dict[Quota, set[str]]
) -> bool:
    """Whether the quotas have room for one more of the line. If so, that room is promised."""
    for quota in line.limits:
        if line.needs_slot and 0 < quota.max_apps <= quota.running + len(admitted[quota] - {app}):
            return False
        for name, amount in line.shape.items:
            if (
                name in quota.max
                and quota.used[name] + promised[quota][name] + amount > quota.max[name]
            ):
                return False
    for quota in line.limits:
        promised[quota].update(line.shape.resources)
        if line.needs_slot:
            admitted[quota].add(app)
    return True
