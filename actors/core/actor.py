"""The core's Ray actor: it hosts the `Core` machine, and answers questions about its partitions."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.machine import Core
from raykorn.actors.core.partition import Partition
from raykorn.actors.core.queries import details, estimates, views
from raykorn.actors.core.queries.competitors import WaitingOrder
from raykorn.actors.core.queries.demand import wanted
from raykorn.actors.core.queries.invariants import violations
from raykorn.actors.core.queries.metrics import partition_metrics
from raykorn.actors.core.queries.reports import applications, events, nodes, queues, usage
from raykorn.actors.core.queries.reports.partition import rules, summary
from raykorn.actors.core.queries.why import Explainer
from raykorn.actors.core.si.resource_manager import ResourceManager
from raykorn.actors.runtime.actor import ActorUnavailable
from raykorn.actors.runtime.machine_actor import StateMachineActor
from raykorn.actors.runtime.timeouts import async_timeout
from raykorn.protocol.actor_calls import CoreCalls, EventIds, Json
from raykorn.protocol.errors import BadInput, NotFound, Unavailable, quote
from raykorn.protocol.messages import CORE, Accepted, AddApp, Demand, Message, Rejected
from raykorn.protocol.metrics import PartitionMetrics
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.views import (
    AuditSnapshot,
    Estimate,
    NodeDetails,
    NodeView,
    Obstacle,
    QueueDetails,
    QueueView,
    Sample,
)

ESTIMATE_TIMEOUT = 0.5
LONG_QUERY = 0.05  # seconds
QUERY_REST = 20  # the result of a long query is used again for so many times as long as it took


class CoreActor(StateMachineActor[Core], CoreCalls):
    name = CORE
    steps = ("tracing", "links", "snapshot")

    async def start_links(self) -> None:
        self.machine = Core(self.setup.epoch)
        self.machine.history.latencies.clock = time.perf_counter
        # By partition, the last answer of `violations` and until when it is given again.
        self._recounts: dict[str, tuple[list[str], float]] = {}
        self._order: WaitingOrder | None = None  # kept for a while, if it took long to make
        await super().start_links()

    # The shim's partition

    async def queues(self) -> list[QueueView]:
        return views.queue_views(self._partition().state)

    async def nodes(self, offset: int, limit: int) -> tuple[list[NodeView], int]:
        state = self._partition().state
        return views.node_views(state, offset, limit), len(state.nodes.by_name)

    async def queue(self, path: str) -> QueueDetails:
        return details.of_queue(self._partition().state, path)

    async def node(self, name: str) -> NodeDetails:
        return details.of_node(self._partition().state, name)

    async def sample(self) -> Sample:
        return views.sample(self._partition().state, time.time())

    async def reasons(self, jobs: list[str], with_place: bool) -> dict[str, str]:
        """A listing asks for a few jobs at a time, and its calls share one walk of the backlog."""
        partition, began = self._partition(), time.monotonic()
        order = self._order or WaitingOrder(partition)
        explainer, apps = Explainer(partition, order), partition.state.apps
        found = {job: explainer.reason(apps[job], with_place) for job in jobs if job in apps}
        if with_place and not self._order and (seconds := _reused_for(began)):
            self._order = order
            asyncio.get_running_loop().call_later(seconds, setattr, self, "_order", None)
        return found

    async def why(self, job: str) -> tuple[list[Obstacle], Estimate | None]:
        partition, now = self._partition(), time.time()
        if (app := partition.state.apps.get(job)) is None:
            return [], None
        obstacles = Explainer(partition).obstacles(app, now)
        if not partition.backlog.groups_of(app):
            return obstacles, None
        return obstacles, await _estimate(estimates.look_ahead(partition, job, now))

    async def dry_run(self, app: AddApp, asks: list[Message]) -> tuple[Accepted, Estimate]:
        partition = self._partition()
        if isinstance(answer := estimates.admission(partition, app), Rejected):
            raise BadInput(answer.reason)
        passes = estimates.look_ahead(partition, app.id, time.time(), [app, *asks])
        return answer, await _estimate(passes)

    async def demand(self) -> list[Demand]:
        return wanted(self._partition())

    async def audit_snapshot(self) -> AuditSnapshot:
        self._partition()
        return self.machine.audit_snapshot()

    # Any partition, for YuniKorn's REST API

    async def partitions(self) -> list[str]:
        return [self._partition().state.config.name, *self.machine.resource_managers.partitions()]

    async def partition_report(self, partition: str) -> Json:
        return summary(self._named(partition))

    async def rules_report(self, partition: str) -> list[Json]:
        return rules(self._named(partition))

    async def queue_report(self, partition: str, path: str, subtree: bool) -> Json:
        return queues.queue(self._named(partition), path, subtree)

    async def application_report(self, partition: str, id: str, queue: str) -> Json:
        return applications.one(self._named(partition), id, queue)

    async def application_ids(
        self, partition: str, state: str, queue: str, status: str
    ) -> list[str]:
        return applications.ids(self._named(partition), state, queue, status)

    async def applications_page(
        self, partition: str, state: str, ids: list[str]
    ) -> tuple[list[Json], int]:
        return applications.page(self._named(partition), state, ids)

    async def nodes_page(self, partition: str, after: str) -> list[Json]:
        return nodes.page(self._named(partition), after)

    async def node_report(self, partition: str, name: str) -> Json:
        return nodes.one(self._named(partition), name)

    async def utilization_report(self, partition: str) -> list[Json]:
        return nodes.utilization(self._named(partition))

    async def usage_report(self, partition: str, kind: Literal["user", "group"]) -> dict[str, Json]:
        return usage.usage(self._named(partition), kind)

    async def events_report(self, partition: str, start: int | None, count: int) -> Json:
        return events.batch(self._named(partition), start, count)

    async def event_ids(self, beyond: int, timeout: float) -> EventIds:
        self._partition()
        kept = self.machine.history.events
        with suppress(asyncio.TimeoutError):
            async with async_timeout(timeout):
                await self.until(lambda: kept.next_id != beyond)
        return EventIds(self.setup.epoch, range(kept.lowest_id, kept.next_id))

    async def violations(self, partition: str) -> list[str]:
        """It recounts everything, so on a large cluster one answer serves for a while."""
        named, began = self._named(partition), time.monotonic()
        found, good_until = self._recounts.get(named.state.config.name, ([], began))
        if began >= good_until:
            found = violations(named.partition)
            self._recounts[named.state.config.name] = (found, began + _reused_for(began))
        return found

    async def metrics(self, partition: str) -> PartitionMetrics:
        return partition_metrics(self._named(partition))

    # Other resource managers

    async def register_resource_manager(self, id: str, partitions: list[PartitionConfig]) -> int:
        self.require_running()
        self.machine.resource_managers.register(id, partitions)
        self.loop.wake()
        return self.setup.epoch

    async def reload_resource_managers(
        self, partitions: list[PartitionConfig], apply: bool
    ) -> None:
        self.require_running()
        managers = self.machine.resource_managers
        managers.check(partitions)
        if apply:
            self.loop.on_request(lambda: managers.reload(partitions, time.time()))

    async def open_si_stream(self, epoch: int, id: str, stream: str) -> int:
        readers = self._resource_manager(epoch, id).readers
        readers[stream] += 1
        return readers[stream]

    async def si_request(self, epoch: int, id: str, stream: str, request: bytes) -> None:
        manager = self._resource_manager(epoch, id)
        await self.until(lambda: not manager.is_flooded)
        self.loop.on_request(lambda: manager.update(stream, request, time.time()))

    async def si_responses(
        self, epoch: int, id: str, stream: str, reader: int
    ) -> list[bytes] | None:
        manager = self._resource_manager(epoch, id)
        with suppress(asyncio.TimeoutError):
            async with async_timeout(1):
                await self.until(lambda: bool(manager.outboxes[stream]))
        self.loop.wake()  # grants may have been held back until these were read
        return manager.take(stream) if manager.readers[stream] == reader else None

    def _resource_manager(self, epoch: int, id: str) -> ResourceManager:
        self.require_running()
        if epoch != self.setup.epoch:
            raise Unavailable("the core has restarted; register again")
        return self.machine.resource_managers.by_id[id]

    def _named(self, name: str) -> RecordedPartition:
        own = {self._partition().state.config.name: self.machine.recorded}
        if (found := (own | self.machine.resource_managers.partitions()).get(name.lower())) is None:
            raise NotFound(f"no partition {quote(name)}")
        return found

    def _partition(self) -> Partition:
        """The shim's, once its snapshot is complete."""
        self.require_running()
        if not (self.machine.partition and self.machine.partition.synced):
            raise ActorUnavailable("the core is taking a snapshot from the shim")
        return self.machine.partition


def _reused_for(began: float) -> float:
    took = time.monotonic() - began
    return QUERY_REST * took if took > LONG_QUERY else 0.0


async def _estimate(passes: Iterator[Estimate | None]) -> Estimate:
    """The passes run on a copy of the partition, so real scheduling goes on between them."""
    deadline = time.monotonic() + ESTIMATE_TIMEOUT
    while (found := next(passes)) is None and time.monotonic() < deadline:
        await asyncio.sleep(0)
    return found or Estimate(None, "it is too far down the queue to look ahead")
