"""Takes, keeps and gives up the lease of a journal in PostgreSQL. `postgres/lease.py` has its rows.

Theory of operation
-------------------
The leader renews every second. Another scheduler takes the lease once it is free, or once it has
watched it go `LEASE` seconds with no renewal. Only time in which the database answers counts, so a
database that was down does not depose a healthy leader.

A leader that cannot renew does not know whether the database is down or it has been deposed. So it
stops its four actors, changes nothing on Ray, and keeps trying. Its next answer tells it which.

A standby on the leader's own Ray cluster adopts the tasks. One on another cluster cannot reach
them, so the leader then ties them to its renewals, and their nodes fence them once those stop.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.store.database import JournalError
from raykorn.actors.store.postgres import lease as rows
from raykorn.actors.store.postgres.lease import Lease, Standby
from raykorn.cluster.statedir import same_folder
from raykorn.protocol.errors import BadInput, RaykornError
from raykorn.protocol.journal_url import PostgresAddress

LEASE = 10.0
HELD_FOR = 8.0  # after a renewal was sent, nobody else can have taken the lease for this long
RENEW_EVERY = 1.0
RETRY_AFTER = 0.25
WATCH_EVERY = 0.5

Check = Callable[[Lease], Awaitable[None]]  # raises if we could not lead after that holder

log = logging.getLogger(__name__)


class Deposed(RaykornError):
    """Another scheduler has taken the lease."""


class Watch:
    """For how long a lease has been seen to stand still."""

    def __init__(self) -> None:
        self._last: Lease | None = None
        self._read_at = 0.0
        self._still_for = 0.0
        self.is_renewed = False  # the last reading showed that its holder is alive

    def has_lapsed(self, lease: Lease, now: float) -> bool:
        """A long gap between two readings counts for little: the database may have been frozen."""
        self.is_renewed = self._last not in (None, lease) and lease.is_held
        gap = min(now - self._read_at, 2 * WATCH_EVERY)
        self._still_for = self._still_for + gap if lease == self._last else 0.0
        self._last, self._read_at = lease, now
        return not lease.is_held or self._still_for >= LEASE


class Leadership:
    def __init__(self, address: PostgresAddress, holder: str) -> None:
        self.address = address  # it has our term once we lead
        self._holder = holder
        self._lease: Lease | None = None  # as it is to be stored; None unless we may be the leader
        self._standby: Standby | None = None  # how we are listed, until we lead
        self._renewed_at = -math.inf  # when the last successful renewal was sent
        self._has_renewed = asyncio.Event()
        self.is_deposed = False
        self.standbys: list[Standby] = []
        self.problem = ""  # why the last renewal failed, if it did

    @property
    def is_held(self) -> bool:
        return self._lease is not None and time.monotonic() < self._renewed_at + HELD_FOR

    def outage(self) -> str:
        """Why the actors must not run now, if so. A renewal that is merely late is no reason."""
        return "" if self.is_held else self.problem

    # Becoming the leader

    async def acquire(self, check: Check | None, progress: Callable[[str], None]) -> Lease:
        """Returns the lease as it was left. It is refused if its holder is alive."""
        watch = Watch()
        while True:
            seen = await in_thread(partial(rows.read, self.address))
            # The lock of our state folder shows that an earlier holder from there is dead.
            if watch.has_lapsed(seen, time.monotonic()) or same_folder(seen.holder, self._holder):
                if check:
                    await check(seen)
                if await self._take(seen):
                    return seen
            elif watch.is_renewed:
                raise BadInput(
                    f"{seen.holder} leads this cluster; stop it there, or use `up --standby`"
                )
            progress(f"Waiting for the lease of {seen.holder} to lapse")
            await asyncio.sleep(WATCH_EVERY)

    async def stand_by(self, ray: str, check: Check, waiting: Callable[[str], None]) -> Lease:
        """As `acquire`, but it waits. Once it could take over, it keeps calling `waiting`.

        That is given what keeps it from taking a lease that has lapsed, or else nothing.
        """
        watch, self._standby = Watch(), Standby(self._holder, ray)
        was_journal_down = False  # a leader that died meanwhile will never be seen to renew
        while True:
            try:
                seen = await in_thread(partial(rows.read, self.address, self._standby))
                could_take_over = seen.ties_tasks or seen.ray == ray
                if watch.has_lapsed(seen, time.monotonic()):
                    await check(seen)
                    if await self._take(seen):
                        return seen
                elif was_journal_down or (watch.is_renewed and could_take_over):
                    waiting("")
                was_journal_down = False
            except RaykornError as error:
                if was_journal_down := isinstance(error, JournalError):
                    watch = Watch()
                waiting(str(error))
            await asyncio.sleep(WATCH_EVERY)

    async def _take(self, seen: Lease) -> bool:
        sent_at = time.monotonic()
        self._lease = await in_thread(partial(rows.take, self.address, seen, self._holder))
        if self._lease:
            log.info("leading in term %d, after %s", self._lease.term, seen.holder or "nobody")
            self.address = replace(self.address, term=self._lease.term)
            self._renewed_at, self._standby = sent_at, None
        return self._lease is not None

    # Leading

    async def keep(self) -> None:
        """Never returns. It raises `Deposed`."""
        while True:
            await asyncio.sleep(RETRY_AFTER if self.problem else RENEW_EVERY)
            await self.renew()

    async def renew(self) -> None:
        sent_at, standbys = time.monotonic(), None
        try:
            if self._lease:
                standbys = await in_thread(partial(rows.renew, self.address, self._lease))
        except JournalError as error:
            if not self.problem:
                log.warning("%s", error)
            self.problem = str(error)
            return
        if standbys is None:
            self.is_deposed = True
            self._lease, self.problem = None, "another scheduler has taken over"
            raise Deposed(f"{self.problem} the journal {self.address}, so this one has stopped")
        if self.problem:
            log.info("the journal answers again")
        self.standbys, self.problem, self._renewed_at = standbys, "", sent_at
        self._has_renewed.set()

    async def note_ray(self, address: str) -> None:
        """Say where tasks may run, before any does. With no address, none is left."""
        if self._lease and self._lease.ray != address:
            self._lease = self._lease._replace(ray=address, ties_tasks=False)
        await self.renew()
        if self.problem:
            raise JournalError(self.problem)

    async def tie_tasks(self, key: str) -> None:
        """Never returns. The lease never claims a tie that the key in Ray's GCS does not make."""
        from ray.exceptions import RayError

        from raykorn.cluster.node.private import kv_delete, kv_put

        may_have_key = True  # an earlier leader may have left it
        while await self._has_renewed.wait():
            self._has_renewed.clear()
            if not (self._lease and self.is_held):
                continue
            with suppress(RayError):
                if any(standby.ray != self._lease.ray for standby in self.standbys):
                    may_have_key = True
                    await in_thread(partial(kv_put, key, f"{self._lease.term} {self._renewed_at}"))
                    self._lease = self._lease and self._lease._replace(ties_tasks=True)
                elif self._lease.ties_tasks:
                    self._lease = self._lease._replace(ties_tasks=False)
                    await self.renew()
                elif may_have_key:
                    await in_thread(partial(kv_delete, key))
                    may_have_key = False

    async def release(self) -> None:
        """Valid however far we got. If the database is down, the lease simply lapses."""
        lease, self._lease = self._lease, None
        with suppress(JournalError):
            if lease:
                await in_thread(partial(rows.renew, self.address, lease._replace(is_held=False)))
            elif self._standby:
                await in_thread(partial(rows.withdraw, self.address, self._standby))
