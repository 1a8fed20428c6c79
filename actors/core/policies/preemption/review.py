"""Looks at what is still blocked after a pass, and evicts where the laws allow."""

from collections.abc import Hashable
from itertools import groupby
from operator import attrgetter

from raykorn.actors.core.lines import Lane, Line
from raykorn.actors.core.model.ledger import book
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.preemption import gang, laws, quota_cut, required_node
from raykorn.actors.core.policies.preemption.claims import Claims
from raykorn.actors.core.policies.preemption.plan import Plan, Planner
from raykorn.actors.core.state import State
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol.messages import Cause

CLAIMS_PER_REVIEW = 100
MAX_CLAIMS = 2000
Planners = dict[Hashable, list[tuple[bool, Planner]]]


class Preemption:
    def __init__(self, state: State) -> None:
        self._state = state
        self.claims = Claims(state)
        self.quota_cuts = quota_cut.QuotaCuts(state)
        self._planners: Planners = {}
        self._frustrated = False  # victims were wanted, and not found
        self._budget = 0
        self._soonest: float | None = None

    def review(self, lines: list[Line]) -> float | None:
        """Returns when there will be more to do, even if nothing changes."""
        state = self._state
        self._soonest, self._frustrated = None, False
        self._budget = min(CLAIMS_PER_REVIEW, MAX_CLAIMS - len(self.claims.held))
        # Plan for the cluster as it will be, so that room on its way is not freed twice.
        for request in state.leaving.values():
            book(request, -1)
        self.claims.abandon_hopeless()
        self._cut_quotas()
        for leaf, own in groupby(lines, key=attrgetter("leaf")):
            has_claim = leaf.policy.preempts_by_priority or any(q.guaranteed for q in leaf.chain)
            for line in own:
                if has_claim or line.shape.required_node:
                    self._serve(line)
        self._planners.clear()
        if self._frustrated:
            self._soonest = earliest(self._soonest, laws.next_evictable(state.tree.root, state.now))
        for request in state.leaving.values():
            book(request, +1)
            assert request.node
            state.ledger.room_on(request.node)
        return self._soonest

    def _cut_quotas(self) -> None:
        for queue, when in self.quota_cuts.due().items():
            if self._is_ripe(when):
                self._evict(
                    quota_cut.victims(queue, self._state.now),
                    f"the lowered maximum of {queue.title}",
                )
                self._frustrated = True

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
            if (plan := find_plan(state, asker, self._planners, state.now)) is None:
                self._frustrated = True
                return False
            self._budget -= 1
            self._evict(plan.victims, asker.key)
            self.claims.make(asker, plan.nodes)
        return True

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
    if shape.members and not leaf.policy.whole_gangs:
        return f"gangs of {leaf.title} do not preempt"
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
    return "" if leaf.policy.preempts_by_priority else _not_owed(line)


def _not_owed(line: Line) -> str:
    shape, leaf = line.shape, line.leaf
    # Only a parent's maximum can be relieved by evicting from other queues.
    for quota in line.limits:
        if quota not in leaf.chain[1:] and quota.lacks(shape):
            return f"it cannot lift the maximum of {quota.title}"
    return "" if laws.creditor(leaf, shape) else f"no guarantee of {leaf.title} covers this"


def ripe_at(line: Line, asker: Request) -> float:
    return asker.since + (0 if asker.shape.required_node else line.leaf.policy.preemption_delay)


def find_plan(state: State, asker: Request, known: Planners, now: float) -> Plan | None:
    """`now` decides only who has had their minimum run time."""
    assert asker.lane
    line = asker.lane.line
    if pinned := state.nodes.by_name.get(asker.shape.required_node):
        return Planner(required_node.candidates(asker, pinned)).plan(asker, [pinned], ())
    for by_priority, planner in _planners(asker, known, now):
        # A guarantee goes before other queues' bookings. Nothing else does.
        bookings = [
            booking
            for booking in state.bookings.binding(asker, line)
            if by_priority or booking.request.app.queue is line.leaf
        ]
        if any(booking.objects_to(line, state.now) for booking in bookings):
            continue
        barred = {node for booking in bookings for node in booking.plan.held}
        if asker.gang:
            plan = gang.plan(asker.gang, planner, state.nodes, barred)
        else:
            plan = planner.plan(asker, state.nodes, barred)
        if plan and (plan.victims or not by_priority):
            return plan
    return None


def _planners(asker: Request, known: Planners, now: float) -> list[tuple[bool, Planner]]:
    """First for what others have borrowed; then, by priority, for its own leaf's work too.

    Finding candidates is the costly part, so like asks share them within a review.
    """
    assert asker.lane
    line, leaf = asker.lane.line, asker.app.queue
    owed = None if _not_owed(line) else laws.creditor(leaf, line.shape)
    if (key := (leaf, owed, asker.priority)) not in known:
        borrowed = laws.candidates(leaf, owed, asker.priority, now) if owed else {}
        known[key] = [(False, Planner(borrowed))] if owed else []
        if leaf.policy.preempts_by_priority and (own := laws.lower_in(leaf, asker.priority, now)):
            known[key].append((True, Planner(borrowed | own)))
    return known[key]


def _may_preempt(asker: Request) -> bool:
    return asker.may_preempt or bool(asker.shape.required_node)
