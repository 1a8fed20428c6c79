"""The resource managers that have registered, and the partitions that each has taken."""

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.si.resource_manager import ResourceManager
from raykorn.actors.runtime.timers import earliest
from raykorn.protocol.errors import BadInput
from raykorn.protocol.messages import Reload
from raykorn.protocol.queues.config import PartitionConfig

MAX_RESOURCE_MANAGERS = 64


class ResourceManagers:
    def __init__(self) -> None:
        self.by_id: dict[str, ResourceManager] = {}

    def register(self, id: str, configs: list[PartitionConfig]) -> None:
        """It may use any of these partitions that no other resource manager has used first."""
        if id not in self.by_id and len(self.by_id) >= MAX_RESOURCE_MANAGERS:
            raise BadInput(f"{MAX_RESOURCE_MANAGERS} resource managers are registered already")
        own = self.by_id[id].partitions if id in self.by_id else {}
        taken_by_others = self.partitions().keys() - own.keys()
        if all(config.name in taken_by_others for config in configs):
            raise BadInput("another resource manager has each of the configuration's partitions")
        if id not in self.by_id:
            self.by_id[id] = ResourceManager(is_taken=lambda name: name in self.partitions())
        self.by_id[id].reset(configs)

    def partitions(self) -> dict[str, RecordedPartition]:
        """Those that are in use, by name."""
        return {
            name: partition.recorded
            for manager in self.by_id.values()
            for name, partition in manager.partitions.items()
        }

    def check(self, configs: list[PartitionConfig]) -> None:
        """Raises BadInput if a partition in use could not take its new configuration."""
        in_use = self.partitions()
        for config in configs:
            partition = in_use.get(config.name)
            if partition and (error := partition.state.tree.reload_error(config)):
                raise BadInput(f"partition {config.name}: {error}")

    def reload(self, configs: list[PartitionConfig], now: float) -> None:
        """A partition that is no longer listed stays as it is."""
        in_use = self.partitions()
        for config in configs:
            for manager in self.by_id.values():
                manager.configs[config.name] = config
            if config.name in in_use:
                in_use[config.name].handle(Reload(0, config), now)

    def advance(self, now: float) -> None:
        for manager in self.by_id.values():
            manager.advance(now)

    def deadline(self) -> float | None:
        return earliest(*(manager.deadline() for manager in self.by_id.values()))
