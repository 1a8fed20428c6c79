"""Removes our agents, tasks and placement groups from a joined cluster that has no supervisor.

`down` runs it as a separate process, because Ray may end a driver that loses its cluster. If it
fails, its last line of output is the error.
"""

import asyncio
import os
import sys
from contextlib import closing
from pathlib import Path

from raykorn.actors.store.journal import Journal, JournalAddress
from raykorn.cluster.launch import journal_location
from raykorn.cluster.launch.joined_ray import JoinedRay, last_joined
from raykorn.cluster.statedir import StateDir, same_folder
from raykorn.protocol.errors import describe
from raykorn.protocol.journal_url import PostgresAddress


async def leave(state: StateDir, drain: bool) -> None:
    address = journal_location.locate(state) or state.journal
    if isinstance(address, PostgresAddress):
        await _leave_as_leader(state, address, drain)
    else:
        await _end_all(state, address, drain)
    state.joined.unlink()


async def _leave_as_leader(state: StateDir, address: PostgresAddress, drain: bool) -> None:
    """Once another scheduler has led the cluster, what runs there is no longer ours to end."""
    from raykorn.actors.store.postgres import lease
    from raykorn.cluster.launch.leadership import Leadership

    if not same_folder(lease.read(address).holder, state.identity):
        return
    leadership = Leadership(address, state.identity)
    await leadership.acquire(None, lambda text: None)
    try:
        work = asyncio.create_task(_end_all(state, address, drain))
        keeping = asyncio.create_task(leadership.keep())
        done, _ = await asyncio.wait([work, keeping], return_when=asyncio.FIRST_COMPLETED)
        for task in (work, keeping):
            task.cancel()
        done.pop().result()
        await leadership.note_ray("")
    finally:
        await leadership.release()


async def _end_all(state: StateDir, address: JournalAddress, drain: bool) -> None:
    with closing(Journal.open(address, writable=False)) as journal:
        cluster, namespace = journal.cluster(), journal.value("namespace", str)
        grace = max((job.spec.grace for job in journal.jobs(finished=False)), default=0.0)
    ray = JoinedRay(state, last_joined(state))
    await ray.check()
    ray.connect(namespace or f"raykorn-{state.owner}")
    from raykorn.cluster.backends.ray.agents import Agents
    from raykorn.cluster.backends.ray.backend import take_inventory, tear_down

    agents = Agents.joined(cluster)
    while drain and (await take_inventory(agents)).processes:
        await asyncio.sleep(1)
    await tear_down(agents, keep_tasks=False, grace=grace)


if __name__ == "__main__":
    try:
        asyncio.new_event_loop().run_until_complete(
            leave(StateDir(Path(sys.argv[1])), sys.argv[2] == "drain")
        )
    except Exception as error:
        print(describe(error), file=sys.stderr, flush=True)
    os._exit(0)  # a normal exit would wait for Ray's threads
