"""Warns of what is legal in a queues.yaml, but almost surely not what its author meant."""

import re
from collections.abc import Mapping

from raykorn.protocol.errors import quote
from raykorn.protocol.queues.config import (
    Acl,
    PartitionConfig,
    QueueConfig,
    parent_path,
    path_and_ancestors,
)
from raykorn.protocol.queues.properties import QueueProperties, resolve_properties, resolve_tree
from raykorn.protocol.resources import DIVISIBLE, MEMORY, MILLI, Resources, show_name
from raykorn.protocol.schema import Report
from raykorn.protocol.yamlfile import Place

LEAST_MEMORY = 2**20
TOO_MANY_DEVICES = 10**6  # CPUs or GPUs

_RESOURCE_TIME = re.compile(r"budget|hours?$|(^|[_./-]|[cg]pu)(hours|hrs?|minutes|seconds)($|\b|_)")
_TIME_LIMIT = re.compile(r"(max)?[_.-]?(wall|run)?[_.-]?time[_.-]?(limit)?")
_JOB_COUNT = re.compile(r"(max)?[_.-]?(applications|apps|jobs)")


def mistaken_resource(name: str) -> str:
    """What to write instead, if the name stands for a setting and not for a resource."""
    lower = name.lower()
    if _RESOURCE_TIME.search(lower):
        kinds = ["gpu"] if "gpu" in lower else ["cpu"] if re.search("cpu|core", lower) else []
        properties = " or ".join(f"raykorn.budget.{kind}" for kind in kinds or ["gpu", "cpu"])
        return f"for a budget, set the queue's property {properties}, as in 500h"
    if _TIME_LIMIT.fullmatch(lower):
        return "for a time limit, set the queue's property raykorn.timelimit.max"
    if _JOB_COUNT.fullmatch(lower):
        return "to limit the jobs that run, set maxapplications beside the resources"
    return ""


def check_amount(report: Report, place: Place, name: str, text: str, amount: int) -> None:
    if name == MEMORY and 0 < amount < LEAST_MEMORY:
        example = f"{amount}Gi" if amount <= 1024 else "16Gi"
        report.warn(place, f"{quote(text)} is {amount:,} bytes; give a unit such as {example}")
    elif name in DIVISIBLE and amount >= TOO_MANY_DEVICES * MILLI and not text.strip().isdecimal():
        report.warn(place, f"{quote(text)} is {amount // MILLI:,} {show_name(name)}s")


def check_zero_maximum(report: Report, place: Place, maximum: Resources) -> None:
    if maximum and not any(maximum.values()):
        names = " or ".join(map(quote, maximum))
        report.warn(
            place,
            f"is all zeros, so nothing that needs {names} can start here. YuniKorn ignores such a"
            " maximum; remove it if you meant no limit",
        )


def check_access(report: Report, config: PartitionConfig, places: Mapping[str, Place]) -> None:
    """`places` has each queue's place in the file, by its path."""
    queues = {queue.path: queue for queue in config.queues}
    has_children = {parent_path(path) for path in queues}
    for path, queue in queues.items():
        chain = [queues[above] for above in path_and_ancestors(path) if above in queues]
        # A dynamic queue has no ACL of its own, so those of its parent and above decide.
        if path not in has_children and not any(map(_admits_anyone, chain)):
            report.warn(
                places[path],
                f"nobody may submit {'to' if queue.leaf else 'below'} it, as no submitacl or"
                ' adminacl on it or above it admits anyone; submitacl: "*" admits all',
            )
        elif path not in has_children and not queue.leaf and not _may_create(config):
            cause = "takes no jobs: it has no queues, and no placement rule has create: true"
            report.warn(places[path], cause)
        open_above = (q for q in chain[:-1] if q.submit_acl.everyone or q.admin_acl.everyone)
        if (queue.submit_acl.users or queue.submit_acl.groups) and (
            outer := next(open_above, None)
        ):
            cause = f"keeps nobody out, as {outer.path} admits everyone to all the queues below it"
            report.warn((*places[path], "submitacl"), cause)


def check_time_limits(report: Report, config: PartitionConfig, places: Mapping[str, Place]) -> None:
    """Warn of a default time limit above the queue's maximum, which may be inherited."""
    resolved = resolve_tree(config)
    for queue in config.queues:
        place, properties = places[queue.path], resolved[queue.path]
        _check_default_time_limit(report, place, queue.properties, properties)
        if queue.template:
            own = queue.template.properties
            of_children = resolve_properties(own, properties)
            _check_default_time_limit(report, (*place, "childtemplate"), own, of_children)


def _check_default_time_limit(
    report: Report, place: Place, own: Mapping[str, str], resolved: QueueProperties
) -> None:
    # A queue that only inherits the default may lower the maximum on purpose.
    name = "raykorn.timelimit.default"
    if name in own and resolved.default_time_limit not in (None, resolved.time_limit):
        cause = "is above raykorn.timelimit.max, which jobs get instead"
        report.warn((*place, "properties", name), cause)


def _admits_anyone(queue: QueueConfig) -> bool:
    return queue.submit_acl != Acl() or queue.admin_acl != Acl()


def _may_create(config: PartitionConfig) -> bool:
    return any(rule.create for rule in config.rules)
