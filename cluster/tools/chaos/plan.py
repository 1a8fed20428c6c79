"""What can be killed, and when."""

from random import Random
from typing import NamedTuple

from raykorn.actors.core.actor import CoreActor
from raykorn.actors.dispatcher.actor import DispatcherActor
from raykorn.actors.placeholders.actor import PlaceholderActor
from raykorn.actors.runtime.lifecycle import STOP
from raykorn.actors.shim.jobs.actor import ShimActor
from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.messages import ACTORS

LOAD, FORK = "load", "fork"  # at any time under load; between a start record and its fork
AGENT, RUNNER, NODE, SUPERVISOR, EVERYTHING = "agent", "runner", "node", "supervisor", "everything"
# A node is cut off for less than `ray.fence_after`, and for more.
SHORT_PARTITION, LONG_PARTITION = PARTITIONS = "short-partition", "long-partition"
LOSES_TASKS = (RUNNER, NODE, EVERYTHING)  # killing one of these kills tasks too

# For each target, the points at which it can be killed.
KILL_POINTS = {
    **{
        actor.name: (LOAD, *actor.steps, STOP)
        for actor in (ShimActor, CoreActor, DispatcherActor, PlaceholderActor)
    },
    **dict.fromkeys((AGENT, RUNNER), (LOAD, FORK)),
    **dict.fromkeys((NODE, SUPERVISOR, EVERYTHING, *PARTITIONS), (LOAD,)),
}


class Kill(NamedTuple):
    targets: tuple[str, ...]  # several only if they are all actors
    at: str = LOAD  # one of their KILL_POINTS

    @property
    def done(self) -> str:
        """What has happened, as the start of a sentence."""
        if self.targets[0] in PARTITIONS:
            than = "less" if self.targets[0] == SHORT_PARTITION else "more"
            return f"Cut a node off for {than} than its fence_after"
        return f"Killed {self}"

    def __str__(self) -> str:
        when = {
            LOAD: "under load",
            STOP: "during its stop",
            FORK: "between a start record and its fork",
        }
        return f"{' and '.join(self.targets)} {when.get(self.at, f'at the start step {self.at}')}"


def plan(seed: int, kills: int, targets: list[str], at: str | None) -> list[Kill]:
    """With no targets, most kills are of one actor, and the rest of several or of another part."""
    for target in targets:
        if target not in KILL_POINTS:
            raise BadInput(f"--actor: {quote(target)} is not one of {', '.join(KILL_POINTS)}")
        if at and at not in KILL_POINTS[target]:
            raise BadInput(
                f"--at: {target} has no {quote(at)}; it has {', '.join(KILL_POINTS[target])}"
            )
    if len(set(targets)) > 1 and not set(targets) <= set(ACTORS):
        raise BadInput(f"--actor: only {', '.join(ACTORS)} can be killed together")
    eligible = [target for target, points in KILL_POINTS.items() if (at or LOAD) in points]
    if not eligible:
        every = dict.fromkeys(point for points in KILL_POINTS.values() for point in points)
        raise BadInput(f"--at: {quote(at)} is not one of {', '.join(every)}")
    random = Random(seed)

    def choose() -> Kill:
        chosen = tuple(dict.fromkeys(targets))
        if not chosen and not at and random.random() < 0.2:
            return Kill(tuple(random.sample(ACTORS, random.choice([2, 2, 4]))))
        if not chosen:
            weights = [5 if target in ACTORS else 1 for target in eligible]
            chosen = tuple(random.choices(eligible, weights))
        shared = [
            point
            for point in KILL_POINTS[chosen[0]]
            if all(point in KILL_POINTS[t] for t in chosen)
        ]
        return Kill(chosen, at or random.choice([LOAD, *shared]))

    return [choose() for _ in range(kills)]
