"""Removes our agents, tasks and placement groups from a joined cluster that has no supervisor.

`down` runs it as a separate process, because Ray may end a driver that loses its cluster. If it
fails, its last line of output is the error.
"""

import asyncio
import os
import sys
from contextlib import closing
from pathlib import Path

from raykorn.actors.store.journal import Journal
from raykorn.cluster.launch.joined_ray import JoinedRay, last_joined
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import describe


async def leave(state: StateDir, drain: bool) -> None:
    cluster = JoinedRay(state, last_joined(state))
    await cluster.check()
    cluster.connect()
    from raykorn.cluster.backends.ray.agents import Agents
    from raykorn.cluster.backends.ray.backend import take_inventory, tear_down

    with closing(Journal.open(state.journal, writable=False)) as journal:
        agents = Agents(journal.cluster(), state.owner, None)
        grace = max((job.spec.grace for job in journal.jobs(finished=False)), default=0.0)
    while drain and (await take_inventory(agents)).processes:
        await asyncio.sleep(1)
    await tear_down(agents, keep_tasks=False, grace=grace)
    state.joined.unlink()


if __name__ == "__main__":
    try:
        asyncio.new_event_loop().run_until_complete(
            leave(StateDir(Path(sys.argv[1])), sys.argv[2] == "drain")
        )
    except Exception as error:
        print(describe(error), file=sys.stderr, flush=True)
    os._exit(0)  # a normal exit would wait for Ray's threads
