"""Room that is promised to one waiting ask: on nodes and in all its quotas, or in one quota."""

from collections import Counter
from collections.abc import Iterable
from math import inf

from raykorn.actors.core import gangs
from raykorn.actors.core.lines import Line
from raykorn.actors.core.model.nodes import Node, NodeIndex
from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.policies.backfill import horizon
from raykorn.actors.core.shapes import Shape
from raykorn.protocol.resources import exceeding

FIRST_HOLD = 60.0


class Booking:
    def __init__(self, request: Request, quota: Quota | None, serial: int, now: float) -> None:
        assert request.lane
        self.request = request
        self.shape = request.lane.line.shape
        self.quota = quota
        self.serial = serial
        self.quotas = (quota,) if quota else request.app.limits
        self.plan = horizon.Plan(inf, {})
        self.planned = -inf
        self.made = now
        self.evictions: dict[Request, float] = {}
        self._held_until = -inf
        self._spare: Counter[tuple[Quota, str]] = Counter()  # at its start, beside its own needs

    def replan(
        self, nodes: NodeIndex, apps: Iterable[App], evictions: dict[Request, float], now: float
    ) -> bool:
        """Returns whether it can still be met. It moves only to start sooner, or if it must.

        `evictions` says from when the holder may preempt each allocation.
        """
        if not self._is_worth_holding(nodes):
            return False
        if self.quota:
            under = (app for app in apps if app.has_slot and self.quota in app.limits)
            running = [r for app in under for r in app.requests.values() if r.node]
        else:
            running = _all_on(nodes)
        # Once their time has come and it has not preempted, it cannot: it goes by limits alone.
        for self.evictions in (evictions, {}):
            new = horizon.plan(
                self.shape, self.quotas, None if self.quota else nodes, running, self._ends
            )
            if new is None:
                return False
            if new.start > now or not evictions:
                break
        assert new
        old, self.planned = self.plan, now
        # With no limits to go by it tries other nodes now and then, each for twice as long: so
        # neither a task that never ends nor a stream of short ones can keep it waiting.
        patient = old.start < inf or now < self._held_until
        if not (patient and old.start <= new.start and self._count_spare(running)):
            self.plan, self._held_until = new, now + max(now - self.made, FIRST_HOLD)
            self._count_spare(running)
        return True

    def is_over_before(self, line: Line, now: float) -> bool:
        """With no start to go by, it risks a delay as long as it has waited already."""
        if self.plan.start == inf:
            return self.made + line.limit <= now
        return now + line.limit <= self.plan.start

    def halts(self, leaf: Queue) -> bool:
        return leaf is self.request.app.queue and leaf.policy.reservation == "strict"

    def objects_to(self, line: Line, now: float) -> bool:
        """Wherever it were placed."""
        app, shape = self.request.app, line.shape
        if self.halts(line.leaf):
            return True
        for quota in self.quotas:
            if quota not in line.limits:
                continue
            if line.needs_slot and not app.has_slot and 0 < quota.max_apps <= quota.running + 1:
                return True
            if not self.is_over_before(line, now) and any(
                amount > self._spare_in(quota, name)
                for name, amount in shape.items
                if name in quota.max and name in self.shape.resources
            ):
                return True
        return False

    def admits(self, node: Node, shape: Shape) -> bool:
        """Whether the holder's members would still fit there beside it."""
        if (members := self.plan.held.get(node)) is None:
            return True
        timed = self.plan.start < inf
        ghost = node.without(self._ending_on(node) if timed else ())
        ghost.book(shape, node.pick_devices(shape), +1)
        if shape.gpu and any(member.gpu for member in members):
            return gangs.fill(members, [ghost]) is not None
        return all(
            ghost.free[name] >= sum(member.resources.get(name, 0) for member in members)
            for name, _ in shape.items
        )

    def passed_by(self, line: Line, now: float) -> None:
        if not self.is_over_before(line, now):
            for quota in self.quotas:
                for name, amount in line.shape.items if quota in line.limits else ():
                    self._spare[quota, name] -= amount

    def _is_worth_holding(self, nodes: NodeIndex) -> bool:
        """Not if the holder waits for anything but room, which those held back might never give."""
        app, shape = self.request.app, self.shape
        if not app.has_slot and any(quota.has_no_slot() for quota in app.limits):
            return False
        if self.quota is None:
            return True  # its plan decides
        if shape.members:
            return horizon.plan(shape, app.limits, nodes, _all_on(nodes), self._ends) is not None
        return not any(exceeding(shape.resources, quota.max) for quota in app.limits) and any(
            node.could_hold(shape) and not node.is_reserved_against(shape) for node in nodes
        )

    def _spare_in(self, quota: Quota, name: str) -> int:
        if self.plan.start < inf:
            return self._spare[quota, name]
        return quota.max[name] - quota.used[name] - self.shape.resources[name]

    def _count_spare(self, running: list[Request]) -> bool:
        """Returns whether the plan still holds."""
        self._spare.clear()
        for quota in self.quotas:
            ending = [
                r for r in running if self._ends(r) <= self.plan.start and quota in r.app.limits
            ]
            for name, amount in self.shape.items:
                if name in quota.max:
                    freed = sum(request.shape.resources.get(name, 0) for request in ending)
                    self._spare[quota, name] = quota.max[name] - quota.used[name] + freed - amount
        return min(self._spare.values(), default=0) >= 0 and all(
            node.entry and gangs.fill(members, [node.without(self._ending_on(node))])
            for node, members in self.plan.held.items()
        )

    def _ending_on(self, node: Node) -> list[Request]:
        return [r for r in node.requests.values() if self._ends(r) <= self.plan.start]

    def _ends(self, request: Request) -> float:
        return min(request.ends, self.evictions.get(request, inf))


def _all_on(nodes: NodeIndex) -> list[Request]:
    return [request for node in nodes.by_name.values() for request in node.requests.values()]
