"""The supervisor's periodic work: expiring old uploads, and telling the autoscaler of demand."""

import shutil
import time
from contextlib import closing, suppress
from functools import partial

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.store.journal import Journal, JournalAddress
from raykorn.cluster.backends.ray.autoscaler import Autoscaler
from raykorn.cluster.launch.actor_proxies import ActorProxies
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.journal_url import PostgresAddress

UPLOADS_KEPT = 3600.0  # seconds after their last use


async def tell_the_autoscaler(actors: ActorProxies, autoscaler: Autoscaler) -> None:
    await in_thread(partial(autoscaler.show, await actors.core().demand()))


def expire_uploads(state: StateDir, address: JournalAddress, kept_after_failure: float) -> None:
    """This call blocks."""
    now = time.time()
    with closing(Journal.open(address, writable=False)) as journal, journal.snapshot():
        in_use = journal.files_in_use()
        for_reruns = journal.files_in_use(failed_since=now - kept_after_failure)
    if isinstance(address, PostgresAddress):
        from raykorn.actors.store.postgres import uploads

        uploads.expire(address, in_use, for_reruns, UPLOADS_KEPT)
    for path in state.uploads.iterdir():
        with suppress(OSError):
            if path.name in in_use:
                path.touch()  # so that its age counts from about the end of its job
            elif path.name not in for_reruns and path.stat().st_mtime < now - UPLOADS_KEPT:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
