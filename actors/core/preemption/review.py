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
        if line.shape.members or not self._may_preempt(line):
            return
        fruitless: set[int] = set()
        for lane in list(line.lanes):
            if lane.first().priority not in fruitless and not self._serve_lane(lane):
                fruitless.add(lane.first().priority)

    def _serve_lane(self, lane: Lane) -> bool:
        """False if an ask that was entitled to preempt found no plan."""
        state, line = self._state, lane.line
        pinned = state.nodes.by_name.get(line.shape.required_node)
        delay = 0 if pinned else line.leaf.policy.preemption_delay
        nodes: Iterable[Node] = [pinned] if pinned else state.nodes
        while lane.priorities and (pinned or lane.first().may_preempt):
            asker = lane.first()
            if not self._is_ripe(asker.since + delay):
                break
            if not self._may_preempt(lane.line):
                return False
            if self._budget <= 0:
                self._soonest = state.now
                return False
            if (plan := self._planner(asker, pinned).plan(asker, nodes)) is None:
                return False
            self._budget -= 1
            self._evict(plan.victims, asker.key)
            self.claims.make(asker, plan.node)
        return True

    def _planner(self, asker: Request, pinned: Node | None) -> Planner:
        """Finding candidates is the costly part, so like asks share them within a review."""
        if pinned:
            return Planner(required_node.candidates(asker, pinned))
        leaf = asker.app.queue
        owed = laws.creditor(leaf, asker.shape)
        assert owed
        if (key := (leaf, owed, asker.priority)) not in self._planners:
            self._planners[key] = Planner(laws.candidates(*key))
        return self._planners[key]

    def _may_preempt(self, line: Line) -> bool:
        state, shape = self._state, line.shape
        if line.needs_slot and any(quota.has_no_slot() for quota in line.limits):
            return False
        if shape.required_node:
            return shape.required_node in state.nodes.by_name and not line.blocker()
        # Only a parent's maximum can be relieved by evicting from other queues.
        own = (quota for quota in line.limits if quota not in line.leaf.chain[1:])
        return (
            state.config.preemption
            and laws.creditor(line.leaf, shape) is not None
            and not any(quota.lacks(shape) for quota in own)
        )

    def _evict(self, victims: list[Request], by: str) -> None:
        for victim in victims:
            self._state.evict(victim, Cause.PREEMPTED, by)
            book(victim, -1)

    def _is_ripe(self, when: float) -> bool:
        if when > self._state.now:
            self._soonest = earliest(self._soonest, when)
        return when <= self._state.now
