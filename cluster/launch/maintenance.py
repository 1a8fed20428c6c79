"""The supervisor's periodic work: expiring old files, and telling the autoscaler of demand."""

import asyncio
import logging
import shutil
import time
from collections.abc import Awaitable, Callable, Container
from contextlib import suppress
from functools import partial
from pathlib import Path

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.store.journal import Journal
from raykorn.cluster.backends.ray.autoscaler import show_demand
from raykorn.cluster.launch.actor_supervisor import ActorSupervisor
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import describe

UPLOADS_KEPT = 3600.0  # seconds after their last use

log = logging.getLogger(__name__)


async def repeat(interval: float, work: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await work()
        except Exception as error:  # it is tried again, and scheduling goes on meanwhile
            log.warning("periodic maintenance failed: %s", describe(error))
        await asyncio.sleep(interval)


async def tell_the_autoscaler(actors: ActorSupervisor, cluster: str) -> None:
    await in_thread(partial(show_demand, cluster, await actors.core().demand()))


async def expire_files(state: StateDir, journal: Journal, logs_kept: float) -> None:
    jobs = journal.jobs(finished=False)
    in_use = {name for job in jobs for name in (job.id, job.spec.working_dir, job.spec.call)}
    for logs in state.output.iterdir():
        await in_thread(partial(_expire, logs, logs_kept, in_use))
    await in_thread(partial(_expire, state.uploads, UPLOADS_KEPT, in_use))


def _expire(folder: Path, seconds: float, in_use: Container[str]) -> None:
    cutoff = time.time() - seconds
    for path in folder.iterdir():
        with suppress(OSError):
            if path.name in in_use:
                path.touch()  # so that its age counts from about the end of its job
            elif path.stat().st_mtime < cutoff:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
