"""A node, its GPUs, and whether a shape fits on it."""

from collections import defaultdict

from raykorn.actors.core.model import filters
from raykorn.actors.core.model.shapes import Amounts, Shape
from raykorn.actors.core.model.topology import Topology
from raykorn.protocol.filters import CORDON
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import GPU, MILLI, Resources


class Node(filters.NodeMetadata):
    __slots__ = (
        "serial", "topology", "generation", "capacity", "drained", "gpus", "free", "gpu_use",
        "foreign",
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
        self.foreign: dict[str, tuple[Shape, Devices]] = {}  # what others placed here, by key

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
        """Whether the shape fits beside what runs now, by resources, devices and pod affinity."""
        free = self.free
        for name, amount in shape.items:
            if free[name] < amount:
                return False
        if shape.has_pod_affinity and self.topology.broken_rule(self, shape):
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

    def could_hold(self, shape: Shape) -> bool:
        """Whether the shape would fit if all our allocations here ended. Foreign ones stay."""
        if not self.suits(shape):
            return False
        for name, amount in shape.items:
            foreign = sum(other.resources.get(name, 0) for other, _ in self.foreign.values())
            if self.capacity.get(name, 0) - foreign < amount:
                return False
        return True

    def pick_devices(self, shape: Shape) -> Devices:
        """The fullest GPUs that fit, which keeps idle ones idle. If too few fit, the emptiest."""
        if not shape.gpu:
            return ()
        most_in_use, use = MILLI - min(shape.gpu, MILLI), self.gpu_use
        best = sorted(self.gpus, key=lambda d: -use[d] if use[d] <= most_in_use else use[d])
        return tuple(sorted(best[: shape.device_count]))
