"""Stands in for Ray's functions on placement groups, for those that a program creates.

Such a group is nested in the grant, as `allocator` describes.
"""

import sys
from typing import Any

import ray
from ray.util.placement_group import (
    PlacementGroup,
    get_current_placement_group,
    get_placement_group,
    placement_group_table,
    remove_placement_group,
    validate_placement_group,
)

from . import leases
from .allocator import Allocator, GroupStatus, ask_allocator, call_allocator
from .bundles import assign_bundles
from .grant import Amounts, counted, grant
from .group_state import GroupSpec

# A nested group's id begins with this, so it is known even if a library rebuilds its handle.
ID_MARK = b"nested"


class NestedGroup(PlacementGroup):
    """Copies of it compare equal, by its id."""

    def __init__(self, spec: GroupSpec) -> None:
        super().__init__(ray.PlacementGroupID(bytes.fromhex(spec.id)), spec.bundles)
        self.spec = spec

    def ready(self) -> "ray.ObjectRef[Any]":
        return call_allocator(Allocator.until_created, self.spec.id, self)

    def wait(self, timeout_seconds: float = 30) -> bool:
        ray.wait([self.ready()], timeout=timeout_seconds)
        return _status(self).state == "CREATED"


def install() -> None:
    replacements = {
        "placement_group": _create,
        "remove_placement_group": _remove,
        "get_placement_group": _find,
        "get_current_placement_group": _current,
        "placement_group_table": _describe,
    }
    for module in (ray.util, sys.modules[PlacementGroup.__module__]):
        vars(module).update(replacements)


def as_nested(group: PlacementGroup) -> NestedGroup | None:
    """None if it is one of Ray's own."""
    if isinstance(group, NestedGroup):
        return group
    return NestedGroup(_status(group).spec) if group.id.binary().startswith(ID_MARK) else None


def _create(
    bundles: list[Amounts],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    *ignored: object,
    **ignored_keywords: object,
) -> NestedGroup:
    strategy = strategy or "PACK"
    validate_placement_group(bundles, strategy, lifetime)
    as_floats = [{resource: float(amount) for resource, amount in b.items()} for b in bundles]
    id = ID_MARK + ray.PlacementGroupID.from_random().binary()[len(ID_MARK) :]
    spec = GroupSpec(id.hex(), name, strategy, as_floats, list(map(counted, as_floats)))
    _check_fits(spec)
    # This blocks, so the allocator gets groups in the order of their creation.
    if not ask_allocator(Allocator.create, spec):
        raise ray.exceptions.RaySystemError(f"a placement group named {name!r} already exists")
    if lifetime != "detached":
        removal = call_allocator(Allocator.until_removed, spec.id)
        call_allocator(Allocator.remove_with_creator, spec.id, [removal])
    return NestedGroup(spec)


def _check_fits(spec: GroupSpec) -> None:
    bundle, nodes = grant().bundle, grant().nodes
    if assign_bundles(spec.needs, spec.strategy, [bundle] * len(nodes), nodes) is None:
        raise ValueError(
            f"a {spec.strategy} placement group of {spec.bundles} does not fit this Raykorn job's"
            f" {len(nodes)} x {bundle} on {len(set(nodes))} node(s); give the job more"
        )
    if any(needs.get("GPU", 0) > 1 and needs["GPU"] % 1 for needs in spec.needs):
        raise ValueError(f"a bundle with more than one GPU must have whole ones: {spec.bundles}")


def _remove(placement_group: PlacementGroup) -> None:
    if nested := as_nested(placement_group):
        ask_allocator(Allocator.remove, nested.spec.id)
    elif placement_group != grant().group:
        remove_placement_group(placement_group)


def _find(placement_group_name: str) -> PlacementGroup:
    for spec, state, _ in ask_allocator(Allocator.describe):
        if spec.name and spec.name == placement_group_name and state != "REMOVED":
            return NestedGroup(spec)
    group: PlacementGroup = get_placement_group(placement_group_name)
    return group


def _current() -> PlacementGroup | None:
    request = leases.held_request()
    return NestedGroup(request.group) if request else get_current_placement_group()


def _describe(placement_group: PlacementGroup | None = None) -> dict[str, Any]:
    if placement_group is None:
        nested = {s.spec.id: _table_entry(s) for s in ask_allocator(Allocator.describe)}
        return dict(placement_group_table()) | nested
    if as_nested(placement_group):
        return _table_entry(_status(placement_group))
    return dict(placement_group_table(placement_group))


def _status(group: PlacementGroup) -> GroupStatus:
    return ask_allocator(Allocator.describe, group.id.hex())[0]


def _table_entry(status: GroupStatus) -> dict[str, Any]:
    spec, state, nodes = status
    return {
        "placement_group_id": spec.id,
        "name": spec.name or grant().name,  # programs read this to learn which grant they are in
        "strategy": spec.strategy,
        "bundles": dict(enumerate(spec.bundles)),
        "bundles_to_node_id": dict(enumerate(nodes or [""] * len(spec.bundles))),
        "state": state,
        "stats": {
            "scheduling_state": {"PENDING": "NO_RESOURCES", "CREATED": "FINISHED"}.get(state, state)
        },
    }
