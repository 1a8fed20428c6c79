"""The configurations to compare: queues files, named policies, or each policy on each file."""

from pathlib import Path

from msgspec.structs import replace

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.queues.config import PartitionConfig
from raykorn.protocol.queues.load import RECOMMENDED, load_queues
from raykorn.protocol.yamlfile import read_text

_IN_ORDER = {"raykorn.order": "default"}
POLICIES = {
    "fifo": _IN_ORDER | {"raykorn.reservation": "strict"},
    "easy": _IN_ORDER | {"raykorn.reservation": "backfill"},
    "smallest-first": {
        "raykorn.reservation": "backfill",
        "raykorn.order": "smallest-first",
        "raykorn.order.age": "280000s",
    },
}


def configs(files: list[Path], policies: list[str]) -> tuple[dict[str, PartitionConfig], list[str]]:
    """By name, and the files' warnings."""
    for policy in policies:
        if policy not in POLICIES:
            raise BadInput(f"--policy: {quote(policy)} is not one of {', '.join(POLICIES)}")
    found, warnings = {}, []
    for file in files or [RECOMMENDED]:
        queues = load_queues(read_text(file), str(file))
        warnings += queues.warnings
        config = queues.partitions.get("default") or next(iter(queues.partitions.values()))
        root, *rest = config.queues
        if not policies:
            found[str(file) if files else "recommended"] = config
        for policy in policies:
            properties = (root.properties if files else {}) | POLICIES[policy]
            name = f"{file} + {policy}" if files else policy
            found[name] = replace(config, queues=[replace(root, properties=properties), *rest])
    return found, warnings
