"""How long each user's finished jobs took, by the traits that they had.

A job's traits are what it may have in common with others: its exact command, its program, the size
of its tasks, and its time limit. For each trait, a user has one moving average of run times. The
prediction for a job is the average of the most specific of its traits that has one.

The averages are geometric, because one user's run times range from seconds to days. An arithmetic
mean would follow only the longest.
"""

from collections.abc import Sequence

from raykorn.actors.core.model.shapes import Shape
from raykorn.protocol.messages import RuntimeCheckpoint

MAX_USERS = 1000  # beyond either bound, what was updated longest ago is forgotten
MAX_TRAITS = 200  # of one user
NEWEST_WEIGHT = 0.5  # of the latest job in an average
SHORTEST = 10.0  # seconds; a shorter run counts as this, or one instant exit would swamp an average


def traits_of(programs: Sequence[str], shape: Shape, max_runtime: float) -> list[str]:
    """The most specific first. Jobs with different time limits have no trait in common."""
    size = ",".join(f"{name}={amount}" for name, amount in sorted(shape.items))
    traits = [*(f"{program} {size}" for program in programs), *programs[-1:], size, "any"]
    return [f"{trait} {max_runtime:g}" for trait in traits]


class RuntimeHistory:
    def __init__(self) -> None:
        self._by_user: dict[str, RuntimeCheckpoint] = {}  # the least recently updated first
        self.unsaved: dict[str, RuntimeCheckpoint] = {}  # by user

    def predict(self, user: str, traits: list[str]) -> float | None:
        """None if no job of the user's has finished with any of these traits."""
        if known := self._by_user.get(user):
            for trait in traits:
                if trait in known.averages:
                    return known.averages[trait]
        return None

    def learn(self, user: str, traits: list[str], runtime: float, now: float) -> None:
        known = self._by_user.pop(user, None)
        averages = dict(known.averages) if known else {}  # the old one may be waiting to be sent
        for trait in traits:
            older = averages.pop(trait, runtime)
            averages[trait] = older * (runtime / older) ** NEWEST_WEIGHT
        while len(averages) > MAX_TRAITS:
            del averages[next(iter(averages))]
        self._by_user[user] = self.unsaved[user] = RuntimeCheckpoint(user, now, averages)
        if len(self._by_user) > MAX_USERS:
            forgotten = next(iter(self._by_user))
            del self._by_user[forgotten]
            self.unsaved[forgotten] = RuntimeCheckpoint(forgotten, now, {})

    def restore(self, checkpoint: RuntimeCheckpoint) -> None:
        """A snapshot has the least recently updated user first."""
        self._by_user[checkpoint.user] = checkpoint
