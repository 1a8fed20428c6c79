"""Runs a task or an actor of a nested group under a lease, as `allocator` describes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import ray
from ray.runtime_context import RuntimeContext

from . import private
from .allocator import Allocator, ask_allocator, call_allocator
from .grant import InGrant
from .group_state import Request

NO_RESOURCES = {"num_cpus": 0, "num_gpus": 0, "memory": None, "resources": None}


class HeldLease(NamedTuple):
    id: str  # of the task or the actor
    request: Request
    devices: private.Devices


_held: HeldLease | None = None  # that of the task or the actor which this worker runs


def submit(submission: private.Submission, options: private.Options, request: Request) -> Any:
    """Submit it so that it starts only once the allocator has granted the request."""
    number, index = ask_allocator(Allocator.new_lease, request)
    options = options | NO_RESOURCES | {"scheduling_strategy": InGrant(index, has_lease=True)}
    returns_nothing = options.get("num_returns") == 0
    if returns_nothing:  # the allocator needs a result to wait for
        options["num_returns"] = 1
    try:
        result = submission.submit(options, call_allocator(Allocator.until_granted, number))
    except BaseException:
        call_allocator(Allocator.end_lease, number)
        raise
    inputs = [value for value in submission.arguments if isinstance(value, ray.ObjectRef)]
    if submission.is_actor:
        id, exported = private.id_of_actor(result), private.export_actor(result)
        call_allocator(Allocator.follow_actor, number, id, exported, inputs)
    elif isinstance(result, ray.ObjectRefGenerator):
        call_allocator(Allocator.follow_task, number, [result.completed()], inputs)
    else:
        first = result[0] if isinstance(result, list) else result
        call_allocator(Allocator.follow_task, number, [first], inputs)
    return None if returns_nothing else result


def held_request() -> Request | None:
    """What the calling task or actor holds of a nested group."""
    return _held.request if _held else None


def install_in_worker() -> None:
    """Make Ray report the lease as the resources of the task or the actor that holds it."""
    private.on_task_start(_look_up)
    private.override_devices(lambda: _held.devices if _held else None)
    private.while_blocked(_can_lend_cpus, _cpus_lent)
    context: Any = RuntimeContext
    assigned, group_id = context.get_assigned_resources, context.get_placement_group_id
    captures = context.should_capture_child_tasks_in_placement_group.fget
    context.get_assigned_resources = lambda self: (
        dict(_held.request.needs) if _held else assigned(self)
    )
    context.get_placement_group_id = lambda self: (
        _held.request.group.id if _held else group_id(self)
    )
    context.should_capture_child_tasks_in_placement_group = property(
        lambda self: _held.request.captures_children if _held else captures(self)
    )


def _look_up(id: str, has_no_lease: bool) -> None:
    global _held
    _held = None
    if not has_no_lease and (found := ask_allocator(Allocator.look_up, id)):
        _held = HeldLease(id, *found)


def _can_lend_cpus() -> bool:
    """On Ray a blocked task gives up its CPUs, and an actor does not."""
    return bool(_held and not _held.request.is_actor and _held.request.needs.get("CPU"))


@contextmanager
def _cpus_lent() -> Iterator[None]:
    id = _held.id if _held else ""
    try:
        ask_allocator(Allocator.set_blocked, id, True)
        yield
    finally:
        ask_allocator(Allocator.set_blocked, id, False)
