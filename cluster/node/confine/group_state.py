"""What the allocator knows of one nested group: its bundles, and the leases on them."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .bundles import Bundle, add, fits
from .grant import ANY_BUNDLE, Amounts
from .private import Devices


class GroupSpec(NamedTuple):
    id: str
    name: str
    strategy: str
    bundles: list[Amounts]  # as the program gave them
    needs: list[Amounts]  # of each bundle, the resources that count against the grant


class Request(NamedTuple):
    """What a task or an actor asks of a nested group."""

    group: GroupSpec
    bundle_index: int  # or ANY_BUNDLE
    needs: Amounts
    is_actor: bool
    captures_children: bool


@dataclass(eq=False)
class Lease:
    """A task's or an actor's share of a bundle, from its submission to its end."""

    request: Request
    bundle: int  # the one that it is expected in, until it is granted one
    devices: Devices | None = None  # None until it is granted
    is_blocked: bool = False  # it waits in `ray.get`, so others may use its CPUs
    decided: asyncio.Event = field(default_factory=asyncio.Event)  # granted, or never will be
    stop: Callable[[], None] | None = None  # ends the work, once that has been submitted


class GroupState:
    def __init__(self, spec: GroupSpec) -> None:
        self.spec = spec
        self.state = "PENDING"  # then CREATED or REMOVED, as in Ray
        self.decided = asyncio.Event()  # it is no longer pending
        self.removed = asyncio.Event()
        self.nodes: list[str] | None = None  # each bundle's; they never change once they are set
        # Each bundle's index in the grant, while it is being reserved or is held.
        self.assignment: list[int] | None = None
        self.holders: list[Any] = []  # the actors that hold its resources in the grant
        self.bundles = [Bundle(size) for size in spec.needs]
        self.leases: set[Lease] = set()
        # The leases that wait only for resources, oldest first. Those under one key are alike.
        self._queues: dict[object, dict[Lease, None]] = defaultdict(dict)

    def new_lease(self, request: Request) -> Lease:
        """A request for any bundle is expected in the least loaded, and stays on that node."""
        bundle = request.bundle_index
        if bundle == ANY_BUNDLE:
            large_enough = (n for n, b in enumerate(self.bundles) if fits(request.needs, b.size))
            bundle = min(large_enough, key=lambda n: self.bundles[n].load_with(request.needs))
        lease = Lease(request, bundle)
        self.leases.add(lease)
        self._count_demand(lease, +1)
        return lease

    def enqueue(self, lease: Lease) -> None:
        self._queues[self._queue_key(lease)][lease] = None
        self.grant_leases()

    def grant_leases(self) -> None:
        if self.state != "CREATED":
            return
        for key, queue in list(self._queues.items()):
            while queue and self._try_grant(lease := next(iter(queue))):
                del queue[lease]
            if not queue:
                del self._queues[key]

    def set_blocked(self, lease: Lease, is_blocked: bool) -> None:
        """As on Ray, a task takes its CPUs back at once, even if others are using them."""
        if lease.is_blocked != is_blocked:
            lease.is_blocked = is_blocked
            cpus = {"CPU": lease.request.needs.get("CPU", 0)}
            add(self.bundles[lease.bundle].free, cpus, +1 if is_blocked else -1)
            if is_blocked:
                self.grant_leases()

    def end_lease(self, lease: Lease) -> None:
        self.leases.remove(lease)
        self._count_demand(lease, -1)
        lease.decided.set()
        if lease.devices is None:
            self._queues.get(self._queue_key(lease), {}).pop(lease, None)
        else:
            self.set_blocked(lease, False)
            self.bundles[lease.bundle].give_back(lease.request.needs, lease.devices)
            self.grant_leases()

    def _try_grant(self, lease: Lease) -> bool:
        candidates = [lease.bundle]
        if self.nodes and lease.request.bundle_index == ANY_BUNDLE:
            candidates += [n for n, id in enumerate(self.nodes) if id == self.nodes[lease.bundle]]
        for bundle in candidates:
            if (devices := self.bundles[bundle].take(lease.request.needs)) is not None:
                self._count_demand(lease, -1)
                lease.bundle, lease.devices = bundle, devices
                self._count_demand(lease, +1)
                lease.decided.set()
                return True
        return False

    def _queue_key(self, lease: Lease) -> object:
        node = self.nodes and self.nodes[lease.bundle]
        return node, lease.request.bundle_index, frozenset(lease.request.needs.items())

    def _count_demand(self, lease: Lease, sign: int) -> None:
        bundle = self.bundles[lease.bundle]
        add(bundle.demand, lease.request.needs, sign)
        if lease.request.is_actor:
            add(bundle.actor_demand, lease.request.needs, sign)
