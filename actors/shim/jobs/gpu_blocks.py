"""One node's GPU blocks. Each holds a whole GPU or a share of one, for one task at a time.

Ray cannot shrink a group, and picks the device of a new one itself. So a task takes only blocks of
exactly its share. The rest of a shared device then stays with Ray, for whoever is granted it.
"""

from collections import Counter
from collections.abc import Iterable

from raykorn.actors.store.records import Block
from raykorn.protocol.messages import Devices
from raykorn.protocol.resources import GPU, MILLI, Resources

Share = tuple[int, int]  # a device, and so many thousandths of it


class GpuBlocks:
    def __init__(self) -> None:
        self._blocks: dict[int, Share] = {}  # the ready ones, by id
        self._used: Counter[Share] = Counter()  # how many tasks have each
        self._peak: Counter[Share] = Counter()  # the most that had each in this period

    def add(self, block: Block) -> None:
        share = self._blocks[block.id] = share_of(block)
        self._peak[share] += 1  # a new block is kept for a period, like one that was just used

    def discard(self, block: Block) -> None:
        del self._blocks[block.id]

    def charge(self, need: Resources, devices: Devices) -> None:
        for share in shares_of(need, devices):
            self._used[share] += 1
            self._peak[share] = max(self._peak[share], self._used[share])

    def credit(self, need: Resources, devices: Devices) -> None:
        self._used -= Counter(shares_of(need, devices))

    def lacking(self, share: Share) -> int:
        """How many more tasks have this share than there are blocks of it."""
        return (self._used - Counter(self._blocks.values()))[share]

    def find(self, need: Resources, preferred: Devices) -> Devices | None:
        """The preferred devices if they have idle blocks, and otherwise the fullest that do."""
        ((size, count),) = _blocks_for([need]).items()
        devices = {device for device, idle_size in self._usable() if idle_size == size}
        if len(devices) < count:
            return None
        used = self._used_by_device()
        best_first = sorted(devices, key=lambda one: (one not in preferred, -used[one], one))
        return tuple(sorted(best_first[:count]))

    def shortfall(self, waiting: Iterable[Resources], orders: Iterable[Resources]) -> list[int]:
        """The size of each further block that the waiting tasks need."""
        idle = Counter(size for _, size in self._usable())
        return list((_blocks_for(waiting) - idle - _blocks_for(orders)).elements())

    def end_period(self) -> Counter[Share]:
        """What has been needed in it."""
        peak, self._peak = self._peak, self._used.copy()
        return peak

    def idle(self, waiting: Iterable[Resources], recent: Counter[Share]) -> list[int]:
        """The ids of the blocks that no task has, waits for, or had recently."""
        kept, wanted = self._used.copy(), _blocks_for(waiting)
        for device, size in self._usable():
            if wanted[size]:
                wanted[size] -= 1
                kept[device, size] += 1
        kept |= recent
        ids = []
        for id, share in self._blocks.items():
            kept[share] -= 1
            if kept[share] < 0:
                ids.append(id)
        return ids

    def _usable(self) -> list[Share]:
        """Ray gives a device out again if its block was lost, which may not be known yet."""
        used, usable = self._used_by_device(), []
        for device, size in (Counter(self._blocks.values()) - self._used).elements():
            if used[device] + size <= MILLI:
                used[device] += size
                usable.append((device, size))
        return usable

    def _used_by_device(self) -> Counter[int]:
        used: Counter[int] = Counter()
        for device, size in self._used.elements():
            used[device] += size
        return used


def share_of(block: Block) -> Share:
    assert block.device is not None
    return block.device, block.resources[GPU]


def shares_of(need: Resources, devices: Devices) -> list[Share]:
    return [(device, min(need[GPU], MILLI)) for device in devices]


def _blocks_for(needs: Iterable[Resources]) -> Counter[int]:
    """How many blocks of each size they take."""
    blocks: Counter[int] = Counter()
    for need in needs:
        if amount := need.get(GPU):
            blocks[min(amount, MILLI)] += max(amount // MILLI, 1)
    return blocks
