"""Reports and removes what a scheduler has left on a joined cluster, if its state folder is lost.

A new state folder has a new cluster id, so the old id's placement groups count as foreign work.
Nothing in Ray tells a scheduler that is gone for good from one that is down with `--keep-tasks`, so
only the operator may have them removed.
"""

import asyncio

from raykorn.cluster.launch.joined_ray import JoinedRay, last_joined
from raykorn.cluster.launch.journal_location import cluster_of, read_pointer
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput, RaykornError, quote

GRACE = 300.0  # how long to wait for its tasks to end, since their jobs' own grace is not known


def warnings(own_cluster: str) -> list[str]:
    """This call blocks, and needs a connection to Ray."""
    from raykorn.cluster.backends.ray.leftovers import holdings_by_cluster

    return [
        f"the Raykorn cluster {cluster} is down, and holds {held.groups} placement groups on Ray,"
        f" which count as foreign work; if its state folder is lost, `raykorn clean-up {cluster}`"
        " ends its tasks and frees them"
        for cluster, held in sorted(holdings_by_cluster().items())
        if cluster != own_cluster and held.groups and not held.is_up
    ]


def clean_up(state: StateDir, address: str, cluster: str) -> str:
    """With no address, it is the Ray cluster that this state folder has joined."""
    address = address or last_joined(state)
    if address in ("", "local"):
        raise BadInput("this is for a joined cluster; give --config with its ray.address")
    own = pointer.cluster if (pointer := read_pointer(state)) else ""
    if cluster == (cluster_of(state.journal) if state.journal.exists() else own):
        raise BadInput(f"{cluster} is this state folder's own cluster; use `raykorn down`")
    return asyncio.run(_clean_up(JoinedRay(state, address), cluster))


async def _clean_up(ray: JoinedRay, cluster: str) -> str:
    await ray.check()
    ray.connect("raykorn-clean-up")
    from raykorn.cluster.backends.ray.agents import Agents
    from raykorn.cluster.backends.ray.backend import tear_down
    from raykorn.cluster.backends.ray.leftovers import holdings_by_cluster

    held = holdings_by_cluster().get(cluster)
    if held is None:
        raise BadInput(f"Ray at {ray.address} has nothing of a cluster {quote(cluster)}")
    if held.is_up:
        raise RaykornError(f"the cluster {cluster} is up; run `raykorn down` in its state folder")
    await tear_down(Agents.joined(cluster), keep_tasks=False, grace=GRACE)
    return f"Ended the tasks of {cluster}, and removed its {held.groups} placement groups"
