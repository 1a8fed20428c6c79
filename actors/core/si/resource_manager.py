"""One resource manager: its requests go to its partitions, and its responses wait to be read."""

from collections import deque
from collections.abc import Callable
from typing import Any

from raykorn.actors.core.si.partition import SiPartition
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol import si
from raykorn.protocol.errors import quote
from raykorn.protocol.queues.config import PartitionConfig

# Bounds on the items of one stream that the resource manager has not read.
MAX_UNREAD_FOR_GRANTS = 2000  # beyond this, nothing is granted
MAX_UNREAD_FOR_REQUESTS = 10 * MAX_UNREAD_FOR_GRANTS  # beyond this, no request is read
PER_READ = 500  # the most items that one call of `take` returns


class ResourceManager:
    def __init__(self, is_taken: Callable[[str], bool]) -> None:
        self._is_taken = is_taken  # whether any resource manager uses the partition of that name
        self.configs: dict[str, PartitionConfig] = {}  # of the partitions that it may use, by name
        self.partitions: dict[str, SiPartition] = {}  # those that it has used, by name
        self.readers = dict.fromkeys(si.STREAMS, 0)  # the number of each stream's newest reader
        # For each stream, the unread items, each with the field of the response that it goes in.
        self.outboxes: dict[str, deque[tuple[str, Any]]] = {name: deque() for name in si.STREAMS}

    def reset(self, configs: list[PartitionConfig]) -> None:
        """It has registered, and will send its whole state again."""
        self.configs = {config.name: config for config in configs}
        self.partitions.clear()
        for outbox in self.outboxes.values():
            outbox.clear()

    @property
    def is_flooded(self) -> bool:
        return self._unread > MAX_UNREAD_FOR_REQUESTS

    def update(self, stream: str, data: bytes, now: float) -> None:
        request = si.message(f"{stream}Request").FromString(data)
        if stream == si.NODE:
            self._update_nodes(request, now)
        elif stream == si.APPLICATION:
            self._update_applications(request, now)
        else:
            self._update_allocations(request, now)

    def take(self, stream: str) -> list[bytes]:
        """The next responses. Each has items of one kind, so that their order is kept."""
        outbox, last_field = self.outboxes[stream], ""
        responses: list[Any] = []
        for _ in range(min(len(outbox), PER_READ)):
            field, item = outbox.popleft()
            if field != last_field:
                responses.append(si.message(f"{stream}Response")())
                last_field = field
            items = getattr(responses[-1], field)
            if isinstance(item, dict):
                items.add(**item)
            else:
                items.append(item)
        return [response.SerializeToString() for response in responses]

    def advance(self, now: float) -> None:
        for partition in self.partitions.values():
            partition.advance(now, may_grant=self._unread <= MAX_UNREAD_FOR_GRANTS)

    def deadline(self) -> float | None:
        due = (partition.recorded.partition.deadline() for partition in self.partitions.values())
        return earliest(*due) if self._unread <= MAX_UNREAD_FOR_GRANTS else None

    def _update_nodes(self, request: Any, now: float) -> None:
        for node in request.nodes:
            known = (name for name, own in self.partitions.items() if node.nodeID in own.nodes)
            name = node.attributes.get("si/node-partition") or next(known, "")
            if partition := self._open_partition(name, now):
                partition.update_node(node, now)
            else:
                self._reject(si.NODE, "rejected", name, nodeID=node.nodeID)

    def _update_applications(self, request: Any, now: float) -> None:
        for app in request.new:
            if partition := self._open_partition(app.partitionName, now):
                partition.add_application(app, now)
            else:
                self._reject(
                    si.APPLICATION, "rejected", app.partitionName, applicationID=app.applicationID
                )
        for app in request.remove:
            if partition := self.partitions.get(_plain_name(app.partitionName)):
                partition.remove_application(app.applicationID, now)

    def _update_allocations(self, request: Any, now: float) -> None:
        for ask in request.allocations:
            if partition := self._open_partition(ask.partitionName, now):
                partition.ask(ask, now)
            else:
                ids = {"allocationKey": ask.allocationKey, "applicationID": ask.applicationID}
                self._reject(si.ALLOCATION, "rejectedAllocations", ask.partitionName, **ids)
        for release in request.releases.allocationsToRelease:
            if partition := self.partitions.get(_plain_name(release.partitionName)):
                partition.release(release, now)

    @property
    def _unread(self) -> int:
        return max(map(len, self.outboxes.values()))

    def _respond(self, stream: str, field: str, item: Any) -> None:
        self.outboxes[stream].append((field, item))

    def _open_partition(self, given_name: str, now: float) -> SiPartition | None:
        """The partition, which is created on first use. None if it may not use that one."""
        name = _plain_name(given_name)
        if name not in self.partitions and name in self.configs and not self._is_taken(name):
            self.partitions[name] = SiPartition(self.configs[name], self._respond, now)
        return self.partitions.get(name)

    def _reject(self, stream: str, field: str, partition: str, **ids: str) -> None:
        name = quote(_plain_name(partition))
        reason = f"partition {name} does not exist, or is another resource manager's"
        self._respond(stream, field, ids | {"reason": reason})


def _plain_name(partition: str) -> str:
    """YuniKorn also writes `[rmID]name`."""
    return partition.rpartition("]")[2].lower() or "default"
