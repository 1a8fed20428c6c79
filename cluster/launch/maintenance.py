"""The supervisor's periodic work: expiring old files, and telling the autoscaler of demand."""

import shutil
import time
from collections.abc import Container
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.store.journal import Journal
from raykorn.cluster.backends.ray.autoscaler import Autoscaler
from raykorn.cluster.launch.actor_proxies import ActorProxies
from raykorn.cluster.statedir import StateDir

UPLOADS_KEPT = 3600.0  # seconds after their last use


async def tell_the_autoscaler(actors: ActorProxies, autoscaler: Autoscaler) -> None:
    await in_thread(partial(autoscaler.show, await actors.core().demand()))


def expire_files(state: StateDir, logs_kept: float) -> None:
    """This call blocks."""
    with closing(Journal.open(state.journal, writable=False)) as journal, journal.snapshot():
        in_use = journal.files_in_use()
    for logs in state.output.iterdir():
        _expire(logs, logs_kept, in_use)
    _expire(state.uploads, UPLOADS_KEPT, in_use)


def _expire(folder: Path, seconds: float, in_use: Container[str]) -> None:
    cutoff = time.time() - seconds
    for path in folder.iterdir():
        with suppress(OSError):
            if path.name in in_use:
                path.touch()  # so that its age counts from about the end of its job
            elif path.stat().st_mtime < cutoff:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
