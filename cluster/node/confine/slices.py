"""A program's own placement groups, cut from its grant.

Ray cannot nest groups. So a slice only looks like one, and the job's clerk decides when it is
ready, and which of the grant's bundles each of its own falls in.
"""

import asyncio
from collections import defaultdict
from functools import cache
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .grant import Amounts, counted, grant

SLACK = 1e-6


class Slice(PlacementGroup):
    def __init__(self, bundles: list[Amounts], strategy: str, name: str) -> None:
        super().__init__(ray.PlacementGroupID.from_random(), bundles)
        self.strategy, self.name = strategy, name
        self.needs = [counted(bundle) for bundle in bundles]
        self.places: list[int] | None = None

    def ready(self) -> Any:
        return clerk().admit.remote(self)

    def wait(self, timeout_seconds: float = 30) -> bool:
        return bool(ray.wait([self.ready()], timeout=timeout_seconds)[0])

    def bundle_in_grant(self, index: int) -> int:
        """-1 is any. A submission must not wait, so that is the answer while it is pending."""
        self.places = self.places or ray.get(clerk().admit.remote(self, wait=False)).places
        if not self.places:
            return -1
        return self.places[index] if index >= 0 or len(set(self.places)) == 1 else -1


def pack(wanted: Slice, free: list[Amounts], nodes: list[str]) -> list[int] | None:
    """For each of the slice's bundles, the first of the grant's that has room and is allowed."""
    for only in dict.fromkeys(nodes) if wanted.strategy == "STRICT_PACK" else [None]:
        left, places = [defaultdict(float, bundle) for bundle in free], list[int]()
        for needs in wanted.needs:
            used = {nodes[place] for place in places if "SPREAD" in wanted.strategy}
            fitting = [
                index
                for index, node in enumerate(nodes)
                if only in (None, node)
                and not (node in used and wanted.strategy == "STRICT_SPREAD")
                and all(left[index][name] + SLACK >= amount for name, amount in needs.items())
            ]
            if not fitting:
                break
            places.append(min(fitting, key=lambda index: nodes[index] in used))
            for name, amount in needs.items():
                left[places[-1]][name] -= amount
        else:
            return places
    return None


class Clerk:
    def __init__(self, bundle: Amounts, nodes: list[str]) -> None:
        self._free = [dict(bundle) for _ in nodes]
        self._nodes = nodes
        self._slices: dict[Slice, Slice] = {}
        self._decided: dict[Slice, asyncio.Event] = defaultdict(asyncio.Event)
        self._removed: dict[Slice, asyncio.Event] = defaultdict(asyncio.Event)

    async def admit(self, wanted: Slice, wait: bool = True) -> Slice:
        """Returns it once it has its places, or has been removed."""
        if wanted not in self._decided:
            self._slices[wanted] = wanted
            self._serve()
        if wait:
            await self._decided[wanted].wait()
        return self._slices.get(wanted, wanted)

    async def remove(self, unwanted: Slice) -> None:
        self._decided[unwanted].set()
        self._removed[unwanted].set()
        if held := self._slices.pop(unwanted, None):
            self._book(held, +1)
            self._serve()

    async def until_removed(self, held: Slice) -> None:
        await self._removed[held].wait()

    async def tie(self, held: Slice, removal: list[Any]) -> None:
        """The slice's maker owns that reference, so waiting on it fails when the maker dies."""
        try:
            await removal[0]
        except ray.exceptions.RayError:
            await self.remove(held)

    async def slices(self) -> list[Slice]:
        return list(self._slices)

    def _serve(self) -> None:
        for waiting in self._slices:
            if not self._decided[waiting].is_set():
                waiting.places = pack(waiting, self._free, self._nodes)
                if waiting.places:
                    self._book(waiting, -1)
                    self._decided[waiting].set()

    def _book(self, held: Slice, sign: int) -> None:
        for place, needs in zip(held.places or (), held.needs, strict=False):
            for name, amount in needs.items():
                self._free[place][name] += sign * amount


@cache
def clerk() -> Any:
    """It lives in the grant, and so ends with the job."""
    group, bundle, nodes = grant()
    options: Any = ray.remote(Clerk).options(
        name="clerk",
        namespace=f"raykorn-{group.id.hex()}",
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        max_concurrency=100_000,
        scheduling_strategy=PlacementGroupSchedulingStrategy(group),
    )
    return options.remote(bundle, nodes)
