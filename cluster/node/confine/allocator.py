"""The actor that runs a job's nested placement groups.

Ray cannot nest placement groups. It accepts a group that asks for another group's resources, but
the raylet dies if the outer one is removed first. So Ray never hears of a nested group:

1. The allocator assigns each of the group's bundles to one of the grant's, and starts holders
   there. These actors take the resources, so no other work can, and learn which devices they got.
2. A task or an actor of the group is submitted to the grant, on its bundle's node, and asks Ray for
   no resources. It has one more argument, hidden from the program: the result of `until_granted`.
3. The allocator returns that result once the bundle has room, and so lets the work start. The work
   holds this lease until its own result exists or, if it is an actor, until it is dead.

The allocator, the holders and the work all run in the grant, and so end with it.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import cache, partial
from itertools import count
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import ray
from ray.exceptions import RayError, TaskPlacementGroupRemoved

from . import private
from .bundles import add, assign_bundles, assign_to_nodes
from .cluster_view import free_in_bundles
from .grant import ANY_BUNDLE, Amounts, InGrant, grant
from .group_state import GroupSpec, GroupState, Lease, Request
from .holders import devices_of_bundles, start_holders
from .watcher import Watcher, dead_actors, finished_objects

POLL_INTERVAL = 0.1  # between looks at the grant's free resources, while a group is pending
# Other work may take the resources before a holder does. So an attempt to reserve is given up after
# this long, and the next has twice as long, in case workers are only slow to start.
FIRST_ATTEMPT_TIMEOUT = 10.0
REPORT_DELAY = 1.0  # the time that Ray may take to report resources as free

P = ParamSpec("P")
T = TypeVar("T")


class GroupStatus(NamedTuple):
    spec: GroupSpec
    state: str
    nodes: list[str] | None  # each bundle's, once it is created


class Allocator:
    def __init__(self) -> None:
        self._nodes = grant().nodes
        self._groups: dict[str, GroupState] = {}  # by id, with those that have been removed
        self._live: dict[GroupState, None] = {}  # the pending and the created, oldest first
        self._attempt_timeouts: dict[GroupState, float] = {}  # of each pending group
        self._leases: dict[int, Lease] = {}  # by number
        self._numbers = count()
        self._submitted: dict[str, Lease] = {}  # by the id of the task or the actor
        self._objects, self._actors = Watcher(finished_objects), Watcher(dead_actors)
        self._polling: asyncio.Task[None] | None = None
        self._background: set[asyncio.Task[None]] = set()  # asyncio keeps only weak references

    # Groups

    async def create(self, spec: GroupSpec) -> bool:
        """Returns False if its name is taken."""
        if spec.name and any(group.spec.name == spec.name for group in self._live):
            return False
        group = self._groups[spec.id] = GroupState(spec)
        self._live[group], self._attempt_timeouts[group] = None, FIRST_ATTEMPT_TIMEOUT
        self._reserve_what_fits()
        if not self._polling or self._polling.done():
            self._polling = asyncio.create_task(self._poll_while_pending())
        return True

    async def until_created(self, id: str, result: T) -> T | RayError:
        """Ray raises an error that is returned, but does not log it if nobody asks for it."""
        await self._groups[id].decided.wait()
        return result if self._groups[id].state == "CREATED" else TaskPlacementGroupRemoved()

    async def remove(self, id: str) -> None:
        group = self._groups[id]
        if group.state == "REMOVED":
            return
        group.state = "REMOVED"
        del self._live[group]
        self._attempt_timeouts.pop(group, None)
        group.decided.set()
        group.removed.set()
        for lease in group.leases:
            self._revoke(lease)
        self._release_if_unused(group)

    async def until_removed(self, id: str) -> None:
        await self._groups[id].removed.wait()

    async def remove_with_creator(self, id: str, removal: "list[ray.ObjectRef[None]]") -> None:
        """Remove the group when its creator dies, as Ray would.

        `removal` holds the creator's call of `until_removed`, in a list so that Ray passes the
        reference itself. The creator owns that reference, so waiting on it fails when it dies.
        """
        try:
            await removal[0]
        except RayError:
            await self.remove(id)

    async def describe(self, id: str | None = None) -> list[GroupStatus]:
        """That group, or every one."""
        return [
            GroupStatus(group.spec, group.state, group.nodes if group.state == "CREATED" else None)
            for group in ([self._groups[id]] if id else self._groups.values())
        ]

    # Leases

    async def new_lease(self, request: Request) -> tuple[int, int]:
        """Returns the lease's number, and a bundle of the grant on the node where it will be."""
        group = self._groups[request.group.id]
        await self._settle_nodes(group)
        number = next(self._numbers)
        lease = self._leases[number] = group.new_lease(request)
        return number, self._nodes.index(group.nodes[lease.bundle]) if group.nodes else ANY_BUNDLE

    async def until_granted(self, number: int) -> RayError | None:
        if lease := self._leases.get(number):
            await lease.decided.wait()
        return None if lease and lease.devices is not None else TaskPlacementGroupRemoved()

    async def follow_task(
        self, number: int, result: "list[ray.ObjectRef[Any]]", inputs: "list[ray.ObjectRef[Any]]"
    ) -> None:
        lease = self._leases[number]
        lease.stop = partial(ray.cancel, result[0], force=True)

        async def end() -> None:
            await lease.decided.wait()  # so that a long queue does not slow the watcher
            await self._objects.until_done(*result)

        self._in_background(self._follow(number, result[0].task_id().hex(), inputs, end()))

    async def follow_actor(
        self, number: int, id: str, exported: bytes, inputs: "list[ray.ObjectRef[Any]]"
    ) -> None:
        self._leases[number].stop = partial(private.kill_exported_actor, exported)
        self._in_background(self._follow(number, id, inputs, self._actors.until_done(id)))

    async def end_lease(self, number: int) -> None:
        lease = self._leases.pop(number)
        group = self._group_of(lease)
        group.end_lease(lease)
        self._release_if_unused(group)

    async def look_up(self, id: str) -> tuple[Request, private.Devices] | None:
        """The lease of a task or an actor that is starting, perhaps not for the first time."""
        await self.set_blocked(id, False)
        lease = self._submitted.get(id)
        return (lease.request, lease.devices) if lease and lease.devices is not None else None

    async def set_blocked(self, id: str, is_blocked: bool) -> None:
        if lease := self._submitted.get(id):
            self._group_of(lease).set_blocked(lease, is_blocked)

    async def _follow(
        self,
        number: int,
        id: str,
        inputs: "list[ray.ObjectRef[Any]]",
        end: Coroutine[Any, Any, None],
    ) -> None:
        lease = self._submitted[id] = self._leases[number]
        admission = asyncio.create_task(self._admit(lease, inputs))
        await end
        admission.cancel()
        del self._submitted[id]
        await self.end_lease(number)

    async def _admit(self, lease: Lease, inputs: "list[ray.ObjectRef[Any]]") -> None:
        group = self._group_of(lease)
        if group.state == "REMOVED":
            self._revoke(lease)
            return
        # Work that waits for its arguments takes nothing, since they may need the same bundle.
        await self._objects.until_done(*inputs)
        group.enqueue(lease)

    def _revoke(self, lease: Lease) -> None:
        """End its work. A task that has not started fails by its hidden argument."""
        if lease.stop and (lease.devices is not None or lease.request.is_actor):
            lease.stop()
        lease.decided.set()

    def _group_of(self, lease: Lease) -> GroupState:
        return self._groups[lease.request.group.id]

    # Reserving

    async def _poll_while_pending(self) -> None:
        while self._attempt_timeouts:
            await asyncio.sleep(POLL_INTERVAL)
            self._reserve_what_fits()

    def _reserve_what_fits(self) -> None:
        """Start an attempt for each pending group that fits now, oldest first."""
        pending = list(self._attempt_timeouts)
        if all(group.assignment for group in pending):
            return
        free = free_in_bundles()
        for group in pending:  # Ray may not have counted the holders that are starting
            _subtract(free, group)
        for group in pending:
            if not group.assignment and (assignment := self._assign(group, free)):
                group.assignment = assignment
                _subtract(free, group)
                self._in_background(self._reserve(group, assignment))

    def _assign(self, group: GroupState, free: list[Amounts]) -> list[int] | None:
        if group.nodes:
            return assign_to_nodes(group.spec.needs, group.nodes, free, self._nodes)
        return assign_bundles(group.spec.needs, group.spec.strategy, free, self._nodes)

    async def _reserve(self, group: GroupState, assignment: list[int]) -> None:
        if group.state != "PENDING":
            return
        holdings = start_holders(group.spec.needs, assignment)
        group.holders = [holding.actor for holding in holdings]
        devices = None
        with suppress(asyncio.TimeoutError, RayError):
            started = devices_of_bundles(group.spec.needs, holdings)
            devices = await asyncio.wait_for(started, self._attempt_timeouts[group])
        if group.state != "PENDING":
            return
        if devices is None:
            self._attempt_timeouts[group] *= 2
            _release(group)
            return
        del self._attempt_timeouts[group]
        group.state, group.nodes = "CREATED", [self._nodes[index] for index in assignment]
        for bundle, its_devices in zip(group.bundles, devices, strict=True):
            bundle.set_devices(its_devices)
        group.decided.set()
        group.grant_leases()
        for holder in group.holders:
            self._in_background(self._remove_if_lost(group, private.id_of_actor(holder)))

    async def _remove_if_lost(self, group: GroupState, holder: str) -> None:
        """Without its holder, a group's work would run beyond the grant."""
        await self._actors.until_done(holder)
        await self.remove(group.spec.id)

    def _release_if_unused(self, group: GroupState) -> None:
        if group.state == "REMOVED" and all(lease.devices is None for lease in group.leases):
            _release(group)

    async def _settle_nodes(self, group: GroupState) -> None:
        """Ray needs a task's node when it is submitted, even if its group is pending.

        So wait a little for a group that is about to be reserved, and else choose its nodes now.
        """
        began = time.monotonic()
        while group.state == "PENDING" and not group.nodes:
            unreserved = [dict(grant().bundle) for _ in self._nodes]
            for other in self._live.keys() - {group}:
                _subtract(unreserved, other)
            assignment = group.assignment or self._assign(group, unreserved)
            is_changing = any(other.assignment for other in self._attempt_timeouts)
            timeout = 1.5 * FIRST_ATTEMPT_TIMEOUT if is_changing else REPORT_DELAY
            if assignment and len(set(self._nodes)) > 1 and time.monotonic() - began < timeout:
                await asyncio.sleep(POLL_INTERVAL)
            elif assignment:
                group.nodes = [self._nodes[index] for index in assignment]
            else:
                group.nodes = self._least_wanted_nodes(group.spec)

    def _least_wanted_nodes(self, spec: GroupSpec) -> list[str]:
        wanted = Counter(node for group in self._live for node in group.nodes or ())
        nodes = sorted(self._nodes, key=lambda node: wanted[node] / self._nodes.count(node))
        assignment = assign_bundles(spec.needs, spec.strategy, [grant().bundle] * len(nodes), nodes)
        assert assignment, "a group that can never fit is refused when it is created"
        return [nodes[index] for index in assignment]

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)


def _subtract(free: list[Amounts], group: GroupState) -> None:
    for index, needs in zip(group.assignment or (), group.spec.needs, strict=False):
        add(free[index], needs, -1)


def _release(group: GroupState) -> None:
    for holder in group.holders:
        ray.kill(holder)
    group.holders, group.assignment = [], None


def call_allocator(
    method: Callable[Concatenate[Allocator, P], Awaitable[T]],
    *arguments: P.args,
    **keywords: P.kwargs,
) -> "ray.ObjectRef[T]":
    grant()  # this calls `ray.init`, if the program has not
    allocator = _allocator(ray.get_runtime_context().get_job_id())
    result: ray.ObjectRef[T] = getattr(allocator, method.__name__).remote(*arguments, **keywords)
    return result


def ask_allocator(
    method: Callable[Concatenate[Allocator, P], Awaitable[T]],
    *arguments: P.args,
    **keywords: P.kwargs,
) -> T:
    """Wait for the answer. `ray.get` would give up a task's CPUs, and warn in an async actor."""
    answer: T = call_allocator(method, *arguments, **keywords).future().result()
    return answer


@cache
def _allocator(ray_job: str) -> Any:
    """Ray's handle of the allocator. Like a Ray job, a handle lasts until `ray.shutdown`."""
    actor = ray.remote(Allocator).options(
        name="clerk",  # the names of our Ray actors stay as they were released
        namespace=f"raykorn-{grant().group.id.hex()}",
        get_if_exists=True,
        lifetime="detached",
        num_cpus=0,
        max_concurrency=1_000_000,  # every waiting call takes a slot
        scheduling_strategy=InGrant(),
    )
    return actor.remote()
