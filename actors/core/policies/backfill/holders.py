"""Chooses which waiting asks hold the backfill reservations, and keeps their plans up to date."""

from collections import Counter
from collections.abc import Hashable, Iterable
from itertools import count, islice, takewhile
from math import inf

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import rest_after
from raykorn.actors.core.pending.records import EquivalenceClass, Scope
from raykorn.actors.core.pending.sweep import WORK_PER_SHARE, Sweep
from raykorn.actors.core.policies import eligibility
from raykorn.actors.core.policies.backfill.end_times import EndTimes
from raykorn.actors.core.policies.backfill.reservation import (
    REPLAN_EVERY,
    BackfillReservation,
    rivalry,
)
from raykorn.actors.core.policies.backfill.reservations import BackfillReservations, uses_backfill
from raykorn.actors.core.policies.interface import Policies
from raykorn.actors.core.policies.ruled_out import RuledOut

MAX_ON_NODES = 16  # reservations
MAX_AHEAD = 100  # the classes that are looked at when an ask is about to overtake them
ALWAYS_REVIEWED = 8  # classes under quotas; after them, one of each family is enough

Family = tuple[Hashable, tuple[Quota, ...]]  # a `rivalry`, and the limits on it


class Holders:
    def __init__(self, policies: Policies, reservations: BackfillReservations) -> None:
        self._policies = policies
        self._state = policies.state
        self._backlog = policies.backlog
        self._reservations = reservations
        self._serial = count()
        self.end_times = EndTimes(policies)
        self.sweep = Sweep(policies.state, policies.backlog)
        # How many classes that use backfill are in each family. The classes of a family compete
        # for the same reservations.
        self.families: Counter[Family] = Counter()
        self._unplannable = RuledOut()  # they are tried again at each review
        # Since when each holder had had the reservation that a reload has just ended.
        self.held_before_reload: dict[Request, float] = {}
        self._retry_unplannable_at = -inf  # if no review comes first

    def count_class(self, ask_class: EquivalenceClass, change: int) -> None:
        family = _family_of(ask_class)
        self.families[family] += change
        if not self.families[family]:
            del self.families[family]

    # Choosing

    def reserve_in_order(self) -> None:
        """For a review. It stops once every family has a holder that nothing could outrank."""
        self._unplannable.clear()
        settled: set[Family] = set()
        best = self._backlog.precedence
        for seen, ask_class in enumerate(self.sweep.classes(self._backlog.all_classes()), start=1):
            reservation = self._offer(ask_class)
            if reservation and reservation.is_never_outranked_by(best):
                settled.add(_family_of(ask_class))
            if len(settled) == len(self.families) and (
                seen >= ALWAYS_REVIEWED or not any(limits for _, limits in settled)
            ):
                self.sweep.finish()
                return

    def reserve_for_those_ahead(self, request: Request, ask_class: EquivalenceClass) -> None:
        """The ask is about to be granted. Those that it overtakes must be protected first."""
        reservations, limits = self._reservations, ask_class.limits
        if self._backlog.is_first(ask_class):
            return
        if any(r.holder is request for r in reservations.relevant_to(limits)):
            return
        first = reservations.first
        may_lack_one = (
            first is None
            or first.holder.app.queue.properties.smallest_first
            or reservations.outranks(request, first.holder)
        )
        unreserved = [quota for quota in limits if quota not in reservations.on_quotas]
        if not (may_lack_one or unreserved):
            return

        def waits_for_other_quotas(scope: Scope) -> bool:
            return scope.is_parked and not any(quota in limits for quota in scope.own_limits)

        in_order = islice(self._backlog.all_classes(skip=waits_for_other_quotas), MAX_AHEAD)
        ahead = list(takewhile(lambda other: other is not ask_class, in_order))
        if may_lack_one or _any_blocked_by(unreserved, ahead):
            if self._state.now >= self._retry_unplannable_at:
                self._unplannable.clear()
            stop_at = self._state.work + WORK_PER_SHARE
            for other in takewhile(lambda _: self._state.work < stop_at, ahead):
                self._offer(other)

    def _offer(self, ask_class: EquivalenceClass) -> BackfillReservation | None:
        """Give the class the reservation that it needs, unless that has a better holder.

        Returns that reservation, whoever holds it.
        """
        state, reservations = self._state, self._reservations
        if not uses_backfill(ask_class) or self._backlog.policy_obstacle(ask_class):
            return None
        if ask_class.starts_app and any(quota.is_at_max_apps() for quota in ask_class.limits):
            return None

        request, quota = ask_class.first(), quota_to_reserve(ask_class)
        existing = reservations.get(request, quota)
        if existing and not reservations.outranks(request, existing.holder):
            return existing
        if quota is None:
            if not existing and len(reservations.on_nodes) >= MAX_ON_NODES:
                return None
            # Reserving nodes must not be a way past the reservation on one of its quotas.
            for other in reservations.binding(request, ask_class):
                if other.quota and other.forbids(ask_class):
                    return other
        alike = (_family_of(ask_class), eligibility.grounds_to_preempt(state, request))
        if self._unplannable.includes(alike, request):
            return None
        created_at, work_before = self.held_before_reload.pop(request, state.now), state.work
        if (reservation := self.reserve(request, quota, created_at)) is None:
            self._unplannable.add(alike, request)
            rest = max(REPLAN_EVERY, rest_after(state.work - work_before))
            self._retry_unplannable_at = max(self._retry_unplannable_at, state.now + rest)
        return reservation

    def reserve(
        self, holder: Request, quota: Quota | None, created_at: float
    ) -> BackfillReservation | None:
        """None if no plan was found."""
        reservation = BackfillReservation(
            self._state, self.end_times, holder, quota, next(self._serial), created_at
        )
        if not self._plan(reservation):
            return None
        reservation.announce_start()
        self._reservations.add(reservation)
        self._reservations.wake_at(reservation.expires_at)
        return reservation

    # Planning

    def replan_oldest(self) -> bool:
        """For a review. Returns whether every plan is now as recent as the last change."""
        state = self._state
        stop_at = state.work + WORK_PER_SHARE
        for reservation in sorted(self._reservations, key=lambda r: r.planned_at):
            if reservation.planned_at >= state.now:
                break
            if state.work < stop_at:
                self.replan(reservation)
            elif reservation.version != state.version:
                return False
        return True

    def replan(self, reservation: BackfillReservation) -> None:
        old = reservation.held_capacity
        if not self._plan(reservation):
            self._reservations.remove(reservation)
            return
        if reservation.announce_start() or reservation.held_capacity != old:
            self._backlog.search_again(reservation.quotas)
        self._reservations.wake_at(reservation.expires_at)

    def _plan(self, reservation: BackfillReservation) -> bool:
        state, holder = self._state, reservation.holder
        if self._backlog.policy_obstacle(self._backlog.class_of(holder)):
            return False
        evictions = eligibility.future_victims(state, holder)
        return reservation.replan(evictions, self._can_preempt_now)

    def _can_preempt_now(self, holder: Request) -> bool:
        return any(policy.can_make_room_for(holder) for policy in self._policies)


def _family_of(ask_class: EquivalenceClass) -> Family:
    return (rivalry(ask_class.shape, ask_class.leaf), ask_class.limits)


def quota_to_reserve(ask_class: EquivalenceClass) -> Quota | None:
    """Of the quotas that block it, the one that the fewest applications share."""
    return min(ask_class.blocking_quotas(), key=lambda quota: quota.total_apps, default=None)


def _any_blocked_by(quotas: list[Quota], classes: Iterable[EquivalenceClass]) -> bool:
    return any(
        quota in other.limits and quota.blocks(other.shape, other.starts_app)
        for other in classes
        for quota in quotas
    )
