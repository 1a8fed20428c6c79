"""Sends tasks, actors and placement groups into the grant."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any
from weakref import WeakSet

import ray
from ray.util.placement_group import (
    PlacementGroup,
    get_placement_group,
    placement_group_table,
    remove_placement_group,
    validate_placement_group,
)
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from ..private import Options, intercept_submissions
from . import cluster_view
from .grant import Amounts, counted, grant, settings
from .nested_groups import ANY_BUNDLE, Allocator, NestedGroup, assign_bundles, call_allocator

NODE_ID = "ray.io/node-id"

_ray_get_actor = ray.get_actor  # Ray's own, which `install` replaces
# By node: spreads the work that is pinned there over the grant's bundles on it.
_round_robin: dict[str, Iterator[int]] = defaultdict(count)
# The actors that this process has created in each nested group. Removing the group kills them.
_actors_in: dict[PlacementGroup, WeakSet[Any]] = defaultdict(WeakSet)


class Routed(PlacementGroupSchedulingStrategy):
    """Marks options that have been routed already, since Ray passes some through twice."""


def install() -> None:
    cluster_view.install()
    intercept_submissions(_route, _track_actor)
    replacements = {
        "placement_group": _create_group,
        "remove_placement_group": _remove_group,
        "get_placement_group": _find_group,
        "placement_group_table": _describe_group,
    }
    for module in (ray.util, sys.modules[PlacementGroup.__module__]):
        vars(module).update(replacements)
    vars(ray).update(get_actor=_find_actor)


def _route(module: str, options: Options) -> Options:
    """The options that put a task or an actor, defined in `module`, inside the grant."""
    group, index = _requested_group(options)
    granted = grant()
    strategy = options.get("scheduling_strategy")
    if isinstance(strategy, Routed):
        return options
    if group is not None and group != granted.group and not isinstance(group, NestedGroup):
        return options  # it names a real group that is not this job's
    labels = dict(options.get("label_selector") or {})
    node = labels.pop(NODE_ID, None)
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
        node = strategy.node_id
    if isinstance(group, NestedGroup):
        index = group.bundle_in_grant(index)
    elif node in granted.nodes and len(set(granted.nodes)) > 1:
        bundles_there = [index for index, id in enumerate(granted.nodes) if id == node]
        index = bundles_there[next(_round_robin[node]) % len(bundles_there)]
    else:
        index = ANY_BUNDLE
    if options.get("namespace") and module.startswith("ray."):
        # Ray's libraries share helper actors between jobs. Such an actor would end with the grant
        # that it runs in, so each job gets its own.
        options = options | {"namespace": _own_namespace(options["namespace"])}
    if options.get("lifetime") == "detached":
        # Otherwise it would wait to restart once the grant is gone, and hold its name for ever.
        options = options | {"max_restarts": 0}
    return options | {
        "scheduling_strategy": Routed(
            granted.group, index, placement_group_capture_child_tasks=True
        ),
        "placement_group": "default",
        "placement_group_bundle_index": ANY_BUNDLE,
        "label_selector": labels or None,
        "resources": counted(options.get("resources") or {}),
        "memory": options.get("memory") if settings()["counts_memory"] else None,
    }


def _requested_group(options: Options) -> tuple[PlacementGroup | None, int]:
    """The group and the bundle that the options ask for, in either of Ray's two ways."""
    strategy = options.get("scheduling_strategy")
    chosen = vars(strategy) if isinstance(strategy, PlacementGroupSchedulingStrategy) else options
    group = chosen.get("placement_group")
    if not isinstance(group, PlacementGroup) or group.is_empty:
        return None, ANY_BUNDLE
    return group, chosen.get("placement_group_bundle_index", ANY_BUNDLE)


def _own_namespace(shared: str) -> str:
    group_id = settings()["group"]
    return shared if shared.endswith(group_id) else shared + group_id


def _find_actor(name: str, namespace: str | None = None) -> Any:
    if namespace:
        with suppress(ValueError):
            return _ray_get_actor(name, _own_namespace(namespace))
    return _ray_get_actor(name, namespace)


def _track_actor(options: Options, handle: Any) -> None:
    group, _ = _requested_group(options)
    if isinstance(group, NestedGroup):
        _actors_in[group].add(handle)


def _create_group(
    bundles: list[Amounts],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    *ignored: object,
    **ignored_keywords: object,
) -> NestedGroup:
    validate_placement_group(bundles, strategy)
    _, bundle, nodes = grant()
    as_floats = [{resource: float(amount) for resource, amount in b.items()} for b in bundles]
    group = NestedGroup(as_floats, strategy or "PACK", name)
    if assign_bundles(group, [bundle] * len(nodes), nodes) is None:
        raise ValueError(
            f"a {group.strategy} placement group of {bundles} does not fit this Raykorn job's"
            f" {len(nodes)} x {bundle} on {len(set(nodes))} node(s); give the job more"
        )
    group.register()  # this blocks, so the allocator gets groups in the order of their creation
    if lifetime != "detached":
        removal = call_allocator(Allocator.until_removed, group)
        call_allocator(Allocator.remove_with_creator, group, [removal])
    return group


def _remove_group(placement_group: PlacementGroup) -> None:
    if isinstance(placement_group, NestedGroup):
        for actor in list(_actors_in.pop(placement_group, ())):
            ray.kill(actor)
        call_allocator(Allocator.remove, placement_group)
    elif placement_group != grant().group:
        remove_placement_group(placement_group)


def _find_group(placement_group_name: str) -> PlacementGroup:
    named = (group for group in _nested_groups() if group.name == placement_group_name)
    return next(named, None) or get_placement_group(placement_group_name)


def _describe_group(placement_group: Any = None) -> dict[str, Any]:
    if not isinstance(placement_group, NestedGroup):
        return dict(placement_group_table(placement_group))
    known = next((group for group in _nested_groups() if group == placement_group), None)
    if known is None:
        state, assignment = "REMOVED", []
    else:
        state, assignment = "CREATED" if known.assignment else "PENDING", known.assignment or []
    return {
        "placement_group_id": placement_group.id.hex(),
        "name": placement_group.name,
        "strategy": placement_group.strategy,
        "bundles": dict(enumerate(placement_group.bundle_specs)),
        "bundles_to_node_id": {n: grant().nodes[index] for n, index in enumerate(assignment)},
        "state": state,
    }


def _nested_groups() -> list[NestedGroup]:
    return ray.get(call_allocator(Allocator.list_groups))
