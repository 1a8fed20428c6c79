"""The configurations to compare: queues files, named policies, or each policy on each file."""

from pathlib import Path

from msgspec.structs import replace

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.queues.load import RECOMMENDED, load_queues
from raykorn.protocol.yamlfile import read_text

# Each policy is a set of properties for the root queue, which every queue inherits.
_DEFAULTS = {"raykorn.order": "default", "raykorn.runtime": "limit"}
POLICIES = {
    "fifo": _DEFAULTS | {"raykorn.reservation": "strict"},
    "easy": _DEFAULTS | {"raykorn.reservation": "backfill"},
    "smallest-first": {
        "raykorn.reservation": "backfill",
        "raykorn.order": "smallest-first",
        "raykorn.order.age": "280000s",
        "raykorn.runtime": "limit",
    },
    "learned": {
        "raykorn.reservation": "backfill",
        "raykorn.order": "smallest-first",
        "raykorn.order.age": "34h",
        "raykorn.runtime": "learned",
    },
}


def load_configs(
    files: list[Path], policies: list[str]
) -> tuple[dict[str, PartitionConfig], list[str]]:
    """The configurations by the names to show for them, and the files' warnings."""
    for policy in policies:
        if policy not in POLICIES:
            raise BadInput(f"--policy: {quote(policy)} is not one of {', '.join(POLICIES)}")
    configs, warnings = {}, []
    for file in files or [RECOMMENDED]:
        queues = load_queues(read_text(file), str(file))
        warnings += queues.warnings
        config = queues.partitions.get("default") or next(iter(queues.partitions.values()))
        root, *rest = config.queues
        if not policies:
            configs[str(file) if files else "recommended"] = config
        for policy in policies:
            # A policy adds to a user's file, but replaces the recommended policies.
            properties = (root.properties if files else {}) | POLICIES[policy]
            name = f"{file} + {policy}" if files else policy
            configs[name] = replace(config, queues=[replace(root, properties=properties), *rest])
    return configs, warnings
