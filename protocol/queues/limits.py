"""Reads and checks the user and group limits of one queue."""

from collections.abc import Mapping

from raykorn.protocol.errors import quote
from raykorn.protocol.queues.config import WILDCARD, Limit, QueueConfig
from raykorn.protocol.queues.schema import LimitEntry
from raykorn.protocol.queues.values import NAMES, above, read_app_count, read_quantities
from raykorn.protocol.resources import exceeding
from raykorn.protocol.schema import Report
from raykorn.protocol.yamlfile import Place

Limits = dict[str, dict[str, Limit]]  # by "user" or "group", then by name


def read_limits(
    report: Report,
    place: Place,
    entries: list[LimitEntry],
    queue: QueueConfig,
    ancestors: list[QueueConfig],
) -> Limits:
    limits: Limits = {"user": {}, "group": {}}
    for number, entry in enumerate(entries):
        here = (*place, number)
        limit = _read_bounds(report, here, entry, queue)
        if not entry.users and not entry.groups:
            report.error(here, "names no users and no groups")
        for kind, names in (("user", entry.users), ("group", entry.groups)):
            unique = list(dict.fromkeys(names))
            _check_names(report, (*here, f"{kind}s"), kind, unique, limits[kind])
            limits[kind] |= dict.fromkeys(unique, limit)
            for whose, outer in _outer_limits(kind, unique, ancestors):
                _check_within(report, here, limit, whose, outer)
    return limits


def _read_bounds(report: Report, place: Place, entry: LimitEntry, queue: QueueConfig) -> Limit:
    resources, apps = (*place, "maxresources"), (*place, "maxapplications")
    limit = Limit(
        read_quantities(report, resources, entry.maxresources),
        read_app_count(report, apps, entry.maxapplications),
    )
    if not entry.maxresources and not limit.max_apps:
        report.error(place, "limits nothing; set maxresources or maxapplications")
    if limit.max and not any(limit.max.values()):
        report.error(resources, "at least one resource must be above zero")
    for name in exceeding(limit.max, queue.max):
        report.error(
            (*resources, name), above(name, limit.max[name], "the queue's max", queue.max[name])
        )
    if 0 < queue.max_apps < limit.max_apps:
        report.error(apps, f"{limit.max_apps} is above the queue's own, {queue.max_apps}")
    return limit


def _check_names(
    report: Report, place: Place, kind: str, names: list[str], earlier: Mapping[str, Limit]
) -> None:
    after_wildcard = WILDCARD in earlier
    for name in names:
        if name != WILDCARD and not NAMES[kind].fullmatch(name):
            report.error(place, f"{quote(name)} is not a {kind} name")
        elif name in earlier:
            report.error(place, f"{quote(name)} already has a limit in this queue")
        elif after_wildcard:
            report.error(place, f"{quote(name)} comes after '*', which must be last")
        after_wildcard = after_wildcard or name == WILDCARD
    if WILDCARD in names and len(names) > 1:
        report.warn(place, f"'*' beside other names gives every {kind} this limit")
    if kind == "group" and names == [WILDCARD] and not earlier:
        report.error(place, "'*' needs a limit for a named group before it")


def _outer_limits(
    kind: str, names: list[str], ancestors: list[QueueConfig]
) -> list[tuple[str, Limit]]:
    """The limits above that hold for any of these names, each once."""
    tables = [(q.path, q.user_limits if kind == "user" else q.group_limits) for q in ancestors]
    # A name with no limit of its own in any ancestor falls under the wildcard's.
    holders = dict.fromkeys(
        n if any(n in table for _, table in tables) else WILDCARD for n in names
    )
    found = {
        id(table[holder]): (f"the limit of {kind} {holder} in {path}", table[holder])
        for path, table in tables
        for holder in holders
        if holder in table
    }
    return list(found.values())


def _check_within(report: Report, place: Place, limit: Limit, whose: str, outer: Limit) -> None:
    for name in exceeding(limit.max, outer.max):
        cause = above(name, limit.max[name], whose, outer.max[name])
        report.error((*place, "maxresources", name), cause)
    if outer.max_apps and not 0 < limit.max_apps <= outer.max_apps:
        cause = f"must be set, and at most {whose}, {outer.max_apps}"
        report.error((*place, "maxapplications"), cause)
