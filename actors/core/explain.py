"""Says in words what keeps an application waiting, by the same checks that keep it waiting."""

from raykorn.actors.core.admission import misfit
from raykorn.actors.core.backlog import Line
from raykorn.actors.core.records import App
from raykorn.actors.core.state import State
from raykorn.protocol.resources import show, show_amount


class Explainer:
    """Applications in one line wait for one reason, which is worked out once."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._reasons: dict[Line, str] = {}

    def reason(self, app: App) -> str:
        for lane in app.lanes.values():
            if lane.line not in self._reasons:
                self._reasons[lane.line] = self._obstacle(lane.line)
            return self._reasons[lane.line]
        claims = (r.node for r in app.requests.values() if r.node and not r.granted)
        return next((f"waiting for preempted tasks on node {n.name} to stop" for n in claims), "")

    def _obstacle(self, line: Line) -> str:
        shape = line.shape
        if quota := line.blocker():
            if (name := quota.lacks(shape)) is None:
                return f"{quota.title} runs {quota.running} of at most {quota.max_apps} jobs"
            used, most = show_amount(name, quota.used[name]), show({name: quota.max[name]})
            needed = show_amount(name, shape.resources[name])
            return f"{quota.title} uses {used} of its maximum of {most}, and this needs {needed}"
        if never := misfit(shape.demands(), self._state.nodes):
            return never
        if shape.members:
            return f"the nodes have no room for all {len(shape.members)} members at once"
        for node in self._state.reservations.values():
            if node.suits(shape) and node.has_room(shape) and node.reserved_for:
                return f"the room on node {node.name} is reserved for {node.reserved_for.app.id}"
        return f"no node has {show(shape.resources)} free"
