"""Sends tasks and actors into the grant, and makes the grant look like the whole cluster."""

import sys
from collections import defaultdict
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
from .grant import Amounts, counted, grant, terms
from .slices import Slice, clerk, pack

NODE_ID = "ray.io/node-id"

_ray_totals, _ray_free = ray.cluster_resources, ray.available_resources
_actors_in: dict[PlacementGroup, WeakSet[Any]] = defaultdict(WeakSet)


def install() -> None:
    intercept_submissions(_route, _note_actor)
    replacements = {
        "placement_group": _make_group,
        "remove_placement_group": _remove_group,
        "get_placement_group": _find_group,
        "placement_group_table": _describe_group,
    }
    for module in (ray.util, sys.modules[PlacementGroup.__module__]):
        vars(module).update(replacements)
    vars(ray).update(cluster_resources=_totals, available_resources=_free)


def _route(module: str, options: Options) -> Options:
    group, index = _wanted_group(options)
    ours = grant()
    needs_nothing = options.get("num_cpus") == 0 and not options.get("num_gpus")
    if group is None and needs_nothing and module.startswith("ray."):
        return options  # Ray's libraries share such helpers between jobs
    if group is not None and group != ours.group and not isinstance(group, Slice):
        return options  # a group that someone else made
    labels = dict(options.get("label_selector") or {})
    node, strategy = labels.pop(NODE_ID, None), options.get("scheduling_strategy")
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
        node = strategy.node_id
    if isinstance(group, Slice):
        index = group.bundle_in_grant(index)
    elif node in ours.nodes and len(set(ours.nodes)) > 1:
        index = ours.nodes.index(node)
    else:
        index = -1
    return options | {
        "scheduling_strategy": PlacementGroupSchedulingStrategy(ours.group, index, True),
        "placement_group": "default",
        "placement_group_bundle_index": -1,
        "label_selector": labels or None,
        "resources": counted(options.get("resources") or {}),
        "memory": options.get("memory") if terms()["counts_memory"] else None,
    }


def _wanted_group(options: Options) -> tuple[PlacementGroup | None, int]:
    strategy = options.get("scheduling_strategy")
    chosen = vars(strategy) if isinstance(strategy, PlacementGroupSchedulingStrategy) else options
    group = chosen.get("placement_group")
    if not isinstance(group, PlacementGroup) or group.is_empty:
        return None, -1
    return group, chosen.get("placement_group_bundle_index", -1)


def _note_actor(options: Options, handle: Any) -> None:
    if isinstance(group := _wanted_group(options)[0], Slice):
        _actors_in[group].add(handle)


def _make_group(
    bundles: list[Amounts], strategy: str | None = None, name: str = "", *more: Any, **hints: Any
) -> Slice:
    validate_placement_group(bundles, strategy)
    _, bundle, nodes = grant()
    wanted = Slice([{k: float(v) for k, v in b.items()} for b in bundles], strategy or "PACK", name)
    if pack(wanted, [bundle] * len(nodes), nodes) is None:
        raise ValueError(
            f"a {wanted.strategy} placement group of {bundles} does not fit this Raykorn job's"
            f" {len(nodes)} x {bundle} on {len(set(nodes))} node(s); give the job more"
        )
    wanted.ready()
    return wanted


def _remove_group(placement_group: PlacementGroup) -> None:
    if isinstance(placement_group, Slice):
        for actor in list(_actors_in.pop(placement_group, ())):
            ray.kill(actor)
        clerk().remove.remote(placement_group)
    elif placement_group != grant().group:
        remove_placement_group(placement_group)


def _find_group(placement_group_name: str) -> PlacementGroup:
    slices: list[Slice] = ray.get(clerk().slices.remote())
    named = (s for s in slices if s.name == placement_group_name)
    return next(named, None) or get_placement_group(placement_group_name)


def _describe_group(placement_group: Any = None) -> dict[str, Any]:
    if not isinstance(placement_group, Slice):
        return dict(placement_group_table(placement_group))
    known = next((s for s in ray.get(clerk().slices.remote()) if s == placement_group), None)
    places = known.places if known else None
    return {
        "placement_group_id": placement_group.id.hex(),
        "name": placement_group.name,
        "strategy": placement_group.strategy,
        "bundles": dict(enumerate(placement_group.bundle_specs)),
        "bundles_to_node_id": {n: grant().nodes[place] for n, place in enumerate(places or ())},
        "state": "CREATED" if places else "PENDING" if known else "REMOVED",
    }


def _totals() -> Amounts:
    _, bundle, nodes = grant()
    return _beyond_the_grant(_ray_totals()) | {
        n: a * len(nodes) for n, a in counted(bundle).items()
    }


def _free() -> Amounts:
    group, bundle, _ = grant()
    free = _ray_free()
    ours = {name: free.get(f"{name}_group_{group.id.hex()}", 0) for name in counted(bundle)}
    return _beyond_the_grant(free) | counted(ours)


def _beyond_the_grant(resources: Amounts) -> Amounts:
    """What a job may use although it is not counted."""
    return {
        name: amount
        for name, amount in resources.items()
        if "_group_" not in name and (name == "object_store_memory" or not counted({name: 1}))
    }
