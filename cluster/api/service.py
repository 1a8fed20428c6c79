"""What the routes share, and what the API does with the cluster as a whole."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from raykorn.actors.runtime.lifecycle import in_thread
from raykorn.actors.store.journal import Journal
from raykorn.actors.store.records import Settings
from raykorn.cluster.api.tokens import Tokens
from raykorn.cluster.api.uploads import Uploads
from raykorn.cluster.launch.actor_supervisor import ActorSupervisor
from raykorn.cluster.statedir import StateDir
from raykorn.cluster.tools.audit import differences
from raykorn.protocol.actor_calls import ReportCalls
from raykorn.protocol.backend import Backend
from raykorn.protocol.errors import Unavailable
from raykorn.protocol.launch import LaunchConfig
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.queues.load import Queues, load_queues
from raykorn.protocol.views import Sample, StatusView

AUDIT_TRIES = 12
AUDIT_PAUSE = 0.4
SAMPLE_EVERY = 5.0


@asynccontextmanager
async def core_timeout(seconds: float = 3.0) -> AsyncIterator[None]:
    """Bounds calls to the core, which would otherwise wait until a hung core is replaced."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Unavailable(f"the core did not answer within {seconds:g}s") from None


class Service:
    def __init__(
        self,
        config: LaunchConfig,
        actors: ActorSupervisor,
        backend: Backend,
        journal: Journal,
        state: StateDir,
        status: Callable[[], StatusView],
    ) -> None:
        self.config = config
        self.actors = actors
        self.journal = journal
        self.status = status
        self.started = time.time()
        self.cluster = journal.cluster()
        self.partition = self.settings().config  # the shim's, as last applied
        self.spans = state.spans
        self.output = state.output / self.cluster
        self.uploads = Uploads(state.uploads)
        self.tokens = Tokens(state)
        self.last_hour: deque[Sample] = deque(maxlen=round(3600 / SAMPLE_EVERY))
        self.last_day: deque[Sample] = deque(maxlen=24 * 60)
        self._backend = backend
        self._reading_queues = asyncio.Lock()

    @property
    def reports(self) -> ReportCalls:
        """YuniKorn's clients poll, so these calls wait only briefly for a core that restarts."""
        return self.actors.core(restart_timeout=5)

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

    async def apply_queues(self, text: str, source: str) -> tuple[list[str], list[str]]:
        """Returns what changed, and the file's warnings."""
        queues = await self.read_queues(text, source)
        config = queues.partition(self.config.partition)
        others = self.other_partitions(queues)
        # The other partitions are checked first, so that the file is applied whole or not at all.
        await self.actors.core().reload_resource_managers(others, apply=False)
        changes = await self.actors.shim().reload(config, text)
        await self.actors.core().reload_resource_managers(others, apply=True)
        self.partition = self.settings().config
        return changes, queues.warnings

    async def audit(self) -> list[str]:
        """The differences that persist over several tries. Others are messages still in flight."""
        lasting: list[str] | None = None
        for _ in range(AUDIT_TRIES):
            found = differences(
                await self.actors.shim().audit_snapshot(),
                await self.actors.core().audit_snapshot(),
                await self.actors.placeholder_manager().audit_snapshot(),
                await self._backend.inventory(),
            )
            lasting = found if lasting is None else sorted(set(lasting) & set(found))
            if not lasting:
                break
            await asyncio.sleep(AUDIT_PAUSE)
        return lasting or []
