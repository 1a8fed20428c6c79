"""The allocations in the order in which they will end, so that a plan reads only the first few."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from enum import IntEnum
from math import inf

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.ranking import Entry, Key, Ranking
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.interface import Policies
from raykorn.actors.core.policies.runtimes.policy import LearnedRuntimes
from raykorn.actors.core.policies.unlimited import UnlimitedTasks
from raykorn.actors.runtime.timers import Timers

MIN_CHANGES_KEPT = 1000
COUNTED_ON_AT_LEAST = 60.0  # seconds from the start of a task with no time limit


class End(IntEnum):
    """What is known of an allocation's end. Each kind is a section of the order."""

    PLANNED = 0  # a time, from its time limit or its prediction
    BY_AGE = 1  # with `learned`: twice its age, as it has no limit and no prediction that holds
    UNKNOWN = 2  # with `limit`: nothing, as it has no limit


class EndTimes:
    """It is built when a plan first needs it, and dropped if it then goes unused for long.

    An entry is the kind of end, the planned end, two tie-breaks, and the allocation. Those with no
    planned end are in order of age, since the youngest are the likeliest to end soon.
    """

    def __init__(self, policies: Policies) -> None:
        self._state = policies.state
        self._runtimes = policies[LearnedRuntimes]
        self._unlimited = policies[UnlimitedTasks]
        # Those under each quota that bounds anything, and under None all of them.
        self._under: dict[Quota | None, Ranking[Request]] = {}
        # The quotas that each is listed under. Its application may have others by the time that
        # its end is noticed here.
        self._limits_of: dict[Request, tuple[Quota, ...]] = {}
        self._outlived_at: Timers[Request] = Timers()  # for those whose end is a prediction

    def sections(self, quota: Quota | None) -> list[Iterator[Entry]]:
        """The entries of each kind of end, in order."""
        self._catch_up()
        entries = self._under[quota].entries if quota in self._under else []
        bounds = [bisect_left(entries, (kind,)) for kind in range(len(End) + 1)]
        return [map(entries.__getitem__, range(bounds[kind], bounds[kind + 1])) for kind in End]

    def key_of(self, request: Request) -> Key:
        """As in `sections`, though its application's prediction may have changed since."""
        changed, every = self._state.ledger.changed, self._under.get(None)
        if every and request in every.entry_of and not (changed and request in changed):
            return every.entry_of[request][:-1]
        return self._key(request)

    def least_time_counted_on(self) -> dict[End, float]:
        """A task that goes by its age has had its own prediction, so others' runs say nothing."""
        plausible = max(COUNTED_ON_AT_LEAST, self._unlimited.plausible_runtime)
        return {End.BY_AGE: COUNTED_ON_AT_LEAST, End.UNKNOWN: plausible}

    def drop_if_unused(self) -> None:
        """Building it again costs less than following more changes than it has entries."""
        if changed := self._state.ledger.changed:
            size = len(self._under[None].entries) if None in self._under else 0
            if len(changed) > max(2 * size, MIN_CHANGES_KEPT):
                self.drop()

    def drop(self) -> None:
        self._under, self._limits_of, self._outlived_at = {}, {}, Timers()
        self._state.ledger.changed = None

    def _catch_up(self) -> None:
        state, ledger = self._state, self._state.ledger
        changed: Iterable[Request]
        if ledger.changed is None:
            running = (r for node in state.nodes for r in ledger.requests_on(node))
            changed = sorted(running, key=self._key)
        else:
            changed = ledger.changed | dict.fromkeys(self._outlived_at.due(state.now))
        for request in changed:
            state.work += 1
            key = self._key(request) if request.node else None
            if key and key[1] < request.ends_by:
                self._outlived_at.set(request, key[1])
            else:
                self._outlived_at.cancel(request)
            if key:
                self._put(request, key)
            elif request in self._limits_of:
                self._discard(request)
        ledger.changed = {}

    def _put(self, request: Request, key: Key) -> None:
        self._limits_of[request] = request.app.limits
        for quota in (None, *request.app.limits):
            if (ranking := self._under.get(quota)) is None:
                ranking = self._under[quota] = Ranking()
            ranking.put(request, key)

    def _discard(self, request: Request) -> None:
        for quota in (None, *self._limits_of.pop(request)):
            self._under[quota].discard(request)
            if not self._under[quota].entries:
                del self._under[quota]

    def _key(self, request: Request) -> Key:
        assert request.node
        end, kind = self._runtimes.planned_end(request), End.PLANNED
        if end == inf:
            by_age = request.granted and request.app.queue.properties.learns_runtimes
            kind = End.BY_AGE if by_age else End.UNKNOWN
        started = request.since if request.granted else inf  # a nominated ask has yet to start
        return (kind, end, -started, request.node.serial, request.serial)
