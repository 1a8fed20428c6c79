"""How long capacity may be held for an ask that needs a task with no time limit to end.

Such a task may be a service that never ends, and nothing tells it from one that is only long. So a
reservation counts on its end for a while, and then gives up on it. That while is at least the time
that the ask had already waited when the task started. Two things follow:

- A task that never ends is given up on, so no capacity is held without bound.
- Tasks that do end cannot starve the ask. Once it has waited as long as they run, it counts on
  each new one until that has ended.

Both need only the two start times, so they hold across a restart. Where long tasks are usual, the
ask is spared that wait: a task is also counted on while others have lately succeeded after as long.
"""

from math import inf

from typing_extensions import Self

from raykorn.actors.core.model.records import Request
from raykorn.actors.core.policies.interface import Policies, Policy

TIMES_LONGEST_RUN = 2.0  # how long a task is counted on, by the runs that have succeeded
MAX_PLAUSIBLE = 7 * 86400.0  # so that one very long run does not prolong every hold
REMEMBERED_FOR = 30 * 86400.0  # a run counts for between one and two such periods


def counted_on_until(task: Request, ask: Request, at_least: float) -> float:
    """Of two tasks, the older is always given up on first."""
    return task.since + max(task.since - ask.since, at_least)


class UnlimitedTasks(Policy):
    """Follows how long the tasks with no time limit run. A restart forgets that."""

    def __init__(self, policies: Policies) -> None:
        super().__init__(policies)
        self._longest: dict[int, float] = {}  # of the runs that succeeded, by period

    @property
    def plausible_runtime(self) -> float:
        """A task that is older than this is unlike any that has lately ended."""
        period = self._period()
        longest = max(self._longest.get(period, 0.0), self._longest.get(period - 1, 0.0))
        return min(TIMES_LONGEST_RUN * longest, MAX_PLAUSIBLE)

    def on_task_succeeded(self, request: Request, runtime: float) -> None:
        if request.max_runtime == inf and runtime > self._longest.get(period := self._period(), 0):
            self._longest = {period: runtime, period - 1: self._longest.get(period - 1, 0.0)}

    def copy_from(self, original: Self) -> None:
        self._longest = original._longest

    def _period(self) -> int:
        return int(self.state.now // REMEMBERED_FOR)
