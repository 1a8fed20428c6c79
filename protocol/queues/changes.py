"""What a new configuration changes, and what it must keep of the old one."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from raykorn.protocol.queues.config import PartitionConfig, parent_path, path_and_ancestors
from raykorn.protocol.resources import show

# For each field, the name that a summary gives it.
_QUEUE_FIELDS = {
    "leaf": "parent",
    "max": "max",
    "guaranteed": "guaranteed",
    "max_apps": "maxapplications",
    "properties": "properties",
    "submit_acl": "submitacl",
    "admin_acl": "adminacl",
    "user_limits": "user limits",
    "group_limits": "group limits",
    "template": "childtemplate",
}
_PARTITION_FIELDS = {
    "rules": "placementrules",
    "node_policy": "nodesortpolicy",
    "node_weights": "resourceweights",
    "preemption": "preemption",
    "quota_preemption": "quota preemption",
    "group_resolver": "usergroupresolver",
}


def with_draining(
    new: PartitionConfig, old: PartitionConfig, in_use: Iterable[str]
) -> PartitionConfig:
    """`new`, and the queues that it drops but jobs still use, so their quotas keep holding."""
    needed = {path for leaf in set(in_use) for path in path_and_ancestors(leaf)}
    queues = {queue.path: queue for queue in new.queues}
    for queue in old.queues:
        parent = queues.get(parent_path(queue.path))
        if queue.path in needed and queue.path not in queues and parent and not parent.leaf:
            queues[queue.path] = replace(queue, draining=True)
    return replace(new, queues=list(queues.values()))


def changes_kind(new: PartitionConfig, in_use: Iterable[str]) -> bool:
    """Whether it would make a parent of one of these leaves, or a leaf of a queue above one."""
    is_leaf = {queue.path: queue.leaf for queue in new.queues}
    return any(
        is_leaf.get(path, path == leaf) != (path == leaf)
        for leaf in in_use
        for path in path_and_ancestors(leaf)
    )


def summarize(old: PartitionConfig, new: PartitionConfig) -> list[str]:
    """One line for each change, as `config apply` prints them."""
    before = {queue.path: queue for queue in old.queues if not queue.draining}
    after = {queue.path: queue for queue in new.queues}
    lines = _differences("partition", old, new, _PARTITION_FIELDS)
    for path in sorted(before.keys() | after.keys()):
        if path not in after:
            lines.append(f"{path}: removed")
        elif after[path].draining:
            if path in before:
                lines.append(f"{path}: removed; it drains until its jobs end")
        elif path not in before:
            lines.append(f"{path}: added")
        else:
            lines += _differences(path, before[path], after[path], _QUEUE_FIELDS)
    return lines


def _differences(owner: str, old: Any, new: Any, fields: dict[str, str]) -> list[str]:
    lines = []
    for field, key in fields.items():
        was, now = getattr(old, field), getattr(new, field)
        if was == now:
            continue
        if field in ("max", "guaranteed"):
            change = f"{show(was) or 'none'} -> {show(now) or 'none'}"
        elif field == "leaf":
            change = f"{_word(not was)} -> {_word(not now)}"
        elif isinstance(now, str | int):
            change = f"{_word(was)} -> {_word(now)}"
        else:
            change = "changed"
        lines.append(f"{owner}: {key} {change}")
    return lines


def _word(value: object) -> str:
    return str(value).lower() if value or value is False else "none"
