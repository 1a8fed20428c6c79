"""When each allocation will end, as the plan for one holder takes it.

A holder *counts on* a task if the forecast has an end for it, and otherwise has *given up on* it;
`unlimited.py` says when. A plan *relies on* those of the first kind that it needs to have ended.
"""

from collections.abc import Iterable, Iterator, Mapping
from heapq import merge
from itertools import chain
from math import inf

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.ranking import Entry, Key
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.backfill.end_times import End, EndTimes
from raykorn.actors.core.policies.unlimited import counted_on_until


class Forecast:
    """It is made at one moment. It leaves out the tasks that the holder no longer counts on."""

    def __init__(
        self,
        end_times: EndTimes,
        holder: Request,
        now: float,
        evictions: Mapping[Request, float],
        counts_on_all: bool = False,
    ) -> None:
        self._end_times = end_times
        self._holder = holder
        self._now = now
        self._least = (
            dict.fromkeys(End, inf) if counts_on_all else end_times.least_time_counted_on()
        )
        # The allocations that the holder is expected to preempt, and from when it may.
        self.evictions = evictions

        # About the allocations that the plan relies on.
        self.is_guess = False  # one of their ends is a prediction
        self.goes_by_age = False  # one of their ends is only twice its age
        self.expires_at = inf  # when the first outlives its prediction, or is given up on

    def in_order(self, quota: Quota | None, until: float = inf) -> Iterator[tuple[float, Request]]:
        """Each allocation with its end, which is infinite if it is unknown."""
        planned, by_age, unknown = map(self._counted_on, self._end_times.sections(quota))
        evicted = sorted(
            (self.end_of(victim), *self._end_times.key_of(victim)[2:], victim)
            for victim in self.evictions
            if victim.node and (quota is None or quota in victim.app.limits)
        )
        for end, *_, request in chain(merge(evicted, planned, by_age), unknown):
            if end > until:
                return
            if request.ends_by == inf or end < request.ends_by:
                self.rely_on(request)
            yield end, request

    def rely_on(self, request: Request) -> None:
        """Note that the plan needs this allocation to end."""
        if request not in self.evictions and not request.is_permanent:
            kind, planned_end = self._end_times.key_of(request)[:2]
            self.goes_by_age |= kind is End.BY_AGE
            self.is_guess |= kind is End.BY_AGE or planned_end < request.ends_by
            self._note_expiry(request)

    def end_of(self, request: Request) -> float | None:
        """None if the holder cannot count on its ending at all."""
        end = self._end(self._end_times.key_of(request), request)
        if request in self.evictions:
            return min(self.evictions[request], inf if end is None else end)
        return None if request.is_permanent else end

    def given_up_on(self, requests: Iterable[Request]) -> list[Request]:
        """Those of them that it leaves out. It expires when another would be."""
        found = []
        for request in requests:
            if self.end_of(request) is None:
                found.append(request)
            elif request not in self.evictions:
                self._note_expiry(request)
        return found

    def _counted_on(self, section: Iterator[Entry]) -> Iterator[Entry]:
        for entry in section:
            if (end := self._end(entry, entry[-1])) is None:
                return  # the rest are older still
            if entry[-1] not in self.evictions:
                yield (end, *entry[2:])

    def _end(self, key: Key, request: Request) -> float | None:
        kind, planned_end = key[:2]
        if kind is End.PLANNED:
            return float(planned_end)
        if self._given_up_at(request, kind) <= self._now:
            return None
        return 2 * self._now - request.since if kind is End.BY_AGE else inf  # at twice its age

    def _given_up_at(self, request: Request, kind: End) -> float:
        if not request.granted:
            return inf
        return counted_on_until(request, self._holder, self._least[kind])

    def _note_expiry(self, request: Request) -> None:
        kind, planned_end = self._end_times.key_of(request)[:2]
        if kind is not End.PLANNED:
            self.expires_at = min(self.expires_at, self._given_up_at(request, kind))
        elif planned_end < request.ends_by:
            self.expires_at = min(self.expires_at, planned_end)
