"""The allocations in the order in which they will end, so that a plan reads only the first few."""

from collections.abc import Iterable, Iterator, Mapping
from heapq import merge

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.ranking import Key, Ranking
from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState

MIN_CHANGES_KEPT = 1000


class EndTimes:
    """It is built when a plan first needs it, and dropped if it then goes unused for long."""

    def __init__(self, state: PartitionState) -> None:
        self._state = state
        # Those under each quota that bounds anything, and under None all of them.
        self._under: dict[Quota | None, Ranking[Request]] = {}

    def in_order(
        self, quota: Quota | None, evictions: Mapping[Request, float]
    ) -> Iterator[tuple[float, Request]]:
        """Each allocation with its end, which is sooner if it will be evicted before then."""
        self._catch_up()
        entries = self._under[quota].entries if quota in self._under else []
        if evictions:
            evicted = sorted(
                (*_key(victim, min(victim.ends_by, time)), victim)
                for victim, time in evictions.items()
                if victim.node and (quota is None or quota in victim.app.limits)
            )
            others = (entry for entry in entries if entry[-1] not in evictions)
            return ((entry[0], entry[-1]) for entry in merge(evicted, others))
        return ((entry[0], entry[-1]) for entry in entries)

    def drop_if_unused(self) -> None:
        """Building it again costs less than following more changes than it has entries."""
        if changed := self._state.ledger.changed:
            size = len(self._under[None].entries) if None in self._under else 0
            if len(changed) > max(2 * size, MIN_CHANGES_KEPT):
                self.drop()

    def drop(self) -> None:
        self._under, self._state.ledger.changed = {}, None

    def _catch_up(self) -> None:
        state, ledger = self._state, self._state.ledger
        changed: Iterable[Request] | None = ledger.changed
        if changed is None:
            running = (r for node in state.nodes for r in ledger.requests_on(node))
            changed = sorted(running, key=lambda request: _key(request, request.ends_by))
        for request in changed:
            state.work += 1
            key = _key(request, request.ends_by) if request.node else None
            for quota in (None, *request.app.limits):
                if (ranking := self._under.get(quota)) is None:
                    ranking = self._under[quota] = Ranking()
                if key:
                    ranking.put(request, key)
                    continue
                ranking.discard(request)
                if not ranking.entries:
                    del self._under[quota]
        ledger.changed = {}


def _key(request: Request, ends_by: float) -> Key:
    """Of those with no time limit, the youngest are the likeliest to end soon."""
    assert request.node
    return (ends_by, -request.since, request.node.serial, request.serial)
