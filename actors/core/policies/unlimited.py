"""How long capacity may be held for an ask that needs a task with no time limit to end.

Such a task may be a service that never ends, and nothing tells it from one that is only long. So a
reservation counts on its end for a while, and then no longer. That while is the time that the ask
had already waited when the task started, or a minimum if that is longer. Two things follow:

- A task that never ends is given up on once and for good, so no capacity is held without bound.
- Tasks that do end cannot starve the ask. Once it has waited as long as they run, it counts on
  each new one until that has ended.

The rule needs only the two start times, so it holds across a restart.
"""

from raykorn.actors.core.model.records import Request


def counted_on_until(task: Request, ask: Request, at_least: float) -> float:
    """Of two tasks, the older is always given up on first."""
    return task.since + max(task.since - ask.since, at_least)
