"""The placement groups that a program creates, nested inside its grant.

Ray cannot nest placement groups. So a `NestedGroup` only looks like one, and Ray never hears of it.
The job's `Allocator` actor decides when it is ready, and assigns each of its bundles to one of the
grant's.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, Concatenate, ParamSpec, TypeVar

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from .grant import Amounts, counted, grant

ANY_BUNDLE = -1  # Ray's bundle index for "no preference"
EPSILON = 1e-6  # for rounding errors in fractional resources

P = ParamSpec("P")
T = TypeVar("T")


class NestedGroup(PlacementGroup):
    """Copies of it compare equal, by its id."""

    def __init__(self, bundles: list[Amounts], strategy: str, name: str) -> None:
        super().__init__(ray.PlacementGroupID.from_random(), bundles)
        self.strategy = strategy
        self.name = name
        self.needs = [counted(bundle) for bundle in bundles]
        # For each of its bundles, an index into the grant's. None until this copy has learnt it.
        self.assignment: list[int] | None = None

    def ready(self) -> "ray.ObjectRef[NestedGroup]":
        return call_allocator(Allocator.request, self)

    def wait(self, timeout_seconds: float = 30) -> bool:
        done, _ = ray.wait([self.ready()], timeout=timeout_seconds)
        return bool(done)

    def register(self) -> None:
        """Make sure that the allocator knows of it, and fetch its assignment if it has one."""
        if not self.assignment:
            known = ray.get(call_allocator(Allocator.request, self, wait=False))
            self.assignment = known.assignment

    def bundle_in_grant(self, index: int) -> int:
        """Submitting a task must not block, so any bundle will do while this group is pending."""
        self.register()
        if self.assignment and (index >= 0 or len(set(self.assignment)) == 1):
            return self.assignment[index]
        return ANY_BUNDLE


def assign_bundles(group: NestedGroup, free: list[Amounts], nodes: list[str]) -> list[int] | None:
    """An assignment that follows the group's strategy, or None if it does not fit.

    `free` and `nodes` have the free resources and the node of each of the grant's bundles.
    """
    if group.strategy != "STRICT_PACK":
        return _first_fit(group, free, nodes, only_node=None)
    for node in dict.fromkeys(nodes):
        if (assignment := _first_fit(group, free, nodes, only_node=node)) is not None:
            return assignment
    return None


def _first_fit(
    group: NestedGroup, free: list[Amounts], nodes: list[str], only_node: str | None
) -> list[int] | None:
    left = [defaultdict(float, bundle) for bundle in free]
    assignment: list[int] = []
    for needs in group.needs:
        candidates = [
            index
            for index, node in enumerate(nodes)
            if only_node in (None, node)
            and all(left[index][name] + EPSILON >= amount for name, amount in needs.items())
        ]
        if "SPREAD" in group.strategy:
            used_nodes = {nodes[index] for index in assignment}
            on_new_nodes = [index for index in candidates if nodes[index] not in used_nodes]
            if on_new_nodes or group.strategy == "STRICT_SPREAD":
                candidates = on_new_nodes
        if not candidates:
            return None
        assignment.append(candidates[0])
        for name, amount in needs.items():
            left[candidates[0]][name] -= amount
    return assignment


class Allocator:
    """Shares the grant's bundles among a job's nested groups, trying the oldest first."""

    def __init__(self, bundle: Amounts, nodes: list[str]) -> None:
        self._nodes = nodes  # each bundle's
        self._free = [dict(bundle) for _ in nodes]  # what no nested group holds of each bundle
        # The groups that exist, oldest first. A caller's copy finds ours, which has the assignment.
        self._groups: dict[NestedGroup, NestedGroup] = {}
        # Set once a group has been assigned or removed.
        self._decided: dict[NestedGroup, asyncio.Event] = defaultdict(asyncio.Event)
        self._removed: dict[NestedGroup, asyncio.Event] = defaultdict(asyncio.Event)

    async def request(self, group: NestedGroup, wait: bool = True) -> NestedGroup:
        """Add the group if it is new. With `wait`, return only once it is assigned or removed."""
        if group not in self._decided:
            self._groups[group] = group
            self._assign_pending()
        if wait:
            await self._decided[group].wait()
        return self._groups.get(group, group)

    async def remove(self, group: NestedGroup) -> None:
        self._decided[group].set()
        self._removed[group].set()
        if known := self._groups.pop(group, None):
            self._change_free(known, +1)
            self._assign_pending()

    async def until_removed(self, group: NestedGroup) -> None:
        await self._removed[group].wait()

    async def remove_with_creator(
        self, group: NestedGroup, removal: "list[ray.ObjectRef[None]]"
    ) -> None:
        """Remove the group when its creator dies, as Ray would.

        `removal` holds the creator's call of `until_removed`, in a list so that Ray passes the
        reference itself. The creator owns that reference, so waiting on it fails when it dies.
        """
        try:
            await removal[0]
        except ray.exceptions.RayError:
            await self.remove(group)

    async def list_groups(self) -> list[NestedGroup]:
        return list(self._groups)

    def _assign_pending(self) -> None:
        for group in self._groups:
            if not self._decided[group].is_set():
                group.assignment = assign_bundles(group, self._free, self._nodes)
                if group.assignment:
                    self._change_free(group, -1)
                    self._decided[group].set()

    def _change_free(self, group: NestedGroup, sign: int) -> None:
        for index, needs in zip(group.assignment or (), group.needs, strict=False):
            for name, amount in needs.items():
                self._free[index][name] += sign * amount


def call_allocator(
    method: Callable[Concatenate[Allocator, P], Awaitable[T]],
    *arguments: P.args,
    **keywords: P.kwargs,
) -> "ray.ObjectRef[T]":
    result: ray.ObjectRef[T] = getattr(_allocator(), method.__name__).remote(*arguments, **keywords)
    return result


@cache
def _allocator() -> Any:
    """Ray's handle of the job's allocator. It runs in the grant, and so ends with the job."""
    group, bundle, nodes = grant()
    actor = ray.remote(Allocator).options(
        name="clerk",  # the names of our Ray actors stay as they were released
        namespace=f"raykorn-{group.id.hex()}",
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        max_concurrency=100_000,  # every waiting call takes a slot
        scheduling_strategy=PlacementGroupSchedulingStrategy(group),
    )
    return actor.remote(bundle, nodes)
