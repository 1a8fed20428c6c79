"""Bounds the work of a policy's review, and still lets it reach every class in the end.

Each review begins at the front of the order of service, and most get to its end. One that has done
its share of work before then does as much again on the rest. It goes through those from the oldest,
and on from where the last review stopped. So no ask is overlooked, however long the backlog is.
"""

from collections.abc import Iterable, Iterator

from raykorn.actors.core.model.state import PartitionState
from raykorn.actors.core.pending.backlog import Backlog
from raykorn.actors.core.pending.records import EquivalenceClass
from raykorn.actors.runtime.timers import earliest

WORK_PER_CLASS = 20
WORK_PER_SHARE = 20_000  # in the units of `PartitionState.work`


class Sweep:
    def __init__(self, state: PartitionState, backlog: Backlog) -> None:
        self._state = state
        self._backlog = backlog
        self._rest: list[EquivalenceClass] = []  # what this sweep has yet to reach, the next last
        self._version = -1  # of the state, when this sweep began
        self._wake_at: float | None = None  # when something that it has seen will be different

    def classes(self, in_order: Iterable[EquivalenceClass]) -> Iterator[EquivalenceClass]:
        """The classes for one review. Beyond the front, they are not only those of `in_order`."""
        state = self._state
        is_due = self._version != state.version or self._has_woken()
        if begins := is_due and not self._rest:
            self._version, self._wake_at = state.version, None
        front = iter(in_order)
        yield from self._one_share(front)
        if next(front, None) is None:
            self.finish()
            return
        if begins:
            self._rest = list(self._backlog.classes())[::-1]
        yield from self._one_share(self._take_rest())

    def finish(self) -> None:
        """The policy has no need to see the rest."""
        self._rest.clear()
        self._version = self._state.version
        if self._has_woken():
            self._wake_at = None

    def has_come(self, time: float) -> bool:
        """If it has not, another sweep begins at that time."""
        if time > self._state.now:
            self._wake_at = earliest(self._wake_at, time)
        return time <= self._state.now

    @property
    def again_at(self) -> float | None:
        """When it needs the next review."""
        is_unfinished = self._rest or self._version != self._state.version
        return self._state.now if is_unfinished else self._wake_at

    def _has_woken(self) -> bool:
        return self._wake_at is not None and self._wake_at <= self._state.now

    def _take_rest(self) -> Iterator[EquivalenceClass]:
        while self._rest:
            if (ask_class := self._rest.pop()).above:
                yield ask_class

    def _one_share(self, classes: Iterator[EquivalenceClass]) -> Iterator[EquivalenceClass]:
        """The costliest class is not counted, since the others mostly reuse what it worked out."""
        state, spent, most = self._state, 0, 0
        while spent - most < WORK_PER_SHARE:
            before = state.work
            if (ask_class := next(classes, None)) is None:
                return
            state.work += WORK_PER_CLASS
            yield ask_class
            spent, most = spent + state.work - before, max(most, state.work - before)
