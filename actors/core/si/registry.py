"""Who has registered, and whose each partition is."""

from raykorn.actors.core.recorded_partition import RecordedPartition
from raykorn.actors.core.si.resource_manager import ResourceManager
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol.errors import BadInput
from raykorn.protocol.messages import Reload
from raykorn.protocol.queues.config import PartitionConfig

MAX_GUESTS = 64


class ResourceManagers:
    def __init__(self) -> None:
        self.by_id: dict[str, ResourceManager] = {}

    def register(self, id: str, partitions: list[PartitionConfig]) -> None:
        """It may use any of these that nobody else has used first."""
        if id not in self.by_id and len(self.by_id) >= MAX_GUESTS:
            raise BadInput(f"{MAX_GUESTS} resource managers are registered already")
        own = self.by_id[id].tenancies if id in self.by_id else {}
        if not {config.name for config in partitions} - (self.desks().keys() - own.keys()):
            raise BadInput("the configuration has no partition that is not someone else's")
        self.by_id.setdefault(id, ResourceManager(lambda name: name in self.desks())).begin(
            partitions
        )

    def desks(self) -> dict[str, RecordedPartition]:
        return {
            name: t.desk for guest in self.by_id.values() for name, t in guest.tenancies.items()
        }

    def check(self, partitions: list[PartitionConfig]) -> None:
        desks = self.desks()
        for config in partitions:
            if config.name in desks and (
                objection := desks[config.name].state.tree.objection(config)
            ):
                raise BadInput(f"partition {config.name}: {objection}")

    def reload(self, partitions: list[PartitionConfig], now: float) -> None:
        """A partition that is no longer listed stays as it is."""
        desks = self.desks()
        for config in partitions:
            for guest in self.by_id.values():
                guest.offered[config.name] = config
            if config.name in desks:
                desks[config.name].handle(Reload(0, config), now)

    def advance(self, now: float) -> None:
        for guest in self.by_id.values():
            guest.advance(now)

    def deadline(self) -> float | None:
        return earliest(*(guest.deadline() for guest in self.by_id.values()))
