"""One resource manager: its requests go to its partitions, and its responses wait to be read."""

from collections import deque
from collections.abc import Callable
from typing import Any

from raykorn.actors.core.si.tenancy import Tenancy
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol import si
from raykorn.protocol.errors import quote
from raykorn.protocol.queues.config import PartitionConfig

UNREAD = 2000  # beyond this many items, nothing is granted
FLOODED = 10 * UNREAD  # and beyond this, no request is read
PER_RESPONSE = 500


class ResourceManager:
    def __init__(self, is_taken: Callable[[str], bool]) -> None:
        self._is_taken = is_taken
        self.offered: dict[str, PartitionConfig] = {}
        self.tenancies: dict[str, Tenancy] = {}
        self.readers = dict.fromkeys(si.STREAMS, 0)  # the ticket of each stream's newest
        self.outboxes: dict[str, deque[tuple[str, Any]]] = {name: deque() for name in si.STREAMS}

    def begin(self, partitions: list[PartitionConfig]) -> None:
        self.offered = {config.name: config for config in partitions}
        self.tenancies.clear()
        for outbox in self.outboxes.values():
            outbox.clear()

    @property
    def is_flooded(self) -> bool:
        return self._unread > FLOODED

    def update(self, stream: str, data: bytes, now: float) -> None:
        request = si.message(f"{stream}Request").FromString(data)
        if stream == si.NODE:
            for node in request.nodes:
                known = (name for name, t in self.tenancies.items() if node.nodeID in t.nodes)
                name = node.attributes.get("si/node-partition") or next(known, "")
                if tenancy := self._tenancy(name, now, stream, "rejected", nodeID=node.nodeID):
                    tenancy.update_node(node, now)
        elif stream == si.APPLICATION:
            for app in request.new:
                about = {"applicationID": app.applicationID}
                if tenancy := self._tenancy(app.partitionName, now, stream, "rejected", **about):
                    tenancy.add_application(app, now)
            for app in request.remove:
                if tenancy := self.tenancies.get(_plain(app.partitionName)):
                    tenancy.remove_application(app.applicationID, now)
        else:
            for ask in request.allocations:
                about = {"allocationKey": ask.allocationKey, "applicationID": ask.applicationID}
                if tenancy := self._tenancy(
                    ask.partitionName, now, stream, "rejectedAllocations", **about
                ):
                    tenancy.ask(ask, now)
            for release in request.releases.allocationsToRelease:
                if tenancy := self.tenancies.get(_plain(release.partitionName)):
                    tenancy.release(release, now)

    def take(self, stream: str) -> list[bytes]:
        """A response has items of one kind, so that their order is kept."""
        outbox, responses, last = self.outboxes[stream], list[Any](), ""
        for _ in range(min(len(outbox), PER_RESPONSE)):
            field, item = outbox.popleft()
            if field != last:
                responses.append(si.message(f"{stream}Response")())
            items, last = getattr(responses[-1], field), field
            items.add(**item) if isinstance(item, dict) else items.append(item)
        return [response.SerializeToString() for response in responses]

    def advance(self, now: float) -> None:
        for tenancy in self.tenancies.values():
            tenancy.advance(now, may_grant=self._unread <= UNREAD)

    def deadline(self) -> float | None:
        due = (tenancy.desk.partition.deadline() for tenancy in self.tenancies.values())
        return earliest(*due) if self._unread <= UNREAD else None

    @property
    def _unread(self) -> int:
        return max(map(len, self.outboxes.values()))

    def _say(self, stream: str, field: str, item: Any) -> None:
        self.outboxes[stream].append((field, item))

    def _tenancy(
        self, given: str, now: float, stream: str, field: str, **about: str
    ) -> Tenancy | None:
        """Or else the item is rejected."""
        name = _plain(given)
        if name not in self.tenancies and name in self.offered and not self._is_taken(name):
            self.tenancies[name] = Tenancy(self.offered[name], self._say, now)
        if name not in self.tenancies:
            reason = f"partition {quote(name)} does not exist, or is another resource manager's"
            self._say(stream, field, about | {"reason": reason})
        return self.tenancies.get(name)


def _plain(partition: str) -> str:
    """YuniKorn also writes `[rmID]name`."""
    return partition.rpartition("]")[2].lower() or "default"
