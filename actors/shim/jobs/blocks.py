"""One node's blocks: who uses them, which to order next, and which to give back.

This is arithmetic only. `capacity.py` explains blocks, and turns these answers into orders.
"""

from collections import Counter
from collections.abc import Mapping

from raykorn.actors.shim.jobs.gpu_blocks import GpuBlocks, Share, share_of, shares_of
from raykorn.actors.store.records import Block, Task
from raykorn.protocol.backend import NodeUp
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import CPU, GPU, MEMORY, MILLI, Resources, nonzero, total


class NodeBlocks:
    """GPUs are counted in `gpus`. `held` and `used` count everything else, which is pooled."""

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
        self.gpus = GpuBlocks()

        # The most that was used in this period and in the last. `capacity.py` times the periods.
        self._peak: Counter[str] = Counter()
        self._last_peak: Counter[str] = Counter()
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
            self.gpus.add(block)

    def discard(self, block: Block) -> None:
        del self.blocks[block.id]
        if block.device is None:
            self.held.subtract(block.resources)
        else:
            self.gpus.discard(block)

    def find(self, need: Resources, preferred: Devices) -> Devices | None:
        """The GPUs with which the ready blocks have room for the need. None if they have none."""
        held, used = self.held, self.used
        for name, amount in need.items():
            if name != GPU and used[name] + amount > held[name]:
                return None
        return self.gpus.find(need, preferred) if need.get(GPU) else ()

    def charge(self, task: Task, need: Resources, devices: Devices) -> None:
        self.users[task] = (need, devices)
        used, peak = self.used, self._peak
        for name, amount in need.items():
            if name != GPU:
                used[name] += amount
                if used[name] > peak[name]:
                    peak[name] = used[name]
        if devices:
            self.gpus.charge(need, devices)

    def credit(self, task: Task) -> None:
        need, devices = self.users.pop(task)
        for name, amount in need.items():
            if name != GPU:
                self.used[name] -= amount
        if devices:
            self.gpus.credit(need, devices)

    def users_without_gpu(self, lost: Block) -> list[Task]:
        """The tasks that were in a block which has been discarded."""
        if lost.device is None:
            return []
        share = share_of(lost)
        users = [task for task, taken in self.users.items() if share in shares_of(*taken)]
        return users[: self.gpus.lacking(share)]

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
        sizes = self.gpus.shortfall(self.waiting.values(), self.orders.values())
        return [{GPU: size} for size in sizes]

    # Shrinking

    @property
    def is_filling(self) -> bool:
        """Whether more has been used in this period than in the last."""
        return bool(self._peak - self._last_peak)

    def end_period(self) -> tuple[Counter[str], Counter[Share]]:
        """What has been needed lately: the pooled resources, and the GPU blocks."""
        # A node that has had nothing at all for one period need not wait for a second.
        lately = self._peak | self._last_peak if +self._peak else Counter()
        self._last_peak, self._peak = self._peak, +self.used
        return lately | self.demand(), self.gpus.end_period()

    def has_no_cpu_beside(self, used: Counter[str]) -> bool:
        return used[CPU] > 0 and self.node.capacity.get(CPU, 0) - used[CPU] < MILLI

    def idle_gpu_blocks(self, recent: Counter[Share] | None = None) -> list[Block]:
        ids = self.gpus.idle(self.waiting.values(), recent or Counter())
        return [self.blocks[id] for id in ids]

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

    def _size(self, block: Block) -> float:
        capacity = self.node.capacity
        return sum(amount / (capacity.get(name) or 1) for name, amount in block.resources.items())

    def _removal_order(self, block: Block) -> tuple[bool, float]:
        return block is not self.replacing, -self._size(block)


def pooled(resources: Mapping[str, int]) -> Resources:
    return {name: amount for name, amount in resources.items() if amount and name != GPU}
