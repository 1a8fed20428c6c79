"""Kubernetes' disruption budgets. Preemption breaks one only if it has no other victims."""

from collections import Counter
from collections.abc import Iterable

from raykorn.actors.core.model.records import Request
from raykorn.actors.core.model.state import PartitionState


class DisruptionBudgets:
    """The pods that a budget covers carry its tag. This lasts for one choice of victims."""

    def __init__(self, state: PartitionState) -> None:
        self._allowed = state.disruptions_allowed
        # A victim loses the tag once Kubernetes shows it terminating, and counts it by itself.
        self._evicted = self._count(state.stopping.values())

    def __bool__(self) -> bool:
        return bool(self._allowed)

    def excess(self, victims: Iterable[Request]) -> int:
        """How many of these evictions the budgets do not allow."""
        return sum(
            max(count - max(self._allowed[tag] - self._evicted[tag], 0), 0)
            for tag, count in self._count(victims).items()
        )

    def allow(self, victim: Request, chosen: Iterable[Request]) -> bool:
        """Whether it may be evicted as well as those that have been chosen."""
        if not (tags := [tag for tag in victim.shape.tags if tag in self._allowed]):
            return True
        spent = self._count(chosen)
        return all(spent[tag] + self._evicted[tag] < self._allowed[tag] for tag in tags)

    def _count(self, victims: Iterable[Request]) -> Counter[str]:
        if not self._allowed:
            return Counter()
        return Counter(tag for one in victims for tag in one.shape.tags if tag in self._allowed)
