"""The supervisor's hold on its journal. With SQLite, the state folder's lock is all that it needs.

With PostgreSQL it must also lead: see `leadership.py`.
"""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct

from raykorn.actors.runtime.lifecycle import Background, in_thread
from raykorn.actors.store.journal import Filter, Journal, JournalAddress, JournalError
from raykorn.actors.store.records import Settings
from raykorn.cluster.launch import isolation, journal_location
from raykorn.cluster.launch.settings import store_queues
from raykorn.cluster.node.runner.membership import lease_key
from raykorn.cluster.statedir import StateDir
from raykorn.protocol.errors import BadInput, RaykornError
from raykorn.protocol.journal_url import PASSWORD_VARIABLE, PostgresAddress
from raykorn.protocol.launch import IsolationSection, LaunchConfig

if TYPE_CHECKING:
    from raykorn.actors.store.postgres.lease import Lease
    from raykorn.cluster.launch.leadership import Leadership
    from raykorn.cluster.launch.takeover import Takeover

RETRY_AFTER = 0.5
LEADERS_SETTINGS = "leader"  # the journal's value with a `Shared`

T = TypeVar("T")


class Shared(Struct):
    """What a standby must have in common with its leader, whatever its own file says."""

    backend: str
    isolation: dict[str, bool]


class JournalKeeper:
    cluster: str  # its id, and Ray's namespace for it; `open` sets both
    namespace: str

    def __init__(
        self,
        state: StateDir,
        config: LaunchConfig,
        config_path: Path | None,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._state = state
        self._config = config
        self._config_path = config_path and config_path.absolute()
        self._background = Background(fail)
        self._leadership: Leadership | None = None  # only with PostgreSQL
        self._takeover: Takeover | None = None
        self._has_noted_ray = False
        self._is_standby = False
        self.has_tasks_on_ray = False  # the last leader may have left some running

    @property
    def database(self) -> PostgresAddress | None:
        return self._leadership.address if self._leadership else None

    @property
    def address(self) -> JournalAddress:
        return self.database or self._state.journal

    @property
    def problem(self) -> str:
        return self._leadership.problem if self._leadership else ""

    @property
    def standbys(self) -> list[str]:
        return [one.holder for one in self._leadership.standbys] if self._leadership else []

    @property
    def is_deposed(self) -> bool:
        return bool(self._leadership and self._leadership.is_deposed)

    def outage(self) -> str:
        return self._leadership.outage() if self._leadership else ""

    # Starting

    async def prepare(self) -> list[str]:
        """Returns notes for the user."""
        state, config = self._state, self._config
        work = partial(journal_location.prepare, state, config.journal, self._config_path)
        address, notes = await in_thread(work)
        if isinstance(address, PostgresAddress):
            from raykorn.cluster.launch.leadership import Leadership
            from raykorn.cluster.launch.takeover import Takeover

            os.environ.pop(PASSWORD_VARIABLE, None)  # or Ray's workers would inherit it
            self._leadership = Leadership(address, state.identity)
            self._takeover = Takeover(state, config, self._leadership)
        return notes

    async def lead(self, progress: Callable[[str], None]) -> None:
        if self._takeover:
            await self._begin_leading(await self._takeover.at_once(progress))

    async def standby_warnings(self) -> list[str]:
        assert self._takeover
        return await self._takeover.standby_warnings()

    async def stand_by(self, listener: socket.socket, waiting: Callable[[str], None]) -> None:
        """Returns once this scheduler leads."""
        assert self._takeover
        self._is_standby = True
        await in_thread(self._follow_leader)
        await self._begin_leading(await self._takeover.as_standby(listener, waiting))

    async def _begin_leading(self, as_left: Lease) -> None:
        assert self._leadership
        self.has_tasks_on_ray = bool(as_left.ray)
        self._background.spawn(self._leadership.keep())
        check = partial(journal_location.require_in_use, self._leadership.address)
        await self.patiently(partial(in_thread, check))

    async def patiently(self, step: Callable[[], Awaitable[T]]) -> T:
        """Nobody would start a standby again, so its takeover rides out the database's failures."""
        while True:
            try:
                return await step()
            except JournalError:
                if not self._is_standby:
                    raise
            await asyncio.sleep(RETRY_AFTER)

    def _follow_leader(self) -> bool:
        """Returns whether there has been one."""
        with closing(Journal.open(self.address)) as journal:
            if (shared := journal.value(LEADERS_SETTINGS, Shared)) is None:
                return False
        if shared.backend != self._config.backend:
            raise BadInput(f"the leader has `backend: {shared.backend}`, and so must its standby")
        self._config.isolation = IsolationSection(**shared.isolation)
        return True

    async def open(self, queues: Settings) -> list[str]:
        """Store what this `up` brings. Returns warnings."""
        warnings = await self.patiently(partial(in_thread, partial(self._open, queues)))
        return warnings + (self._takeover.warnings if self._takeover else [])

    def _open(self, queues: Settings) -> list[str]:
        with closing(Journal.open(self.address)) as journal:
            self.cluster = journal.cluster()
            for job in journal.page(Filter(finished=False), 0, 1, newest_first=False):
                if bool(job.app) != (self._config.backend == "kubernetes"):
                    where = self.database or self._state.path
                    other = "database" if self.database else "folder"
                    raise BadInput(
                        f"{where} has another backend's unfinished jobs; use a new {other}"
                    )
            self.namespace = journal_location.ray_namespace(journal, self._state)
            if self.database and not (self._is_standby and self._follow_leader()):
                shared = Shared(self._config.backend, self._config.isolation.model_dump())
                journal.set_value(LEADERS_SETTINGS, shared)
            warnings = store_queues(journal, queues, self._is_standby)
            warnings += isolation.warnings(self._config, (journal.settings() or queues).config)
            # Before the actors start, so that a new webhook gets what happens before the API opens.
            journal.set_webhooks(entry.key for entry in self._config.notifications)
        return warnings

    def next_epoch(self, actor: str) -> int:
        """This call blocks."""
        with closing(Journal.open(self.address)) as journal:
            return journal.next_epoch(actor)

    async def note_ray(self, address: str, owner: str) -> None:
        """We are connected to the cluster on which tasks will run. `owner` is that of `Agents`."""
        if self._leadership:
            from raykorn.cluster.launch.takeover import numeric

            address = await in_thread(partial(numeric, address))
            await self.patiently(partial(self._leadership.note_ray, address))
            self._has_noted_ray = True
            self._background.spawn(self._leadership.tie_tasks(lease_key(owner)))
        else:
            from raykorn.cluster.node.private import kv_delete

            # A key from before `journal move` would never change again, and so fence every task.
            await in_thread(partial(kv_delete, lease_key(owner)))

    # Stopping

    async def still_leads(self) -> bool:
        with suppress(RaykornError):
            if self._leadership:
                await self._leadership.renew()
        return not self._leadership or self._leadership.is_held

    async def note_no_tasks(self) -> None:
        with suppress(RaykornError):
            if self._leadership and self._has_noted_ray:
                await self._leadership.note_ray("")

    async def close(self) -> None:
        await self._background.cancel()
        if self._leadership:
            await self._leadership.release()
