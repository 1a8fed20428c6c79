"""`raykorn.order: smallest-first`: the application that waits for the least work goes first.

So that large ones are not starved, one that is older than `raykorn.order.age` is overdue, and goes
before all that are not.
"""

from math import inf

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.records import App
from raykorn.actors.core.pending.records import Order, PendingApp
from raykorn.actors.core.policies.interface import Policies, Policy
from raykorn.actors.core.policies.ordering import app_key, dominant_share
from raykorn.actors.core.policies.runtimes.policy import LearnedRuntimes
from raykorn.actors.runtime.timers import Timers


class SmallestFirst(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        self._overdue: set[App] = set()
        self._overdue_at: Timers[App] = Timers()  # for those that are not overdue yet
        self._young: dict[App, None] = {}  # the same, as an ordered set

    def on_app_opened(self, app: App) -> None:
        if app.queue.properties.smallest_first:
            self._overdue_at.set(app, app.submitted_at + app.queue.properties.max_age)
            self._young[app] = None

    def on_app_closed(self, app: App) -> None:
        self._overdue.discard(app)
        self._overdue_at.cancel(app)
        self._young.pop(app, None)

    def on_capacity_changed(self) -> None:
        for app in self._young:
            self.backlog.rank_again(app)

    def rank(self, queue: Queue, order: Order) -> Order:
        if not queue.properties.smallest_first:
            return order
        return order._replace(
            rank_app=self._rank_app, follows_usage=True, follows_asks=True, shares_fairly=False
        )

    def next_wake(self) -> float | None:
        return self._overdue_at.deadline()

    def advance(self) -> None:
        for app in self._overdue_at.due(self.state.now):
            self._overdue.add(app)
            del self._young[app]
            self.state.changed_apps[app] = None
            self.backlog.rank_again(app)
            self.backlog.search_again()

    def _rank_app(self, pending: PendingApp) -> Key:
        if pending.app in self._overdue:
            return app_key(pending, (0.0, 0.0), overdue=True)
        return app_key(pending, _waiting_work(pending, self.policies[LearnedRuntimes]))


def _waiting_work(pending: PendingApp, runtimes: LearnedRuntimes) -> tuple[float, float]:
    """Its share of the queue times its run time. If that is unknown, infinity and the share."""
    work = total_share = 0.0
    for group in pending.groups.values():
        ask_class = group.ask_class
        each = dominant_share(ask_class.shape.resources, pending.pending_queue.entitlement)
        if share := group.count() * each:
            work += share * runtimes.runtime_for_ordering(pending.app, ask_class.max_runtime)
            total_share += share
    return (inf, total_share) if work == inf else (round(work, 6), 0.0)
