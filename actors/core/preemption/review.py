"""Looks at what is still blocked after a pass, and evicts where the laws allow."""

from collections.abc import Hashable, Iterable

from raykorn.actors.core.backlog import Lane, Line
from raykorn.actors.core.ledger import book
from raykorn.actors.core.nodes import Node
from raykorn.actors.core.preemption import laws, quota_cut, required_node
from raykorn.actors.core.preemption.claims import Claims
from raykorn.actors.core.preemption.plan import Planner
from raykorn.actors.core.records import Request
from raykorn.actors.core.state import State
from raykorn.actors.timers import earliest
from raykorn.protocol.messages import Cause

CLAIMS_PER_REVIEW = 100
MAX_CLAIMS = 2000


class Preemption:
    def __init__(self, state: State) -> None:
        self._state = state
        self.claims = Claims(state)
        self.quota_cuts = quota_cut.QuotaCuts(state)
        self._planners: dict[Hashable, Planner] = {}
        self._budget = 0
        self._soonest: float | None = None

    def review(self, lines: list[Line]) -> float | None:
        """Returns when there will be more to do, even if nothing changes."""
        state = self._state
        self._soonest = None
        self._budget = min(CLAIMS_PER_REVIEW, MAX_CLAIMS - len(self.claims.held))
        # Plan for the cluster as it will be, so that room on its way is not freed twice.
        for request in state.leaving.values():
            book(request, -1)
        self.claims.abandon_hopeless()
        self._cut_quotas()
        for line in lines:
            self._serve(line)
        self._planners.clear()
        for request in state.leaving.values():
            book(request, +1)
            assert request.node
            state.ledger.room_on(request.node)
        return self._soonest

    def _cut_quotas(self) -> None:
        for queue, when in self.quota_cuts.due().items():
            if self._is_ripe(when):
                self._evict(quota_cut.victims(queue), f"the lowered maximum of {queue.title}")

    def _serve(self, line: Line) -> None:
        if objection(self._state, line, None):
            return
        fruitless: set[int] = set()
        for lane in list(line.lanes):
            if lane.first().priority not in fruitless and not self._serve_lane(lane):
                fruitless.add(lane.first().priority)

    def _serve_lane(self, lane: Lane) -> bool:
        """False if an ask that was entitled to preempt found no plan."""
        state = self._state
        while lane.priorities and _may_preempt(asker := lane.first()):
            if not self._is_ripe(ripe_at(lane.line, asker)):
                break
            if objection(state, lane.line, asker):
                return False
            if self._budget <= 0:
                self._soonest = state.now
                return False
            if (plan := self._planner(asker).plan(asker, nodes_for(state, asker))) is None:
                return False
            self._budget -= 1
            self._evict(plan.victims, asker.key)
            self.claims.make(asker, plan.node)
        return True

    def _planner(self, asker: Request) -> Planner:
        """Finding candidates is the costly part, so like asks share them within a review."""
        if asker.shape.required_node:
            return planner_for(self._state, asker)
        leaf = asker.app.queue
        if (key := (leaf, laws.creditor(leaf, asker.shape), asker.priority)) not in self._planners:
            self._planners[key] = planner_for(self._state, asker)
        return self._planners[key]

    def _evict(self, victims: list[Request], by: str) -> None:
        for victim in victims:
            self._state.evict(victim, Cause.PREEMPTED, by)
            book(victim, -1)

    def _is_ripe(self, when: float) -> bool:
        if when > self._state.now:
            self._soonest = earliest(self._soonest, when)
        return when <= self._state.now


def objection(state: State, line: Line, asker: Request | None) -> str:
    """Why this line, or this ask of it, may evict nothing."""
    shape, leaf = line.shape, line.leaf
    if shape.members:
        return "a gang does not preempt"
    if line.needs_slot and any(quota.has_no_slot() for quota in line.limits):
        return "it frees no place among the running jobs"
    if shape.required_node:
        if shape.required_node not in state.nodes.by_name:
            return f"there is no node {shape.required_node}"
        return "it cannot lift a maximum" if line.blocker() else ""
    if not state.config.preemption:
        return "it is off in this partition"
    if asker and not _may_preempt(asker):
        return "this job may not preempt"
    # Only a parent's maximum can be relieved by evicting from other queues.
    for quota in line.limits:
        if quota not in leaf.chain[1:] and quota.lacks(shape):
            return f"it cannot lift the maximum of {quota.title}"
    if laws.creditor(leaf, shape) is None:
        return f"no guarantee of {leaf.title} covers this"
    return ""


def ripe_at(line: Line, asker: Request) -> float:
    return asker.since + (0 if asker.shape.required_node else line.leaf.policy.preemption_delay)


def planner_for(state: State, asker: Request) -> Planner:
    if pinned := state.nodes.by_name.get(asker.shape.required_node):
        return Planner(required_node.candidates(asker, pinned))
    leaf = asker.app.queue
    owed = laws.creditor(leaf, asker.shape)
    assert owed
    return Planner(laws.candidates(leaf, owed, asker.priority))


def nodes_for(state: State, asker: Request) -> Iterable[Node]:
    pinned = state.nodes.by_name.get(asker.shape.required_node)
    return [pinned] if pinned else state.nodes


def _may_preempt(asker: Request) -> bool:
    return asker.may_preempt or bool(asker.shape.required_node)
