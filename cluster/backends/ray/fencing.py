"""Answers `Fence`: says when a lost node can no longer be running any task of ours.

On this machine, what is left of the node is killed, and the answer comes at once. Any other node
must be given its `fence_after`, counted on the monotonic clock from when it was seen to be gone.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.cluster.backends.ray.agents import Agents
from raykorn.cluster.node.runner import leftovers
from raykorn.cluster.node.runner.folder import read_records, read_runners
from raykorn.cluster.node.runner.procfs import identity, kill, kill_recorded, with_descendants
from raykorn.protocol import backend as b

MARGIN = 3.0  # for the runner's `KILL_DELAY`, and for the processes to die
CLOCK_DRIFT = 0.001  # twice what NTP may slew a clock by
MAX_REMEMBERED = 10_000  # lost nodes


class Fencing:
    def __init__(self, agents: Agents, emit: Callable[[list[b.Event]], None]) -> None:
        self._agents = agents
        self._emit = emit
        self._gone_since: dict[str, float] = {}  # by generation, oldest first

    def note_gone(self, generation: str) -> float:
        """Returns the monotonic time from which the node has been known to be gone."""
        if len(self._gone_since) > MAX_REMEMBERED:
            del self._gone_since[next(iter(self._gone_since))]
        return self._gone_since.setdefault(generation, time.monotonic())

    async def answer(self, fence: b.Fence) -> None:
        since, is_dead = self.note_gone(fence.generation), False
        if folder := self._agents.folder:
            end = partial(_end_local_node, folder / fence.node, self._agents.owner, fence)
            is_dead = await in_thread(end)
        if fence.after and not is_dead:
            until = since + fence.after * (1 + CLOCK_DRIFT) + MARGIN
            await asyncio.sleep(until - time.monotonic())
        self._emit([b.Fenced(fence.generation, fence.after)])


def _end_local_node(folder: Path, owner: str, fence: b.Fence) -> bool:
    """Returns False if that generation was no node of this state folder's. This call blocks."""
    # The records come first, so that they cannot be those of a runner that is not listed yet.
    unfinished = {key: record for key, record in read_records(folder) if "end" not in record}
    runners = read_runners(folder)
    if runners and runners[-1].generation != fence.generation:  # a later one has cleaned up
        return any(runner.generation == fence.generation for runner in runners)
    if runners and identity(runners[-1].pid) == runners[-1].identity:
        kill(with_descendants([runners[-1].pid]))
    for record in unfinished.values():
        kill_recorded(record)
    marks = {f"{owner}/task/{fence.node}/{key}" for key in unfinished}
    leftovers.kill_all_marked(marks.__contains__)
    return bool(runners)
