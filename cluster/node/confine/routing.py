"""Sends tasks and actors into the grant."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from . import cluster_view, interpreter, leases, nested_groups, private
from .grant import ANY_BUNDLE, Amounts, InGrant, counted, grant, settings
from .group_state import Request
from .private import Options, Submission

NODE_ID = "ray.io/node-id"

_ray_get_actor = ray.get_actor  # Ray's own, which `install` replaces
# By node: spreads the work that is pinned there over the grant's bundles on it.
_round_robin: dict[str, Iterator[int]] = defaultdict(count)


def install() -> None:
    cluster_view.install()
    nested_groups.install()
    private.intercept_submissions(_route)
    vars(ray).update(get_actor=_find_actor)


def _route(submission: Submission) -> Any:
    """Submit a task or an actor, with the options that put it inside the grant."""
    granted, options = grant(), submission.options
    if isinstance(options.get("scheduling_strategy"), InGrant):
        return submission.submit(options, None)
    options = options | interpreter.options_for(submission)
    group, index, captures_children = _requested_group(options)
    nested = nested_groups.as_nested(group) if group else None
    if group and not nested and group != granted.group:
        return submission.submit(options, None)  # it names a real group that is not this job's
    if options.get("namespace") and submission.module.startswith("ray."):
        # Ray's libraries share helper actors between jobs. Such an actor would end with the grant
        # that it runs in, so each job gets its own.
        options["namespace"] = _own_namespace(options["namespace"])
    if options.get("get_if_exists"):
        return submission.submit(options, None)  # Ray submits it again if it does not exist
    confined = _confined(options)
    if not nested:
        return submission.submit(confined, None)
    needs = _needs(submission)
    private.check_request(nested, index, needs, submission.name)
    request = Request(nested.spec, index, needs, submission.is_actor, captures_children)
    return leases.submit(submission, confined, request)


def _confined(options: Options) -> Options:
    labels = dict(options.get("label_selector") or {})
    node, strategy = labels.pop(NODE_ID, None), options.get("scheduling_strategy")
    if isinstance(strategy, NodeAffinitySchedulingStrategy) and not strategy.soft:
        node = strategy.node_id
    if cluster_view.HEAD in (options.get("resources") or {}):
        node = grant().nodes[0]
    if options.get("lifetime") == "detached":
        # Otherwise it would wait to restart once the grant is gone, and hold its name for ever.
        options = options | {"max_restarts": 0}
    return options | {
        "scheduling_strategy": InGrant(_bundle_on(node)),
        "placement_group": "default",
        "placement_group_bundle_index": ANY_BUNDLE,
        "label_selector": labels or None,
        "resources": counted(options.get("resources") or {}),
        "memory": options.get("memory") if settings()["counts_memory"] else None,
    }


def _bundle_on(node: str | None) -> int:
    nodes = grant().nodes
    if node is None or node not in nodes or len(set(nodes)) == 1:
        return ANY_BUNDLE
    bundles_there = [index for index, id in enumerate(nodes) if id == node]
    return bundles_there[next(_round_robin[node]) % len(bundles_there)]


def _requested_group(options: Options) -> tuple[PlacementGroup | None, int, bool]:
    """The group, the bundle and whether to capture children, in either of Ray's two ways."""
    strategy = options.get("scheduling_strategy")
    chosen = vars(strategy) if isinstance(strategy, PlacementGroupSchedulingStrategy) else options
    group, parent = chosen.get("placement_group", "default"), leases.held_request()
    captures_children = chosen.get("placement_group_capture_child_tasks")
    if captures_children is None:
        captures_children = bool(parent and parent.captures_children)
    if group == "default" and strategy is None and parent and captures_children:
        group = nested_groups.NestedGroup(parent.group)
    if not isinstance(group, PlacementGroup) or group.is_empty:
        return None, ANY_BUNDLE, False
    return group, chosen.get("placement_group_bundle_index", ANY_BUNDLE), captures_children


def _needs(submission: Submission) -> Amounts:
    """With Ray's default of one CPU, which an actor has only if it names some other resource."""
    named = private.requested_resources(submission.options)
    named.pop("object_store_memory", None)
    default_cpus = 0.0 if submission.is_actor and named.keys() <= {"memory"} else 1.0
    return counted({"CPU": default_cpus} | named)


def _own_namespace(shared: str) -> str:
    group_id = settings()["group"]
    return shared if shared.endswith(group_id) else shared + group_id


def _find_actor(name: str, namespace: str | None = None) -> Any:
    if namespace:
        with suppress(ValueError):
            return _ray_get_actor(name, _own_namespace(namespace))
    return _ray_get_actor(name, namespace)
