"""What the routes share, and what the API does with the cluster as a whole."""

import asyncio
import heapq
import shutil
from collections import deque
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import TypeVar

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.runtime.timeouts import async_timeout
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import AdminEntry, Settings
from raykorn.cluster.api.endings import Endings
from raykorn.cluster.api.tokens import Tokens
from raykorn.cluster.api.uploads import Uploads
from raykorn.cluster.launch.actor_proxies import ActorProxies
from raykorn.cluster.statedir import StateDir
from raykorn.cluster.tools.audit import differences
from raykorn.protocol.actor_calls import ReportCalls
from raykorn.protocol.api_calls import SupervisorCalls
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.journal_url import PostgresAddress
from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.queues.load import Queues, load_queues
from raykorn.protocol.views import MAX_DIFFERENCES, DefaultsView, Sample

AUDIT_TRIES = 12
AUDIT_PAUSE = 0.4
SAMPLE_EVERY = 5.0
READERS = 2  # threads; more would only compete with the event loop for the interpreter

T = TypeVar("T")


@asynccontextmanager
async def core_timeout(seconds: float = 3.0) -> AsyncIterator[None]:
    """Bounds calls to the core, which would otherwise wait until a hung core is replaced."""
    try:
        async with async_timeout(seconds):
            yield
    except asyncio.TimeoutError:
        raise Unavailable(f"the core did not answer within {seconds:g}s") from None


class Service:
    def __init__(
        self,
        config: LaunchConfig,
        state: StateDir,
        supervisor: SupervisorCalls,
        started: float,
        node_path: str = "",
        database: PostgresAddress | None = None,
    ) -> None:
        self.config = config
        self.state = state
        self.supervisor = supervisor
        self.actors = ActorProxies(supervisor.call_actor)
        self.journal_address = database or state.journal
        # Only for reads of a few rows by their keys. All others go through `read`.
        self.journal = journal = Journal.open(self.journal_address, writable=False)
        self.endings = Endings(journal)
        self.started = started
        self.cluster = journal.cluster()
        self.partition = self.settings().config  # the shim's, as last applied
        self.spans = state.spans
        self.output = state.output / self.cluster
        self.uploads = Uploads(state.uploads, database)
        self.ray_submissions: set[str] = set()  # the submission ids that are being submitted
        pythons = (shutil.which(name, path=node_path) for name in ("python", "python3"))
        python = next(filter(None, pythons), "")
        self.defaults = DefaultsView(config.defaults.export, python, config.withheld_variables)
        self.tokens = Tokens(state, database)
        self.last_hour: deque[Sample] = deque(maxlen=round(3600 / SAMPLE_EVERY))
        self.last_day: deque[Sample] = deque(maxlen=24 * 60)
        self._readers = ThreadPoolExecutor(READERS, "journal-reader")
        self.searching = asyncio.Lock()  # a search may read a whole log, so one at a time
        self._auditing = asyncio.Lock()
        self._reading_queues = asyncio.Lock()

    @property
    def reports(self) -> ReportCalls:
        """YuniKorn's clients poll, so these calls wait only briefly for a core that restarts."""
        return self.actors.core(restart_timeout=5)

    async def read(self, query: Callable[[Journal], T]) -> T:
        """Run a query on another thread and on one snapshot, so that other requests go on."""

        def run() -> T:
            journal = Journal.open(self.journal_address, writable=False)
            with closing(journal), journal.snapshot():
                return query(journal)

        return await asyncio.get_running_loop().run_in_executor(self._readers, run)

    async def write(self, change: Callable[[Journal], None]) -> None:
        """For the few rows that are not the shim's. It may wait for the shim's commit."""

        def run() -> None:
            with closing(Journal.open(self.journal_address)) as journal:
                change(journal)

        await in_thread(run)

    async def log_admin(self, entry: AdminEntry) -> None:
        """It needs no shim. Raises JournalError."""
        await self.write(lambda journal: journal.add_to_admin_log(entry))

    def other_partitions(self, queues: Queues) -> list[PartitionConfig]:
        """Those that are left for other resource managers."""
        return [config for name, config in queues.partitions.items() if name != self.partition.name]

    def settings(self) -> Settings:
        settings = self.journal.settings()
        assert settings, "`up` stores them before the API opens"
        return settings

    async def take_sample(self) -> None:
        self.partition = self.settings().config  # on Kubernetes, a ConfigMap changes it
        self.last_hour.append(sample := await self.actors.core().sample())
        if not self.last_day or sample.time // 60 > self.last_day[-1].time // 60:
            self.last_day.append(sample)

    async def read_queues(self, text: str, source: str) -> Queues:
        async with self._reading_queues:  # a large file takes seconds, so one at a time
            return await in_thread(partial(load_queues, text, source))

    async def apply_queues(self, text: str, source: str, user: str) -> tuple[list[str], list[str]]:
        """Returns what changed, and the file's warnings."""
        queues = await self.read_queues(text, source)
        config = queues.partition(self.config.partition)
        others = self.other_partitions(queues)
        # The other partitions are checked first, so that the file is applied whole or not at all.
        await self.actors.core().reload_resource_managers(others, apply=False)
        changes = await self.actors.shim().reload(config, text, user)
        await self.actors.core().reload_resource_managers(others, apply=True)
        self.partition = self.settings().config
        return changes, queues.warnings

    async def audit(self) -> list[str]:
        """The differences that persist over several tries. Others are messages still in flight."""
        async with self._auditing:  # each holds every live task twice, so one at a time
            lasting = await self._differences()
            for _ in range(AUDIT_TRIES - 1):
                if not lasting:
                    break
                await asyncio.sleep(AUDIT_PAUSE)
                lasting &= await self._differences()
        listed = await in_thread(partial(heapq.nsmallest, MAX_DIFFERENCES, lasting))
        more = len(lasting) - len(listed)
        return [*listed, f"and {more:,} more"] if more else listed

    async def _differences(self) -> set[str]:
        shim = await self.actors.shim().audit_snapshot()
        core = await self.actors.core().audit_snapshot()
        manager = await self.actors.placeholder_manager().audit_snapshot()
        inventory = await self.supervisor.inventory()
        return await in_thread(lambda: set(differences(shim, core, manager, inventory)))
