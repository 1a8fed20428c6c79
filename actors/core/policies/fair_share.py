"""`raykorn.fairshare.halflife`: whoever has used less lately goes first.

A queue with the property ranks its children, or in a leaf its users, by their present share plus
the moving average of their past share. The averages are saved in the shim's journal.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from math import inf

from typing_extensions import Self

from raykorn.actors.core.model.queues import Queue
from raykorn.actors.core.model.ranking import Key
from raykorn.actors.core.model.records import App
from raykorn.actors.core.pending.records import Association, Order, PendingQueue
from raykorn.actors.core.policies.interface import Policies, Policy
from raykorn.actors.core.policies.ordering import dominant_share, queue_key
from raykorn.protocol.messages import Message, PastUse, UsageCheckpoint
from raykorn.protocol.resources import Resources

UPDATES_PER_HALF_LIFE = 1000
FORGOTTEN_AFTER_HALF_LIVES = 20
UPDATES_PER_PASS = 500
WORK_PER_SAVED = 20  # it includes what the shim spends on the message

Owner = tuple[str, str]  # a queue's path, and a user in that leaf or "" for the queue itself


class DecayedUsage:
    """The moving average of one queue's or user's usage, in which older usage weighs less."""

    __slots__ = ("half_life", "average", "updated_at", "used", "apps", "idle_since", "_on_change")

    def __init__(
        self,
        half_life: float,
        updated_at: float,
        average: dict[str, float],
        on_change: Callable[[], float],
    ) -> None:
        self.half_life = half_life
        self.average = average
        self.updated_at = updated_at  # the time that the average is for
        self.used: Resources = defaultdict(int)  # at present; the ledger keeps it, as a Meter
        self.apps = 0  # how many applications are counted in it
        self.idle_since = updated_at  # when an application last left
        self._on_change = on_change  # tells the policy of a change, and returns the time

    def before_change(self) -> None:
        """The average is exact, because `used` is constant between two updates."""
        self.update(self._on_change())

    def update(self, now: float) -> None:
        if now > self.updated_at:
            kept, average = 0.5 ** ((now - self.updated_at) / self.half_life), self.average
            for name in average | self.used:
                average[name] = kept * average.get(name, 0) + (1 - kept) * self.used.get(name, 0)
            self.updated_at = now

    def share_of(self, entitlement: Resources) -> float:
        """The past and the present weigh alike, so that each grant also affects the order."""
        return dominant_share(self.average, entitlement) + dominant_share(self.used, entitlement)


class FairShareOverTime(Policy):
    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        # By name, so that the usage of a dynamic queue is remembered after the queue has gone.
        self._usages: dict[Owner, DecayedUsage] = {}
        # At least those that have ever used anything. Any other has a share of zero at any time.
        self._touched: dict[Owner, None] = {}
        self._owners_of: dict[App, list[Owner]] = {}  # the usages that each is counted in
        self._next_update = -inf  # when the averages will have moved enough to rank all again
        self._to_update: list[Owner] = []  # what is left of that, for the next passes

    def on_app_opened(self, app: App) -> None:
        half_lives = {(app.queue.path, app.user): app.queue.properties.half_life}
        for queue in app.queue.chain:
            if queue.parent:
                half_lives[queue.path, ""] = queue.parent.properties.half_life
        for owner, half_life in half_lives.items():
            if half_life:
                usage = self._usage_of(owner, half_life)
                usage.apps += 1
                self._owners_of.setdefault(app, []).append(owner)
                self.state.ledger.add_meter(app, usage)

    def on_app_closed(self, app: App) -> None:
        for owner in self._owners_of.pop(app, ()):
            usage = self._usages[owner]
            usage.apps -= 1
            usage.idle_since = self.state.now
            if not (usage.apps or usage.average):
                del self._usages[owner]

    def on_capacity_changed(self) -> None:
        self._next_update = -inf

    def class_key(self, app: App) -> Hashable:
        """Each user has an association of their own, so a grant moves that and nothing in it."""
        return self._usages[app.queue.path, app.user] if app.queue.properties.half_life else None

    def rank(self, queue: Queue, order: Order) -> Order:
        if queue.parent and queue.parent.properties.half_life:
            order = order._replace(rank_queue=self._rank_queue)
        if queue.properties.half_life:
            order = order._replace(rank_in_leaf=_rank_by_user, shares_fairly=True)
        return order

    def next_wake(self) -> float | None:
        return self.state.now if self._to_update else None

    def advance(self) -> None:
        now = self.state.now
        is_due = self._touched and now >= self._next_update and not self._to_update
        if is_due and (usages := self._with_history()):
            shortest = min(usage.half_life for usage in usages.values())
            self._next_update = now + shortest / UPDATES_PER_HALF_LIFE
            self._to_update = list(usages)
        for _ in range(min(len(self._to_update), UPDATES_PER_PASS)):
            self._update(self._to_update.pop())

    def _with_history(self) -> dict[Owner, DecayedUsage]:
        usages = ((owner, self._usages.get(owner)) for owner in self._touched)
        found = {owner: one for owner, one in usages if one and (one.average or one.used)}
        self._touched = dict.fromkeys(found)
        return found

    def _update(self, owner: Owner) -> None:
        if (usage := self._usages.get(owner)) is None:
            return
        now, (path, user) = self.state.now, owner
        usage.update(now)
        if not usage.apps and now > usage.idle_since + FORGOTTEN_AFTER_HALF_LIVES * usage.half_life:
            del self._usages[owner]
        elif user:
            self.backlog.rank_key_again(usage)
        elif queue := self.state.tree.by_path.get(path):
            self.backlog.rank_queue_again(queue)

    def save(self, now: float) -> list[Message]:
        usages, past = self._with_history(), []
        # While anything runs, its average goes on changing without any event.
        self.has_unsaved_state = any(any(usage.used.values()) for usage in usages.values())
        for (queue, user), usage in usages.items():
            usage.update(now)
            past.append(
                PastUse(queue, user, usage.half_life, usage.updated_at, dict(usage.average))
            )
        self.state.work += WORK_PER_SAVED * len(past)
        return [UsageCheckpoint(past)]

    def restore(self, message: Message) -> None:
        """A snapshot has its checkpoint before its applications."""
        if isinstance(message, UsageCheckpoint):
            for past in message.past:
                self._set_average((past.queue, past.user), past.half_life, past.at, past.average)

    def copy_from(self, original: Self) -> None:
        for owner, usage in original._usages.items():
            self._set_average(owner, usage.half_life, usage.updated_at, usage.average)

    def _set_average(
        self, owner: Owner, half_life: float, at: float, average: dict[str, float]
    ) -> None:
        """From that time until now, the owner counts as having used nothing."""
        given = DecayedUsage(half_life, at, dict(average), partial(self._on_change, owner))
        self._touched[owner] = None
        if in_use := self._usages.get(owner):
            given.update(in_use.updated_at)
            in_use.average = given.average
            self._next_update = -inf
        else:
            self._usages[owner] = given

    def _usage_of(self, owner: Owner, half_life: float) -> DecayedUsage:
        if owner not in self._usages:
            on_change = partial(self._on_change, owner)
            self._usages[owner] = DecayedUsage(half_life, self.state.now, {}, on_change)
        usage = self._usages[owner]
        usage.update(self.state.now)
        if usage.half_life != half_life:
            usage.half_life, self._next_update = half_life, -inf
        return usage

    def _on_change(self, owner: Owner) -> float:
        self._touched[owner] = None
        self.has_unsaved_state = True
        return self.state.now

    def _rank_queue(self, pending: PendingQueue) -> Key:
        usage = self._usages.get((pending.queue.path, ""))
        return queue_key(pending, usage.share_of(pending.entitlement) if usage else 0.0)


def _rank_by_user(association: Association, key: Key) -> Key:
    """Put the user's share into a key from `app_key`, after the priority and being overdue."""
    urgency, not_overdue, *rest = key
    share = 0.0
    for usage in association.policy_keys:
        if not_overdue and isinstance(usage, DecayedUsage):
            share = usage.share_of(association.pending_queue.entitlement)
    return (urgency, not_overdue, share, *rest)
