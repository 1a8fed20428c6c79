"""The tree of queues: configured, dynamic and draining."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from msgspec.structs import asdict, replace

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.model.shapes import Amounts
from raykorn.protocol.queues.config import (
    RECOVERY_QUEUE,
    ROOT,
    WILDCARD,
    Limit,
    PartitionConfig,
    QueueConfig,
    Template,
    parent_path,
    path_and_ancestors,
)
from raykorn.protocol.queues.properties import QueueProperties, resolve_properties
from raykorn.protocol.resources import GPU, MILLI, nonzero

LimitOwner = tuple[str, str]  # "user" or "group", and the name


class Queue(Quota):
    def __init__(self, config: QueueConfig, parent: Queue | None, serial: int) -> None:
        super().__init__(f"queue {config.path}", {}, 0)
        self.path = config.path
        self.parent = parent
        self.serial = serial  # its place in the order of creation
        # The queue itself and all those above it, ending with the root.
        self.chain: tuple[Queue, ...] = (self, *parent.chain) if parent else (self,)
        self.children: dict[str, Queue] = {}  # by path
        self.app_ids: dict[str, None] = {}  # a leaf's applications, as an ordered set
        # How many asks and allocations of each size a leaf has.
        self.requested: dict[Amounts, int] = {}
        # The usage of each user and group that has a limit here and an application below.
        self.user_quotas: dict[LimitOwner, Quota] = {}
        self.dynamic = False  # a placement rule created it, and it goes with its last application
        self.configure(config)

    def configure(self, config: QueueConfig) -> None:
        parent = self.parent
        self.config = config
        self.leaf = config.leaf
        self.max = config.max
        self.max_apps = config.max_apps
        self.guaranteed = config.guaranteed if nonzero(config.guaranteed) else {}
        # The next four include what the queue inherits from its parent.
        self.properties: QueueProperties = resolve_properties(
            config.properties, parent.properties if parent else None
        )
        self.has_guarantee: bool = bool(self.guaranteed or (parent and parent.has_guarantee))
        self.template: Template | None = config.template or (parent.template if parent else None)
        self.draining: bool = config.draining or (parent is not None and parent.draining)

    def priority_seen_by_parent(self, priority: int) -> int:
        """Apply the queue's offset and fence to a priority from within it."""
        properties = self.properties
        return properties.priority_offset + (0 if properties.priority_fence else priority)

    def admits(self, user: str, groups: list[str]) -> bool:
        """Whether an ACL on this queue or above it lets the user submit."""
        acls = (acl for q in self.chain for acl in (q.config.submit_acl, q.config.admin_acl))
        return any(acl.admits(user, groups) for acl in acls)

    def is_administered_by(self, user: str, groups: list[str]) -> bool:
        return any(queue.config.admin_acl.admits(user, groups) for queue in self.chain)

    def leaves(self) -> Iterator[Queue]:
        if self.leaf:
            yield self
        for child in self.children.values():
            yield from child.leaves()


class QueueTree:
    def __init__(self, config: PartitionConfig) -> None:
        self.by_path: dict[str, Queue] = {}  # parents before their children
        self._serial = count()
        # The paths of the queues that have come or gone, while the history wants to know.
        self.changes: list[str] | None = None
        self.configure(config)
        self.root = self.by_path[ROOT]

    def reload_error(self, config: PartitionConfig) -> str:
        """Why this configuration cannot replace the present one, or "" if it can."""
        for new in config.queues:
            old = self.by_path.get(new.path)
            if old and old.leaf != new.leaf and any(leaf.app_ids for leaf in old.leaves()):
                kind = "leaf" if new.leaf else "parent"
                return f"queue {new.path} has unfinished jobs, so it cannot become a {kind}"
        return ""

    def configure(self, config: PartitionConfig) -> None:
        """Add and update the listed queues. A configured queue that is not listed drains."""
        listed = {queue.path: queue for queue in config.queues}
        for path, entry in listed.items():
            if path not in self.by_path:
                self._add(entry)
        for path, queue in self.by_path.items():
            if path in listed:
                queue.dynamic = False
                queue.configure(listed[path])
            else:
                queue.configure(replace(queue.config, draining=not queue.dynamic))

    def nearest(self, path: str) -> Queue:
        """The queue itself, or the lowest that exists above it."""
        while path not in self.by_path:
            path = parent_path(path)
        return self.by_path[path]

    def leaf_at(self, path: str) -> Queue:
        """The leaf of that name, created with its missing parents if need be."""
        for step in path_and_ancestors(path):
            if step not in self.by_path:
                template = self.by_path[parent_path(step)].template
                config = QueueConfig(step, leaf=step == path)
                if template and config.leaf and path != RECOVERY_QUEUE:
                    config = replace(config, **asdict(template))
                self._add(config).dynamic = True
        return self.by_path[path]

    def prune(self, lowest: Queue) -> None:
        """Remove a dynamic or draining queue that is empty, and likewise those above it."""
        for queue in lowest.chain:
            if queue.app_ids or queue.children or not (queue.dynamic or queue.draining):
                return
            if queue.parent and self.by_path.pop(queue.path, None):
                del queue.parent.children[queue.path]
                if self.changes is not None:
                    self.changes.append(queue.path)

    def prune_all(self) -> None:
        for queue in list(self.by_path.values()):
            self.prune(queue)

    def _add(self, config: QueueConfig) -> Queue:
        parent = self.by_path.get(parent_path(config.path))
        queue = self.by_path[config.path] = Queue(config, parent, next(self._serial))
        if parent:
            parent.children[config.path] = queue
        if self.changes is not None:
            self.changes.append(queue.path)
        return queue


def limits_on(leaf: Queue, user: str, groups: list[str]) -> list[tuple[Queue, LimitOwner, Limit]]:
    """The user's limits on the way up from a leaf, and those of the one group that is charged."""
    found = []
    group = charged_group(leaf, groups)
    for queue in leaf.chain:
        by_user, by_group = queue.config.user_limits, queue.config.group_limits
        if limit := by_user.get(user) or by_user.get(WILDCARD):
            found.append((queue, ("user", user), limit))
        if limit := by_group.get(group):
            found.append((queue, ("group", group), limit))
    return found


def charged_group(leaf: Queue, groups: list[str]) -> str:
    """The first of the user's groups that has a limit, looking from the leaf up.

    All the groups that only `*` matches count as one group, named `*`.
    """
    named = (name for queue in leaf.chain for name in queue.config.group_limits)
    return next((name for name in named if name in groups or name == WILDCARD), "")


def with_tagged_quota(config: QueueConfig, tags: Mapping[str, str]) -> QueueConfig:
    """A dynamic queue takes the quota that an application's namespace tags carry."""
    changes: dict[str, Any] = {}
    for field, tag in (("max", "resourcequota"), ("guaranteed", "resourceguaranteed")):
        with suppress(Exception):  # as in YuniKorn, a tag that cannot be read sets nothing
            tagged = json.loads(tags[f"namespace.{tag}"])["resources"]
            amounts = {name: int(amount.get("value", 0)) for name, amount in tagged.items()}
            if min(amounts.values()) >= 0 and any(amounts.values()):
                changes[field] = {n: a * MILLI if n == GPU else a for n, a in amounts.items()}
    text = tags.get("namespace.resourcemaxapps", "")
    if text.isdecimal() and (max_apps := int(text[:18])):  # 18 digits always fit in 64 bits
        changes["max_apps"] = max_apps
    return replace(config, **changes)
