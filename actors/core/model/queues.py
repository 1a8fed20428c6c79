"""The tree of queues: configured, dynamic and draining."""

from __future__ import annotations

import json
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from raykorn.actors.core.model.quota import Quota
from raykorn.actors.core.ranking import Entry, Ranking
from raykorn.protocol.queues.config import (
    RECOVERY_QUEUE,
    ROOT,
    PartitionConfig,
    QueueConfig,
    Template,
    lineage,
    parent_path,
)
from raykorn.protocol.queues.properties import Policy, policy_of
from raykorn.protocol.resources import GPU, MILLI, Resources, nonzero

if TYPE_CHECKING:
    from raykorn.actors.core.lines import Line
    from raykorn.actors.core.model.records import App
    from raykorn.actors.core.policies.fair_share import Trail


class Queue(Quota):
    def __init__(self, config: QueueConfig, parent: Queue | None, serial: int) -> None:
        super().__init__(f"queue {config.path}", {}, 0)
        self.path = config.path
        self.parent = parent
        self.serial = serial
        self.chain: tuple[Queue, ...] = (self, *parent.chain) if parent else (self,)
        self.children: dict[str, Queue] = {}
        self.members: dict[str, App] = {}
        self.accounts: dict[tuple[str, str], Quota] = {}  # users and groups with a limit here
        self.dynamic = False
        self.trail: Trail | None = None

        # Kept by the backlog.
        self.lines: dict[Hashable, Line] = {}
        self.ready: Ranking[Any] = Ranking()  # a leaf's lines, or a parent's children
        self.entry: Entry | None = None
        self.priorities: dict[int, int] = {}
        self.priority: int | None = None  # as its siblings see it
        self.pending = 0  # the heft of all that waits in it
        self.fair_share: Resources = {}

        self.configure(config)

    def configure(self, config: QueueConfig) -> None:
        parent = self.parent
        self.config = config
        self.leaf = config.leaf
        self.max = config.max
        self.max_apps = config.max_apps
        self.guaranteed = config.guaranteed if nonzero(config.guaranteed) else {}
        self.policy: Policy = policy_of(config.properties, parent.policy if parent else Policy())
        self.order = "smallest-first" if self.policy.smallest_first else self.policy.app_order
        self.template: Template | None = config.template or (parent.template if parent else None)
        self.draining: bool = config.draining or (parent is not None and parent.draining)

    def admits(self, user: str, groups: list[str]) -> bool:
        acls = (acl for q in self.chain for acl in (q.config.submit_acl, q.config.admin_acl))
        return any(acl.admits(user, groups) for acl in acls)

    def leaves(self) -> Iterator[Queue]:
        if self.leaf:
            yield self
        for child in self.children.values():
            yield from child.leaves()


class QueueTree:
    def __init__(self, config: PartitionConfig) -> None:
        self.by_path: dict[str, Queue] = {}  # parents before their children
        self._serial = count()
        self.configure(config)
        self.root = self.by_path[ROOT]

    def objection(self, config: PartitionConfig) -> str:
        """Why this configuration cannot replace the present one, if it cannot."""
        for new in config.queues:
            old = self.by_path.get(new.path)
            if old and old.leaf != new.leaf and any(leaf.members for leaf in old.leaves()):
                kind = "leaf" if new.leaf else "parent"
                return f"queue {new.path} has unfinished jobs, so it cannot become a {kind}"
        return ""

    def configure(self, config: PartitionConfig) -> None:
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
        for step in lineage(path):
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
            if queue.members or queue.children or not (queue.dynamic or queue.draining):
                return
            if queue.parent and self.by_path.pop(queue.path, None):
                del queue.parent.children[queue.path]

    def prune_all(self) -> None:
        for queue in list(self.by_path.values()):
            self.prune(queue)

    def _add(self, config: QueueConfig) -> Queue:
        parent = self.by_path.get(parent_path(config.path))
        queue = self.by_path[config.path] = Queue(config, parent, next(self._serial))
        if parent:
            parent.children[config.path] = queue
        return queue


def with_tagged_quota(config: QueueConfig, tags: Mapping[str, str]) -> QueueConfig:
    """A dynamic queue takes the quota that an application's namespace tags carry."""
    changes: dict[str, Any] = {}
    for field, tag in (("max", "resourcequota"), ("guaranteed", "resourceguaranteed")):
        with suppress(Exception):  # as in YuniKorn, a tag that cannot be read sets nothing
            tagged = json.loads(tags[f"namespace.{tag}"])["resources"]
            amounts = {name: int(amount.get("value", 0)) for name, amount in tagged.items()}
            if min(amounts.values()) >= 0 and any(amounts.values()):
                changes[field] = {n: a * MILLI if n == GPU else a for n, a in amounts.items()}
    if (most := tags.get("namespace.resourcemaxapps", "")).isdecimal() and int(most[:18]):
        changes["max_apps"] = int(most[:18])
    return replace(config, **changes)
