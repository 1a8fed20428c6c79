"""One node's blocks: who uses them, which to order next, and which to give back.

This is arithmetic only. `capacity.py` explains blocks, and turns these answers into orders.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

from raykorn.actors.store.records import Block, Task
from raykorn.protocol.backend import NodeUp
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, Resources, nonzero, total


class NodeBlocks:
    """GPUs are counted by device. `held` and `used` count everything else, which is pooled."""

    def __init__(self, node: NodeUp) -> None:
        self.node = node  # as it was last announced
        self.blocks: dict[int, Block] = {}  # the ready ones, by id
        self.orders: dict[int, Resources] = {}  # the blocks that are not ready yet, by id
        # Our groups here that are no blocks, by id: Ray programs', and gangs' placeholders.
        self.other_groups: dict[int, Resources] = {}
        self.users: dict[Task, tuple[Resources, Devices]] = {}  # what each has of the blocks
        self.waiting: dict[Task, Resources] = {}  # what each needs of them, oldest first

        self.held: Counter[str] = Counter()  # by the ready blocks
        self.used: Counter[str] = Counter()  # by the users
        self._gpu_held: Counter[int] = Counter()  # thousandths, by device
        self._gpu_used: Counter[int] = Counter()

        # The most that was used in this period and in the last. `capacity.py` times the periods.
        self._peak: Counter[str] = Counter()
        self._last_peak: Counter[str] = Counter()
        self._recent_gpus: set[int] = set()  # the devices that were used in this period
        self.grows_slowly_until = 0.0  # until then, the backlog is no guide to what it will need
        self.replacing: Block | None = None  # it goes when the orders for a smaller one are ready

    @property
    def is_empty(self) -> bool:
        return not (self.blocks or self.orders or self.other_groups or self.users or self.waiting)

    # Blocks and their users

    def add(self, block: Block) -> None:
        self.blocks[block.id] = block
        if block.device is None:
            self.held.update(block.resources)
        else:
            self._gpu_held[block.device] += block.resources[GPU]
            self._recent_gpus.add(block.device)

    def discard(self, block: Block) -> None:
        del self.blocks[block.id]
        if block.device is None:
            self.held.subtract(block.resources)
        else:
            self._gpu_held[block.device] -= block.resources[GPU]

    def find(self, need: Resources, preferred: Devices) -> Devices | None:
        """The GPUs with which the ready blocks have room for the need. None if they have none."""
        held, used = self.held, self.used
        for name, amount in need.items():
            if name != GPU and used[name] + amount > held[name]:
                return None
        if not need.get(GPU):
            return ()
        return _pick_devices(self._free_gpus(), need[GPU], preferred)

    def charge(self, task: Task, need: Resources, devices: Devices) -> None:
        self.users[task] = (need, devices)
        used, peak = self.used, self._peak
        for name, amount in need.items():
            if name != GPU:
                used[name] += amount
                if used[name] > peak[name]:
                    peak[name] = used[name]
        for device in devices:
            self._gpu_used[device] += min(need[GPU], MILLI)
            self._recent_gpus.add(device)

    def credit(self, task: Task) -> None:
        need, devices = self.users.pop(task)
        for name, amount in need.items():
            if name != GPU:
                self.used[name] -= amount
        for device in devices:
            self._gpu_used[device] -= min(need[GPU], MILLI)

    def needs(self) -> list[Resources]:
        return [*(need for need, _ in self.users.values()), *self.waiting.values()]

    def demand(self) -> Counter[str]:
        """What the users and the waiting tasks need of the pooled resources."""
        return self.used + Counter(pooled(total(self.waiting.values())))

    def room(self) -> Counter[str]:
        """What Ray should have free here once all our orders are placed. It may be negative."""
        room = Counter(self.node.capacity)
        blocks = (block.resources for block in self.blocks.values())
        for taken in (self.node.foreign, *self.other_groups.values(), *self.orders.values()):
            room.subtract(taken)
        room.subtract(total(blocks))
        return room

    # Growing

    def shortfall(self) -> Counter[str]:
        """The pooled resources that are needed, and are neither held nor ordered."""
        return self.demand() - self.held - Counter(total(self.orders.values()))

    def grow_by(self, shortfall: Counter[str], tasks_to_come: float) -> Resources:
        """The shortfall, and as much more as is likely to be needed soon and Ray has room for.

        What is short at least doubles, so the number of orders is logarithmic in the demand.
        """
        demand, room = self.demand(), self.room()
        ordered = Counter(total(self.orders.values()))
        needs = nonzero(total(self.needs()))
        until_full = min(self.node.capacity.get(name, 0) / amount for name, amount in needs.items())
        factor = min(1 + tasks_to_come / (len(self.users) + len(self.waiting)), until_full)
        growth = {}
        for name in demand:
            have = self.held[name] + ordered[name]
            ahead = max(round(demand[name] * factor) - have, have if shortfall[name] else 0)
            growth[name] = max(shortfall[name], min(ahead, room[name]))
        return nonzero(growth)

    def split(self, resources: Resources, most_blocks: int) -> list[Resources]:
        """Cut an order into blocks of 1, 1, 2, 4… CPUs, and one for everything else.

        Ray cannot shrink a group. With such sizes, any number of idle CPUs can be given back by
        removing whole blocks.
        """
        rest = resources.get(CPU, 0)
        if most_blocks < 3 or rest <= MILLI:
            return [resources]
        others = {name: amount for name, amount in resources.items() if name != CPU}
        parts = [others] if others else []
        smaller = self.held[CPU] - (self.replacing.resources.get(CPU, 0) if self.replacing else 0)
        while rest:
            size = rest if len(parts) + 1 == most_blocks else min(rest, max(smaller, MILLI))
            parts.append({CPU: size})
            smaller, rest = smaller + size, rest - size
        return parts

    def gpu_shortfall(self) -> list[Resources]:
        """A block for each further GPU that the waiting tasks need."""
        needs = [need[GPU] for need in self.waiting.values() if need.get(GPU)]
        if not needs:
            return []
        # Others may have parts of devices, and then a whole one may not be left.
        others = (self.node.foreign, *self.other_groups.values())
        shares_devices = any(GPU in held for held in others) or bool(self._partly_held_gpus())
        free, missing = self._free_gpus(), []
        for id, ordered in self.orders.items():
            if GPU in ordered:
                free[-id] = ordered[GPU]  # its device is not known yet
        for need in needs:
            share = min(need, MILLI)
            while (devices := _pick_devices(free, need, ())) is None:
                missing.append({GPU: share if shares_devices else MILLI})
                free[max([0, *free]) + 1] = missing[-1][GPU]
            for device in devices:
                free[device] -= share
        return missing

    # Shrinking

    @property
    def is_filling(self) -> bool:
        """Whether more has been used in this period than in the last."""
        return bool(self._peak - self._last_peak)

    def end_period(self) -> tuple[Counter[str], set[int]]:
        """What has been needed lately: the pooled resources, and the devices."""
        # A node that has had nothing at all for one period need not wait for a second.
        lately = self._peak | self._last_peak if +self._peak else Counter()
        recent_gpus = self._recent_gpus
        self._last_peak, self._peak = self._peak, +self.used
        self._recent_gpus = set(+self._gpu_used)
        return lately | self.demand(), recent_gpus

    def has_no_cpu_beside(self, used: Counter[str]) -> bool:
        return used[CPU] > 0 and self.node.capacity.get(CPU, 0) - used[CPU] < MILLI

    def idle_gpu_blocks(self, recent: Iterable[int] = ()) -> list[Block]:
        """Waiting tasks count on the whole GPUs. A part of one may only be in their way."""
        if any(GPU in need for need in self.waiting.values()):
            recent = self._gpu_held.keys() - self._partly_held_gpus()
        in_use = {None, *recent, *(+self._gpu_used)}
        return [block for block in self.blocks.values() if block.device not in in_use]

    def spare_blocks(self, keep: Counter[str]) -> list[Block]:
        """Pooled blocks without which so much is still held. The largest are tried first."""
        surplus, spare = self.held - keep, []
        for block in sorted(self._pooled_blocks(), key=self._removal_order):
            if all(amount <= surplus[name] for name, amount in block.resources.items()):
                surplus.subtract(block.resources)
                spare.append(block)
        return spare

    def large_surplus(self, keep: Counter[str]) -> list[str]:
        """The resources of which enough is idle to be of use to others."""
        least = {CPU: MILLI, MEMORY: self.node.capacity.get(MEMORY, 0) // 4}
        return [name for name, idle in (self.held - keep).items() if idle >= least.get(name, 1)]

    def block_to_shrink(self, names: list[str], keep: Counter[str]) -> tuple[Block, Resources]:
        """The smallest block with any of these resources, and the part of it that is needed."""
        having = (b for b in self._pooled_blocks() if not b.resources.keys().isdisjoint(names))
        block = min(having, key=self._size)
        return block, dict(Counter(block.resources) - (self.held - keep))

    def _pooled_blocks(self) -> list[Block]:
        return [block for block in self.blocks.values() if block.device is None]

    def _free_gpus(self) -> dict[int, int]:
        """Ray gives a device out again if its block was lost, which may not be known yet."""
        return {gpu: min(held, MILLI) - self._gpu_used[gpu] for gpu, held in self._gpu_held.items()}

    def _partly_held_gpus(self) -> set[int]:
        return {device for device, held in self._gpu_held.items() if 0 < held < MILLI}

    def _size(self, block: Block) -> float:
        capacity = self.node.capacity
        return sum(amount / (capacity.get(name) or 1) for name, amount in block.resources.items())

    def _removal_order(self, block: Block) -> tuple[bool, float]:
        return block is not self.replacing, -self._size(block)


def pooled(resources: Mapping[str, int]) -> Resources:
    return {name: amount for name, amount in resources.items() if amount and name != GPU}


def _pick_devices(free: dict[int, int], need: int, preferred: Devices) -> Devices | None:
    """The preferred devices if they have room, and otherwise the fullest that do, as the core."""
    share, count = min(need, MILLI), -(-need // MILLI)
    fitting = [device for device, left in free.items() if left >= share]
    if len(fitting) < count:
        return None
    fitting.sort(key=lambda device: (device not in preferred, free[device], device))
    return tuple(sorted(fitting[:count]))
