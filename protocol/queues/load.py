"""Turns the text of a queues.yaml into partitions, or into all its errors at once."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from raykorn.protocol.errors import BadInput, quote
from raykorn.protocol.queues.config import ROOT, PartitionConfig
from raykorn.protocol.queues.rules import read_rules
from raykorn.protocol.queues.schema import PartitionEntry, QueuesFile
from raykorn.protocol.queues.slips import check_access, check_time_limits
from raykorn.protocol.queues.tree import TreeReader
from raykorn.protocol.queues.values import check_resource_name
from raykorn.protocol.schema import Report, dotted
from raykorn.protocol.yamlfile import Document, Place

NODE_POLICIES = ("fair", "binpacking")

RECOMMENDED = Path(__file__).with_name("recommended.yaml")
NAMESPACE_QUEUES = """\
partitions:
  - name: default
    placementrules:
      - {name: tag, value: namespace, create: true}
    queues:
      - name: root
        submitacl: '*'
"""


@dataclass(frozen=True)
class Queues:
    """A checked queues.yaml."""

    source: str  # how messages name the file
    partitions: dict[str, PartitionConfig]  # by name
    warnings: list[str]

    def partition(self, name: str) -> PartitionConfig:
        if (config := self.partitions.get(name.lower())) is None:
            present = ", ".join(self.partitions)
            raise BadInput(f"{self.source}: no partition {quote(name)}; the file has {present}")
        return config


def load_queues(text: str, source: str) -> Queues:
    document = Document(text, source)
    report = Report(document, partial(_label, document.data))
    entries = report.validate(QueuesFile).partitions
    if not entries:
        report.error(("partitions",), "at least one partition is required")
    partitions = {}
    for number, entry in enumerate(entries):
        config = _read_partition(report, ("partitions", number), entry)
        if config.name in partitions:
            report.error(("partitions", number, "name"), "is used twice; case does not count")
        partitions[config.name] = config
    return Queues(source, partitions, report.conclude())


def _read_partition(report: Report, place: Place, entry: PartitionEntry) -> PartitionConfig:
    tree = TreeReader(report, place, entry)
    queues = tree.read()
    rules = read_rules(
        report, (*place, "placementrules"), entry.placementrules, queues, tree.declared_parents
    )
    sorting, where = entry.nodesortpolicy, (*place, "nodesortpolicy")
    if (policy := sorting.type or "fair") not in NODE_POLICIES:
        report.error((*where, "type"), f"{quote(policy)} is not {' or '.join(NODE_POLICIES)}")
    for name, weight in sorting.resourceweights.items():
        check_resource_name(report, (*where, "resourceweights", name), name)
        if weight < 0:
            report.error((*where, "resourceweights", name), "a weight cannot be negative")
    if (resolver := entry.usergroupresolver.type) not in ("", "os"):
        cause = f"{quote(resolver)} is not supported; a user's one group has the user's name"
        report.warn((*place, "usergroupresolver", "type"), cause)
    config = PartitionConfig(
        name=entry.name.lower() or "default",
        queues=list(queues.values()),
        rules=rules,
        node_policy=policy,
        node_weights=sorting.resourceweights,
        preemption=entry.preemption.enabled,
        quota_preemption=entry.preemption.quotapreemptionenabled,
        group_resolver=resolver,
    )
    check_access(report, config, tree.places)
    check_time_limits(report, config, tree.places)
    return config


def _label(data: Any, place: Place) -> str:
    """`queue root.ml: resources.max.vcore` rather than a row of list indexes."""
    if len(place) < 2 or place[0] != "partitions":
        return dotted(place)
    entry, rest = data["partitions"][place[1]], place[2:]
    owner = f"partition {_name(entry) or 'default'}"
    names: list[str] = []
    while len(rest) > 1 and rest[0] == "queues":
        siblings = entry["queues"]
        entry, rest = siblings[rest[1]], rest[2:]
        if not names and (len(siblings) > 1 or _name(entry).lower() != ROOT):
            names.append(ROOT)
        names.append(_name(entry) or "?")
        owner = f"queue {'.'.join(names)}"
    return f"{owner}: {dotted(rest)}" if rest else owner


def _name(entry: Any) -> str:
    return str(entry.get("name") or "")[:80] if isinstance(entry, dict) else ""
