import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress

from raykorn.actors.core.machine import Core
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.queries import estimates, views
from raykorn.actors.core.queries.demand import wanted
from raykorn.actors.core.queries.explain.explainer import Explainer
from raykorn.actors.core.queries.reports import REPORTS
from raykorn.actors.core.si.resource_manager import ResourceManager
from raykorn.actors.runtime.actor import ActorUnavailable, StateMachineActor
from raykorn.protocol.errors import BadInput, NotFound, Unavailable, quote
from raykorn.protocol.messages import CORE, Accepted, AddApp, Demand, Message, Rejected
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.views import AuditSnapshot, Estimate, NodeView, Obstacle, QueueView, Sample

LOOK_AHEAD_FOR = 0.5


class CoreActor(StateMachineActor[Core]):
    name = CORE
    steps = ("tracing", "links", "snapshot")

    async def start_links(self) -> None:
        self.machine = Core(self.setup.epoch)
        await super().start_links()

    async def queues(self) -> list[QueueView]:
        return views.queue_views(self._partition().state)

    async def nodes(self, offset: int, limit: int) -> tuple[list[NodeView], int]:
        """One page, and how many there are."""
        state = self._partition().state
        return views.node_views(state, offset, limit), len(state.nodes.by_name)

    async def sample(self) -> Sample:
        return views.sample(self._partition().state, time.time())

    async def reasons(self, jobs: list[str], with_place: bool) -> dict[str, str]:
        state = self._partition().state
        explainer, apps = Explainer(state), state.apps
        return {job: explainer.reason(apps[job], with_place) for job in jobs if job in apps}

    async def why(self, job: str) -> tuple[list[Obstacle], Estimate | None]:
        state, now = self._partition().state, time.time()
        if (app := state.apps.get(job)) is None:
            return [], None
        obstacles = Explainer(state).obstacles(app, now)
        return obstacles, await _estimate(
            estimates.look_ahead(state, job, now)
        ) if app.lanes else None

    async def dry_run(self, app: AddApp, asks: list[Message]) -> tuple[Accepted, Estimate]:
        state = self._partition().state
        if isinstance(answer := estimates.admission(state, app), Rejected):
            raise BadInput(answer.reason)
        return answer, await _estimate(
            estimates.look_ahead(state, app.id, time.time(), [app, *asks])
        )

    async def report(self, partition: str, name: str, *arguments: object) -> object:
        own = {self._partition().state.config.name: self.machine.desk}
        if (desk := (own | self.machine.resource_managers.desks()).get(partition.lower())) is None:
            raise NotFound(f"no partition {quote(partition)}")
        return REPORTS[name](desk, *arguments)

    async def partitions(self) -> list[str]:
        return [self._partition().state.config.name, *self.machine.resource_managers.desks()]

    async def event_ids(self, beyond: int, timeout: float) -> tuple[int, range]:
        """This incarnation's epoch and the ids that it has, once those go beyond the one given."""
        self._partition()
        events = self.machine.history.events
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self.until(lambda: events.next_id != beyond)
        return self.setup.epoch, range(events.lowest_id, events.next_id)

    async def demand(self) -> list[Demand]:
        return wanted(self._partition().state)

    async def audit_snapshot(self) -> AuditSnapshot:
        self._partition()
        return self.machine.audit_snapshot()

    # Other resource managers. A call that names an earlier core's epoch is refused.

    async def register(self, id: str, partitions: list[PartitionConfig]) -> int:
        self.require_running()
        self.machine.resource_managers.register(id, partitions)
        self.wake()
        return self.setup.epoch

    async def update(self, epoch: int, id: str, stream: str, request: bytes) -> None:
        guest = self._guest(epoch, id)
        await self.until(lambda: not guest.is_flooded)
        self.change(lambda: guest.update(stream, request, time.time()))
        self.wake()

    async def attach(self, epoch: int, id: str, stream: str) -> int:
        """A ticket for `responses`. It ends the stream's earlier reader, which may be dead."""
        readers = self._guest(epoch, id).readers
        readers[stream] += 1
        return readers[stream]

    async def responses(self, epoch: int, id: str, stream: str, ticket: int) -> list[bytes] | None:
        guest = self._guest(epoch, id)
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self.until(lambda: bool(guest.outboxes[stream]))
        self.wake()
        return guest.take(stream) if guest.readers[stream] == ticket else None

    async def reload_guests(self, partitions: list[PartitionConfig], apply: bool) -> None:
        self.require_running()
        self.machine.resource_managers.check(partitions)
        if apply:
            self.change(lambda: self.machine.resource_managers.reload(partitions, time.time()))
            self.wake()

    def _guest(self, epoch: int, id: str) -> ResourceManager:
        self.require_running()
        if epoch != self.setup.epoch:
            raise Unavailable("the core has restarted; register again")
        return self.machine.resource_managers.by_id[id]

    def _partition(self) -> Partition:
        self.require_running()
        if not (self.machine.partition and self.machine.partition.whole):
            raise ActorUnavailable("the core is taking a snapshot from the shim")
        return self.machine.partition


async def _estimate(passes: Iterator[Estimate | None]) -> Estimate:
    """They run on a copy, so scheduling goes on between them."""
    deadline = time.monotonic() + LOOK_AHEAD_FOR
    while (found := next(passes)) is None and time.monotonic() < deadline:
        await asyncio.sleep(0)
    return found or Estimate(None, "it is too far down the queue to look ahead")
