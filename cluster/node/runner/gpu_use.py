"""How busy one attempt's GPUs have been, and since when they have all been idle."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from .devices import CUDA
from .gpu_monitor import Reading

IDLE_PERCENT = 1  # the most that counts as idle
# So many idle readings in a row, a second apart, make a GPU idle. The number doubles each time that
# the task's GPUs go back to work, so that a task with regular pauses soon stops causing events.
FIRST_IDLE_READINGS, MOST_IDLE_READINGS = 10, 300
STALE_AFTER = 15.0  # a GPU with no reading for so long is not known to be idle


@dataclass(slots=True)
class _Device:
    name: str  # as in CUDA_VISIBLE_DEVICES: an index, or the beginning of a UUID
    readings: int = 0
    total: int = 0  # the sum of its readings
    read_at: float = 0.0  # wall-clock time of the latest
    idle_readings: int = 0  # how many of the latest, in a row, were idle
    idle_since: float = 0.0  # wall-clock time of the first of those

    def is_in(self, reading: Reading) -> bool:
        return self.name == str(reading.gpu_index) or reading.uuid.startswith(self.name)

    def add(self, percent: int, now: float) -> None:
        if not self.idle_readings:
            self.idle_since = now
        self.idle_readings = self.idle_readings + 1 if percent <= IDLE_PERCENT else 0
        self.readings, self.total, self.read_at = self.readings + 1, self.total + percent, now


class GpuUse:
    def __init__(self, env: dict[str, str]) -> None:
        """`env` is the task's."""
        self._devices = [_Device(name.strip()) for name in env[CUDA].split(",") if name.strip()]
        # By default CUDA numbers the fastest GPU first, and NVML does not say which that is.
        self._needs_one_model = env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID" and any(
            device.name.isdigit() for device in self._devices
        )
        self._readings_for_idle = FIRST_IDLE_READINGS
        self.idle_since: float | None = None  # wall-clock time

    def add(self, readings: list[Reading], models: Collection[str], now: float) -> None:
        """Call this regularly, even with no readings. `models` are those of the node's GPUs."""
        if self._needs_one_model and len(models) > 1:
            self._devices = []
        for device in self._devices:
            if device.read_at + STALE_AFTER < now:
                device.idle_readings = 0
            for reading in filter(device.is_in, readings):
                device.add(reading.percent, now)
        fewest = min((device.idle_readings for device in self._devices), default=0)
        if fewest >= self._readings_for_idle:
            self.idle_since = max(device.idle_since for device in self._devices)
        elif self.idle_since is not None:
            self.idle_since = None
            self._readings_for_idle = min(2 * self._readings_for_idle, MOST_IDLE_READINGS)

    def utilization(self) -> float | None:
        """None unless each of the GPUs has had a reading."""
        if not self._devices or not all(device.readings for device in self._devices):
            return None
        averages = [device.total / device.readings for device in self._devices]
        return round(sum(averages) / len(averages), 1)
