"""Answers `why`: all that keeps an application waiting, and who holds what it needs."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from raykorn.actors.core.model.records import App, Request
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.pending.obstacles.builder import GROUPS_EXPLAINED, holdings_of, obstacle
from raykorn.actors.core.pending.obstacles.never_fits import why_demands_never_fit
from raykorn.actors.core.pending.obstacles.nodes import node_obstacles
from raykorn.actors.core.pending.obstacles.quotas import quota_obstacles
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.core.queries.competitors import WaitingOrder
from raykorn.actors.core.scheduling.reasons import Reasons
from raykorn.protocol.views import NEVER, Obstacle, never_first


class Explainer:
    """It caches its work across applications, so it is valid only until the partition changes."""

    def __init__(self, partition: Partition, order: WaitingOrder | None = None) -> None:
        self._state = partition.state
        self._backlog = partition.backlog
        self._policies = partition.policies
        self._reasons = Reasons(partition.policies)
        self._order = order or WaitingOrder(partition)
        self._with_task_groups = partition.applications.gangs
        self._never: dict[str, str] = {}  # why each list of demands never fits, if it does not
        self._nominees: dict[App, list[Request]] = defaultdict(list)
        for nominee in self._state.nominated:
            self._nominees[nominee.app].append(nominee)

    def obstacles(self, app: App, now: float) -> list[Obstacle]:
        """All of them, with their holders."""
        state, groups = self._state, self._backlog.groups_of(app)
        found = list(self._outside_the_backlog(app))
        for group in islice(groups, GROUPS_EXPLAINED):
            ask_class = group.ask_class
            found += quota_obstacles(ask_class, state.apps.values())
            if blocked := self._backlog.policy_obstacle(ask_class):
                found.append(blocked)
            found += node_obstacles(state, ask_class.shape, with_holders=True)
            for policy in self._policies:
                found += policy.explain_ask(group.first(), ask_class)
        if groups:
            found += self._order.competitors_of(app).obstacles(app)
        # In reverse, so that the list ends with preemption, which could overcome all the rest.
        for policy in reversed(list(self._policies)):
            found += policy.explain_app(app, now)
        return never_first({one.text: one for one in found}.values())

    def reason(self, app: App, with_place: bool = True) -> str:
        """The first obstacles, in one sentence. Its place in the queue costs a walk of all."""
        for group in self._backlog.groups_of(app):
            place = self._order.competitors_of(app).jobs_ahead(app) if with_place else ""
            return "; ".join(filter(None, [self.summary(group.ask_class), place]))
        return next((one.text for one in self._outside_the_backlog(app)), "")

    def summary(self, ask_class: EquivalenceClass) -> str:
        return self._reasons.summary(ask_class)

    def _outside_the_backlog(self, app: App) -> Iterator[Obstacle]:
        """Of the asks that are nominated, wait to replace a placeholder, or are yet to be made."""
        for together in () if app.requests else app.demands:
            if (key := repr(together)) not in self._never:
                self._never[key] = why_demands_never_fit(together, self._state.nodes, True)
            if reason := self._never[key]:
                yield obstacle("no-node", NEVER + reason)
        for nominee in self._nominees.get(app, ()):
            yield self._stopping_victims(nominee)
        for request in app.requests.values() if app in self._with_task_groups else ():
            if request.task_group and not (request.node or request in self._backlog):
                text = f"task group {request.task_group} waits for its placeholders"
                yield obstacle("placeholders", text)

    def _stopping_victims(self, nominee: Request) -> Obstacle:
        node, stopping = nominee.node, self._state.stopping.values()
        assert node
        # With none on its node, it waits for a quota, which a victim on any node may hold.
        victims = [victim for victim in stopping if victim.node is node] or stopping
        text = f"waiting for preempted tasks on node {node.name} to stop"
        return obstacle("victims", text, holdings_of(victims), [node.name])
