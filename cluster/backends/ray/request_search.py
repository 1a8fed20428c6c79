"""Finds how much of the waiting work Ray's autoscaler will provide for.

Theory of operation
-------------------
Autoscaler v2 ignores a whole request if any of it exceeds its limits, and does not publish them. It
only says, once in each of its rounds, whether it accepts the request that it saw.

So we first ask for everything. If that is refused, we ask again without the default memory, which
no node type fits unless it declares its memory. If that is refused too, we sort the work, smallest
first, and bisect for the longest prefix that is accepted. The next item does not fit, and nor does
any that is as large. We drop those and go on with the rest, which may fit another node type. Nodes
start with each accepted request, so they do not wait for the end of the search.

What already runs is searched first, in the same way. The autoscaler does not count a node that is
draining or was joined by hand, so what runs there may fit none of its node types.

The result stands for `HOLD` seconds, or until other work comes. Then it all begins again.
"""

from collections import Counter, defaultdict
from collections.abc import Generator, Iterable
from typing import NamedTuple

from raykorn.protocol.messages import Demand
from raykorn.protocol.resources import CPU, MEMORY

HOLD = 60.0
MAX_REFUSED = 8  # a search ends when it has found so many sizes that do not fit


class Bundle(NamedTuple):
    resources: tuple[tuple[str, int], ...]
    selector: tuple[tuple[str, str], ...]

    def covers(self, other: "Bundle") -> bool:
        """Whether any node that has room for this has room for the other."""
        amounts = dict(self.resources)
        return set(self.selector) >= set(other.selector) and all(
            amounts.get(name, 0) >= amount for name, amount in other.resources
        )


Item = tuple[tuple[Bundle, int], ...]  # a task or a gang: how many of each bundle it needs at once
Request = Counter[Bundle]


class RequestSearch:
    """It does no I/O and reads no clock."""

    def __init__(self, default_memory: int) -> None:
        self._default_memory = default_memory
        self._demands: list[Demand] = []  # the latest from the core
        self._now = 0.0
        self._trials = self._search_for_ever()
        self._request: Request | None = None  # the last one returned, unless nothing waited

    def next_request(self, demands: list[Demand], accepted: bool | None, now: float) -> Request:
        """`accepted` is the verdict on the last request returned; None while there is none."""
        self._demands, self._now = demands, now
        if all(demand.running for demand in demands):
            self._request = None
            return Counter()
        if self._request is None or self._has_shrunk(self._request):
            self._trials = self._search_for_ever()
            self._request = next(self._trials)
        elif accepted is not None:
            self._request = self._trials.send(accepted)
        return self._request

    def without_default_memory(self, demands: list[Demand]) -> Request:
        """All of it, for an autoscaler that serves a request in part."""
        return _in_use(demands) + _total(_waiting(demands, self._default_memory))

    def _search_for_ever(self) -> Generator[Request, bool, None]:
        while True:
            if (yield _in_use(self._demands) + _total(_waiting(self._demands))):
                continue
            nodes = [((bundle, 1),) for bundle in _in_use(self._demands).elements()]
            accepted, _ = yield from _search(Counter(), sorted(nodes, key=_size))
            in_use, waiting = _total(accepted), _waiting(self._demands, self._default_memory)
            fitting, refused = yield from _search(in_use, sorted(waiting, key=_size))
            until = self._now + HOLD
            while self._now < until and not self._has_other_work(fitting, refused):
                yield in_use + _total(fitting) if fitting else Counter()

    def _has_other_work(self, fitting: list[Item], refused: list[Item]) -> bool:
        others = Counter(_waiting(self._demands, self._default_memory)) - Counter(fitting)
        return len(refused) < MAX_REFUSED and any(
            not any(_covers(item, too_large) for too_large in refused) for item in others
        )

    def _has_shrunk(self, request: Request) -> bool:
        """Whether most of what a search began with has ended, or been cancelled."""
        wanted = _amounts((_bundle(demand), demand.count) for demand in self._demands)
        return any(amount > 2 * wanted[name] for name, amount in _amounts(request.items()).items())


def _search(
    in_use: Request, items: list[Item]
) -> Generator[Request, bool, tuple[list[Item], list[Item]]]:
    """Returns the items that fit together, and the smallest of those that do not."""
    fitting: list[Item] = []
    refused: list[Item] = []
    while items and len(refused) < MAX_REFUSED:
        base = in_use + _total(fitting)
        if (yield base + _total(items)):
            return fitting + items, refused
        fits, too_many = 0, len(items)
        while too_many - fits > 1:
            # One comes first, because a cluster that is at its maximum has room for none.
            count = (fits + too_many) // 2 if fits else 1
            if (yield base + _total(items[:count])):
                fits = count
            else:
                too_many = count
        fitting += items[:fits]
        refused.append(items[fits])
        items = [item for item in items[fits:] if not _covers(item, refused[-1])]
    return fitting, refused


def _in_use(demands: list[Demand]) -> Request:
    return _total(((_bundle(demand), demand.count),) for demand in demands if demand.running)


def _waiting(demands: list[Demand], ignored_memory: int = 0) -> list[Item]:
    tasks: list[Item] = []
    gangs: dict[str, Request] = defaultdict(Counter)
    for demand in demands:
        if not demand.running:
            bundle = _bundle(demand, ignored_memory)
            if demand.gang:
                gangs[demand.gang][bundle] += demand.count
            else:
                tasks += [((bundle, 1),)] * demand.count
    return tasks + [tuple(sorted(members.items())) for members in gangs.values()]


def _bundle(demand: Demand, ignored_memory: int = 0) -> Bundle:
    kept = [amount for amount in demand.resources.items() if amount != (MEMORY, ignored_memory)]
    resources = kept or demand.resources.items()
    return Bundle(tuple(sorted(resources)), tuple(sorted(demand.selector.items())))


def _total(items: Iterable[Item]) -> Request:
    request: Request = Counter()
    for item in items:
        for bundle, count in item:
            request[bundle] += count
    return request


def _amounts(bundles: Iterable[tuple[Bundle, int]]) -> Counter[str]:
    amounts: Counter[str] = Counter()
    for bundle, count in bundles:
        for name, amount in bundle.resources:
            amounts[name] += amount * count
    return amounts


def _covers(item: Item, other: Item) -> bool:
    return all(
        sum(count for bundle, count in item if bundle.covers(theirs)) >= needed
        for theirs, needed in other
    )


def _size(item: Item) -> tuple[int, int, int, int]:
    """An item sorts after those that it covers."""
    amounts, labels = _amounts(item), max(len(bundle.selector) for bundle, _ in item)
    return labels, len(amounts), amounts[CPU], amounts.total()
