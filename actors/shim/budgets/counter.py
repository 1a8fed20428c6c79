"""Counts each queue's use against its GPU and CPU budgets.

Theory of operation
-------------------
What a queue has used is what `raykorn usage` reports: the journal's record of the attempts that
have ended, and the time so far of those that run. So no restart can lose any, and a new budget
counts what was used before it was set.

A *recount* reads that record, and only a recount decides that a budget is spent. There is one after
a restart or a reload, and whenever the start of a period moves. In between, a `Meter` follows each
start and end, so that the next recount can be timed for the moment when a budget runs out.

A sliding period moves by whole minutes or, if it is longer than a day, by whole hours. Those are
the units of the journal's record. Its start is rounded down, so it errs towards counting more.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

from raykorn.actors.runtime.timers import Timers, earliest
from raykorn.actors.shim.budgets.queues import Budget, Period, QueueBudgets, has_budgets
from raykorn.actors.store.records import Event, EventKind, Settings, Use
from raykorn.actors.store.usage import Step, UsageReader, steps
from raykorn.protocol.messages import SpentBudget, SpentBudgets
from raykorn.protocol.queues.config import PartitionConfig, path_and_ancestors
from raykorn.protocol.resources import MILLI, show_name
from raykorn.protocol.units import show_duration, show_time
from raykorn.protocol.views import BudgetView

MINUTE, HOUR, DAY = 60, 3600, 86400
ROUNDING = 1e-3  # seconds of one unit; so little is left only by the rounding of times

Key = tuple[str, str]  # a queue's path, and a resource


class Window(NamedTuple):
    """The part of the past that counts now."""

    start: int  # in Unix seconds
    unit: int  # its start moves by so many seconds at a time
    moves_at: float  # when its start next moves

    @property
    def minute(self) -> int:
        return self.start // MINUTE


@dataclass
class Meter:
    """A queue's use of a resource within one window, in seconds of one whole GPU or CPU."""

    used: float = 0.0  # by the time of the last recount, had `rate` always been as it is now
    rate: float = 0.0  # how many it holds now


class Budgets:
    def __init__(
        self,
        journal: UsageReader,
        ended: Callable[[], Iterable[Use]],
        running: Callable[[], Iterable[Use]],
    ) -> None:
        self._journal = journal
        self._ended = ended  # the uses that the next commit will add to the journal
        self._running = running  # the use so far of each attempt that runs
        self.spent: dict[Key, SpentBudget] = {}
        self._queues: QueueBudgets | None = None  # None while no queue has a budget
        # Of the spent budgets under which nothing runs, as those stay the same until they pass.
        self._renewals: dict[Budget, float] = {}
        self._windows: dict[Period, Window] = {}
        self._meters: dict[Period, dict[Key, Meter]] = {}
        self._counted_at = 0.0
        self._runs_out: Timers[Budget] = Timers()
        self._recount_at: float | None = None  # for any other cause than a budget that runs out

    def configure(self, config: PartitionConfig) -> None:
        """The next `advance` recounts."""
        self._renewals = {}
        queues = QueueBudgets(config) if has_budgets(config) else None
        self._queues, self._recount_at = queues if queues and queues.periods else None, 0.0

    # Following the use

    def started(self, use: Use) -> None:
        if self._queues:
            self._add(use.queue, use.resources, use.start, +1)
            self.watch(use.queue)

    def ended(self, use: Use) -> None:
        if self._queues:
            self._add(use.queue, use.resources, use.end, -1)
            self.watch(use.queue)

    def watch(self, leaf: str) -> None:
        """Time the next recount for when one of the budgets that bind this leaf will be spent."""
        for budget in self._queues.binding(leaf) if self._queues else ():
            meter = self._meter(budget)
            left = budget.seconds - meter.used
            if budget[:2] in self.spent:
                if left > ROUNDING and not meter.rate:  # an end was reported late
                    self._recount_at = 0.0
            elif left <= ROUNDING and not meter.rate:
                self._runs_out.set(budget, self._counted_at)
            elif meter.rate:
                self._runs_out.set(budget, self._counted_at + left / meter.rate)
            else:
                self._runs_out.cancel(budget)

    def _add(self, leaf: str, resources: dict[str, int], at: float, sign: int) -> None:
        assert self._queues
        for budget in self._queues.binding(leaf):
            if (amount := resources.get(budget.resource)) and budget.period in self._windows:
                self._renewals.pop(budget, None)
                meter, change = self._meter(budget), sign * amount / MILLI
                meter.rate = round(meter.rate + change, 3)
                meter.used += change * (self._counted_at - max(at, self._windows[budget.period][0]))

    def _meter(self, budget: Budget) -> Meter:
        return self._meters.setdefault(budget.period, {}).setdefault(budget[:2], Meter())

    # Recounting

    def next_timer(self) -> float | None:
        return earliest(self._recount_at, self._runs_out.deadline())

    def advance(self, now: float) -> SpentBudgets | None:
        """Recount if that is due. Returns a message for the core if the result is news to it."""
        if (due := self.next_timer()) is None or due > now:
            return None
        before, self.spent = self.spent, {}
        self._windows, self._meters, self._runs_out = {}, {}, Timers()
        self._counted_at, self._recount_at = now, None
        self._renewals = {budget: at for budget, at in self._renewals.items() if at > now}
        if self._queues:
            for period in self._queues.periods:
                self._recount(self._queues, period, now)
            self._recount_at = min(window.moves_at for window in self._windows.values())
        return self.message() if self.spent != before else None

    def _recount(self, queues: QueueBudgets, period: Period, now: float) -> None:
        window = self._windows[period] = _window(period, now)
        running = list(self._running())
        unrecorded = list(steps([*self._ended(), *running]))
        totals = queues.by_budget(period, self._journal.usage_from(window.minute) + unrecorded)
        rates: dict[Budget, int] = defaultdict(int)
        for use in running:
            for budget in queues.binding(use.queue):
                rates[budget] += use.resources.get(budget.resource, 0)
        spent = {}
        for budget in dict.fromkeys([*queues.configured(period), *queues.seen(period)]):
            past, meter = totals.get(budget, []), self._meter(budget)
            meter.used, meter.rate = _used_since(past, window.start), rates[budget] / MILLI
            if (left := budget.seconds - meter.used) <= ROUNDING:
                spent[budget] = {step.queue for step in past}
            elif meter.rate:
                self._runs_out.set(budget, now + left / meter.rate)

        # Only a renewal needs each step of a sliding period, which are many, and only once.
        unknown = (one for budget, one in spent.items() if period and budget not in self._renewals)
        leaves = {leaf for found in unknown for leaf in found}
        length = window.unit // MINUTE
        recorded = self._journal.steps_of(leaves, window.minute, length) if leaves else []
        history = queues.by_budget(period, recorded + unrecorded) if leaves else {}
        for budget in spent:
            renews = self._renewals.get(budget) or _renewal(budget, window, history.get(budget, []))
            self.spent[budget[:2]] = _spent(budget, renews)
            if renews and not rates[budget]:
                self._renewals[budget] = renews

    # Answers

    def message(self) -> SpentBudgets:
        return SpentBudgets(list(self.spent.values()))

    def forbids(self, leaf: str, resources: Iterable[str]) -> str:
        """Why a task may not start in this leaf, or "" if it may."""
        if self.spent:
            for key in ((path, name) for path in path_and_ancestors(leaf) for name in resources):
                if key in self.spent:
                    return self.spent[key].text
        return ""

    def news(self, settings: Settings, now: float) -> list[Event] | None:
        """Each budget is announced once for each time that it is spent, across restarts too.

        None means that `settings`, which remember that, have not changed.
        """
        announced = set(settings.spent_budgets)
        if announced == self.spent.keys():
            return None
        settings.spent_budgets = list(self.spent)
        new = (one for key, one in self.spent.items() if key not in announced)
        return [Event(now, EventKind.BUDGET, one.text, queue=one.queue) for one in new]

    def views(self, paths: list[str], now: float) -> dict[str, list[BudgetView]]:
        found: dict[str, list[BudgetView]] = {}
        for budget in (one for path in paths if self._queues for one in self._queues.own(path)):
            meter = self._meters.get(budget.period, {}).get(budget[:2]) or Meter()
            used = max(meter.used + meter.rate * (now - self._counted_at), 0.0)
            spent = self.spent.get(budget[:2])
            renews = _window(None, now).moves_at if budget.period is None else None
            view = BudgetView(
                resource=budget.resource,
                hours=budget.seconds / HOUR,
                used=round(used / HOUR, 7),
                left=0.0 if spent else round(max(budget.seconds - used, 0.0) / HOUR, 7),
                period=show_duration(budget.period) if budget.period else "month",
                renews=spent.renews if spent else renews,
            )
            found.setdefault(budget.queue, []).append(view)
        return found


def _window(period: Period, now: float) -> Window:
    if period is None:
        today = datetime.fromtimestamp(now, timezone.utc)
        first = datetime(today.year, today.month, 1, tzinfo=timezone.utc)
        following = first.replace(year=today.year + today.month // 12, month=today.month % 12 + 1)
        return Window(int(first.timestamp()), DAY, following.timestamp())
    unit = HOUR if period > DAY else MINUTE
    start = int((now - period + ROUNDING) // unit) * unit
    return Window(start, unit, start + unit + period)


def _used_since(history: list[Step], start: int) -> float:
    """Every use has its fall in the history, so the steps before `start` are not needed."""
    later = (step for step in history if step.minute * MINUTE >= start)
    return -sum(one.rise * (one.minute * MINUTE - start) + one.lateness for one in later) / MILLI


def _renewal(budget: Budget, window: Window, history: list[Step]) -> float | None:
    """When some of it is back, if nothing more is used."""
    if not budget.seconds:
        return None
    if budget.period is None:
        return window.moves_at
    last = max((step.minute * MINUTE for step in history), default=window.start)
    starts = range(window.start + window.unit, last + 2 * window.unit, window.unit)
    most = budget.seconds - ROUNDING
    first = bisect_left(starts, True, key=lambda start: _used_since(history, start) < most)
    return starts.start + first * window.unit + budget.period


def _spent(budget: Budget, renews: float | None) -> SpentBudget:
    amount = f"{budget.seconds / HOUR:,.6g} {show_name(budget.resource)}-hours"
    period = f"any {show_duration(budget.period)}" if budget.period else "this month"
    text = f"queue {budget.queue} has spent its budget of {amount} for {period}"
    ending = f"it renews at {show_time(renews)}" if renews else "it never renews"
    return SpentBudget(budget.queue, budget.resource, f"{text}; {ending}", renews)
