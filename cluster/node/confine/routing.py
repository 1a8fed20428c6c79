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
from . import horizon
from .grant import Amounts, counted, grant, terms
from .slices import Slice, clerk, pack

NODE_ID = "ray.io/node-id"

_get_actor = ray.get_actor
_turns: dict[str, Iterator[int]] = defaultdict(count)
_actors_in: dict[PlacementGroup, WeakSet[Any]] = defaultdict(WeakSet)


class Routed(PlacementGroupSchedulingStrategy):
    """Ray passes some options through twice."""


def install() -> None:
    horizon.install()
    intercept_submissions(_route, _note_actor)
    replacements = {
        "placement_group": _make_group,
        "remove_placement_group": _remove_group,
        "get_placement_group": _find_group,
        "placement_group_table": _describe_group,
    }
    for module in (ray.util, sys.modules[PlacementGroup.__module__]):
        vars(module).update(replacements)
    vars(ray).update(get_actor=_find_actor)


def _route(module: str, options: Options) -> Options:
    group, index = _wanted_group(options)
    ours = grant()
    if isinstance(strategy := options.get("scheduling_strategy"), Routed):
        return options
    if group is not None and group != ours.group and not isinstance(group, Slice):
        return options  # a group that someone else made
    labels = dict(options.get("label_selector") or {})
    node = labels.pop(NODE_ID, None)
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
        node = strategy.node_id
    if isinstance(group, Slice):
        index = group.bundle_in_grant(index)
    elif node in ours.nodes and len(set(ours.nodes)) > 1:
        there = [index for index, id in enumerate(ours.nodes) if id == node]
        index = there[next(_turns[node]) % len(there)]
    else:
        index = -1
    if options.get("namespace") and module.startswith("ray."):
        # Ray's libraries share their helpers between jobs. Here each job has its own.
        options = options | {"namespace": _own_namespace(options["namespace"])}
    if options.get("lifetime") == "detached":  # else it would hold its name for ever, restarting
        options = options | {"max_restarts": 0}
    return options | {
        "scheduling_strategy": Routed(ours.group, index, True),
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


def _own_namespace(shared: str) -> str:
    return f"{shared.removesuffix(terms()['group'])}{terms()['group']}"


def _find_actor(name: str, namespace: str | None = None) -> Any:
    if namespace:
        with suppress(ValueError):
            return _get_actor(name, _own_namespace(namespace))
    return _get_actor(name, namespace)


def _note_actor(options: Options, handle: Any) -> None:
    if isinstance(group := _wanted_group(options)[0], Slice):
        _actors_in[group].add(handle)


def _make_group(
    bundles: list[Amounts],
    strategy: str | None = None,
    name: str = "",
    lifetime: str | None = None,
    *more: Any,
    **hints: Any,
) -> Slice:
    validate_placement_group(bundles, strategy)
    _, bundle, nodes = grant()
    wanted = Slice([{k: float(v) for k, v in b.items()} for b in bundles], strategy or "PACK", name)
    if pack(wanted, [bundle] * len(nodes), nodes) is None:
        raise ValueError(
            f"a {wanted.strategy} placement group of {bundles} does not fit this Raykorn job's"
            f" {len(nodes)} x {bundle} on {len(set(nodes))} node(s); give the job more"
        )
    wanted.bundle_in_grant(-1)  # so that the clerk hears of groups in the order of their making
    if lifetime != "detached":
        clerk().tie.remote(wanted, [clerk().until_removed.remote(wanted)])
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
