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

LOAD, FORK = "load", "fork"
AGENT, RUNNER, NODE, SUPERVISOR, EVERYTHING = "agent", "runner", "node", "supervisor", "everything"
TAKE_TASKS_ALONG = (RUNNER, NODE, EVERYTHING)

MOMENTS = {
    **{
        actor.name: (LOAD, *actor.steps, STOP)
        for actor in (ShimActor, CoreActor, DispatcherActor, PlaceholderActor)
    },
    **dict.fromkeys((AGENT, RUNNER), (LOAD, FORK)),
    **dict.fromkeys((NODE, SUPERVISOR, EVERYTHING), (LOAD,)),
}


class Kill(NamedTuple):
    targets: tuple[str, ...]
    at: str = LOAD

    def __str__(self) -> str:
        when = {LOAD: "under load", STOP: "during its stop", FORK: "between a claim and its fork"}
        return f"{' and '.join(self.targets)} {when.get(self.at, f'at the start step {self.at}')}"


def plan(seed: int, kills: int, targets: list[str], at: str | None) -> list[Kill]:
    """With no targets: mostly single actors, now and then several, or something around them."""
    for target in targets:
        if target not in MOMENTS:
            raise BadInput(f"--actor: {quote(target)} is not one of {', '.join(MOMENTS)}")
        if at and at not in MOMENTS[target]:
            raise BadInput(
                f"--at: {target} has no {quote(at)}; it has {', '.join(MOMENTS[target])}"
            )
    if len(set(targets)) > 1 and not set(targets) <= set(ACTORS):
        raise BadInput(f"--actor: only {', '.join(ACTORS)} can be killed together")
    able = [target for target, moments in MOMENTS.items() if (at or LOAD) in moments]
    if not able:
        every = dict.fromkeys(moment for moments in MOMENTS.values() for moment in moments)
        raise BadInput(f"--at: {quote(at)} is not one of {', '.join(every)}")
    random = Random(seed)

    def choose() -> Kill:
        chosen = tuple(dict.fromkeys(targets))
        if not chosen and not at and random.random() < 0.2:
            return Kill(tuple(random.sample(ACTORS, random.choice([2, 2, 4]))))
        chosen = chosen or tuple(random.choices(able, [5 if t in ACTORS else 1 for t in able]))
        shared = [
            moment for moment in MOMENTS[chosen[0]] if all(moment in MOMENTS[t] for t in chosen)
        ]
        return Kill(chosen, at or random.choice([LOAD, *shared]))

    return [choose() for _ in range(kills)]
