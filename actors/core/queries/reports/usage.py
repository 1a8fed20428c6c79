"""The usage of users and groups, in the JSON of YuniKorn's REST API."""

from collections import defaultdict

from raykorn.actors.core.history.recorded_partition import RecordedPartition
from raykorn.actors.core.model.queues import Queue, charged_group
from raykorn.actors.core.model.records import App
from raykorn.actors.core.queries.reports.common import amounts, present
from raykorn.protocol.actor_calls import Json
from raykorn.protocol.queues.config import WILDCARD, Limit
from raykorn.protocol.resources import total


def usage(source: RecordedPartition, kind: str) -> dict[str, Json]:
    """Of each user or group with something running. A group counts only where it has a limit."""
    running = [app for app in source.state.apps.values() if app.counts_as_running]
    groups = {app.id: charged_group(app.queue, app.groups) for app in running}
    apps: dict[str, list[App]] = defaultdict(list)
    for app in running:
        apps[app.user if kind == "user" else groups[app.id]].append(app)
    apps.pop("", None)

    def describe(name: str, own: list[App]) -> Json:
        tree = _tree(source.state.tree.root, own, kind, name)
        if kind == "group":
            return {"groupName": name, "applications": [app.id for app in own], "queues": tree}
        charged = {app.id: groups[app.id] for app in own if groups[app.id]}
        return present({"userName": name, "groups": charged, "queues": tree})

    return {name: describe(name, own) for name, own in sorted(apps.items())}


def _tree(queue: Queue, apps: list[App], kind: str, name: str) -> Json:
    users, groups = queue.config.user_limits, queue.config.group_limits
    found = (users.get(name) or users.get(WILDCARD)) if kind == "user" else groups.get(name)
    limit = found or Limit()
    below: dict[Queue, list[App]] = defaultdict(list)
    for app in apps:
        if height := app.queue.chain.index(queue):
            below[app.queue.chain[height - 1]].append(app)
    fields = {
        "queuePath": queue.path,
        "resourceUsage": amounts(total(app.used for app in apps)),
        "runningApplications": [app.id for app in apps],
        "maxResources": amounts(limit.max, zeros=True),
        "maxApplications": limit.max_apps or None,
        "children": [_tree(child, own, kind, name) for child, own in below.items()],
    }
    return present(fields)
