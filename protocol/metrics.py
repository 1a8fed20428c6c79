"""What the core reports for a Prometheus scrape. Amounts are in YuniKorn's units."""

from typing import NamedTuple

from raykorn.protocol.resources import Resources


class QueueResources(NamedTuple):
    path: str
    guaranteed: Resources
    max: Resources  # for the root, the cluster's capacity
    allocated: Resources
    pending: Resources
    preempting: Resources  # held by allocations that have been told to stop
    max_apps: int  # zero for any number


class Count(NamedTuple):
    state: str
    queue: str  # empty for what belongs to no queue, or to one that has been removed
    value: int


class Histogram(NamedTuple):
    bounds: list[float]  # the upper bound of each bucket but the last
    counts: list[int]  # for each bucket, not cumulative
    total: float  # the sum of all observations


class PartitionMetrics(NamedTuple):
    queues: list[QueueResources]  # the root comes first
    applications: list[Count]  # the live ones
    totals: list[Count]  # allocations, applications and nodes, since this core started
    active_nodes: int
    draining_nodes: int
    node_usage: dict[str, list[int]]  # for each resource, the nodes in each tenth of utilization
    waits: Histogram  # the seconds from each ask to its allocation
    latencies: dict[str, Histogram]  # in seconds, by YuniKorn's name for each step
