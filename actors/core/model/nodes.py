"""A node, its GPUs, and whether a shape fits on it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from raykorn.actors.core.model import filters
from raykorn.actors.core.model.shapes import Amounts, Shape
from raykorn.actors.core.model.topology import Topology
from raykorn.actors.core.model.volumes import NodeVolumes
from raykorn.protocol.filters import CORDON
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import GPU, MILLI, Resources


class Foreign(NamedTuple):
    """Work that another scheduler has placed."""

    shape: Shape
    devices: Devices  # a guess
    allocation_tags: dict[str, str]  # only for reports


class Allocation(Protocol):
    """What a node needs to know of a request that is charged to it."""

    shape: Shape
    devices: Devices

    @property
    def is_permanent(self) -> bool: ...


class Node(filters.NodeMetadata):
    __slots__ = (
        "serial", "topology", "generation", "capacity", "drained", "gpus", "free", "gpu_use",
        "foreign", "required_by",
    )  # fmt: skip

    def __init__(self, name: str, serial: int, topology: Topology) -> None:
        super().__init__(name)
        self.serial = serial  # its place in the order of arrival
        self.topology = topology  # the partition's, which knows the pods on other nodes
        self.generation = ""  # changes when a node leaves and returns under the same name
        self.capacity: Resources = {}
        self.drained = False  # it takes only asks that require this very node
        self.gpus = range(0)  # the indices of its devices

        # Usage, which only the ledger changes.
        self.free: Resources = defaultdict(int)  # below zero when the node is overcommitted
        self.gpu_use: dict[int, int] = defaultdict(int)  # thousandths in use, by device
        self.foreign: dict[str, Foreign] = {}  # by key
        self.required_by: dict[Allocation, None] = {}  # those here that may run nowhere else

    @property
    def schedulable(self) -> bool:
        return not (self.drained or any(taint.key == CORDON for taint in self.taints))

    def mismatch(self, shape: Shape) -> str:
        """The constraint of the shape that this node does not match, or ""."""
        if shape.required_node and shape.required_node != self.name:
            return "its required node"
        if shape.selector and not shape.selector.items() <= self.labels.items():
            return shape.selector_text
        return filters.mismatch(self, shape.filter) if shape.filter else ""

    def suits(self, shape: Shape) -> bool:
        """Whether the shape may run here at all, however much is free."""
        return not self.mismatch(shape) and (not self.drained or shape.required_node == self.name)

    def has_capacity_for(self, shape: Shape) -> bool:
        """Whether the shape fits beside what runs now, by resources, devices and other pods."""
        free = self.free
        for name, amount in shape.items:
            if free[name] < amount:
                return False
        if shape.has_pod_affinity and self.topology.broken_rule(self, shape):
            return False
        if shape.volumes and self.volumes.exceeded_by(shape.volumes):
            return False
        return not shape.gpu or all(
            self.gpu_use[device] + min(shape.gpu, MILLI) <= MILLI
            for device in self.pick_devices(shape)
        )

    def count_fitting(self, amounts: Amounts) -> int:
        """How many times these amounts fit beside what runs now, by resources and devices."""
        free, most = self.free, 0
        for name, amount in amounts:
            count = free[name] // amount
            if name == GPU and count > 0:
                share = min(amount, MILLI)
                shares = sum(max(MILLI - self.gpu_use[device], 0) // share for device in self.gpus)
                count = min(count, shares // -(-amount // MILLI))
            if count <= 0:
                return 0
            if count < most or not most:
                most = count
        return most

    def could_hold(self, shape: Shape, beside: Iterable[Allocation] = ()) -> bool:
        """Whether the shape would fit once all that can leave has left.

        Foreign work stays, and so do permanent allocations, such as a DaemonSet's pod, and
        the others that are given.
        """
        if not self.suits(shape):
            return False
        staying = [(one.shape, one.devices) for one in self.foreign.values()]
        staying += [(one.shape, one.devices) for one in self.required_by if one.is_permanent]
        if beside:
            staying += [(one.shape, one.devices) for one in beside if not one.is_permanent]
        for name, amount in shape.items:
            held = sum(other.resources.get(name, 0) for other, _ in staying)
            if self.capacity.get(name, 0) - held < amount:
                return False
        if shape.volumes and self._lacks_volumes_beside(shape, [other for other, _ in staying]):
            return False
        if not (shape.gpu and staying):
            return True
        in_use: Counter[int] = Counter()
        for other, devices in staying:
            in_use.update(dict.fromkeys(devices, min(other.gpu, MILLI)))
        too_full = sum(use + min(shape.gpu, MILLI) > MILLI for use in in_use.values())
        return len(self.gpus) - too_full >= shape.device_count

    def _lacks_volumes_beside(self, shape: Shape, others: list[Shape]) -> bool:
        left = NodeVolumes()
        left.limits = self.volumes.limits
        for other in others:
            left.count(other.volumes, +1)
        return bool(left.exceeded_by(shape.volumes))

    def pick_devices(self, shape: Shape) -> Devices:
        """The fullest GPUs that fit, which keeps idle ones idle. If too few fit, the emptiest."""
        if not shape.gpu:
            return ()
        most_in_use, use = MILLI - min(shape.gpu, MILLI), self.gpu_use
        best = sorted(self.gpus, key=lambda d: -use[d] if use[d] <= most_in_use else use[d])
        return tuple(sorted(best[: shape.device_count]))
